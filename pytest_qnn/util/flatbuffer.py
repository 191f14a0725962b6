"""A FlatBuffers reader for untrusted files. The `flatbuffers` package checks no bounds and sets no limit on work."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any


class Damaged(Exception):
    """The bytes are not a well-formed FlatBuffer."""


class Buffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        # Offsets can point at the same bytes again and again, making a small file expand without end.
        # Each table and each byte of text is paid for, which keeps time and memory linear in the file's size.
        self._budget = 4 * len(data) + 1024

    def root(self, at: int = 0) -> Table:
        return Table(self, self.follow(at))

    def number(self, code: str, at: int) -> Any:
        if at >= 0:
            try:
                return struct.unpack_from(code, self.data, at)[0]
            except struct.error:
                pass
        raise Damaged(f"offset {at} is outside the file")

    def follow(self, at: int) -> int:
        return at + int(self.number("<I", at))

    def spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise Damaged("it refers to more data than it holds")


class Table:
    """A FlatBuffers table. Fields are addressed by their position in the schema; a union takes two positions."""

    __slots__ = ("_at", "_buffer", "_vtable", "_vtable_size")

    def __init__(self, buffer: Buffer, at: int) -> None:
        buffer.spend(16)
        self._buffer = buffer
        self._at = at
        self._vtable = at - buffer.number("<i", at)
        self._vtable_size = buffer.number("<H", self._vtable)

    def number(self, field: int, code: str, default: Any = 0) -> Any:
        at = self.locate(field)
        return self._buffer.number(f"<{code}", at) if at else default

    def table(self, field: int) -> Table | None:
        at = self.locate(field)
        return Table(self._buffer, self._buffer.follow(at)) if at else None

    def tables(self, field: int) -> Iterator[Table]:
        start, count = self._vector(field, 4)
        return (Table(self._buffer, self._buffer.follow(start + 4 * index)) for index in range(count))

    def numbers(self, field: int, code: str) -> tuple[int, ...]:
        start, count = self._vector(field, struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self._buffer.data, start)

    def blob(self, field: int) -> bytes:
        start, count = self._vector(field, 1)
        return self._buffer.data[start : start + count]

    def text(self, field: int) -> str:
        return self.blob(field).decode(errors="replace")

    def locate(self, field: int) -> int:
        entry = 4 + 2 * field
        offset = self._buffer.number("<H", self._vtable + entry) if entry < self._vtable_size else 0
        return self._at + offset if offset else 0

    def _vector(self, field: int, width: int) -> tuple[int, int]:
        at = self.locate(field)
        if not at:
            return 0, 0
        start = self._buffer.follow(at)
        count = self._buffer.number("<I", start)
        if start + 4 + count * width > len(self._buffer.data):
            raise Damaged(f"a list at offset {start} runs past the end of the file")
        self._buffer.spend(count * width)
        return start + 4, count
