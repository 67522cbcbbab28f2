"""The built-in benchmarks. Each module registers one Benchmark, and is imported automatically."""
