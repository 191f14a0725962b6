"""Lowering and running any graph as the test's own is: the cache, the child processes, and reading each op."""
