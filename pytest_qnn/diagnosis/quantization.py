"""The tensor in which quantization lost the signal, and what would keep it. This needs only the CPU."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.defaults import FP16_OP_DB
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.judging import Inside, Verdict, judge
from pytest_qnn.accuracy.parts import is_join
from pytest_qnn.accuracy.references import expect, step_of
from pytest_qnn.accuracy.trace import Trace, parameters
from pytest_qnn.diagnosis.mixing import suggest
from pytest_qnn.diagnosis.subject import Figures, Finding, Subject
from pytest_qnn.errors import QnnError
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.toolchain import quantize, widths
from pytest_qnn.toolchain.quantize import QuantConfig

_STEP_CHANGE_DB = 10
_LADDER = ("8a8w", "16a8w", "16a16w")


def find(subject: Subject, trace: Trace, deadline: float) -> Finding:
    verdict = subject.verdict
    if verdict.expectation.quantized is None:
        return _at_fp16(verdict)
    so_far = trace.quantization_db
    varying = queries.input_dependent(trace.graph)
    # What each activation loses as it is quantized, whatever it had lost before.
    losses = {
        node: Difference(trace.values[node], _unrounded(trace, node)).sqnr_db
        for node in trace.graph.graph.nodes
        if node in varying and queries.is_dequantize(node) and queries.is_quantize(node.all_input_nodes[0])
    }
    figures: Figures = {tap: (so_far[tap], losses.get(tap.node)) for tap in trace.taps}
    advice = _remedy(subject, trace, deadline)
    if verdict.cause:
        return Finding(verdict.cause.op, verdict.cause.reason, figures, advice)
    if verdict.failure and verdict.failure.lost_part and (join := _swamping_join(trace, verdict.failure.check)):
        return Finding(*join, figures, advice)
    worst, reached = min(losses.values(), default=200), min(so_far.values())
    typical = sorted(losses.values())[len(losses) // 2] if losses else 200
    floor = subject.verdict.expectation.tolerances.quantization_rule().db
    if worst < min(reached + _STEP_CHANGE_DB, max(floor, typical - _STEP_CHANGE_DB)):
        lossy = next(node for node, db in losses.items() if db <= worst + 3)
        return Finding(*_explain_tensor(trace, lossy, losses[lossy]), figures, advice)
    # No activation explains it, so look for an op that is much noisier than all before it.
    best_before, weights = typical, widths.weight_bits(trace.graph)
    for tap in trace.taps:
        if so_far[tap] < min(best_before - _STEP_CHANGE_DB, max(floor, reached + _STEP_CHANGE_DB)):
            bits = next(filter(None, map(weights.get, tap.parts)), None)
            # A few outliers can keep a tensor's SQNR high while all its other values fall within one step.
            order = list(trace.values)
            upstream = [node for node in losses if order.index(node) < order.index(tap.node)]
            if not bits and (coarse := next((node for node in upstream if _bulk_db(trace, node) < floor), None)):
                return Finding(*_explain_tensor(trace, coarse, _bulk_db(trace, coarse)), figures, advice)
            cause = f"its {bits}-bit weights are too coarse" if bits else "it magnifies the rounding of its inputs"
            return Finding(tap.op, f"{cause}: the signal falls to {so_far[tap]:.1f} dB here", figures, advice)
        best_before = min(best_before, so_far[tap])
    return Finding(None, "no single op; no tensor loses much by itself, and the rounding adds up", figures, advice)


def _at_fp16(verdict: Verdict) -> Finding:
    own = {each.group.tap: each.sqnr_db for each in verdict.report.results} if verdict.report else {}
    figures: Figures = {tap: (db, own.get(tap)) for tap, db in verdict.so_far.items()}
    if verdict.cause:
        return Finding(verdict.cause.op, verdict.cause.reason, figures)
    steps = zip(verdict.so_far, itertools.pairwise([FP16_OP_DB + 20, *verdict.so_far.values()]), strict=True)
    for tap, (before, after) in steps:
        if after < min(FP16_OP_DB, before - 2 * _STEP_CHANGE_DB):
            return Finding(
                tap.op, f"it magnifies the fp16 rounding of its inputs: the SQNR falls to {after:.1f} dB", figures
            )
    return Finding(None, "no single op; each op is within rounding on its own inputs, and the errors add up", figures)


def _swamping_join(trace: Trace, rule: Check) -> tuple[Node, str] | None:
    """The first concatenation whose step is too large for one of its operands."""
    for tap in trace.taps:
        if is_join(tap.op) and (step := step_of(tap.node)):
            for number, operand in enumerate(tap.op.all_input_nodes):
                value = trace.floats[operand]
                if value.any() and not rule.passes(Difference((value / step).round() * step, value)):
                    peak = value.abs().max()
                    return (
                        tap.op,
                        f"its operands share a step of {step:.3g}, and operand {number} reaches only {peak:.3g}",
                    )
    return None


def _unrounded(trace: Trace, dequantize: Node) -> Any:
    return trace.values[dequantize.all_input_nodes[0].all_input_nodes[0]]


def _bulk_db(trace: Trace, dequantize: Node) -> float:
    """SQNR without the largest hundredth of the values."""
    value = _unrounded(trace, dequantize).flatten()
    bulk = value.abs().argsort()[: max(1, len(value) * 99 // 100)]
    return Difference(trace.values[dequantize].flatten()[bulk], value[bulk]).sqnr_db


def _explain_tensor(trace: Trace, dequantize: Node, db: float) -> tuple[Node | None, str]:
    given, source = queries.arguments(dequantize), queries.producer(dequantize)
    value = _unrounded(trace, dequantize)
    low, high = ((given[end] - given["zero_point"]) * given["scale"] for end in ("quant_min", "quant_max"))
    maker = next((tap for tap in trace.taps if source in tap.parts or queries.producer(tap.node) is source), None)
    reader = next((tap for tap in trace.taps if any(dequantize in part.all_input_nodes for part in tap.parts)), None)
    placeholders = trace.graph.graph.find_nodes(op="placeholder")
    name = (
        f"input {placeholders.index(source)}"
        if source in placeholders
        else f"the output of {maker.label if maker else source}"
    )
    clipping = Difference(value.clamp(low, high), value).sqnr_db
    if clipping < db + 3:
        how = f"is clipped: it spans {value.min():.3g} to {value.max():.3g}, and its range is {low:.3g} to {high:.3g}"
    else:
        how = f"has too wide a range: a step is {given['scale']:.3g}, and its median size is {value.abs().median():.3g}"
    # Some ops force one range on all their operands; then it is their doing.
    if reader and len(reader.op.all_input_nodes) > 1 and parameters(reader.node) == parameters(dequantize):
        return reader.op, f"{name} {how}, which this op shares among its operands ({db:.1f} dB)"
    tap = maker or reader
    return tap.op if tap else None, f"{name} {how} ({db:.1f} dB)"


def _remedy(subject: Subject, trace: Trace, deadline: float) -> str:
    """The first of the finer settings whose fake-quantized module passes, and if it can be, only for some layers."""
    captured, used, wanted = subject.quantized.captured, subject.quantized.config, subject.verdict.expectation
    last_resort = "precision='fp16'" if used.soc.fp16 else "other calibration data"
    graphs: list[GraphModule] = []

    def passes(config: QuantConfig) -> bool:
        with contextlib.suppress(QnnError):
            graph = quantize.quantize(captured, config).graph
            graphs[:] = [graph]
            if config.layers:
                widths.check_layers(graph, config.layers)
            trial = expect(captured.eager, graph, captured.calls, config.precision, (*wanted.checks, *wanted.tasks))
            sure = [match for match in find_matches(Scene(captured, config)) if config.layers and not match.entry.may]
            inside = Inside(Trace.of(captured, graph), allow_inexact=subject.allow_inexact)
            return bool(trial.quantized and not sure and not judge(trial, trial.quantized, inside).mismatch)
        return False

    def good_enough(outputs: Sequence[Tensors]) -> bool:
        return not judge(dataclasses.replace(wanted, quantized=outputs), outputs).mismatch

    for setting, config in _finer(used).items():
        if isinstance(used.calibration, Iterator) or used.custom or time.monotonic() > deadline:
            return f"try: a finer precision, or {last_resort}; neither was tried"
        if passes(config):
            mixable = config.precision != used.precision and used.precision.activation_bits and not used.layers
            lines = suggest(trace, graphs[0], used, config.precision, good_enough, passes, deadline) if mixable else []
            return "\n".join([*lines, f"try: {setting}, with which the fake-quantized module passes"])
    return f"no finer quantization passes; {last_resort} was not tried"


def _finer(config: QuantConfig) -> dict[str, QuantConfig]:
    configs = {"observer=MinMaxObserver": config.for_several_batches()} if config.observer is None else {}
    if config.per_channel and not config.precision.blockwise:  # a faint channel's bias needs it
        configs["per_channel=False"] = dataclasses.replace(config, per_channel=False)
    current = config.precision
    for other in map(PRECISIONS.__getitem__, _LADDER):
        activations, weights = other.activation_bits or 0, other.weight_bits or 0
        no_coarser = activations >= (current.activation_bits or 16) and weights >= (current.weight_bits or 0)
        if other != current and no_coarser and not other.missing_on(config.soc):
            configs[f"precision={other.name!r}"] = dataclasses.replace(config, precision=other)
    return configs
