"""Checking each weight and bias that the quantizer stored against its float, before anything is compiled."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.errors import QuantizeError
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.toolchain.quantize import Quantized

STORED_WRONGLY = "the quantizer has stored"
_INT32_END = 2**31 - 256  # float32 cannot tell the integers above this apart


def check_stored(quantized: Quantized, allow_inexact: Allowed) -> None:
    """Refuse a value that has changed its sign or overflowed. Rounding and clipping do neither."""
    graph = quantized.graph
    for node in filter(queries.is_dequantize, graph.graph.nodes):
        if any(each.op != "get_attr" for each in node.all_input_nodes):
            continue
        for op in node.users:
            exact = quantized.float_weights.get((op.name, op.all_input_nodes.index(node)))
            if (
                exact is not None
                and not allow_inexact.covers_node(op)
                and (problem := _problem(graph, node, op, exact))
            ):
                raise QuantizeError(f"{STORED_WRONGLY} a wrong value, so nothing was compiled: {problem}.").blaming(op)


def _problem(graph: GraphModule, dequantize: Node, op: Node, exact: torch.Tensor) -> str:
    args, kwargs = map_arg((dequantize.args, dequantize.kwargs), lambda node: queries.attribute(graph, node))
    stored = dequantize.target(*args, **kwargs)  # type: ignore[operator]
    codes = queries.attribute(graph, dequantize.all_input_nodes[0])
    wrong = stored * exact < 0
    if codes.dtype == torch.int32:
        is_full = (codes.double().abs() >= _INT32_END) & ((stored - exact).abs() > _step_after(op))
        wrong |= is_full & ~((exact < 0) & _is_rectified(op))  # such a channel is silent either way
    if not wrong.any():
        return ""
    at = int(((stored - exact).abs() * wrong).argmax())
    name = next((name for name, x in queries.arguments(op).items() if x is dequantize), "constant")
    what = f"the bias of channel {at}" if name == "bias" else f"element {at} of the {name}"
    was, now = float(exact.flatten()[at]), float(stored.flatten()[at])
    how = "changes its sign" if was * now < 0 else "is cut off"
    overflows = "overflows int32 and " if codes.dtype == torch.int32 else ""
    return f"{what} {overflows}{how}. It is {was:.4g} in float, and {now:.4g} as stored"


def _step_after(op: Node) -> float:
    """The step of the op's result, or of the activation that is fused with it."""
    results = (queries.dequantized(node) for node in (op, *op.users))
    return next(filter(None, map(queries.step_of, results)), 0)


def _is_rectified(op: Node) -> bool:
    readers = [user for twin in queries.twins(queries.dequantized(op)) for user in twin.users]
    return all(user in Kind.CLAMP and not queries.arguments(user).get("min_val", 0) for user in readers)
