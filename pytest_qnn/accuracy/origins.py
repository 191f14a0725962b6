"""Why a tensor has lost something, and which op to name for it. Nothing here decides whether a test fails."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.difference import FP16_LARGEST, Difference
from pytest_qnn.accuracy.floors import FP16_SMALLEST
from pytest_qnn.accuracy.trace import Cause, Tap, Trace, parameters
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind

_INT32_END = 2**31 - 256


def origin_of_loss(trace: Trace, node: Node, what: str) -> Cause:
    """`node` is the first result, or the input, in the user's graph that has lost something."""
    lowered = trace.lowered_as(node)
    if queries.step_of(lowered) and queries.is_dequantize(lowered):
        op, why = _full_bias(trace, node) or lossy_tensor(trace, lowered)
    else:
        op, why = beyond_fp16(trace, node) or (None, "")
    return Cause(op or op_at(trace, node), "quantization", "; ".join(filter(None, [why, what])))


def op_at(trace: Trace, node: Node) -> Node | None:
    """The op that makes a result, or the first one that takes an input or a weight."""
    if node.op in ("placeholder", "get_attr"):
        return next(filter(queries.is_op, node.users), None)
    return next((tap.op for tap in trace.taps if tap.origin is node), node)


def lossy_tensor(trace: Trace, dequantize: Node) -> tuple[Node | None, str]:
    """Whether a quantized tensor is clipped, or has too wide a range."""
    given = queries.arguments(dequantize)
    source = queries.producer(dequantize)
    value = unrounded(trace, dequantize)
    low, high = ((given[end] - given["zero_point"]) * given["scale"] for end in ("quant_min", "quant_max"))
    maker = next((tap for tap in trace.taps if source in tap.parts or queries.producer(tap.node) is source), None)
    readers = (tap for tap in trace.taps for part in tap.parts if source in map(queries.producer, part.all_input_nodes))
    reader = next((tap for tap in readers if tap is not maker), None)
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
    tap = maker or reader
    return tap.op if tap else None, f"{name} {how}"


def unrounded(trace: Trace, dequantize: Node) -> Any:
    return trace.values[dequantize.all_input_nodes[0].all_input_nodes[0]]


def full_biases(trace: Trace) -> Iterator[tuple[Tap, int]]:
    """A bias is stored in steps of the input's scale times the weight's, which is tiny for a faint channel."""
    for tap in trace.taps:
        for bias in (queries.arguments(part).get("bias") for part in tap.parts if part in Kind.WEIGHTED):
            if isinstance(bias, Node) and queries.is_dequantize(bias):
                full = (trace.values[bias.all_input_nodes[0]].double().abs() >= _INT32_END).flatten().nonzero()
                yield from ((tap, int(channel)) for channel in full[:1])


def _full_bias(trace: Trace, node: Node) -> tuple[Node, str] | None:
    makers = [node, *node.all_input_nodes] if node in Kind.CLAMP else [node]
    for tap, channel in full_biases(trace):
        if tap.origin in makers:
            return tap.op, f"the bias of channel {channel} overflows int32, as its step is so small"
    return None


def beyond_fp16(trace: Trace, node: Node) -> tuple[Node | None, str] | None:
    before = {each: trace.floats[each] for each in queries.ancestors(node)}
    floats = {
        each: x for each, x in before.items() if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()
    }
    for each, x in floats.items():
        if (largest := float(x.nan_to_num(0, 0, 0).abs().max())) > FP16_LARGEST:
            return op_at(trace, each), f"fp16 overflow: {_whose(each)} reaches {largest:.3g}, and fp16 ends at 65504"
    shares = {each: float(((x != 0) & (x.abs() < FP16_SMALLEST)).float().mean()) for each, x in floats.items()}
    for each, share in shares.items():
        if share >= max(0.1, max(shares.values()) / 2):
            return op_at(trace, each), f"fp16 underflow: {share:.0%} of {_whose(each)} lies below {FP16_SMALLEST:.2g}"
    return None


def _whose(node: Node) -> str:
    return {"placeholder": "its input", "get_attr": "its weight"}.get(node.op, "its result")
