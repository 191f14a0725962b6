"""`pytest-qnn watch`: a process that holds the toolchain, and runs pytest in a fork of itself on each save."""
