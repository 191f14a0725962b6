"""A data set's inputs on disk, so that memory does not grow with their number."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, overload

from pytest_qnn.graph.tensors import RawTensor, Tensors

_KEPT_BYTES = 16 << 20


class Spool(Sequence[Tensors]):
    """The first calls stay in memory. Each later one is read from a temporary file whenever it is used."""

    def __init__(self, calls: Iterable[Tensors]) -> None:
        self._kept: list[Tensors] = []
        self._ends = [0]
        self._file: IO[bytes] | None = None
        size = 0
        for call in calls:
            if size <= _KEPT_BYTES:
                self._kept.append(call)
                size += sum(tensor.nbytes for tensor in call)
                continue
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
                weakref.finalize(self, self._file.close)
            pickle.dump(list(map(RawTensor.of, call)), self._file)
            self._file.flush()
            self._ends.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._kept) + len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> Tensors: ...

    @overload
    def __getitem__(self, index: slice) -> list[Tensors]: ...

    def __getitem__(self, index: int | slice) -> Tensors | list[Tensors]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if (position := range(len(self))[index] - len(self._kept)) < 0 or self._file is None:
            return self._kept[position]
        start, end = self._ends[position : position + 2]
        return tuple(raw.tensor() for raw in pickle.loads(os.pread(self._file.fileno(), end - start, start)))
