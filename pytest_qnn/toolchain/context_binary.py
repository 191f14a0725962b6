"""The tensors of a partition's graph, which only QNN can read from its context binary."""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any, NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.isolate import Child, ChildFailure
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.pte import Partition

_TIMEOUT_SECONDS = 600
_REMEMBERED = 64


class GraphTensor(NamedTuple):
    name: str
    dtype: str  # as QNN names it, such as "FLOAT_32" or "UFIXED_POINT_16"
    shape: tuple[int, ...]
    scale: float | None  # None: it is not quantized
    zero_point: int


class GraphTensors(NamedTuple):
    """Both are in the order of the partition's arguments."""

    inputs: list[GraphTensor]
    outputs: list[GraphTensor]


_known: dict[tuple[bytes, str], GraphTensors] = {}


def graph_tensors(partition: Partition, method: str) -> GraphTensors:
    """Load the context in a child process, and return its graph's inputs and outputs."""
    key = hashlib.sha256(partition.data).digest(), method
    if key not in _known:
        load_toolchain()
        if len(_known) == _REMEMBERED:
            _known.clear()
        try:
            with contextlib.closing(Child(lambda _: _read(partition, method))) as child:
                _known[key] = child.call(None, _TIMEOUT_SECONDS)[0]
        except ChildFailure as failure:
            message = f"QNN cannot read the program's context binary: {failure}{nativelog.explain(failure.log)}"
            raise InputError(message, log=failure.log) from None
    return _known[key]


def _read(partition: Partition, method: str) -> GraphTensors:
    from executorch.backends.qualcomm.builders.node_visitor import PyQnnManager

    data = bytes(partition.data)  # the manager does not copy it
    manager = PyQnnManager.QnnManager(partition.options, data)
    if manager.InitBackend().value or manager.InitContext([method]).value or manager.AllocateTensor(method).value:
        raise RuntimeError(f"it has no graph {method!r} that loads on this host")
    inputs, outputs = manager.GetGraphInputs(method), manager.GetGraphOutputs(method)
    return GraphTensors(list(map(_describe, inputs)), list(map(_describe, outputs)))


def _describe(tensor: Any) -> GraphTensor:
    encodings = tensor.GetEncodings().data.tolist()
    scale, offset = encodings[0] if len(encodings) == 1 else (None, 0)
    dtype = tensor.GetDataType().name.removeprefix("QNN_DATATYPE_")
    return GraphTensor(tensor.GetName(), dtype, tuple(tensor.GetDims().tolist()), scale, -offset)
