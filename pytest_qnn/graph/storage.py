"""Collections of tensors that wait on disk past a small budget, so that memory does not grow with their number."""

from __future__ import annotations

import copy
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeVar, overload

import torch
from torch.fx import Node

from pytest_qnn.graph.tensors import Tensors

T = TypeVar("T")
_BUDGET_BYTES = 16 << 20
_SMALL_BYTES = 256  # a tensor of this size takes as much memory as the note of its place in the file
_ALIGNMENT = 64


class _OnDisk(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class TensorFile:
    """Keeps the first tensors in memory, and later ones in a temporary file that has no name."""

    def __init__(self, budget_bytes: int = _BUDGET_BYTES) -> None:
        self._room = budget_bytes
        self._file: IO[bytes] | None = None
        self._end = 0

    def store(self, value: Any) -> Any:
        """Return a handle for `load`. The value is a tensor, a tuple or list of values, or anything else."""
        if type(value) in (tuple, list):
            return type(value)(map(self.store, value))
        if not isinstance(value, torch.Tensor):
            return value
        size = min(value.nbytes, value.untyped_storage().nbytes())  # an expanded tensor takes less than it shows
        if size <= max(self._room, _SMALL_BYTES):
            self._room -= size
            return value
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
            weakref.finalize(self, self._file.close)
        handle = _OnDisk(self._end, value.shape, value.dtype)
        self._file.seek(self._end)
        self._file.write(_bytes_of(value.detach().resolve_conj().contiguous()))
        self._file.flush()
        self._end += value.nbytes + -value.nbytes % _ALIGNMENT
        return handle

    def load(self, handle: Any) -> Any:
        if type(handle) in (tuple, list):
            return type(handle)(map(self.load, handle))
        if not (isinstance(handle, _OnDisk) and self._file):
            return handle
        tensor = torch.empty(handle.shape, dtype=handle.dtype)
        self._file.seek(handle.offset)
        self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor

    def mapped(self, rows: Iterable[Sequence[Any]]) -> tuple[tuple[Any, ...], ...]:
        """The rows' values, as tensors that take memory only once they are read. A write does not reach the file."""
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY) if self._file else None

        def value_of(handle: Any) -> Any:
            if not isinstance(handle, _OnDisk):
                return handle
            flat = torch.frombuffer(pages, dtype=handle.dtype, count=handle.shape.numel(), offset=handle.offset)
            return flat.view(handle.shape)

        return tuple(tuple(map(value_of, row)) for row in rows)


class DiskBackedCalls(Sequence[Tensors]):
    """A tuple of inputs or outputs for each call. A slice shares the storage, and copies nothing."""

    def __init__(self, calls: Iterable[Sequence[Any]] = ()) -> None:
        self._file = TensorFile()
        self._rows: list[tuple[Any, ...]] = []
        self.extend(calls)

    def append(self, call: Sequence[Any]) -> None:
        self._rows.append(self._file.store(tuple(call)))

    def extend(self, calls: Iterable[Sequence[Any]]) -> None:
        for call in calls:
            self.append(call)

    def column(self, index: int) -> Sequence[torch.Tensor]:
        return lazy_map(lambda row: self._file.load(row[index]), self._rows)

    def mapped(self) -> tuple[tuple[Any, ...], ...]:
        return self._file.mapped(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> DiskBackedCalls: ...
    def __getitem__(self, index: int | slice) -> Tensors | DiskBackedCalls:
        if isinstance(index, slice):
            other = copy.copy(self)
            other._rows = self._rows[index]
            return other
        return tuple(self._file.load(self._rows[index]))


class NodeValues(Mapping[Node, Any]):
    """The values of a graph's nodes in one call."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._handles: dict[Node, Any] = {}

    def __setitem__(self, node: Node, value: Any) -> None:
        """A weight is in memory anyway."""
        self._handles[node] = value if node.op == "get_attr" else self._file.store(value)

    def __getitem__(self, node: Node) -> Any:
        return self._file.load(self._handles[node])

    def like(self, node: Node) -> Any:
        """The value without reading it from disk: there, a tensor that has only its shape and type."""
        handle = self._handles[node]
        return torch.empty(handle.shape, dtype=handle.dtype, device="meta") if isinstance(handle, _OnDisk) else handle

    def __contains__(self, node: object) -> bool:
        return node in self._handles

    def __iter__(self) -> Iterator[Node]:
        return iter(self._handles)

    def __len__(self) -> int:
        return len(self._handles)


class LazySequence(Sequence[T]):
    """`function` of each of these numbers, worked out whenever it is asked for."""

    def __init__(self, function: Callable[[int], T], numbers: Sequence[int]) -> None:
        self._function = function
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._numbers)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> LazySequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | LazySequence[T]:
        if isinstance(index, slice):
            return LazySequence(self._function, self._numbers[index])
        return self._function(self._numbers[index])


class LazyMapping(Mapping[Node, Any]):
    """`function` of each of these nodes, worked out whenever it is asked for."""

    def __init__(self, function: Callable[[Node], Any], nodes: Iterable[Node]) -> None:
        self._function = function
        self._nodes = dict.fromkeys(nodes)

    def __getitem__(self, node: Node) -> Any:
        if node not in self._nodes:
            raise KeyError(node)
        return self._function(node)

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


def lazy_map(function: Callable[..., T], *sequences: Sequence[Any]) -> LazySequence[T]:
    """Like `map`, but a sequence."""
    return LazySequence(lambda at: function(*(each[at] for each in sequences)), range(min(map(len, sequences))))


def picked(calls: Sequence[T], numbers: Sequence[int]) -> Sequence[T]:
    return LazySequence(calls.__getitem__, numbers)


def column(calls: Sequence[Tensors], index: int) -> Sequence[torch.Tensor]:
    """One output in each call. Of calls on disk, it reads only that output."""
    if isinstance(calls, DiskBackedCalls):
        return calls.column(index)
    return lazy_map(lambda call: call[index], calls)


def paired(one: Sequence[torch.Tensor], other: Sequence[torch.Tensor]) -> Sequence[tuple[torch.Tensor, torch.Tensor]]:
    """Like `zip`, but a sequence."""
    return lazy_map(lambda first, second: (first, second), one, other)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
