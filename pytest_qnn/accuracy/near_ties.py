"""An argmax, a top-k or a comparison may differ where the values behind it lie within rounding of each other."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pytest_qnn.accuracy.floors import FP16_ROUNDING
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind, short_name

# Beside one that may always differ: the share of all decisions, and of those without the commonest answer.
_RARE = 0.1
_RARE_AMONG_THE_UNUSUAL = 0.25
# How far down float's ranking a pick may be: this many places, or this share of them.
_RUNNERS_UP = 3
_NEAR_IN_RANK = 0.05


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
    near = ((one - other).abs() <= sum(slack.values())) & (one != other)
    return bool((near | (chosen == op.target(one, other))).all())  # type: ignore[operator]


class Tally(NamedTuple):
    """How many decisions of one op differ from float's, over all calls."""

    differing: int
    total: int
    allowed: int


def tally(decision: Decision, calls: Iterable[tuple[torch.Tensor, torch.Tensor, Mapping[Node, Any]]]) -> Tally:
    """Count the decisions that differ. Each call has the target's result, float's result and float's values.

    An answer that is nearly always the same would hide the loss of the others, such as the events of a detector or the
    rare classes of a label map. So the limit is also a share of those others.
    """
    differing = 0
    answers = Counter[int]()
    for chosen, exact, values in calls:
        kinds, counts = exact.unique(return_counts=True)
        answers.update(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))
        if decision.op in Kind.ORDERING:  # equal values may come in any order
            ranking = _Ranking.of(decision.op, values[decision.operands[0]])
            differing += int((ranking.values_at(chosen) != ranking.values_at(exact)).sum())
        else:
            differing += int((chosen.flatten() != exact.flatten()).sum())
    total = answers.total()
    unusual = total - max(answers.values())
    allowed = 1 + int(min(_RARE * total, _RARE_AMONG_THE_UNUSUAL * unusual))
    return Tally(differing, total, allowed * (2 if decision.op in Kind.ORDERING else 1))  # a swap moves two


def is_near_in_rank(decision: Decision, chosen: torch.Tensor, values: Mapping[Node, Any]) -> bool:
    """Whether each pick is one of float's runners-up. A step so wide that it merges many values leaves no ties."""
    if decision.op in Kind.COMPARISON:
        return True
    ranking = _Ranking.of(decision.op, values[decision.operands[0]])
    picked = ranking.values_at(chosen)
    size = ranking.values.shape[-1]
    better = size - torch.searchsorted(ranking.values.sort().values.contiguous(), picked.contiguous(), right=True)
    return bool((better - torch.arange(picked.shape[-1]) <= max(_RUNNERS_UP, _NEAR_IN_RANK * size)).all())


class _Ranking(NamedTuple):
    """An op's values with the ranked dim last, and negated if it looks for the smallest."""

    values: torch.Tensor
    dim: int | None
    is_sorted: bool

    @classmethod
    def of(cls, op: Node, values: torch.Tensor) -> _Ranking:
        name = short_name(op.target)
        given = queries.arguments(op)
        descending = given.get("descending")
        largest = {"topk": given.get("largest", True), "sort": descending, "argsort": descending}.get(
            name, "max" in name
        )
        dim = given.get("dim", None if name in ("argmax", "argmin") else -1) if values.dim() else None
        ranking = cls(values, dim, given.get("sorted", True))
        return ranking._replace(values=ranking.laid_out(values if largest else -values))

    def laid_out(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten() if self.dim is None else x.movedim(self.dim, -1)

    def indices(self, chosen: torch.Tensor) -> torch.Tensor:
        """The op's result in the same layout, and in the order of the values if the op promises none."""
        if self.dim is None:
            chosen = chosen.long().flatten()
        else:
            shape = list(self.values.movedim(-1, self.dim).shape)
            shape[self.dim] = -1
            chosen = self.laid_out(chosen.long().reshape(shape))
        if self.is_sorted or not self.holds(chosen):
            return chosen
        return chosen.gather(-1, self.values.gather(-1, chosen).argsort(descending=True))

    def holds(self, indices: torch.Tensor) -> bool:
        return bool(indices.min() >= 0 and indices.max() < self.values.shape[-1])

    def values_at(self, chosen: torch.Tensor) -> torch.Tensor:
        return self.values.gather(-1, self.indices(chosen).clamp(0, self.values.shape[-1] - 1))


def _is_a_ranking(op: Node, chosen: torch.Tensor, values: torch.Tensor, slack: torch.Tensor) -> bool:
    ranking = _Ranking.of(op, values)
    chosen = ranking.indices(chosen)
    if not ranking.holds(chosen) or (chosen.sort().values.diff() == 0).any():
        return False
    if op not in Kind.ORDERING:  # of equal values PyTorch promises the first, and rounding has no part in that
        best, first = ranking.values.max(-1, keepdim=True)
        if ((ranking.values.gather(-1, chosen) == best) & (chosen != first)).any():
            return False
    low = ranking.values - ranking.laid_out(slack)
    high = ranking.values + ranking.laid_out(slack)
    least, most = (bound.topk(chosen.shape[-1]).values for bound in (low, high))
    return bool(((high.gather(-1, chosen) >= least) & (low.gather(-1, chosen) <= most)).all())
