"""Measurements. Each module runs as `python -m benchmarks.NAME`; docs/benchmarks.md has the results."""
