"""The tensor in which the precision lost the signal, when the outputs fail and the verdict has named no op."""

from __future__ import annotations

import itertools
import math

from torch.fx import Node

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.floors import OP_16
from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.accuracy.origins import beyond_fp16, lossy_tensor, unrounded
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.costs import Meter
from pytest_qnn.diagnosis.findings import Figures, Suspect
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind

ADDS_UP = "no single op; each op is within rounding on its own inputs, and the small errors add up"
_STEP_CHANGE_DB = 10


def figures(trace: Trace) -> Figures:
    losses = _losses(trace)
    return {tap: (trace.quantization_db[tap], losses.get(tap.node)) for tap in trace.taps}


def locate(meter: Meter, trace: Trace) -> Suspect:
    tensor, db = meter.costliest_tensor()
    together = meter.alone(meter.simulation.tensors)
    if db > together + _STEP_CHANGE_DB:
        measured = (
            f"the costliest tensor alone leaves the outputs at {db:.1f} dB, and all together at {together:.1f} dB"
        )
        return Suspect(None, f"no single op; {measured}", figures(trace))
    if tensor.is_weight:
        op = next((tap.op for tap in trace.taps if not tensor.node.users.keys().isdisjoint(tap.parts)), None)
        why = f"it has a constant of {tensor.bits} bits"
        if any(user in Kind.WEIGHTED for user in tensor.node.users):
            why = f"it has {tensor.bits}-bit weights" if tensor.bits < 32 else "it has a bias in int32"
    else:
        op, why = lossy_tensor(trace, tensor.node)
    return Suspect(op, f"{why}; quantizing only that one tensor leaves the outputs at {db:.1f} dB", figures(trace))


def in_place_of(losing: Node, meter: Meter, trace: Trace) -> Suspect | None:
    """An op's loss can follow from coarse weights, or count for little beside what another layer costs."""
    tensor, _ = meter.costliest_tensor()
    own = dict(meter.ranking).get(meter.layer_of(queries.module_path(losing)), -math.inf)
    if not ((tensor.is_weight and tensor.bits < 32) or own > meter.ranking[0][1] + _STEP_CHANGE_DB):
        return None
    return found if (found := locate(meter, trace)).op else None


def locate_at_fp16(verdict: Verdict, trace: Trace) -> Suspect:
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
