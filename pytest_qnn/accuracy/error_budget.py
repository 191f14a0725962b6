"""How much of an output's error the measured errors of its ops explain."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.difference import Difference, with_masks_restored
from pytest_qnn.accuracy.floors import MAX_GAIN_ERROR
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import evaluate, state_of
from pytest_qnn.graph.storage import NodeValues, TensorFile, picked
from pytest_qnn.graph.tensors import Tensors

# The real program fuses more than the one that was read, so its rounding is another draw of the same noise.
_MARGIN = 2.0
_MARGIN_IF_INEXACT = 1.25
_DRAWS = 8
_ENOUGH_FOR_ONE_DRAW = 256  # values


class ErrorBudget:
    """The error that each output may have. Each op of the segments was checked, so their outputs show what adds up."""

    def __init__(
        self, trace: Trace, report: OpReport, references: Sequence[Tensors], excused: Collection[Node]
    ) -> None:
        """`excused` holds the ops in `allow_inexact` that are wrong."""
        self._trace = trace
        self._report = report
        self._references = picked(references, report.calls)
        graph = trace.captured.graph
        tainted = queries.descendants(excused)
        self._inexact = [node in tainted or bool(excused and state_of(graph)) for node in queries.outputs(graph)]

    def inexact(self, index: int) -> bool:
        """Whether this output is computed from an excused op, directly or through state."""
        return self._inexact[index]

    def explains(self, index: int, error: Difference) -> bool:
        """Whether the ops' errors account for this one.

        For a few values, one draw of the noise says little. The same errors with random signs give more.
        """
        if self._covers(index, [self._report.outputs], error):
            return True
        few = error.size < _ENOUGH_FOR_ONE_DRAW and not self.inexact(index)
        return few and self._covers(index, [self._report.outputs, *self._draws], error)

    def repeats(self, call: int, index: int, output: torch.Tensor) -> bool:
        """Whether the program whose ops were checked gave this very output."""
        report = self._report
        return call in report.calls and torch.equal(report.outputs[report.calls.index(call)][index], output)

    def _covers(self, index: int, draws: Sequence[Sequence[Tensors]], found: Difference) -> bool:
        """Whether the draws' errors reach this one's RMS, its largest value, and the RMS of its changed scale."""
        pairs = (pair for draw in draws for pair in zip(draw, self._references, strict=True))
        errors = [Difference(with_masks_restored(got[index], want[index]), want[index]) for got, want in pairs]
        errors = [error for error in errors if math.isfinite(error.max_error)]
        margin = _MARGIN_IF_INEXACT if self.inexact(index) else _MARGIN
        rms = margin * max((error.rms_error for error in errors), default=0)
        spike = margin**2 * max((error.max_error for error in errors), default=0)
        scaling = margin * max((abs(error.gain - 1) * error.rms for error in errors), default=0)
        by_chance = 2 * rms / math.sqrt(found.size)
        quiet = found.rms_error <= rms and found.max_error <= spike
        return quiet and abs(found.gain - 1) * found.rms <= max(MAX_GAIN_ERROR * found.rms, scaling, by_chance)

    @functools.cached_property
    def _draws(self) -> list[list[Tensors]]:
        """The outputs of the fake-quantized module, with each op's measured error added under random signs."""
        references = self._report.references
        generator = torch.Generator().manual_seed(0)
        file = TensorFile()
        errors = [NodeValues(file) for _ in references.calls]
        for node in references.read:
            if references.results[0][node].is_floating_point():
                for results, want, its in zip(references.results, references.plain(node), errors, strict=True):
                    its[node] = _error(results[node], want)
        read_as = {twin: node for node in errors[0] for twin in queries.twins(node)}
        final = self._trace.graph.graph.output_node()

        def draw() -> list[Tensors]:
            seeds = {key: int(torch.randint(2**31, (), generator=generator)) for key in errors[0]}

            def disturb(position: int, node: Node, value: Any) -> Any:
                if node not in read_as:
                    return value
                signs = torch.Generator().manual_seed(seeds[read_as[node]] + position)  # the same for each twin
                return value + errors[position][read_as[node]] * torch.randn(value.shape, generator=signs).sign()

            return [tuple(values[final]) for values in evaluate(self._trace.graph, references.calls, disturb, {final})]

        return [draw() for _ in range(_DRAWS)]


def _error(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (with_masks_restored(got, want) - want).nan_to_num(0, 0, 0)
