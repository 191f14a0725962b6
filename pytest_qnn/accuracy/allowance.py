"""How much of an output's error the measured errors of its ops explain."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.defaults import Explained
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.taps import twins
from pytest_qnn.accuracy.trace import Trace, evaluate
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import state_of
from pytest_qnn.graph.tensors import Tensors

# The real program fuses more than the one that was read, so its rounding is another draw of the same noise.
_MARGIN, _MARGIN_IF_INEXACT = 2.0, 1.25
_DRAWS = 8


class Allowance:
    """The program that was read shows what its ops' errors add up to, since each was checked."""

    def __init__(
        self, trace: Trace, report: OpReport, references: Sequence[Tensors], excused: Collection[Node]
    ) -> None:
        """`excused` holds the ops in `allow_inexact` that are wrong."""
        self._trace, self._report, self._excused = trace, report, set(excused)
        self._references = [references[call] for call in report.calls]

    def inexact(self, index: int) -> bool:
        """Whether this output is computed from an excused op, directly or through state."""
        graph = self._trace.captured.graph
        return bool(self._excused) and bool(
            state_of(graph) or self._excused & {*queries.ancestors(queries.outputs(graph)[index])}
        )

    def measured(self, index: int) -> Explained:
        return self._limits(index, [self._report.outputs])

    def redrawn(self, index: int) -> Explained:
        """For a few values, one draw of the noise says little. The same errors with random signs give more."""
        return self._limits(index, [self._report.outputs, *([] if self.inexact(index) else self._draws)])

    def repeats(self, call: int, index: int, output: torch.Tensor) -> bool:
        """Whether the program whose ops were checked gave this very output."""
        report = self._report
        return call in report.calls and torch.equal(report.outputs[report.calls.index(call)][index], output)

    def _limits(self, index: int, draws: Sequence[Sequence[Tensors]]) -> Explained:
        pairs = [pair for draw in draws for pair in zip(draw, self._references, strict=True)]
        errors = [Difference(got[index], want[index]) for got, want in pairs]
        errors = [error for error in errors if math.isfinite(error.max_error)]
        margin = _MARGIN_IF_INEXACT if self.inexact(index) else _MARGIN
        return Explained(
            rms=margin * max((error.rms_error for error in errors), default=0),
            spike=margin**2 * max((error.max_error for error in errors), default=0),
            scaling=margin * max((abs(error.gain - 1) * error.rms for error in errors), default=0),
        )

    @functools.cached_property
    def _draws(self) -> list[list[Tensors]]:
        redo, graph, generator = self._report.redo, self._trace.graph, torch.Generator().manual_seed(0)
        calls, final = [self._trace.captured.calls[call] for call in self._report.calls], graph.graph.output_node()
        errors = [
            {node: (x - redone[node]).nan_to_num(0, 0, 0) for node, x in readings.items() if x.is_floating_point()}
            for readings, redone in zip(redo.readings, redo.plain, strict=True)
        ]
        read_as = {twin: node for node in errors[0] for twin in twins(node)}

        def draw() -> list[Tensors]:
            signed = [
                {node: x * torch.randn(x.shape, generator=generator).sign() for node, x in each.items()}
                for each in errors
            ]

            def disturb(position: int, node: Node, value: Any) -> Any:
                return value + signed[position][read_as[node]] if node in read_as else value

            return [tuple(values[final]) for values in evaluate(graph, calls, disturb, {final})]

        return [draw() for _ in range(_DRAWS)]
