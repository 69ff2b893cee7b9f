"""The benchmark suites. `python -m benchmarks` lists them."""
