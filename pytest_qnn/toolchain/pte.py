"""What a `.pte` file says about itself, read without ExecuTorch. Field numbers follow its `program.fbs`."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.records import Soc
from pytest_qnn.socs import SOCS
from pytest_qnn.util.files import read_bytes
from pytest_qnn.util.flatbuffer import Buffer, Damaged, Table

# ExecuTorch's ScalarType: torch's name for it, and its size in bytes.
SCALAR_TYPES = {
    0: ("uint8", 1),
    1: ("int8", 1),
    2: ("int16", 2),
    3: ("int32", 4),
    4: ("int64", 8),
    5: ("float16", 2),
    6: ("float32", 4),
    7: ("float64", 8),
    11: ("bool", 1),
    15: ("bfloat16", 2),
    27: ("uint16", 2),
    28: ("uint32", 4),
    29: ("uint64", 8),
}
_TENSOR = 5
_STRING = 6
_DELEGATE_CALL = 2
_IN_A_SEGMENT = 1
_BACKEND_MARK = (0x5678ABCD).to_bytes(4, "little")
_BACKEND_HEADER_BYTES = 256
_LIMIT = 8 << 30
_CONTEXT_BINARY = re.compile(rb"\0\0\0[\1-\7]\0\0\0[\0-\7]")  # it starts with its version, as big-endian numbers


class TensorSpec(NamedTuple):
    dtype: str
    itemsize: int
    shape: tuple[int, ...]  # the upper bound, if dynamic
    dynamic: bool = False

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Method(NamedTuple):
    name: str
    position: int
    inputs: tuple[TensorSpec | None, ...]  # None: not a tensor
    outputs: tuple[TensorSpec | None, ...]
    strings: tuple[str, ...]  # what a constant method returns
    operators: tuple[str, ...]
    partitions: int
    socs: tuple[Soc, ...]
    fp16: bool
    dumps: bool  # it was lowered with dump_intermediate_outputs
    shared_buffer: bool


class Partition(NamedTuple):
    """One call of the QNN backend in a method."""

    options: bytes  # its compiler spec
    data: memoryview  # the context binary, behind the backend's header
    # For each of its inputs and then its outputs: the positions at which the method takes, or returns, that tensor.
    as_inputs: tuple[tuple[int, ...], ...]
    as_outputs: tuple[tuple[int, ...], ...]

    @property
    def context_binary(self) -> memoryview | None:
        """None if the data lacks the backend's header, as that of a program with `online_prepare` does."""
        if self.data[:4] != _BACKEND_MARK:
            return None
        return self.data[_BACKEND_HEADER_BYTES:][: int.from_bytes(self.data[12:20], "little")]

    @property
    def performance_mode(self) -> int:
        htp = _htp_options(Buffer(self.options).root())
        return htp.number(1, "i") if htp else 0


def read_pte(path: Path) -> bytes:
    if path.is_file() and os.access(path, os.R_OK):  # a wrong file may be huge
        with path.open("rb") as file:
            _check_mark(file.read(8), str(path))
    return read_bytes(path, "program", _LIMIT)


def _check_mark(pte: bytes, name: str = "this") -> None:
    if pte[4:8] == b"ET12":
        return
    wrapping = (
        "The plugin runs the .pte that holds a context binary: pass that. If you have none, make one with "
        "from_context_binary in executorch.backends.qualcomm.utils.utils."
    )
    if _CONTEXT_BINARY.match(pte):
        raise InputError(f"{name} is a QNN context binary, and not an ExecuTorch program. {wrapping}")
    fix = f"Is it a QNN context binary? {wrapping}" if name.lower().endswith((".bin", ".dlc")) else "Check the path."
    raise InputError(f"{name} is not an ExecuTorch program: it lacks the ET12 mark of a .pte file. {fix}")


def read_methods(pte: bytes) -> dict[str, Method]:
    _check_mark(pte)
    try:
        if pte[8:12] == b"eh00":  # the extended header gives the size that the file must have
            header = Buffer(pte)
            segments = header.number("<Q", 32) if header.number("<I", 12) >= 32 else 0
            if max(header.number("<Q", 16), header.number("<Q", 24) + segments) > len(pte):
                raise Damaged("it is cut short")
        methods = [_method(position, plan) for position, plan in enumerate(Buffer(pte).root().tables(1))]
    except (Damaged, LookupError) as error:
        raise InputError(f"the .pte is damaged ({error}). Copy or compile it again.") from None
    return {method.name: method for method in methods}


def read_method(pte: bytes, name: str) -> Method:
    methods = read_methods(pte)
    if name not in methods:
        raise InputError(f"the program has no method {name!r}. It has: {', '.join(methods) or 'none'}.")
    return methods[name]


def read_partitions(pte: bytes, method: Method) -> list[Partition]:
    """Return the method's partitions, in the order in which they run."""
    try:
        root = Buffer(pte).root()
        plan = list(root.tables(1))[method.position]
        delegates = list(plan.tables(7))
        steps = [step for chain in plan.tables(5) for step in chain.tables(2)]
        calls = filter(None, (step.table(1) for step in steps if step.number(0, "B") == _DELEGATE_CALL))
        pairs = [(delegates[call.number(0, "i")], call.numbers(1, "i")) for call in calls]
        return [
            Partition(
                [spec.blob(1) for spec in delegate.tables(2)][0],  # noqa: RUF015 - a missing one is an IndexError
                _data_of(delegate, root, pte),
                *(_positions(arguments, plan.numbers(field, "i")) for field in (3, 4)),
            )
            for delegate, arguments in pairs
            if delegate.text(0) == "QnnBackend"
        ]
    except (Damaged, LookupError) as error:
        raise InputError(f"the .pte is damaged ({error}). Copy or compile it again.") from None


def _data_of(delegate: Table, root: Table, pte: bytes) -> memoryview:
    reference = delegate.table(1)
    if reference is None:
        raise Damaged("a delegate has no data")
    index = reference.number(1, "I")
    if reference.number(0, "b") != _IN_A_SEGMENT:
        return memoryview(list(root.tables(3))[index].blob(0))
    segment = list(root.tables(4))[index]
    start = Buffer(pte).number("<Q", 24) + segment.number(0, "Q")
    return memoryview(pte)[start : start + segment.number(1, "Q")]


def _positions(values: tuple[int, ...], among: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(position for position, other in enumerate(among) if other == value) for value in values)


def _method(position: int, plan: Table) -> Method:
    values = list(plan.tables(2))
    inputs, outputs = ([values[index] for index in plan.numbers(field, "i")] for field in (3, 4))
    delegates = [delegate for delegate in plan.tables(7) if delegate.text(0) == "QnnBackend"]
    options = [Buffer(spec.blob(1)).root() for delegate in delegates for spec in delegate.tables(2)]
    return Method(
        name=plan.text(0),
        position=position,
        inputs=tuple(map(_tensor, inputs)),
        outputs=tuple(map(_tensor, outputs)),
        strings=tuple(text.text(0) for v in outputs if v.number(0, "B") == _STRING and (text := v.table(1))),
        operators=tuple(f"{op.text(0).replace('::', '.')}.{op.text(1) or 'default'}" for op in plan.tables(6)),
        partitions=len(delegates),
        socs=tuple(dict.fromkeys(soc for option in options for soc in _socs(option))),
        fp16=any(map(_is_fp16, options)),
        dumps=any(option.number(5, "?") for option in options),
        shared_buffer=any(option.number(7, "?") for option in options),
    )


def _tensor(value: Table) -> TensorSpec | None:
    tensor = value.table(1) if value.number(0, "B") == _TENSOR else None
    if tensor is None:
        return None
    dtype, itemsize = SCALAR_TYPES[tensor.number(0, "b")]
    return TensorSpec(dtype, itemsize, tensor.numbers(2, "i"), tensor.number(8, "b") != 0)


def _socs(options: Table) -> list[Soc]:
    """Read the SoCs that a delegate was compiled for. Field numbers follow the backend's `qc_compiler_spec.fbs`."""
    several = options.table(13)
    infos = [holder.table(0) for holder in (several.tables(0) if several else [options])]
    ids = [info.number(0, "i") for info in infos if info]
    return [soc for soc in SOCS.values() if soc.qnn_id in ids]


def _htp_options(options: Table) -> Table | None:
    backend = options.table(1)
    return backend.table(1) if backend else None


def _is_fp16(options: Table) -> bool:
    htp = _htp_options(options)
    return htp is not None and htp.number(2, "i") == 1
