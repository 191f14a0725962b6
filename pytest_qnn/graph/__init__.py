"""Modules as FX graphs: torch alone, and no QNN."""
