"""Judging outputs, and explaining a mismatch."""
