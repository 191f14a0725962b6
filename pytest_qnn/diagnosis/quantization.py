"""The tensor in which the precision lost the signal, when the outputs fail and the verdict has named no op."""

from __future__ import annotations

import itertools

from torch.fx import Node

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.floors import OP_16
from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.accuracy.origins import beyond_fp16, lossy_tensor, unrounded
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.findings import Figures, Suspect
from pytest_qnn.graph import queries
from pytest_qnn.toolchain import widths

ADDS_UP = "no single op; each op is within rounding on its own inputs, and the small errors add up"
_STEP_CHANGE_DB = 10


def figures(trace: Trace) -> Figures:
    losses = _losses(trace)
    return {tap: (trace.quantization_db[tap], losses.get(tap.node)) for tap in trace.taps}


def locate(verdict: Verdict, trace: Trace) -> Suspect:
    if verdict.expectation.quantized is None:
        return _at_fp16(verdict, trace)
    so_far = trace.quantization_db
    losses = _losses(trace)
    worst = min(losses.values(), default=200)
    reached = min(so_far.values())
    typical = sorted(losses.values())[len(losses) // 2] if losses else 200
    floor = verdict.expectation.tolerances.quantization_rule().db

    def at_tensor(node: Node, db: float) -> Suspect:
        op, why = lossy_tensor(trace, node)
        return Suspect(op, f"{why} ({db:.1f} dB)", figures(trace))

    if worst < min(reached + _STEP_CHANGE_DB, max(floor, typical - _STEP_CHANGE_DB)):
        return at_tensor(*next((node, db) for node, db in losses.items() if db <= worst + 3))
    # No activation explains it, so look for an op that is much noisier than all before it.
    best_before = typical
    weights = widths.weight_bits(trace.graph)
    for tap in trace.taps:
        if so_far[tap] < min(best_before - _STEP_CHANGE_DB, max(floor, reached + _STEP_CHANGE_DB)):
            bits = next(filter(None, map(weights.get, tap.parts)), None)
            # A few outliers can keep a tensor's SQNR high while all its other values fall within one step.
            upstream = (node for node in losses if node < tap.node)
            if not bits and (coarse := next((node for node in upstream if _bulk_db(trace, node) < floor), None)):
                return at_tensor(coarse, _bulk_db(trace, coarse))
            cause = f"its {bits}-bit weights are too coarse" if bits else "it magnifies the rounding of its inputs"
            return Suspect(tap.op, f"{cause}: the signal falls to {so_far[tap]:.1f} dB here", figures(trace))
        best_before = min(best_before, so_far[tap])
    return Suspect(None, "no single op; no tensor loses much by itself, and the rounding adds up", figures(trace))


def _at_fp16(verdict: Verdict, trace: Trace) -> Suspect:
    own = {each.group.tap: each.sqnr_db for each in verdict.report.results} if verdict.report else {}
    table = {tap: (db, own.get(tap)) for tap, db in verdict.so_far.items()}
    falls = zip(verdict.so_far, itertools.pairwise([OP_16.limit + 20, *verdict.so_far.values()]), strict=True)
    for tap, (before, after) in falls:
        if after < min(OP_16.limit, before - 2 * _STEP_CHANGE_DB):
            op, why = beyond_fp16(trace, tap.origin) or (tap.op, "it magnifies the fp16 rounding of its inputs")
            return Suspect(op, f"{why}; the result of {tap.label} falls to {after:.1f} dB", table)
    return Suspect(None, ADDS_UP, table)


def _losses(trace: Trace) -> dict[Node, float]:
    """What each activation loses as it is quantized, whatever it had lost before."""
    varying = queries.input_dependent(trace.graph)
    return {
        node: Difference(trace.values[node], unrounded(trace, node)).sqnr_db
        for node in trace.graph.graph.nodes
        if node in varying and queries.is_dequantize(node) and queries.is_quantize(node.all_input_nodes[0])
    }


def _bulk_db(trace: Trace, dequantize: Node) -> float:
    """SQNR without the largest hundredth of the values."""
    value = unrounded(trace, dequantize).flatten()
    bulk = value.abs().argsort()[: max(1, len(value) * 99 // 100)]
    return Difference(trace.values[dequantize].flatten()[bulk], value[bulk]).sqnr_db
