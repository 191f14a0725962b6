"""Clearing a failed test's folder, in which its user may keep files too."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from pytest_qnn.util.files import starts_with_mark

_OURS = re.compile(
    r"case\.json|model\.pte|reproducer\.(py|pt)|(error|log|input_list)\.txt"
    r"|(input|target|float|quantized|parts)_[0-9]+_[0-9]+\.pt"
)


def remove_failure(folder: Path) -> None:
    """Remove the files that a failure wrote, and the folder if that empties it."""
    if not starts_with_mark(folder / "case.json", "pytest-qnn case"):
        return
    for path in list(folder.iterdir()):
        if _OURS.fullmatch(path.name):
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
