"""The catalogue of toolchain faults, matching it against a graph, and the rewrites that avoid them."""
