"""Speed and memory benchmarks, with other libraries as baselines. See docs/benchmarks.md."""
