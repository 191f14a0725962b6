"""Where the package's own files lie."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
INSTALLED_SUITE = _PACKAGE / "_suite"


def suite_root() -> Path:
    """The folder that holds `tests/htp` and `golden`: inside the wheel, or else the clone that is installed."""
    return INSTALLED_SUITE if INSTALLED_SUITE.is_dir() else _PACKAGE.parent
