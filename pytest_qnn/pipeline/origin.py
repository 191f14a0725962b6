"""What a method of a program was made of, so that `verify` can lower its graph again and check each op."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pytest_qnn.graph.spool import Spool
from pytest_qnn.pipeline.masks import masks_of
from pytest_qnn.pipeline.task import Task
from pytest_qnn.records import Program
from pytest_qnn.toolchain.quantize import Quantized


class Origin:
    """It stays in this process: a copy of a Program shares it, and a pickle has None in its place."""

    def __init__(self, module: Any, inputs: Any, quantized: Quantized | None, arguments: Mapping[str, Any]) -> None:
        """`module` is what was lowered. `arguments` are those of a Task that hold for each later `verify` too."""
        self.module = module
        self.inputs = inputs
        self.quantized = quantized
        self.arguments = arguments

    @classmethod
    def of(cls, task: Task, quantized: Quantized) -> Origin:
        """The origin of the program that `export_and_verify` makes."""
        captured = dataclasses.replace(quantized.captured, eager=())
        quantized = dataclasses.replace(quantized, captured=captured)
        if quantized.calibration and quantized.config.calibration is None:
            # To a later `verify`, which has calls of its own, this test's calls are the calibration data.
            calls = captured.calls if isinstance(captured.calls, Spool) else Spool(captured.calls)
            quantized = dataclasses.replace(
                quantized,
                config=dataclasses.replace(quantized.config, calibration=calls),
                calibration=dataclasses.replace(quantized.calibration, source="calibration"),
            )
        arguments = {
            "compiler_options": task.compiler.options,
            "lowering_options": task.lowering_options,
            "allow_cpu": task.allow_cpu.names,
            "allow_float": task.allow_float.names,
            "allow_inexact": task.allow_inexact.names,
        }
        return cls(quantized.graph, task.signature.example, quantized, arguments)

    @property
    def masks(self) -> dict[int, str]:
        if self.quantized:
            return masks_of(self.quantized.captured.model, self.quantized.captured)
        return masks_of(self.module)

    def __deepcopy__(self, memo: object) -> Origin:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def with_origins(program: Program, origins: Mapping[str, Origin]) -> Program:
    """A copy of the program that knows the origin and the masks of each method."""
    program = dataclasses.replace(program, masks={method: origin.masks for method, origin in origins.items()})
    program.origins.update(origins)
    return program
