"""Judging a target's outputs against the float and the fake-quantized references."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from pytest_qnn.accuracy.allowance import Allowance
from pytest_qnn.accuracy.checks import Check, Close, Sqnr
from pytest_qnn.accuracy.difference import Difference, pool, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.floors import Tolerances
from pytest_qnn.accuracy.variation import Variation, variation_of
from pytest_qnn.errors import Blame
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Accuracy

EXACT = Close()
# Fewer values than this can all lie near zero by chance, so a call is judged beside the others, and with a margin.
FEW_VALUES = 16
_MARGIN_DB = 6
_MARGIN_FOR_FEW_DB = 10
# If the fake-quantized module gets this share of the integers wrong, the target has little to be right about.
_MERGED_SHARE = 0.25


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
        def pick(each: Sequence[Tensors]) -> torch.Tensor:
            return pool(each[call][index] for call in calls) if calls[1:] else each[calls[0]][index]

        self.calls = calls
        self.index = index
        self.float = pick(expectation.floats)
        self.quantized = pick(expectation.quantized) if expectation.quantized else None
        self.target = with_masks_restored(pick(outputs), self.float)
        self.few = beside is not None and self.float.numel() < FEW_VALUES
        step = expectation.step(index)
        level = beside.overall if beside and self.few else None
        self.overall: Difference = Difference(self.target, self.float, step, beside=level)
        self.backend = self.overall
        self.quantization = None
        if self.quantized is not None:
            self.backend = Difference(self.target, self.quantized, step, beside=level)
            self.quantization = Difference(self.quantized, self.float, step, beside=level)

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
    expectation: Expectation, outputs: Sequence[Tensors], allowance: Allowance | None = None
) -> list[WrongOutput]:
    """The backend's come first. The outputs' form must be right."""
    found: list[WrongOutput] = []
    for index in range(len(outputs[0])):
        whole = Output(expectation, outputs, index, expectation.given)
        found += _in_the_given_calls(expectation, outputs, whole, allowance)
        for call in range(len(expectation.given), len(outputs)):
            added = Output(expectation, outputs, index, [call], whole)
            found += filter(None, [_in_an_added_call(expectation, added, whole, allowance)])
    return sorted(found, key=lambda wrong: wrong.blame)


def accuracy_of(expectation: Expectation, outputs: Sequence[Tensors]) -> Accuracy:
    indices = [index for index, exact in enumerate(expectation.floats[0]) if exact.is_floating_point()]
    floats = [Output(expectation, outputs, index, expectation.given) for index in indices]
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
    expectation: Expectation, outputs: Sequence[Tensors], whole: Output, allowance: Allowance | None
) -> Iterator[WrongOutput]:
    def each_call(beside: Output | None = None) -> Iterator[Output]:
        return (Output(expectation, outputs, whole.index, [call], beside) for call in whole.calls)

    if not _has_the_default_floor(expectation, whole):
        yield from filter(None, (_in_one_call(expectation, output, allowance) for output in each_call()))
    elif wrong := _below_the_floor(whole, expectation.tolerances, allowance):
        kind = next(name for name in ("quantization", "backend", "overall") if getattr(whole, name) is wrong.difference)
        worst = max(each_call(), key=lambda output: getattr(output, kind).rms_error)
        yield wrong._replace(output=worst, difference=getattr(worst, kind), whole=whole if whole.calls[1:] else None)
    elif wrong := _without_its_offsets(expectation, outputs, whole, allowance):
        worst = max(each_call(), key=lambda output: output.overall.rms_error)
        yield wrong._replace(output=worst, difference=worst.overall)
    elif whole.calls[1:]:
        found = (_below_the_floor(output, expectation.tolerances, allowance, whole) for output in each_call(whole))
        yield from filter(None, found)


def _in_an_added_call(
    expectation: Expectation, output: Output, given: Output, allowance: Allowance | None
) -> WrongOutput | None:
    """Judge a call that the plugin added. Whatever the checks, it must reach the floor or be near the given calls."""
    wrong = _in_one_call(expectation, output, allowance)
    if (wrong and wrong.blame == "backend") or not output.float.is_floating_point():
        return wrong
    margin = _MARGIN_FOR_FEW_DB if output.few else _MARGIN_DB
    floor = expectation.tolerances.output_floor_db - (margin if output.few else 0)
    needed = Sqnr(max(0, math.floor(min(floor, given.overall.sqnr_db - margin))))
    if needed.passes(output.overall) or (allowance and allowance.inexact(output.index)):
        return None
    if output.quantization and not needed.passes(output.quantization) and output.mostly_rounding:
        return WrongOutput(output, "quantization", needed, output.quantization)
    return WrongOutput(output, "quantization" if output.mostly_rounding or wrong else "backend", needed, output.overall)


def _without_its_offsets(
    expectation: Expectation, outputs: Sequence[Tensors], whole: Output, allowance: Allowance | None
) -> WrongOutput | None:
    """Hold what varies in an output to the floor, since an offset raises the SQNR and carries no signal."""

    def variation_in(calls: Sequence[Tensors]) -> Variation:
        return variation_of([(calls[call][whole.index], expectation.floats[call][whole.index]) for call in whole.calls])

    floor = expectation.tolerances.output_floor_db
    on_target = variation_in(outputs)
    if on_target.reaches(floor):
        return None
    if expectation.quantized and variation_in(expectation.quantized).reaches(floor):
        floor = expectation.tolerances.soundness_rule().db
    elif expectation.quantized:
        allowance = None
    if on_target.reaches(floor) or (allowance and allowance.inexact(whole.index)):
        return None
    needed = Sqnr(on_target.needed(floor))
    return WrongOutput(whole, "quantization", needed, whole.overall, whole if whole.calls[1:] else None, on_target.db)


def _has_the_default_floor(expectation: Expectation, output: Output) -> bool:
    return output.float.is_floating_point() and not (expectation.checks or _is_for_a_task(expectation, output))


def _is_for_a_task(expectation: Expectation, output: Output) -> bool:
    return any(task.reads(output.index) for task in expectation.tasks)


def _in_one_call(expectation: Expectation, output: Output, allowance: Allowance | None) -> WrongOutput | None:
    if _has_the_default_floor(expectation, output):
        return _below_the_floor(output, expectation.tolerances, allowance)
    if output.float.is_floating_point():
        return _failing_a_check(output, expectation, allowance)
    return None if _is_for_a_task(expectation, output) else _unequal(output, allowance)


def _unequal(output: Output, allowance: Allowance | None) -> WrongOutput | None:
    if EXACT.passes(output.overall):
        return None
    if allowance and allowance.repeats(output.calls[0], output.index, output.target):  # so no op is at fault
        return None if allowance.inexact(output.index) else WrongOutput(output, "quantization", EXACT, output.overall)
    merged = output.quantization is not None and EXACT.offenders(output.quantization).mean() > _MERGED_SHARE
    if merged or EXACT.passes(output.backend):
        return WrongOutput(output, "quantization", EXACT, output.overall)
    return WrongOutput(output, "backend", EXACT, output.backend)


def _below_the_floor(
    output: Output, tolerances: Tolerances, allowance: Allowance | None, whole: Output | None = None
) -> WrongOutput | None:
    """With `whole`, which has passed, the output is one call of several, and fails only if it is plainly wrong."""
    quantization = output.quantization
    typical = (whole or output).quantization
    own = tolerances.of_one_op() if allowance else tolerances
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
    if not (allowance and allowance.explains(output.index, output.backend)):
        return lost if lost and output.mostly_rounding else WrongOutput(output, "backend", backend, output.backend)
    if lost or allowance.inexact(output.index) or adds_up.passes(output.overall):
        return lost
    return WrongOutput(output, "quantization", adds_up, output.overall)


def _is_as_near(target: Difference, quantized: Difference) -> bool:
    """A target that is as near to float as the fake-quantized module is not at fault."""
    return target.rms_error <= quantized.rms_error and target.max_error <= 1.5 * quantized.max_error


def _failing_a_check(output: Output, expectation: Expectation, allowance: Allowance | None) -> WrongOutput | None:
    quantization = output.quantization
    for check in expectation.checks:
        if not check.passes(output.against(check)):
            lost_earlier = quantization and check.against == "float" and not check.passes(quantization)
            explained = allowance and allowance.explains(output.index, output.backend)
            rounding = explained or (lost_earlier and output.mostly_rounding)
            return WrongOutput(output, "quantization" if rounding else "backend", check, output.against(check))
    sees_float = _is_for_a_task(expectation, output) or any(check.against == "float" for check in expectation.checks)
    sound = expectation.tolerances.quantization_rule()
    if quantization and not (sees_float or sound.passes(quantization)):
        return WrongOutput(output, "quantization", sound, quantization)
    return None
