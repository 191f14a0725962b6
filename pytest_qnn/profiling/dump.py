"""Reading an ETDump. Field numbers follow ExecuTorch's `etdump_schema_flatcc.fbs`."""

from __future__ import annotations

import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.toolchain.pte import SCALAR_TYPES
from pytest_qnn.util.files import read_bytes
from pytest_qnn.util.flatbuffer import Buffer, Damaged, Table

MAX_BYTES = 256 * 2**20
EXECUTE = "Method::execute"
DELEGATE_CALL = "DELEGATE_CALL"
_KERNEL = "native_call_"
_UNIT = re.compile(r" \(([a-z/]{1,20})\)$")
# The number after OpId changes from one lowering to the next.
QNN_OP = re.compile(r"[: ]OpId_[0-9]+$")
# ValueType: the field of Value that holds it, and that field's format.
_SCALARS = {1: (3, "q"), 2: (6, "?"), 3: (4, "f"), 4: (5, "d")}
_TENSOR = 5
_TENSOR_LIST = 6
# Quantized and opaque types, as the integers that they are stored in.
_STORED_AS = {12: ("int8", 1), 13: ("uint8", 1), 14: ("int32", 4), 22: ("uint16", 2)}


class Stats(NamedTuple):
    runs: int
    min: float
    p50: float
    p90: float
    max: float
    mean: float
    stdev: float
    iqr: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> Stats:
        values = list(map(float, samples))
        several = values * 2 if len(values) == 1 else values  # the library wants two, and one run has no spread
        percentile = [math.nan, *statistics.quantiles(several, n=100, method="inclusive")]
        mean = statistics.fmean(values)
        stdev = statistics.stdev(several)
        iqr = percentile[75] - percentile[25]
        return cls(len(values), min(values), percentile[50], percentile[90], max(values), mean, stdev, iqr)


class Row(NamedTuple):
    """One event, op or partition. `instruction_id` tells apart equal names in different partitions."""

    name: str
    instruction_id: int
    unit: str
    stats: Stats


class Summary(NamedTuple):
    """Per execution, all in the dump's clock: `ops` is the time in kernels and delegates, `framework` the rest."""

    unit: str
    total: Stats
    ops: Stats
    framework: Stats
    load: float | None


class ETDumpError(InputError):
    """The file is missing, empty, damaged, too large, or not an ETDump."""


class Event(NamedTuple):
    """One measurement in a dump.

    `value` is raw, in `unit`. `start` is in the dump's clock, or None if the backend gave only an amount.
    """

    name: str
    value: int
    unit: str
    start: int | None
    instruction_id: int
    delegated: bool


class Run(NamedTuple):
    """One block of a dump: the loading, or one execution. Values are read only when a debug buffer is given."""

    name: str
    events: tuple[Event, ...]
    outputs: tuple[Any, ...]
    intermediates: tuple[tuple[str, Any], ...]

    def total(self, name: str) -> int:
        return sum(event.value for event in self.events if event.name == name)


class ETDump:
    """A dump from a file or from bytes. It does not say what its clock counts: nanoseconds, or on DSPs "cycles"."""

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        debug_buffer: str | os.PathLike[str] | bytes | None = None,
        *,
        clock: Literal["ns", "cycles"] = "ns",
    ) -> None:
        if clock not in ("ns", "cycles"):
            raise InputError(f"clock must be 'ns' or 'cycles', not {clock!r}.")
        self.clock = clock
        name = "the dump" if isinstance(source, bytes) else str(source)
        data = source if isinstance(source, bytes) else _read_within_limit(Path(source))
        if debug_buffer is not None and not isinstance(debug_buffer, bytes):
            debug_buffer = read_bytes(Path(debug_buffer), "debug buffer", 2**31)
        _check_frame(name, data)
        try:
            self.runs = tuple(self._run(block, debug_buffer) for block in Buffer(data).root(4).tables(1))
        except Damaged as error:
            raise ETDumpError(f"{name} is damaged: {error}. Copy it again, or repeat the run.") from None

    def executions(self, warmup: int = 0) -> tuple[Run, ...]:
        """The runs that executed a method, without the first `warmup`: a dump does not mark its warm-ups."""
        runs = [run for run in self.runs if any(event.name == EXECUTE for event in run.events)]
        if not 0 <= warmup < len(runs):
            raise ETDumpError(
                f"the dump holds {len(runs)} executions, which leaves none after {warmup} warm-ups. "
                "Drop fewer, or record more."
            )
        return tuple(runs[warmup:])

    def events(self, warmup: int = 0) -> list[Row]:
        return self._table(warmup, lambda event: event.name)

    def ops(self, warmup: int = 0) -> list[Row]:
        """CPU kernels, and the ops that a delegate reports. QNN counts a fused op's cycles on one of its parts."""
        return self._table(warmup, self._op_name)

    def partitions(self, warmup: int = 0) -> list[Row]:
        """Each delegate call, and what the delegate says about itself as a whole."""
        return self._table(
            warmup, lambda e: e.name if e.name == DELEGATE_CALL or (e.delegated and not self._op_name(e)) else None
        )

    def summary(self, warmup: int = 0) -> Summary:
        runs = self.executions(warmup)
        totals = [run.total(EXECUTE) for run in runs]
        kernels = [sum(event.value for event in run.events if event.name.startswith(_KERNEL)) for run in runs]
        ops = [
            (own or run.total("OPERATOR_CALL")) + run.total(DELEGATE_CALL)
            for run, own in zip(runs, kernels, strict=True)
        ]
        framework = Stats.of(total - inside for total, inside in zip(totals, ops, strict=True))
        loads = (sum(run.total(name) for run in self.runs) for name in ("Program::load_method", "Method::init"))
        return Summary(self.clock, Stats.of(totals), Stats.of(ops), framework, next(filter(None, loads), None))

    def _table(self, warmup: int, name_of: Callable[[Event], str | None]) -> list[Row]:
        samples: dict[tuple[str, int, str], dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for index, run in enumerate(self.executions(warmup)):
            for event in run.events:
                if name := name_of(event):
                    samples[name, event.instruction_id, event.unit][index] += event.value
        return [Row(*key, Stats.of(by_run.values())) for key, by_run in samples.items()]

    def _op_name(self, event: Event) -> str | None:
        if not event.delegated:
            return event.name.removeprefix(_KERNEL) if event.name.startswith(_KERNEL) else None
        if event.start is not None:
            return event.name
        return event.name[: match.start()] if (match := QNN_OP.search(event.name)) else None

    def _run(self, block: Table, buffer: bytes | None) -> Run:
        events = []
        outputs = []
        intermediates = []
        for entry in block.tables(3):
            if profile := entry.table(0):
                events.append(self._event(profile))
            elif buffer is not None and (debug := entry.table(2)) and (value := debug.table(2)):
                if (is_output := value.table(7)) and is_output.number(0, "?"):
                    outputs.append(read_value(value, buffer))
                else:
                    name = _delegate_id(debug, 3, 4) or debug.text(5) or f"instruction {debug.number(1, 'i', -1)}"
                    intermediates.append((name, read_value(value, buffer)))
        return Run(block.text(0), tuple(events), tuple(outputs), tuple(intermediates))

    def _event(self, table: Table) -> Event:
        label = _delegate_id(table, 3, 4)
        instruction = table.number(2, "i", -1)
        start = table.number(6, "Q")
        end = table.number(7, "Q")
        if label and start == 0:  # QNN puts an amount in the end time, and its unit after the name
            unit = _UNIT.search(label)
            return Event(
                label[: unit.start()] if unit else label, end, unit[1] if unit else "unknown", None, instruction, True
            )
        if end < start:
            if start >= 2**32:
                raise Damaged("an event ends before it starts")
            end += 2**32  # a DSP's 32-bit counter wrapped
        return Event(label or table.text(0), end - start, self.clock, start, instruction, bool(label))


def _delegate_id(table: Table, number_field: int, text_field: int) -> str:
    number = table.number(number_field, "i", -1)
    return table.text(text_field) or ("" if number == -1 else str(number))


def _read_within_limit(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise ETDumpError(_too_large(str(path)))
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ETDumpError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _too_large(name: str) -> str:
    return f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB. Record fewer iterations."


def _check_frame(name: str, data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise ETDumpError(_too_large(name))
    if not data:
        raise ETDumpError(f"{name} is empty. The runner writes its dump only at the end of a successful run.")
    if data[8:12] != b"ED00":
        kind = " It is a .pte; `pytest-qnn run --profile` makes a dump of it." if data[4:8] == b"ET12" else ""
        raise ETDumpError(f"{name} is not an ETDump: it lacks the ED00 mark. Check the path.{kind}")
    if (size := int.from_bytes(data[:4], "little") + 4) > len(data):
        raise ETDumpError(f"{name} is truncated: it has {len(data)} of {size} bytes. Copy it again.")


def read_value(value: Table, buffer: bytes) -> Any:
    """A Python scalar, a read-only numpy array over the debug buffer, a list of those, or None."""
    kind = value.number(0, "b")
    if kind in _SCALARS:
        field, code = _SCALARS[kind]
        return holder.number(0, code) if (holder := value.table(field)) else None
    if kind == _TENSOR and (tensor := value.table(1)):
        return _array(tensor, buffer)
    if kind == _TENSOR_LIST and (tensors := value.table(2)):
        return [_array(tensor, buffer) for tensor in tensors.tables(0)]
    return None


def _array(tensor: Table, buffer: bytes) -> Any:
    import numpy as np

    scalar_type = tensor.number(0, "b")
    shape = tensor.numbers(1, "q")
    offset = tensor.number(3, "q")
    dtype, itemsize = (SCALAR_TYPES | _STORED_AS).get(scalar_type, (None, 0))
    if dtype is None or len(shape) > 16 or not all(0 <= size < 2**31 for size in shape):
        raise Damaged(f"a tensor has type {scalar_type} and shape {list(shape[:17])}")
    count = math.prod(shape)
    if count and not 0 <= offset <= len(buffer) - count * itemsize:
        raise Damaged("a tensor lies outside the debug buffer, which is cut short or from another run")
    flat = np.frombuffer(buffer, "uint16" if dtype == "bfloat16" else dtype, count, offset if count else 0)
    if dtype == "bfloat16":  # numpy has none; it is the upper half of a float32
        flat = (flat.astype("uint32") << 16).view("float32")
    strides = tensor.numbers(2, "q")
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis] if len(strides) == len(shape) else axis)
    try:
        return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    except ValueError as error:
        raise Damaged(f"a tensor has the shape {list(shape)}") from error
