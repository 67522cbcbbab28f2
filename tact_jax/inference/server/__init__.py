"""The OpenAI-compatible HTTP server of `tact serve`."""
