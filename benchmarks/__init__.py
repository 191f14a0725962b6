"""Benchmarks. Each prints ratios from one run; `README.md` beside this file has the figures and the method."""
