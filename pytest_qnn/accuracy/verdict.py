"""Judging a target's outputs against the float and the fake-quantized references."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pytest_qnn.accuracy.checks import Check, Close, Sqnr
from pytest_qnn.accuracy.defaults import Tolerances
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.parts import CONSTANT
from pytest_qnn.errors import Blame, InputError
from pytest_qnn.graph.tensors import Tensors, describe
from pytest_qnn.records import Accuracy

EXACT = Close()
PART_SURVIVES = Sqnr(3)
# Fewer values than this can all lie near zero by chance: with twelve healthy one-logit heads at 8a8w, some head
# rounds to zero on 3 inputs of 25, while the output is 37 to 39 dB from float.
_SMALLEST_PART = 4


@dataclass(frozen=True)
class Expectation:
    """What each call should return, and how closely."""

    floats: Sequence[Tensors]
    quantized: Sequence[Tensors] | None
    steps: Sequence[float | None]  # each output's quantization step
    tolerances: Tolerances
    checks: tuple[Check, ...] = ()
    parts: Sequence[Tensors] = ()  # if an output is a concatenation: for each element, the number of its part


class Output:
    """One output of one call, beside its references."""

    def __init__(self, expectation: Expectation, call: int, index: int, target: torch.Tensor) -> None:
        self.call, self.index = call, index
        self.name = f"output {index}" + (f" of call {call}" if len(expectation.floats) > 1 else "")
        self.target = target
        self.float = expectation.floats[call][index]
        self.quantized = expectation.quantized[call][index] if expectation.quantized else None
        step = expectation.steps[index] if expectation.quantized else None
        self.overall = Difference(target, self.float, step)
        self.backend = self.overall if self.quantized is None else Difference(target, self.quantized, step)
        self.quantization = None if self.quantized is None else Difference(self.quantized, self.float, step)

    def against(self, check: Check) -> Difference:
        return self.overall if check.against == "float" else self.backend


class Failure(NamedTuple):
    output: Output
    blame: Blame
    check: Check
    difference: Difference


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


def judge(expectation: Expectation, outputs: Sequence[Tensors]) -> tuple[Accuracy, list[Failure]]:
    """The figures, and the outputs that fail, the backend's first. The outputs' form must be right."""
    compared = list(_pair(expectation, outputs))
    # Like the quantizer's rule, this one holds unless an explicit check looks at float.
    lost = dict(_lost_parts(compared, expectation)) if all(c.against == "quantized" for c in expectation.checks) else {}
    failures = [failure for output in compared if (failure := lost.get(output) or _first_failure(output, expectation))]
    return _summarize(compared), sorted(failures, key=lambda failure: failure.blame)


def refuse_vacuous_checks(expectation: Expectation) -> None:
    """A check that zeros would pass cannot tell a working op from a dead one."""
    if not expectation.checks:
        return
    zeros = [tuple(map(torch.zeros_like, call)) for call in expectation.floats]
    for output in _pair(expectation, zeros):
        if output.float.is_floating_point() and output.overall.peak > 0:  # noqa: SIM102
            if all(check.passes(output.against(check)) for check in expectation.checks):
                raise InputError(
                    f"check={', '.join(map(repr, expectation.checks))} is so loose that zeros would pass for "
                    f"{output.name}, whose largest value is {output.overall.peak:.3g}. Tighten it, or use the default."
                )


def _pair(expectation: Expectation, outputs: Sequence[Tensors]) -> Iterator[Output]:
    for call, tensors in enumerate(outputs):
        for index, tensor in enumerate(tensors):
            yield Output(expectation, call, index, tensor)


def _first_failure(output: Output, expectation: Expectation) -> Failure | None:
    scale, quantization = expectation.tolerances, output.quantization
    backend: Check
    sound: Check
    if not output.float.is_floating_point():
        backend = sound = EXACT
    elif expectation.checks:
        return _explicit_failure(output, expectation)
    else:
        backend = scale.backend_rule(quantization.sqnr_db) if quantization else scale.float_rule()
        sound = scale.quantization_rule()
    if quantization and backend.passes(output.overall) and sound.passes(output.overall):
        return None  # the target is right, even if it did not take the fake-quantized module's detour
    if not backend.passes(output.backend):
        return Failure(output, "backend", backend, output.backend)
    if quantization and not sound.passes(quantization):
        return Failure(output, "quantization", sound, quantization)
    return None


def _lost_parts(compared: list[Output], expectation: Expectation) -> Iterator[tuple[Output, Failure]]:
    """Scores beside pixel coordinates, say, can all round to zero, and the whole keep a fine SQNR.

    A part is judged over all calls together, and shown in the call where it is largest.
    """
    if not (expectation.parts and expectation.quantized):
        return
    for index, labels in enumerate(zip(*expectation.parts, strict=True)):
        outputs = [output for output in compared if output.index == index]
        quantized = [call[index] for call in expectation.quantized]
        if (number := _first_lost(outputs, quantized, labels)) is None:
            continue
        masks = [each == number for each in labels]
        shown = [
            Difference(rounded * inside, output.float * inside)
            for output, rounded, inside in zip(outputs, quantized, masks, strict=True)
        ]
        worst, difference = max(zip(outputs, shown, strict=True), key=lambda pair: pair[1].peak)
        yield worst, Failure(worst, "quantization", PART_SURVIVES, difference)


def _first_lost(outputs: list[Output], quantized: list[torch.Tensor], labels: Tensors) -> int | None:
    """The number of the first part that neither the fake-quantized module nor the target keeps, in one output."""
    pooled = _pool(labels)
    numbers: list[int] = pooled.unique().tolist()
    if len(numbers) == 1:
        return None
    exact, target = _pool(output.float for output in outputs), _pool(output.target for output in outputs)
    candidates = (_pool(quantized), target)
    for number in numbers:
        part = pooled == number
        if number == CONSTANT or part.sum() < _SMALLEST_PART:
            continue
        rounded, run = (Difference(values[part], exact[part]) for values in candidates)
        if rounded.peak and not (PART_SURVIVES.passes(rounded) or PART_SURVIVES.passes(run)):
            return number
    return None


def _pool(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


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
