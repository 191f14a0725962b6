"""An argmax, a top-k or a comparison may differ where the values behind it lie within rounding of each other."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pytest_qnn.accuracy.floors import FP16_ROUNDING
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind, short_name


class Decision(NamedTuple):
    op: Node
    operands: list[Node]  # the float tensors behind it


def decision_of(node: Node) -> Decision | None:
    """The decision whose result this node is, if it is one."""
    if node.target is operator.getitem:
        op = node.all_input_nodes[0]
        decides = node.args[1] == 1 and op in Kind.VALUES_AND_INDICES
    else:
        op = node
        decides = op in Kind.COMPARISON or op in Kind.INDICES
    operands = [each for each in op.all_input_nodes if queries.yields_float(queries.producer(each))] if decides else []
    return Decision(op, operands) if operands else None


def rounding_of(operand: Node, value: torch.Tensor) -> torch.Tensor:
    """How far storing each value can move it. Two neighbouring levels must overlap in spite of float error."""
    step = queries.step_of(operand)
    return torch.full_like(value, step * 0.505) if step else value.abs().nan_to_num(0, 0, 0) * FP16_ROUNDING


def is_tie(
    decision: Decision, chosen: torch.Tensor, values: Mapping[Node, Any], slack: Mapping[Node, torch.Tensor]
) -> bool:
    """Whether `chosen` is the right result for some operands that are each within their slack of `values`."""
    op = decision.op
    if op not in Kind.COMPARISON:
        return _is_a_ranking(op, chosen, values[decision.operands[0]], slack[decision.operands[0]])
    sides: list[Any] = [values[each] if isinstance(each, Node) else each for each in op.args[:2]]
    one, other = sides
    near = (one - other).abs() <= sum(slack.values())
    return bool((near | (chosen == op.target(one, other))).all())  # type: ignore[operator]


def _is_a_ranking(op: Node, chosen: torch.Tensor, values: torch.Tensor, slack: torch.Tensor) -> bool:
    name = short_name(op.target)
    given = queries.arguments(op)
    largest = {"topk": given.get("largest", True), "sort": given.get("descending"), "argsort": given.get("descending")}
    if (dim := given.get("dim", None if name in ("argmax", "argmin") else -1)) is None or not values.dim():
        values = values.flatten()
        slack = slack.flatten()
        dim = 0
    values = values if largest.get(name, "max" in name) else -values
    shape = list(values.shape)
    shape[dim] = -1
    chosen = chosen.long().reshape(shape).movedim(dim, -1)
    low = (values - slack).movedim(dim, -1)
    high = (values + slack).movedim(dim, -1)
    if chosen.min() < 0 or chosen.max() >= low.shape[-1] or (chosen.sort().values.diff() == 0).any():
        return False
    if not given.get("sorted", True):
        chosen = chosen.gather(-1, (low + high).gather(-1, chosen).argsort(descending=True))
    least, most = (bound.topk(chosen.shape[-1]).values for bound in (low, high))
    return bool(((high.gather(-1, chosen) >= least) & (low.gather(-1, chosen) <= most)).all())
