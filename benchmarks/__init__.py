"""Benchmarks. Each prints ratios from one run; `docs/performance.md` has the figures and the method."""
