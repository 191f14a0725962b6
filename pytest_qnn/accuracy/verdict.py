"""Judging a target's outputs against the float and the fake-quantized references."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from pytest_qnn.accuracy.checks import Check, Close, Sqnr
from pytest_qnn.accuracy.defaults import Explained, Tolerances
from pytest_qnn.accuracy.difference import Difference, pool
from pytest_qnn.accuracy.parts import SURVIVES, first_lost
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.errors import Blame, InputError
from pytest_qnn.graph.tensors import Tensors, describe
from pytest_qnn.records import Accuracy

EXACT = Close()
# Fewer values than this can all lie near zero by chance, so a call is judged beside the others, and with a margin.
_FEW_VALUES = 16
_MARGIN_DB, _MARGIN_FOR_FEW_DB = 6, 10
# If the fake-quantized module gets this share of the integers wrong, the target has little to be right about.
_MERGED_SHARE = 0.25


class Allowance(Protocol):
    """What the measured errors of the ops explain in each output."""

    def inexact(self, index: int) -> bool: ...

    def measured(self, index: int) -> Explained: ...

    def redrawn(self, index: int) -> Explained: ...

    def repeats(self, call: int, index: int, output: torch.Tensor) -> bool: ...


@dataclass(frozen=True)
class Expectation:
    """What each call should return, and how closely."""

    floats: Sequence[Tensors]
    quantized: Sequence[Tensors] | None
    steps: Sequence[float | None]  # each output's quantization step
    tolerances: Tolerances
    checks: tuple[Check, ...] = ()
    parts: Sequence[Tensors] = ()  # if an output is a concatenation: for each element, the number of its part
    tasks: tuple[TaskCheck, ...] = ()

    def only(self, calls: Sequence[int]) -> Expectation:
        def some(each: Sequence[Tensors]) -> Sequence[Tensors]:
            return each and [each[call] for call in calls]

        quantized = self.quantized and some(self.quantized)
        return dataclasses.replace(self, floats=some(self.floats), quantized=quantized, parts=some(self.parts))


class Output:
    """One output beside its references: of one call, or with `call` None, of all calls together."""

    def __init__(
        self,
        expectation: Expectation,
        outputs: Sequence[Tensors],
        index: int,
        call: int | None,
        beside: Output | None = None,
    ) -> None:
        def pick(calls: Sequence[Tensors]) -> torch.Tensor:
            return pool(each[index] for each in calls) if call is None else calls[call][index]

        self.call, self.index, self.pooled = call or 0, index, call is None
        self.name = f"output {index}" + (f" of call {call}" if len(expectation.floats) > 1 else "")
        self.target, self.float = pick(outputs), pick(expectation.floats)
        self.quantized = pick(expectation.quantized) if expectation.quantized else None
        step = expectation.steps[index] if expectation.quantized else None
        self.few = beside is not None and self.float.numel() < _FEW_VALUES
        level = beside.overall if beside and self.few else None
        self.overall: Difference = Difference(self.target, self.float, step, beside=level)
        self.backend, self.quantization = self.overall, None
        if self.quantized is not None:
            self.backend = Difference(self.target, self.quantized, step, beside=level)
            self.quantization = Difference(self.quantized, self.float, step, beside=level)

    def against(self, check: Check) -> Difference:
        return self.overall if check.against == "float" else self.backend


class Failure(NamedTuple):
    output: Output
    blame: Blame
    check: Check
    difference: Difference
    whole: Output | None = None  # if it fails over all calls, and `output` is only the worst
    lost_part: bool = False


def form_error(expectation: Expectation, outputs: Sequence[Tensors]) -> str | None:
    """What is wrong with the outputs' count, shapes or types, if anything."""
    if len(outputs) != len(expectation.floats):
        return f"the target answered {len(outputs)} calls, and {len(expectation.floats)} were made"
    for got, want in zip(outputs, expectation.floats, strict=True):
        if len(got) != len(want):
            return f"the target returned {len(got)} outputs, and the module returns {len(want)}"
        for index, (one, other) in enumerate(zip(got, want, strict=True)):
            if describe(one) != describe(other):
                return f"output {index} is {describe(one)} on the target, and {describe(other)} in PyTorch"
    return None


def judge_outputs(
    expectation: Expectation, outputs: Sequence[Tensors], allowance: Allowance | None = None
) -> tuple[Accuracy, list[Failure]]:
    """The figures, and the outputs that fail, the backend's first. The outputs' form must be right."""
    wholes, failures = [], []
    for index in range(len(outputs[0])):
        whole = Output(expectation, outputs, index, None if len(outputs) > 1 else 0)
        wholes.append(whole)
        found = list(_failures(expectation, outputs, whole, allowance))
        failures += [lost] if (lost := _lost_part(expectation, outputs, index)) else found
    return _summarize(wholes), sorted(failures, key=lambda failure: failure.blame)


def refuse_vacuous_checks(expectation: Expectation) -> None:
    """A check that zeros would pass cannot tell a working op from a dead one."""
    if not expectation.checks:
        return
    zeros = [tuple(map(torch.zeros_like, call)) for call in expectation.floats]
    for output in (Output(expectation, zeros, i, call) for call in range(len(zeros)) for i in range(len(zeros[0]))):
        if output.float.is_floating_point() and output.overall.peak > 0:  # noqa: SIM102
            if all(check.passes(output.against(check)) for check in expectation.checks):
                raise InputError(
                    f"check={', '.join(map(repr, expectation.checks))} is so loose that zeros would pass for "
                    f"{output.name}, whose largest value is {output.overall.peak:.3g}. Tighten it, or use the default."
                )


def _failures(
    expectation: Expectation, outputs: Sequence[Tensors], whole: Output, allowance: Allowance | None
) -> Iterator[Failure]:
    def each_call(beside: Output | None) -> Iterator[Output]:
        numbers = range(len(outputs) if whole.pooled else 0)
        return (Output(expectation, outputs, whole.index, call, beside) for call in numbers)

    def alone() -> Iterable[Output]:
        return each_call(None) if whole.pooled else [whole]

    if not whole.float.is_floating_point():
        yield from filter(None, (_unequal(output, allowance) for output in alone()))
    elif expectation.checks:
        yield from filter(None, (_explicit_failure(output, expectation) for output in alone()))
    elif failure := _default_failure(whole, expectation.tolerances, allowance):
        kind = next(
            name for name in ("quantization", "backend", "overall") if getattr(whole, name) is failure.difference
        )
        worst = max(alone(), key=lambda output: getattr(output, kind).rms_error)
        yield failure._replace(output=worst, difference=getattr(worst, kind), whole=whole if whole.pooled else None)
    else:
        calls = each_call(whole)
        yield from filter(None, (_default_failure(each, expectation.tolerances, allowance, whole) for each in calls))


def _unequal(output: Output, allowance: Allowance | None) -> Failure | None:
    if EXACT.passes(output.overall):
        return None
    if allowance and allowance.repeats(output.call, output.index, output.target):  # so no op is at fault
        return None if allowance.inexact(output.index) else Failure(output, "quantization", EXACT, output.overall)
    merged = output.quantization is not None and EXACT.offenders(output.quantization).mean() > _MERGED_SHARE
    if merged or EXACT.passes(output.backend):
        return Failure(output, "quantization", EXACT, output.overall)
    return Failure(output, "backend", EXACT, output.backend)


def _default_failure(
    output: Output, tolerances: Tolerances, allowance: Allowance | None, whole: Output | None = None
) -> Failure | None:
    """With `whole`, which has passed, the output is one call of several, and fails only if it is plainly wrong."""
    quantization, own = output.quantization, tolerances.of_one_op() if allowance else tolerances
    typical = (whole or output).quantization
    backend = own.backend_rule(typical.sqnr_db) if typical else own.float_rule()
    margin = _MARGIN_FOR_FEW_DB if output.few else _MARGIN_DB if whole else 0
    backend = dataclasses.replace(backend, db=backend.db - margin) if output.few else backend

    def eased(rule: Sqnr) -> Sqnr:
        return Sqnr(max(0, rule.db - margin))

    sound = eased(tolerances.quantization_rule())
    if quantization and backend.passes(output.overall) and sound.passes(output.overall):
        return None  # the target is right, even if it did not take the fake-quantized module's detour
    if not (backend.passes(output.backend) or (quantization and _is_as_near(output.overall, quantization))):
        if not (allowance and _is_explained(output, allowance)):
            return Failure(output, "backend", backend, output.backend)
        adds_up = eased(tolerances.soundness_rule())
        if not (allowance.inexact(output.index) or adds_up.passes(output.overall)) and (
            not quantization or sound.passes(quantization)
        ):
            return Failure(output, "quantization", adds_up, output.overall)
    if quantization and not sound.passes(quantization):
        return Failure(output, "quantization", sound, quantization)
    return None


def _is_as_near(target: Difference, quantized: Difference) -> bool:
    """A target that is as near to float as the fake-quantized module is not at fault."""
    return target.rms_error <= quantized.rms_error and target.max_error <= 1.5 * quantized.max_error


def _is_explained(output: Output, allowance: Allowance) -> bool:
    if allowance.measured(output.index).covers(output.backend):
        return True
    return output.float.numel() < _FEW_VALUES**2 and allowance.redrawn(output.index).covers(output.backend)


def _lost_part(expectation: Expectation, outputs: Sequence[Tensors], index: int) -> Failure | None:
    """A part is judged over all calls together, and shown in the call where it is largest."""
    # Like the quantizer's rule, this one holds unless an explicit check looks at float.
    if not (expectation.parts and expectation.quantized) or any(c.against == "float" for c in expectation.checks):
        return None
    rule = SURVIVES if expectation.checks else expectation.tolerances.part_rule()
    labels, exact, rounded, target = (
        [call[index] for call in calls]
        for calls in (expectation.parts, expectation.floats, expectation.quantized, outputs)
    )
    number = first_lost(
        pool(labels), pool(exact), (pool(rounded), pool(target)), rule, constants=not expectation.checks
    )
    if number is None:
        return None
    shown = [Difference(q * (n == number), x * (n == number)) for n, x, q in zip(labels, exact, rounded, strict=True)]
    call = max(range(len(shown)), key=lambda call: shown[call].peak)
    return Failure(Output(expectation, outputs, index, call), "quantization", rule, shown[call], lost_part=True)


def _explicit_failure(output: Output, expectation: Expectation) -> Failure | None:
    quantization = output.quantization
    for check in expectation.checks:
        if not check.passes(output.against(check)):
            lost_earlier = quantization and check.against == "float" and not check.passes(quantization)
            # Quantization is to blame only if it, and not the backend, accounts for most of the error.
            if quantization and lost_earlier and quantization.sqnr_db < output.backend.sqnr_db:
                return Failure(output, "quantization", check, output.overall)
            return Failure(output, "backend", check, output.against(check))
    if quantization and all(check.against == "quantized" for check in expectation.checks):
        sound = expectation.tolerances.quantization_rule()
        if not sound.passes(quantization):
            return Failure(output, "quantization", sound, quantization)
    return None


def _summarize(compared: list[Output]) -> Accuracy:
    floats = [output for output in compared if output.float.is_floating_point()]
    quantized = [(output.backend, output.quantization) for output in floats if output.quantization]

    def finite(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    return Accuracy(
        sqnr_db=min((output.overall.sqnr_db for output in floats), default=None),
        backend_sqnr_db=min((backend.sqnr_db for backend, _ in quantized), default=None),
        quantization_sqnr_db=min((quantization.sqnr_db for _, quantization in quantized), default=None),
        max_error=finite(max((output.overall.max_error for output in floats), default=None)),
        max_steps=finite(
            max((steps for backend, _ in quantized if (steps := backend.steps) is not None), default=None)
        ),
    )
