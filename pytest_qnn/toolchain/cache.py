"""Compiled programs on disk, by the hash of what they were made from.

An entry is one file: a line naming the format, the SHA-256 of the rest, a line of JSON, then the `.pte`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import time
from pathlib import Path

from pytest_qnn.errors import InputError
from pytest_qnn.records import Program
from pytest_qnn.socs import find_soc
from pytest_qnn.util.files import parse_as, starts_with_mark, write_atomically

_MARK = "pytest-qnn program "
_MAGIC = f"{_MARK}1".encode()
_SUFFIX = ".qnn-program"
_PARTIAL = re.compile(rf"\.\w+\{_SUFFIX}\.[0-9a-f]{{8}}\.partial")
_ABANDONED_AFTER_SECONDS = 3600


class ProgramCache:
    def __init__(self, folder: Path, limit_bytes: float) -> None:
        self._folder = folder
        self._limit = limit_bytes
        self._unchecked = float("inf")  # bytes written since the size was last checked

    def get(self, key: str) -> Program | None:
        """None for a missing entry and for a damaged one, which the caller then writes anew."""
        path = self._folder / (key + _SUFFIX)
        try:
            magic, checksum, header, pte = path.read_bytes().split(b"\n", 3)
            if magic != _MAGIC or checksum != _checksum(key, header, pte):
                return None
            stored = parse_as(Program, json.dumps(json.loads(header) | {"pte": ""}), str(path))
            program = dataclasses.replace(stored, pte=pte, soc=find_soc(stored.soc), cached=True)
        except (OSError, ValueError, InputError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by last use
        return program

    def put(self, key: str, program: Program) -> None:
        """A cache that cannot be written costs time, never a test."""
        stored = [item.name for item in dataclasses.fields(program) if item.init and item.name != "pte"]
        facts = {name: getattr(program, name) for name in stored}
        header = json.dumps(facts).encode()
        with contextlib.suppress(OSError):
            lines = b"\n".join([_MAGIC, _checksum(key, header, program.pte), header, b""])
            write_atomically(self._folder / (key + _SUFFIX), lines, program.pte)
            self._unchecked += len(lines) + len(program.pte)
            if self._unchecked > self._limit / 50:
                self.prune()

    def prune(self) -> None:
        """Drop the entries used longest ago until the rest fit, and what killed writers left."""
        self._unchecked = 0
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}*"):
            with contextlib.suppress(OSError):  # another process may be pruning too
                status = path.stat()
                if path.suffix == _SUFFIX and starts_with_mark(path, _MARK):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif _PARTIAL.fullmatch(path.name) and status.st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    path.unlink()
        room = self._limit
        for _, size, path in sorted(entries, reverse=True):
            if size <= self._limit:
                room -= size
            if room < 0 or size > self._limit:
                path.unlink(missing_ok=True)


def _checksum(key: str, header: bytes, pte: bytes) -> bytes:
    digest = hashlib.sha256(key.encode() + header)
    digest.update(pte)
    return digest.hexdigest().encode()
