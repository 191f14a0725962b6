"""What a graph or a program was made of, which the stages that are called one by one hand on to each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.pipeline.masks import masks_of
from pytest_qnn.pipeline.task import Task
from pytest_qnn.records import Program
from pytest_qnn.toolchain.quantize import Quantized

_ORIGIN = "qnn_origin_of_graph"


@dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """The Task so far, with the module that it has led to. It stays in this process: a pickle has None in its place."""

    task: Task
    module: Any
    quantized: Quantized | None = None  # None: the plugin has not captured the module

    @classmethod
    def of_a_whole_test(cls, task: Task, quantized: Quantized) -> Origin:
        """The origin of the program that `export_and_verify` makes."""
        quantized = dataclasses.replace(quantized, captured=dataclasses.replace(quantized.captured, eager=()))
        if quantized.calibration and quantized.config.calibration is None:
            # To a later `verify`, which has calls of its own, this test's calls are the calibration data.
            calls = quantized.captured.calls
            calls = calls if isinstance(calls, DiskBackedCalls) else DiskBackedCalls(calls)
            quantized = dataclasses.replace(
                quantized,
                config=dataclasses.replace(quantized.config, calibration=calls),
                calibration=dataclasses.replace(quantized.calibration, source="calibration"),
            )
        return cls(dataclasses.replace(task, config=quantized.config, exported=None), quantized.graph, quantized)

    @classmethod
    def of_graph(cls, module: object) -> Origin | None:
        """The origin of what `prepare` or `quantize` returned, or of a copy of that. None for any other module."""
        origin = module.meta.get(_ORIGIN) if isinstance(module, GraphModule) else None
        if origin is None:
            return None
        return cls(origin.task, module, dataclasses.replace(origin.quantized, graph=module))

    def in_its_graph(self) -> GraphModule:
        """Return the graph, from which `of_graph` gives this back."""
        graph: GraphModule = self.module
        graph.meta[_ORIGIN] = self
        return graph

    @property
    def masks(self) -> dict[int, str]:
        if self.quantized:
            return masks_of(self.quantized.captured.model, self.quantized.captured)
        return masks_of(self.module)

    def __deepcopy__(self, memo: object) -> Origin:
        """It travels in its graph's meta, which passes copy again and again."""
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def with_origins(program: Program, origins: Mapping[str, Origin]) -> Program:
    """A copy of the program that knows the origin and the masks of each method."""
    program = dataclasses.replace(program, masks={method: origin.masks for method, origin in origins.items()})
    program.origins.update(origins)
    return program
