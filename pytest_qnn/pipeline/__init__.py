"""The five stages, and what strings them together. It knows no pytest."""
