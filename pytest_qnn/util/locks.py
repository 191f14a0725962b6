"""Locks between processes. The kernel drops them when their holder dies, so none can go stale."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from pytest_qnn.errors import InputError


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock a file or a folder that exists. Without `wait`, yields False if someone else holds it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            held = False
        yield held
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, had a fork copied the descriptor
        os.close(descriptor)


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder for long. The folder's own lock stays free, for short updates of other files."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = folder / ".pytest-qnn.lock"
    lock.touch()
    with locked(lock, wait=False) as held:
        if not held:
            raise InputError(f"another run is writing to {folder}. Wait for its end, or give each run its own folder.")
        yield


@contextlib.contextmanager
def updating(path: Path) -> Iterator[None]:
    """For reading a file and writing it again. Writing replaces the file, so its folder is what is locked."""
    folder = Path(os.path.realpath(path)).parent
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        yield
