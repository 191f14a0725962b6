"""The scales of a program's integer inputs and outputs, and converting between their values and floats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from pytest_qnn.errors import LoweringError
from pytest_qnn.graph.tensors import Tensors, dtype_name
from pytest_qnn.toolchain.context_binary import graph_tensors
from pytest_qnn.toolchain.pte import Method, TensorSpec, read_partitions
from pytest_qnn.toolchain.quantized_io import Boundary

QUANTIZED_TYPES = ("uint8", "int8", "uint16", "int16")


class Encoding(NamedTuple):
    """The float that an integer stands for is `(integer - zero_point) * scale`."""

    dtype: str
    scale: float
    zero_point: int

    def quantize(self, x: torch.Tensor) -> torch.Tensor:
        limits = torch.iinfo(dtype := getattr(torch, self.dtype))
        return ((x.double() / self.scale).round() + self.zero_point).clamp(limits.min, limits.max).to(dtype)

    def dequantize(self, x: torch.Tensor) -> torch.Tensor:
        return (x.float() - self.zero_point) * self.scale


class IoEncodings(NamedTuple):
    """Those of a method's quantized inputs and outputs, by position."""

    inputs: Mapping[int, Encoding]
    outputs: Mapping[int, Encoding]

    @classmethod
    def of(cls, pte: bytes, method: Method) -> IoEncodings:
        """Read them from the program, whoever made it. That takes a load, so only if a type can be a quantized one."""
        inputs: dict[int, Encoding] = {}
        outputs: dict[int, Encoding] = {}
        if any(map(_can_be_quantized, (*method.inputs, *method.outputs))):
            for partition in read_partitions(pte, method):
                tensors = graph_tensors(partition, method.name)
                for number, tensor in enumerate((*tensors.inputs, *tensors.outputs)):
                    for found, specs, positions in (
                        (inputs, method.inputs, partition.as_inputs[number]),
                        (outputs, method.outputs, partition.as_outputs[number]),
                    ):
                        for position in positions:
                            if tensor.scale and (spec := specs[position]) and _can_be_quantized(spec):
                                found[position] = Encoding(spec.dtype, tensor.scale, tensor.zero_point)
        return cls(inputs, outputs)

    def check_covers(self, asked: Boundary) -> None:
        for kind, positions, found in zip(("input", "output"), asked, self, strict=True):
            for position in set(positions).difference(found):
                raise LoweringError(
                    f"{kind} {position} cannot cross the boundary as integers, since it is not a quantized tensor of a "
                    "partition on HTP. Name only the other tensors in quantized_io."
                )

    def as_data(self) -> dict[str, list[dict[str, object]]]:
        """For the record of a saved program."""
        return {
            kind: [{"index": position, **each._asdict()} for position, each in sorted(found.items())]
            for kind, found in self._asdict().items()
        }


def quantized(tensors: Tensors, encodings: Mapping[int, Encoding]) -> Tensors:
    """The tensors, with each float that has an encoding turned into its integers."""
    return tuple(
        encodings[at].quantize(x) if at in encodings and x.is_floating_point() else x for at, x in enumerate(tensors)
    )


def dequantized(tensors: Tensors, encodings: Mapping[int, Encoding]) -> Tensors:
    """The tensors, with each one that holds its encoding's integers turned into floats."""
    return tuple(
        encodings[at].dequantize(x) if at in encodings and dtype_name(x) == encodings[at].dtype else x
        for at, x in enumerate(tensors)
    )


def _can_be_quantized(spec: TensorSpec | None) -> bool:
    return spec is not None and spec.dtype in QUANTIZED_TYPES
