"""Values that their number format cannot hold: beyond fp16's range, or beside a mask that takes all the steps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.defaults import FP16_LARGEST, FP16_SMALLEST
from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.accuracy.references import step_of
from pytest_qnn.accuracy.trace import Cause, Tap, Trace, evaluate
from pytest_qnn.graph import queries

# A mask is at least this far below zero, and this many times further than any other value.
_MASK_AT_LEAST, _MASK_GAP = 40, 8
_EXPLAINS_WITHIN_DB = 10


def beyond_fp16(trace: Trace, so_far: Mapping[Tap, float], floor: float) -> Cause | None:
    """The op at which an overflow or an underflow starts, if it takes a later result below `floor`.

    `so_far` is the target's SQNR against float, for the results that were read.
    """
    outputs = queries.outputs(trace.captured.graph)
    floats = [tap for tap in trace.taps if trace.floats[tap.origin].is_floating_point()]
    harmed = [tap for tap in floats if so_far.get(tap, math.inf) < floor]
    harmed = [tap for tap in harmed if tap.origin in outputs or _is_held(trace.floats[tap.origin])]
    if not harmed:
        return None
    simulated = evaluate(trace.captured.graph, trace.calls, lambda _, node, value: _clipped(node, value))[-1]
    for tap in harmed:
        before = [node for node in queries.ancestors(tap.origin) if _is_float(trace.floats[node])]
        over = [node for node in before if _largest(trace.floats[node]) > FP16_LARGEST]
        result = _clipped(tap.origin, simulated[tap.origin])
        explained = sqnr_db(result, trace.floats[tap.origin]) < max(so_far[tap], 0) + _EXPLAINS_WITHIN_DB
        effect = f"and the result of {tap.label} falls to {so_far[tap]:.1f} dB"
        if over and (explained or set(over) & set(tap.op.all_input_nodes)):
            what, size = _whose(over[0]), _largest(trace.floats[over[0]])
            reason = f"fp16 overflow: {what} reaches {size:.3g}, and fp16 ends at {FP16_LARGEST}, {effect}"
            return Cause(_op_at(over[0]), "quantization", reason)
        shares = {node: _share_too_small(trace.floats[node]) for node in before}
        if explained and (most := max(shares.values())):
            first = next(node for node, share in shares.items() if share >= most / 2)
            reason = f"fp16 underflow: {shares[first]:.0%} of {_whose(first)} lies below {FP16_SMALLEST:.2g}, {effect}"
            return Cause(_op_at(first), "quantization", reason)
    return None


def huge_constant(op: Node) -> Cause | None:
    """For an op that is wrong at fp16: a number among its arguments that fp16 cannot hold."""
    for value in op.args:
        if isinstance(value, int | float) and FP16_LARGEST < abs(value) < math.inf and "slice" not in str(op.target):
            return Cause(
                op, "quantization", f"fp16 overflow: its constant is {value:.3g}, and fp16 ends at {FP16_LARGEST}"
            )
    return None


def swamping_mask(trace: Trace, floor: float) -> Cause | None:
    """The op at which a mask starts, if its range makes a quantized tensor too coarse for the values beside it."""
    carried: dict[Node, Tap] = {}  # the results that hold a mask, each with the first tap that held it
    for tap in trace.taps:
        steps = [
            step for node in (tap.node, *_inner(tap)) if (step := step_of(node)) and _is_masked(trace.values[node])
        ]
        sources = [carried[node] for node in tap.op.all_input_nodes if node in carried]
        if not (steps or sources) or not trace.floats[tap.origin].is_floating_point():
            continue
        first = sources[0] if sources else tap
        if _is_masked(trace.floats[tap.origin]):
            carried[tap.origin] = first
        elif (db := trace.quantization_db[tap]) < min(floor, _db_before(trace, first, tap, carried) - 6):
            nodes = [node for each in (first, tap) for node in (each.node, *_inner(each)) if step_of(node)]
            widest = max(nodes, key=lambda node: step_of(node) or 0)
            reason = (
                f"a mask of {trace.values[widest].min():.3g} takes the tensor's whole range, so that one step is "
                f"{step_of(widest):.3g}, and the result of {tap.label} falls to {db:.1f} dB"
            )
            return Cause(first.op, "quantization", reason)
    return None


def _inner(tap: Tap) -> list[Node]:
    return [node for part in tap.parts for node in part.all_input_nodes if queries.is_dequantize(node)]


def _db_before(trace: Trace, first: Tap, last: Tap, carried: Mapping[Node, Tap]) -> float:
    """The SQNR of what goes in beside the mask."""
    ops = [first.op, last.op, *(node for node, start in carried.items() if start is first)]
    sources = {node for op in ops for node in op.all_input_nodes if node not in carried}
    # Their own quantization may share the mask's range, so it is left out.
    unrounded = [(trace.values[queries.producer(tap.node)], tap) for tap in trace.taps if tap.origin in sources]
    return min((sqnr_db(value, trace.floats[tap.origin]) for value, tap in unrounded), default=math.inf)


def _is_masked(value: Any) -> bool:
    if not _is_float(value) or (low := float(value.min())) > -_MASK_AT_LEAST:
        return False
    others = value[value > max(low / 2, -FP16_LARGEST / 2) if math.isinf(low) else value > low / 2]
    return not others.numel() or float(others.abs().max()) * _MASK_GAP <= -low


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _largest(value: torch.Tensor) -> float:
    return float(value.nan_to_num(0, 0, 0).abs().max())


def _is_held(value: torch.Tensor) -> bool:
    return 16 * FP16_SMALLEST <= float(value.abs().max()) <= FP16_LARGEST


def _share_too_small(value: torch.Tensor) -> float:
    return float(((value != 0) & (value.abs() < FP16_SMALLEST)).float().mean())


def _clipped(node: Node, value: Any) -> Any:
    """Views and writes in place must keep their memory."""
    if not _is_float(value) or queries.is_view(node) or not _largest(value):
        return value
    if _largest(value) <= FP16_LARGEST and not _share_too_small(value):
        return value
    return value.clamp(-FP16_LARGEST, FP16_LARGEST).where(value.abs() >= FP16_SMALLEST, 0)


def _whose(node: Node) -> str:
    return {"placeholder": "its input", "get_attr": "its weight"}.get(node.op, "its result")


def _op_at(node: Node) -> Node:
    if node.op in ("placeholder", "get_attr"):
        return next(filter(queries.is_op, node.users), node)
    return node if queries.is_op(node) else node.all_input_nodes[0]
