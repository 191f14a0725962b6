"""ETDump reading, latency statistics and baselines."""
