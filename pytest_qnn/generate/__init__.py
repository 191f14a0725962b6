"""`pytest-qnn fuzz`: generating cases, screening them in batches, and shrinking those that fail."""
