"""A method as ONNX Runtime can run it: its context binary, in a model of one EPContext node.

Field numbers follow `onnx.proto`. The model is so small that it is not worth a dependency.
"""

from __future__ import annotations

import math

import torch

from pytest_qnn.errors import ExecutionError, InputError, NeedsExecuTorch
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.settings import PERFORMANCE_MODES, Settings
from pytest_qnn.targets.base import Job
from pytest_qnn.toolchain.context_binary import GraphTensor, graph_tensors
from pytest_qnn.toolchain.pte import TensorSpec, read_partitions

# QNN's type: numpy's name for it, and ONNX's number.
_TYPES = {
    "FLOAT_32": ("float32", 1),
    "FLOAT_16": ("float16", 10),
    "BOOL_8": ("bool", 9),
    "INT_64": ("int64", 7),
    "UINT_64": ("uint64", 13),
    **dict.fromkeys(("UINT_8", "UFIXED_POINT_8"), ("uint8", 2)),
    **dict.fromkeys(("INT_8", "SFIXED_POINT_8"), ("int8", 3)),
    **dict.fromkeys(("UINT_16", "UFIXED_POINT_16"), ("uint16", 4)),
    **dict.fromkeys(("INT_16", "SFIXED_POINT_16"), ("int16", 5)),
    **dict.fromkeys(("INT_32", "SFIXED_POINT_32"), ("int32", 6)),
    **dict.fromkeys(("UINT_32", "UFIXED_POINT_32"), ("uint32", 12)),
}
_PROFILING_LEVELS = ("off", "basic", "detailed")
_OUTSIDE = "it has a tensor outside its context binary"


class OnnxModel:
    """Making one raises NeedsExecuTorch if the job is more than calls of one context binary."""

    def __init__(self, job: Job, settings: Settings) -> None:
        _refuse_the_job(job, settings)
        (self._partition,) = read_partitions(job.pte, job.method)
        binary = self._partition.context_binary
        if binary is None:
            raise NeedsExecuTorch("it holds no context binary that ExecuTorch compiled")
        self.binary = bytes(binary)
        self._job = job
        self._mode = settings.performance_mode or PERFORMANCE_MODES[self._partition.performance_mode]
        try:
            self._graph = graph_tensors(self._partition, job.method.name)
        except InputError as error:
            raise ExecutionError(f"on this host, {error.message}", log=error.log) from None
        # A program that dumps its tensors has further outputs, which ExecuTorch tells apart by their names.
        self._results = [tensor for tensor in self._graph.outputs if tensor.name.startswith("output_")]
        arguments = [*self._graph.inputs, *self._results]
        taken = self._partition.as_inputs[: len(self._graph.inputs)]
        returned = {at: number for number, each in enumerate(self._partition.as_outputs) for at in each}
        if len(arguments) != len(self._partition.as_inputs) or not all(taken):
            raise NeedsExecuTorch(_OUTSIDE, "an operand that is no input of the method")
        if missing := [at for at in range(len(job.method.outputs)) if at not in returned]:
            raise NeedsExecuTorch(_OUTSIDE, f"output {missing[0]}")
        self._input_positions = [positions[0] for positions in taken]
        self._output_arguments = [returned[at] for at in range(len(job.method.outputs))]
        self._output_specs = [spec for spec in job.method.outputs if spec]
        for tensor, at in zip(self._graph.inputs, self._input_positions, strict=True):
            _refuse_another_size(tensor, job.method.inputs[at])
        for number, spec in zip(self._output_arguments, self._output_specs, strict=True):
            _refuse_another_size(arguments[number], spec)

    def request(self, path: str) -> dict[str, object]:
        """What the board needs to load the model, once the context binary is at `path` there."""
        return {
            "model": _model(self._job.method.name, *self._graph, path.rpartition("/")[2]),
            "binary": path,
            "inputs": [(tensor.name, _TYPES[tensor.dtype][0], tensor.shape) for tensor in self._graph.inputs],
            "outputs": [tensor.name for tensor in self._results],
            "options": {
                "profiling_level": _PROFILING_LEVELS[self._job.profile_level],
                "htp_performance_mode": self._mode,
            },
        }

    def inputs(self, call: Tensors) -> list[bytes]:
        return [RawTensor.of(call[at]).data for at in self._input_positions]

    def outputs(self, inputs: list[bytes], results: list[bytes]) -> Tensors:
        """The method's outputs. One of them may be an input, or be returned twice."""
        arguments = [*inputs, *results]
        pairs = zip(self._output_arguments, self._output_specs, strict=True)
        return tuple(RawTensor(arguments[number], spec.dtype, spec.shape).tensor() for number, spec in pairs)


def _refuse_the_job(job: Job, settings: Settings) -> None:
    method = job.method
    if job.has_state:
        raise NeedsExecuTorch("it has state")
    if method.operators:
        raise NeedsExecuTorch("it has ops on the CPU", ", ".join(method.operators))
    if method.partitions != 1:
        raise NeedsExecuTorch("it is not one partition", f"it has {method.partitions}")
    if settings.shared_buffer:
        raise NeedsExecuTorch("it is to run with shared buffers")
    if job.debug_buffer_size:
        raise NeedsExecuTorch("it is to fill a debug buffer")
    if any(spec and spec.dynamic for spec in (*method.inputs, *method.outputs)):
        raise NeedsExecuTorch("it has dynamic shapes")


def _refuse_another_size(tensor: GraphTensor, spec: TensorSpec | None) -> None:
    """ExecuTorch hands QNN a tensor's bytes as they are, so only their number has to agree."""
    itemsize = getattr(torch, _TYPES[tensor.dtype][0]).itemsize if tensor.dtype in _TYPES else 0
    if spec is None or itemsize * math.prod(tensor.shape) != spec.nbytes:
        detail = f"{spec} against {tensor.dtype}{list(tensor.shape)}"
        raise NeedsExecuTorch("it disagrees with its context binary on a tensor's size", detail)


def _model(graph_name: str, inputs: list[GraphTensor], outputs: list[GraphTensor], file: str) -> bytes:
    numbers = {"main_context": 1, "embed_mode": 0}
    texts = {"source": "Qnn", "ep_cache_context": file}
    node = _message(
        *((1, tensor.name) for tensor in inputs),
        *((2, tensor.name) for tensor in outputs),
        (3, graph_name),  # the provider finds the graph by the node's name
        (4, "EPContext"),
        *((5, _message((1, name), (3, value), (20, 2))) for name, value in numbers.items()),
        *((5, _message((1, name), (4, value), (20, 3))) for name, value in texts.items()),
        (7, "com.microsoft"),
    )
    graph = _message(
        (1, node),
        (2, graph_name),
        *((11, _value_info(tensor)) for tensor in inputs),
        *((12, _value_info(tensor)) for tensor in outputs),
    )
    opsets = [_message((1, ""), (2, 20)), _message((1, "com.microsoft"), (2, 1))]
    return _message((1, 9), (7, graph), *((8, opset) for opset in opsets))


def _value_info(tensor: GraphTensor) -> bytes:
    shape = _message(*((1, _message((1, size))) for size in tensor.shape))
    return _message((1, tensor.name), (2, _message((1, _message((1, _TYPES[tensor.dtype][1]), (2, shape))))))


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Encode numbered fields as a protobuf message."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
