"""One module on its way through `export_and_verify`: the steps before lowering, which a diagnosis repeats."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.socs import Soc
from pytest_qnn.tensors import Tensors
from pytest_qnn.toolchain import quantize, shortcuts
from pytest_qnn.toolchain.capture import capture
from pytest_qnn.toolchain.inputs import Signature
from pytest_qnn.toolchain.lower import Source


@dataclass(frozen=True)
class Request:
    module: Any
    signature: Signature
    dims: tuple[Any, ...] | None
    calls: list[Tensors]
    calibration: Iterable[Any] | None
    lowering_options: Mapping[str, Any]
    soc: Soc
    speedups: bool

    @property
    def can_calibrate_again(self) -> bool:
        return not isinstance(self.calibration, Iterator)

    def capture(self) -> tuple[GraphModule, list[torch.Tensor]]:
        return capture(self.module, self.signature, self.dims, speedups=self.speedups)

    def quantize(self, graph: GraphModule, scheme: quantize.Scheme) -> GraphModule:
        if self.calibration is None:
            batches: Iterable[Tensors] = [self.signature.finite(call, "the calibration data") for call in self.calls]
        else:
            batches = self.signature.calibration(self.calibration, same_shapes=self.dims is None)
        quick = self.speedups and shortcuts.available() and scheme.quantizer is None
        with shortcuts.quick_quantization(graph.graph) if quick else contextlib.nullcontext():
            converted = quantize.convert(quantize.prepare(graph, self.soc, scheme), batches)
        for part in converted.modules():
            if isinstance(part, GraphModule):
                part.recompile()
        return converted

    def source(self, graph: GraphModule) -> Source:
        dynamic = {"dynamic_shapes": self.dims} if self.dims else {}
        return Source(graph, self.signature.example, {**self.lowering_options, **dynamic})
