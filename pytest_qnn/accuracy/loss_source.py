"""Naming the op behind a loss of precision, and saying why. It is the only module that does."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.difference import FP16_LARGEST, Difference
from pytest_qnn.accuracy.floors import FP16_SMALLEST, OP_16
from pytest_qnn.accuracy.simulation import Rounded, SensitivityAnalysis
from pytest_qnn.accuracy.trace import Cause, OpTensor, Trace, parameters
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind

ADDS_UP = "no single op; each op is within rounding on its own inputs, and the small errors add up"
_STEP_CHANGE_DB = 10


def origin_of_loss(trace: Trace, node: Node, what: str, lossy: Collection[Node], known: Collection[Node]) -> Cause:
    """Name the op for a result that has lost something, after going back through those that had lost already."""
    while earlier := [each for each in (last_known(x, known) for x in node.all_input_nodes) if each in lossy]:
        node = earlier[0]
    lowered = trace.lowered_as(node)
    if queries.step_of(lowered) and queries.is_dequantize(lowered):
        op, why = lossy_tensor(trace, lowered)
    else:
        op, why = beyond_fp16(trace, node) or (None, "")
    return Cause(op or op_at(trace, node), "quantization", "; ".join(filter(None, [why, what])))


def last_known(node: Node, known: Collection[Node]) -> Node:
    """The node, or else the nearest before it whose value is known."""
    while node not in known and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def origin_of_lost_input(trace: Trace, position: int) -> Node | None:
    """Of the ops after this input, the one whose result is furthest below its operands in SQNR."""
    start = trace.captured.graph.graph.find_nodes(op="placeholder")[position]
    after = queries.descendants([start])
    reached = {tensor.origin: db for tensor, db in trace.quantization_db.items() if tensor.origin in after}

    def fall(node: Node) -> float:
        return min([60, *(reached.get(source, 60) for source in node.all_input_nodes)]) - reached[node]

    return op_at(trace, max(reached, key=fall, default=start))


def costliest_op(analysis: SensitivityAnalysis, trace: Trace, losing: Node | None = None) -> Cause | None:
    """Name the op whose rounding costs the outputs most, or return None if `losing` should stay the culprit.

    The loss at `losing` can follow from coarse weights, or count for little beside what another layer costs.
    """
    tensor, db = analysis.costliest_tensor()
    if losing:
        own = dict(analysis.ranking).get(analysis.layer_of(queries.module_path(losing)), -math.inf)
        if not ((tensor.is_weight and tensor.bits < 32) or own > analysis.ranking[0][1] + _STEP_CHANGE_DB):
            return None
    together = analysis.alone(analysis.simulation.tensors)
    if db > together + _STEP_CHANGE_DB:
        op = None
        reason = f"no single op; the costliest tensor alone leaves the outputs at {db:.1f} dB, "
        reason += f"and all together at {together:.1f} dB"
    else:
        op, why = _lossy_weight(trace, tensor) if tensor.is_weight else lossy_tensor(trace, tensor.node)
        reason = f"{why}; quantizing only that one tensor leaves the outputs at {db:.1f} dB"
    return Cause(op, "quantization", reason) if op or not losing else None


def origin_at_fp16(trace: Trace, so_far: Mapping[OpTensor, float]) -> Cause:
    """Name the first op at which the target's SQNR against float falls steeply."""
    before = OP_16.limit + 20
    for tensor, after in so_far.items():
        if after < min(OP_16.limit, before - 2 * _STEP_CHANGE_DB):
            op, why = beyond_fp16(trace, tensor.origin) or (tensor.op, "it magnifies the fp16 rounding of its inputs")
            return Cause(op, "quantization", f"{why}; the result of {tensor.label} falls to {after:.1f} dB")
        before = after
    return Cause(None, "quantization", ADDS_UP)


def rounding_db(trace: Trace, tensor: OpTensor) -> float | None:
    """What a result loses as it is quantized, whatever it had lost before."""
    if not (queries.is_dequantize(tensor.node) and queries.is_quantize(tensor.node.all_input_nodes[0])):
        return None
    return Difference(trace.values[tensor.node], unrounded(trace, tensor.node)).sqnr_db


def _lossy_weight(trace: Trace, weight: Rounded) -> tuple[Node | None, str]:
    op = next((tensor.op for tensor in trace.tensors if not weight.node.users.keys().isdisjoint(tensor.parts)), None)
    if not any(user in Kind.WEIGHTED for user in weight.node.users):
        return op, f"it has a constant of {weight.bits} bits"
    return op, f"it has {weight.bits}-bit weights" if weight.bits < 32 else "it has a bias in int32"


def op_at(trace: Trace, node: Node) -> Node | None:
    """The op that makes a result, or the first one that takes an input or a weight."""
    if node.op in ("placeholder", "get_attr"):
        return next(filter(queries.is_op, node.users), None)
    return next((tensor.op for tensor in trace.tensors if tensor.origin is node), node)


def lossy_tensor(trace: Trace, dequantize: Node) -> tuple[Node | None, str]:
    """The op to name for a quantized tensor, and whether the tensor is clipped or has too wide a range."""
    given = queries.arguments(dequantize)
    source = queries.producer(dequantize)
    value = unrounded(trace, dequantize)
    low, high = ((given[end] - given["zero_point"]) * given["scale"] for end in ("quant_min", "quant_max"))
    maker = next(
        (tensor for tensor in trace.tensors if source in tensor.parts or queries.producer(tensor.node) is source), None
    )
    readers = (
        tensor
        for tensor in trace.tensors
        for part in tensor.parts
        if source in map(queries.producer, part.all_input_nodes)
    )
    reader = next((tensor for tensor in readers if tensor is not maker), None)
    placeholders = trace.graph.graph.find_nodes(op="placeholder")
    name = f"the output of {maker.label if maker else source}"
    if source in placeholders:
        name = f"input {placeholders.index(source)}"
    within = value.clamp(low - given["scale"], high + given["scale"])
    clipping_db = Difference(within, value).sqnr_db
    if (within != value).any() and clipping_db < Difference(trace.values[dequantize], value).sqnr_db + 3:
        how = f"is clipped: it spans {value.min():.3g} to {value.max():.3g}, and its range is {low:.3g} to {high:.3g}"
    else:
        how = f"has a range of {low:.3g} to {high:.3g}, so one step is {given['scale']:.3g}"
    # Some ops force one range on all their operands; then it is their doing.
    if reader and len(reader.op.all_input_nodes) > 1 and parameters(reader.node) == parameters(dequantize):
        return reader.op, f"{name} {how}, which this op shares among its operands"
    tensor = maker or reader
    return tensor.op if tensor else None, f"{name} {how}"


def unrounded(trace: Trace, dequantize: Node) -> Any:
    return trace.values[dequantize.all_input_nodes[0].all_input_nodes[0]]


def beyond_fp16(trace: Trace, node: Node) -> tuple[Node | None, str] | None:
    """The op at which the values before `node` overflow or underflow fp16, with the reason; or None."""
    shares = {}
    for each in queries.ancestors(node):
        x = trace.floats[each]
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()):
            continue
        largest = float(x.nan_to_num(0, 0, 0).abs().max())
        if largest > FP16_LARGEST:
            return op_at(trace, each), f"fp16 overflow: {_whose(each)} reaches {largest:.3g}, and fp16 ends at 65504"
        shares[each] = float(((x != 0) & (x.abs() < FP16_SMALLEST)).float().mean())
    for each, share in shares.items():
        if share >= max(0.1, max(shares.values()) / 2):
            return op_at(trace, each), f"fp16 underflow: {share:.0%} of {_whose(each)} lies below {FP16_SMALLEST:.2g}"
    return None


def _whose(node: Node) -> str:
    return {"placeholder": "its input", "get_attr": "its weight"}.get(node.op, "its result")
