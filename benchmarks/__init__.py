"""Benchmarks. Run them with `make benchmark CORPUS=FOLDER`; docs/performance.md has the results."""
