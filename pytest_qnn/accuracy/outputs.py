"""Judging a target's outputs against the float and the fake-quantized references, and against its ops' errors."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pytest_qnn.accuracy.checks import Check, Close, Sqnr
from pytest_qnn.accuracy.difference import Difference, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.floors import MAX_GAIN_ERROR, Tolerances
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.slices import variation_of
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import Blame
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import evaluate, state_of
from pytest_qnn.graph.storage import NodeValues, TensorFile, column, lazy_map, paired, picked
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Accuracy

EXACT = Close()
# Fewer values than this can all lie near zero by chance, so a call is judged beside the others, and with a margin.
FEW_VALUES = 16
_MARGIN_DB = 6
_MARGIN_FOR_FEW_DB = 10
# If the fake-quantized module gets this share of the integers wrong, the target has little to be right about.
_MERGED_SHARE = 0.25
# The real program fuses more than the one that was read, so its rounding is another draw of the same noise.
_BUDGET_MARGIN = 2.0
_BUDGET_MARGIN_IF_INEXACT = 1.25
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
        margin = _BUDGET_MARGIN_IF_INEXACT if self.inexact(index) else _BUDGET_MARGIN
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


class Output:
    """One output beside its references, over one call or several together."""

    def __init__(
        self,
        expectation: Expectation,
        outputs: Sequence[Tensors],
        index: int,
        calls: Sequence[int],
        beside: Output | None = None,
    ) -> None:
        def picks(each: Sequence[Tensors]) -> Sequence[torch.Tensor]:
            return picked(column(each, index), calls)

        self.calls = calls
        self.index = index
        self.floats = picks(expectation.floats)
        self.quantized = picks(expectation.quantized) if expectation.quantized else None
        self.targets = lazy_map(with_masks_restored, picks(outputs), self.floats)
        first = self.floats[0]
        self.is_float = first.is_floating_point()
        self.few = beside is not None and first.numel() < FEW_VALUES
        self._step = expectation.step(index)
        self._level = beside.overall if beside and self.few else None

    @functools.cached_property
    def overall(self) -> Difference:
        """The target against float."""
        return self._difference(self.targets, self.floats)

    @functools.cached_property
    def backend(self) -> Difference:
        """The target against the fake-quantized module, or against float if there is none."""
        return self._difference(self.targets, self.quantized) if self.quantized else self.overall

    @functools.cached_property
    def quantization(self) -> Difference | None:
        """The fake-quantized module against float."""
        return self._difference(self.quantized, self.floats) if self.quantized else None

    def _difference(self, got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> Difference:
        return Difference.pooled(paired(got, want), self._step, beside=self._level)

    def against(self, check: Check) -> Difference:
        return self.overall if check.against == "float" else self.backend

    @property
    def mostly_rounding(self) -> bool:
        """Whether the fake-quantized module is at least half as far from float as the target is."""
        return self.quantization is not None and 2 * self.quantization.rms_error >= self.overall.rms_error


class WrongOutput(NamedTuple):
    output: Output
    blame: Blame
    check: Check
    difference: Difference
    whole: Output | None = None  # if it fails over all calls, and `output` is only the worst
    variation_db: float | None = None  # if it fails only once its offsets are taken away


def wrong_outputs(
    expectation: Expectation, outputs: Sequence[Tensors], budget: ErrorBudget | None = None
) -> list[WrongOutput]:
    """Return the outputs that fail, with the backend's first. Their count, shapes and types must be right."""
    found: list[WrongOutput] = []
    for index in range(len(outputs[0])):
        whole = Output(expectation, outputs, index, expectation.user_calls)
        found += _in_the_given_calls(expectation, outputs, whole, budget)
        for call in range(len(expectation.user_calls), len(outputs)):
            added = Output(expectation, outputs, index, [call], whole)
            found += filter(None, [_in_an_added_call(expectation, added, whole, budget)])
    return sorted(found, key=lambda wrong: wrong.blame)


def accuracy_of(expectation: Expectation, outputs: Sequence[Tensors]) -> Accuracy:
    indices = [index for index, exact in enumerate(expectation.floats[0]) if exact.is_floating_point()]
    floats = [Output(expectation, outputs, index, expectation.user_calls) for index in indices]
    quantized = [(output.backend, output.quantization) for output in floats if output.quantization]
    steps = [backend.steps for backend, _ in quantized if backend.steps is not None]

    def largest(values: list[float]) -> float | None:
        return max(values) if values and math.isfinite(max(values)) else None

    return Accuracy(
        sqnr_db=min((output.overall.sqnr_db for output in floats), default=None),
        backend_sqnr_db=min((backend.sqnr_db for backend, _ in quantized), default=None),
        quantization_sqnr_db=min((quantization.sqnr_db for _, quantization in quantized), default=None),
        max_error=largest([output.overall.max_error for output in floats]),
        max_steps=largest(steps),
    )


def _in_the_given_calls(
    expectation: Expectation, outputs: Sequence[Tensors], whole: Output, budget: ErrorBudget | None
) -> Iterator[WrongOutput]:
    def each_call(beside: Output | None = None) -> Iterator[Output]:
        return (Output(expectation, outputs, whole.index, [call], beside) for call in whole.calls)

    if not _has_the_default_floor(expectation, whole):
        yield from filter(None, (_in_one_call(expectation, output, budget) for output in each_call()))
    elif wrong := _below_the_floor(whole, expectation.tolerances, budget):
        kind = next(name for name in ("quantization", "backend", "overall") if getattr(whole, name) is wrong.difference)
        worst = max(each_call(), key=lambda output: getattr(output, kind).rms_error)
        yield wrong._replace(
            output=worst, difference=getattr(worst, kind), whole=whole if len(whole.calls) > 1 else None
        )
    elif wrong := _without_its_offsets(expectation, whole, budget):
        worst = max(each_call(), key=lambda output: output.overall.rms_error)
        yield wrong._replace(output=worst, difference=worst.overall)
    elif len(whole.calls) > 1:
        found = (_below_the_floor(output, expectation.tolerances, budget, whole) for output in each_call(whole))
        yield from filter(None, found)


def _in_an_added_call(
    expectation: Expectation, output: Output, given: Output, budget: ErrorBudget | None
) -> WrongOutput | None:
    """Judge a call that the plugin added. Whatever the checks, it must reach the floor or be near the given calls."""
    wrong = _in_one_call(expectation, output, budget)
    if (wrong and wrong.blame == "backend") or not output.is_float:
        return wrong
    margin = _MARGIN_FOR_FEW_DB if output.few else _MARGIN_DB
    floor = expectation.tolerances.output_floor_db - (margin if output.few else 0)
    needed = Sqnr(max(0, math.floor(min(floor, given.overall.sqnr_db - margin))))
    if needed.passes(output.overall) or (budget and budget.inexact(output.index)):
        return None
    if output.quantization and not needed.passes(output.quantization) and output.mostly_rounding:
        return WrongOutput(output, "quantization", needed, output.quantization)
    return WrongOutput(output, "quantization" if output.mostly_rounding or wrong else "backend", needed, output.overall)


def _without_its_offsets(expectation: Expectation, whole: Output, budget: ErrorBudget | None) -> WrongOutput | None:
    """Hold what varies in an output to the floor, since an offset raises the SQNR and carries no signal."""
    floor = expectation.tolerances.output_floor_db
    on_target = variation_of(paired(whole.targets, whole.floats))
    if on_target.reaches(floor):
        return None
    if whole.quantized and variation_of(paired(whole.quantized, whole.floats)).reaches(floor):
        floor = expectation.tolerances.soundness_rule().db
    elif expectation.quantized:
        budget = None
    if on_target.reaches(floor) or (budget and budget.inexact(whole.index)):
        return None
    needed = Sqnr(on_target.needed(floor))
    return WrongOutput(
        whole, "quantization", needed, whole.overall, whole if len(whole.calls) > 1 else None, on_target.db
    )


def _has_the_default_floor(expectation: Expectation, output: Output) -> bool:
    return output.is_float and not (expectation.checks or _is_for_a_task(expectation, output))


def _is_for_a_task(expectation: Expectation, output: Output) -> bool:
    """A task on a decoder's logits covers its cache too, from which the later logits are computed."""
    return any(task.reads(0 if expectation.cache_inputs else output.index) for task in expectation.tasks)


def _in_one_call(expectation: Expectation, output: Output, budget: ErrorBudget | None) -> WrongOutput | None:
    if _has_the_default_floor(expectation, output):
        return _below_the_floor(output, expectation.tolerances, budget)
    if output.is_float:
        return _failing_a_check(output, expectation, budget)
    return None if _is_for_a_task(expectation, output) else _unequal(output, budget)


def _unequal(output: Output, budget: ErrorBudget | None) -> WrongOutput | None:
    if EXACT.passes(output.overall):
        return None
    if budget and budget.repeats(output.calls[0], output.index, output.targets[0]):  # so no op is at fault
        return None if budget.inexact(output.index) else WrongOutput(output, "quantization", EXACT, output.overall)
    merged = output.quantization is not None and EXACT.offenders(output.quantization).mean() > _MERGED_SHARE
    if merged or EXACT.passes(output.backend):
        return WrongOutput(output, "quantization", EXACT, output.overall)
    return WrongOutput(output, "backend", EXACT, output.backend)


def _below_the_floor(
    output: Output, tolerances: Tolerances, budget: ErrorBudget | None, whole: Output | None = None
) -> WrongOutput | None:
    """Judge a float output by the default floors.

    With `whole`, which has passed, the output is one call of several, and fails only if it is plainly wrong.
    """
    quantization = output.quantization
    typical = (whole or output).quantization
    own = tolerances.of_one_op() if budget else tolerances
    backend = own.backend_rule(typical.sqnr_db) if typical else own.float_rule()
    margin = _MARGIN_DB if whole else 0
    if output.few:
        margin = _MARGIN_FOR_FEW_DB
        backend = dataclasses.replace(backend, db=backend.db - margin)
    sound = Sqnr(max(0, tolerances.quantization_rule().db - margin))
    adds_up = Sqnr(max(0, tolerances.soundness_rule().db - margin))

    if quantization and backend.passes(output.overall) and sound.passes(output.overall):
        return None  # the target is right, even if it did not take the fake-quantized module's detour
    lost = None
    if quantization and not sound.passes(quantization):
        lost = WrongOutput(output, "quantization", sound, quantization)
    if backend.passes(output.backend) or (quantization and _is_as_near(output.overall, quantization)):
        return lost
    if not (budget and budget.explains(output.index, output.backend)):
        return lost if lost and output.mostly_rounding else WrongOutput(output, "backend", backend, output.backend)
    if lost or budget.inexact(output.index) or adds_up.passes(output.overall):
        return lost
    return WrongOutput(output, "quantization", adds_up, output.overall)


def _is_as_near(target: Difference, quantized: Difference) -> bool:
    """Whether the target is as near to float as the fake-quantized module is, and so is not at fault."""
    return target.rms_error <= quantized.rms_error and target.max_error <= 1.5 * quantized.max_error


def _failing_a_check(output: Output, expectation: Expectation, budget: ErrorBudget | None) -> WrongOutput | None:
    quantization = output.quantization
    for check in expectation.checks:
        if not check.passes(output.against(check)):
            lost_earlier = quantization and check.against == "float" and not check.passes(quantization)
            explained = budget and budget.explains(output.index, output.backend)
            rounding = explained or (lost_earlier and output.mostly_rounding)
            return WrongOutput(output, "quantization" if rounding else "backend", check, output.against(check))
    sees_float = _is_for_a_task(expectation, output) or any(check.against == "float" for check in expectation.checks)
    sound = expectation.tolerances.quantization_rule()
    if quantization and not (sees_float or sound.passes(quantization)):
        return WrongOutput(output, "quantization", sound, quantization)
    return None
