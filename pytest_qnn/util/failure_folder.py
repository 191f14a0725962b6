"""Clearing a failed test's folder, in which its user may keep files too, and which another run may be writing."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_qnn.util.files import starts_with_mark
from pytest_qnn.util.locks import Stamp, stamp_of, updating

CASE_FILE = "case.json"
_OURS = re.compile(
    r"case\.json|model\.pte|reproducer\.(py|pt)|(error|log|input_list)\.txt"
    r"|(input|target|float|quantized|parts)_[0-9]+_[0-9]+\.pt"
)
# A pass says nothing of a failure on a target further down this list.
_TARGETS = ("compile-only", "emulator", "device")


@contextlib.contextmanager
def replacing_failure(folder: Path) -> Iterator[None]:
    """Clear the folder for a new failure, and keep other runs out while that is written."""
    with updating(folder):
        _clear(folder)
        yield


def failures_of(folder: Path) -> dict[Path, Stamp]:
    """The folders that a test's failures have now. From its second failure on, each has a number."""
    numbered = re.compile(rf"{re.escape(folder.name)}(-[0-9]+)?")
    with contextlib.suppress(OSError):
        return {path: stamp_of(path / CASE_FILE) for path in folder.parent.iterdir() if numbered.fullmatch(path.name)}
    return {}


def remove_failure(folder: Path, stamp: Stamp = None, passed_on: str = "device") -> None:
    """Remove a failure that no longer matters, and the artifacts folder if that empties it.

    Args:
        folder: The failure's folder.
        stamp: What `failures_of` gave for it. If another run has written it since, it stays.
        passed_on: The target on which its test has passed.
    """
    beyond = _TARGETS[_TARGETS.index(passed_on) + 1 :]
    with contextlib.suppress(OSError), updating(folder):
        if stamp in (None, stamp_of(folder / CASE_FILE)) and _target_of(folder) not in beyond:
            _clear(folder)
        folder.parent.rmdir()


def _target_of(folder: Path) -> object:
    """Read a failure's target. A folder that names none, as those before version 4, is taken for the emulator's."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / CASE_FILE).read_bytes())["target"]
    return "emulator"


def _clear(folder: Path) -> None:
    """Remove the files that a failure wrote, and the folder if that empties it."""
    if not starts_with_mark(folder / CASE_FILE, "pytest-qnn case"):
        return
    ours = [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]
    for path in sorted(ours, key=lambda path: path.name == CASE_FILE):  # it marks the rest as ours, so it goes last
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
