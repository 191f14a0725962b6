"""An input that has an effect in float must have that effect on the target."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from pytest_qnn.accuracy.difference import Difference, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.loss_source import origin_of_lost_input
from pytest_qnn.accuracy.trace import Cause, Trace
from pytest_qnn.graph.interpreter import run_graph
from pytest_qnn.graph.tensors import Tensors

# A smaller effect is next to none: this share of the output's size, and this many steps.
_CLEAR_SHARE = 0.01
_CLEAR_STEPS = 2
# An effect this many times the output's whole error cannot have been lost, so it needs no run.
_PLAINLY_KEPT = 3
_LOST_DB = 3
_KEPT_WITHIN = 0.5
_CALLS_SEARCHED = 8


class Probe(NamedTuple):
    """The trace's call with one input changed, after the calls that lead to its state."""

    position: int
    calls: Sequence[Tensors]
    floats: Tensors  # what the last call gives in float


def probes_for(expectation: Expectation, outputs: Sequence[Tensors]) -> list[Probe]:
    """Return a probe for each input that may have been lost, and one for the strongest input to compare them with."""
    trace = expectation.trace
    if trace is None or trace.call not in expectation.real_calls:
        return []
    exact = tuple(trace.floats[trace.captured.graph.graph.output_node()])
    errors = _sizes(outputs[trace.call], expectation.floats[trace.call])
    # An input can be lost only in an output whose error is of the size of a clear effect.
    limits = {i: _PLAINLY_KEPT * error for i, error in errors.items() if _PLAINLY_KEPT * error > _clear(expectation, i)}
    probes = list(_probes(trace, expectation)) if limits else []
    effects = [_sizes(probe.floats, exact) for probe in probes]
    doubted = [
        at for at, each in enumerate(effects) if any(_clear(expectation, i) < each[i] < limits[i] for i in limits)
    ]
    strongest = max(range(len(probes)), key=lambda at: sum(effects[at].values()), default=0)
    return [probes[at] for at in sorted({*doubted, strongest})] if doubted else []


def lost_inputs(
    expectation: Expectation,
    outputs: Sequence[Tensors],
    probes: Sequence[tuple[Probe, Tensors]],
    skipped: Collection[int],
) -> Iterator[Cause]:
    """Yield each input whose effect the target has lost. The outputs in `skipped` are computed from a wrong op."""
    trace = expectation.trace
    if not (trace and probes):
        return
    exact = tuple(trace.floats[trace.captured.graph.graph.output_node()])
    # Weights of two bits leave an error as large as the effect, without losing anything in particular.
    floor = min(_LOST_DB, max(0.5, expectation.tolerances.quantization_rule().db - 3))
    for index, error in _sizes(outputs[trace.call], expectation.floats[trace.call]).items():
        effects = {
            probe.position: Difference(got[index] - outputs[trace.call][index], probe.floats[index] - exact[index])
            for probe, got in probes
        }
        noise = max((effect.rms_error for effect in effects.values() if effect.sqnr_db >= floor), default=0)
        least = max(2 * noise, _clear(expectation, index))
        for position, effect in effects.items():
            lost = effect.sqnr_db < floor and min(effect.rms, effect.rms_error, _PLAINLY_KEPT * error) > least
            if lost and index not in skipped and not _shows_through_the_noise(effect):
                name = "the cache" if position in expectation.cache_inputs else trace.captured.signature.names[position]
                reason = (
                    f"the effect of {name} is lost: changing it moves output {index} by {effect.rms:.3g} in float, "
                    f"and on the target that change reaches {effect.sqnr_db:.1f} dB, scaled by {effect.gain:.2f}"
                )
                yield Cause(origin_of_lost_input(trace, position), "quantization", reason)


def _shows_through_the_noise(effect: Difference) -> bool:
    """Whether by least squares at least half of the effect is there, beyond chance, although the noise is as large."""
    by_chance = 3 * effect.rms_error / effect.rms / math.sqrt(effect.size)
    return abs(effect.gain - 1) + by_chance <= _KEPT_WITHIN


def _probes(trace: Trace, expectation: Expectation) -> Iterator[Probe]:
    *before, call = trace.calls
    others = list(trace.captured.calls[: min(_CALLS_SEARCHED, len(expectation.real_calls))])
    cache = expectation.cache_inputs  # it counts as one input
    for group in filter(None, [*([at] for at in range(len(call)) if at not in cache), cache]):
        changed = {at: _other_than(call[at], [each[at] for each in others]) for at in group}
        if any(changed[at] is not call[at] for at in group):
            calls = [*before, tuple(changed.get(at, x) for at, x in enumerate(call))]
            with contextlib.suppress(RuntimeError, IndexError):  # a changed input may leave the module's domain
                floats = run_graph(trace.captured.graph, calls)[-1]
                if all(each.isfinite().all() for each in floats):
                    yield Probe(group[0], calls, floats)


def _other_than(x: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """The furthest of the other calls' values, or else made-up ones. `x` itself if none differ."""
    real = sorted((each for each in others if each.shape == x.shape), key=lambda each: -Difference(each, x).rms_error)
    synthetic = [x.flatten().flip(0).roll(1).view_as(x), *([x / 2] if x.is_floating_point() else [])]
    return next((other for other in (*real, *synthetic) if not other.equal(x)), x)


def _sizes(got: Tensors, want: Tensors) -> Mapping[int, float]:
    pairs = enumerate(zip(got, want, strict=True))
    return {i: Difference(with_masks_restored(x, y), y).rms_error for i, (x, y) in pairs if y.is_floating_point()}


def _clear(expectation: Expectation, index: int) -> float:
    assert expectation.trace
    exact = expectation.floats[expectation.trace.call][index].nan_to_num(0, 0, 0)
    size = float(torch.linalg.vector_norm(exact, dtype=torch.float64)) / exact.numel() ** 0.5
    return max(_CLEAR_SHARE * size, _CLEAR_STEPS * (expectation.step(index) or 0))
