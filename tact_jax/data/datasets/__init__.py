"""The published files of each benchmark. Every module here is imported, so that it can call `register_dataset`."""
