"""The run directory: its schema, reader, writer, lock, checkpoints and export."""
