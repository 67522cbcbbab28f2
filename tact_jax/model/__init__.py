"""The decoder, as pure functions over sharded arrays."""
