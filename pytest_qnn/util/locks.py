"""Locks between processes. The kernel drops them when their holder dies, so none can go stale."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from pytest_qnn.errors import InputError

Stamp = tuple[int, int] | None


def stamp_of(path: Path) -> Stamp:
    """A value that changes whenever someone writes the file again. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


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
        if held and not os.path.samestat(os.fstat(descriptor), os.stat(path)):  # its last holder has removed it
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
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
    """Lock a file while it is read and written again. Writing replaces the file, so its folder is what is locked."""
    folder = Path(os.path.realpath(path)).parent
    with contextlib.ExitStack() as lock:
        held = False
        while not held:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except FileExistsError:  # mkdir also says so if the folder went between its two looks
                if folder.is_file():
                    raise
            with contextlib.suppress(FileNotFoundError):  # another run has removed the folder, which was empty
                held = lock.enter_context(locked(folder))
        yield
