"""Benchmarks for one GPU, on random weights. See `python -m benchmarks.gpu --help`."""
