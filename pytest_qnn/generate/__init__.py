"""`pytest-qnn fuzz`: generating cases, running them, and shrinking those that fail."""
