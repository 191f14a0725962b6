"""Checking each op in place: its result on the target, against PyTorch's for the same inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from pytest_qnn.accuracy import ties
from pytest_qnn.accuracy.defaults import FP16_LARGEST, FP16_SMALLEST, Rounding, op_rule
from pytest_qnn.accuracy.difference import Difference, pool
from pytest_qnn.accuracy.redo import Redo, Values
from pytest_qnn.accuracy.references import step_of
from pytest_qnn.accuracy.taps import Group, is_clamp, is_curve, is_product, plan
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import Tensors, describe

# Runs the graph on the calls with these numbers. It returns each call's outputs, and then the results of the nodes.
Reader = Callable[[Sequence[Node], Sequence[int]], list[Tensors]]
_SUMS = re.compile(r"aten\.(add|(adaptive_)?avg_pool[123]d|batch_norm|cumsum|einsum|mean|r?sub|sum)_?\.")
# Six fp16 roundings are 50 dB below a value.
_ROUNDINGS_IN_A_SUM = 6
# At 16a8w, HTP drops the low bits of a sum of products and of its bias: up to 552 units were measured.
_DROPPED_UNITS = 640
_MOST_TERMS = 16  # the error of a longer running sum is no longer small


class Unreadable(Exception):
    """The ops' results cannot be had from the target. The text says why."""


class OpResult(NamedTuple):
    group: Group
    sqnr_db: float | None  # None: its result is not float, or its inputs were garbage
    error: str | None = None  # what is wrong with it


@dataclass(frozen=True)
class OpReport:
    calls: Sequence[int]
    results: Sequence[OpResult]
    outputs: Sequence[Tensors]  # of the program that was read, in those calls
    redo: Redo

    @property
    def wrong(self) -> list[OpResult]:
        return [result for result in self.results if result.error]


def extra_nodes(trace: Trace, groups: Sequence[Group]) -> list[Node]:
    """The results that the program does not return already."""
    returned = set(queries.outputs(trace.graph)) - queries.overwritten(trace.graph)
    return [group.tap.node for group in groups if group.tap.node not in returned]


def check_ops(
    trace: Trace, read: Reader, calls: Sequence[int], outputs: Sequence[Tensors], apart: Collection[Node] = ()
) -> OpReport:
    """`outputs` are the real program's, for all calls. They serve if nothing else needs to be read."""
    groups = plan(trace, apart)
    extra, own = extra_nodes(trace, groups), queries.outputs(trace.graph)
    answers = read(extra, calls) if extra else [outputs[call] for call in calls]
    if any(len(answer) != len(own) + len(extra) for answer in answers):
        raise Unreadable("the program that returns each op's result has the wrong number of outputs")
    by_node = [dict(zip([*own, *extra], answer, strict=True)) for answer in answers]
    readings = [{group.tap.node: each[group.tap.node] for group in groups} for each in by_node]
    inputs = [trace.captured.calls[call] for call in calls]

    def judged(unread: Collection[Node]) -> tuple[Redo, list[OpResult]]:
        redo = Redo(trace, inputs, [{n: x for n, x in each.items() if n not in unread} for each in readings])
        return redo, [_judge(group, redo) for group in (plan(trace, apart, unread) if unread else groups)]

    unread = {node for node in extra if _misshapen(trace, node, readings[0][node])}
    redo, results = judged(unread)
    # Reading a result can spoil it. Then the ops that use it are right only if they are given what PyTorch expects.
    suspects = [each.group.tap.node for each in results if each.error and each.group.tap.node in extra]
    suspects = [node for node in suspects if _users_disagree(node, redo, results)]
    for some in dict.fromkeys([tuple(suspects), *((node,) for node in suspects[:4])] if suspects else []):
        if not unread.issuperset(some):
            trial = judged({*unread, *some})
            if not any(_users_disagree(node, *trial) for node in some):
                unread.update(some)
                redo, results = trial
    return OpReport(calls, results, [answer[: len(own)] for answer in answers], redo)


def accounts_for_outputs(trace: Trace, report: OpReport) -> bool:
    """False if an output is not what its ops made of it, as when a later write into it goes wrong."""
    final = trace.graph.graph.output_node()
    for got, values in zip(report.outputs, report.redo.plain, strict=True):
        for node, one, other in zip(queries.outputs(trace.graph), got, values[final], strict=True):
            rule = op_rule(_activation_bits([node]))
            if one.shape != other.shape or not rule.passes(Difference(one, other, step_of(node))):
                return False
    return True


def _misshapen(trace: Trace, node: Node, reading: torch.Tensor) -> bool:
    """A dynamic size varies by call, so there only the rank can be held to."""
    expected = trace.values[node]
    return describe(reading) != describe(expected) if trace.captured.dims is None else reading.dim() != expected.dim()


def _users_disagree(node: Node, redo: Redo, results: Sequence[OpResult]) -> bool:
    made = queries.producer(node)
    users = [r for r in results if any(queries.producer(x) is made for n in r.group.nodes for x in n.all_input_nodes)]
    return any(r.error or redo.raised & set(r.group.nodes) for r in users if r.group.tap.node is not node)


def _judge(group: Group, redo: Redo) -> OpResult:
    node = group.tap.node
    got, expected = pool(each[node] for each in redo.readings), _pooled(redo.plain, node)
    if redo.raised & set(group.nodes) or not got.numel():
        return OpResult(group, None)
    if not expected.is_floating_point():
        if not (count := int((got != expected).sum())) or _only_ties(node, redo):
            return OpResult(group, None)
        return OpResult(
            group, None, f"given the same inputs, {count} of its {got.numel()} values differ from PyTorch's"
        )
    rule, best = _rule(group), -float("inf")
    if dropped := _accumulators_error(group, redo.constants):
        rule = Rounding(rule.steps + round(dropped / (step_of(node) or 1)), rule.db)
    for reference in _references(group, redo):
        difference = Difference(*_within_range(node, got, reference), step_of(node))
        if rule.passes(difference):
            return OpResult(group, difference.sqnr_db)
        best = max(best, difference.sqnr_db)
    if _is_fp16_sum(group) and _within_the_terms_rounding(node, got, redo):
        return OpResult(group, best)
    return OpResult(group, best, _complaint(rule, Difference(*_within_range(node, got, expected), step_of(node))))


def _references(group: Group, redo: Redo) -> Iterator[torch.Tensor]:
    yield _pooled(redo.plain, group.tap.node)
    yield _pooled(redo.fused, group.tap.node)


def _pooled(values: Values, node: Node) -> torch.Tensor:
    return pool(each[node] for each in values)


def _within_range(node: Node, got: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What fp16 cannot hold is not the op's fault. `ranges.py` decides whether it does harm."""
    if _is_quantized(node):
        return got, expected
    held = (expected.abs() <= FP16_LARGEST) & (torch.maximum(expected.abs(), got.abs()).lt(FP16_SMALLEST).logical_not())
    return got.where(held, 0), expected.where(held, 0)


def _rule(group: Group) -> Rounding:
    ops = [node for node in group.nodes if queries.is_op(node) and not queries.is_reshape(node)]
    weights = [cast(Node, node.args[1]) for node in ops if queries.op_name(node.target).startswith(queries.WEIGHTED)]
    weights = [node for node in weights if queries.is_dequantize(node)]
    return op_rule(
        _activation_bits(group.nodes),
        min(map(queries.quantized_bits, weights), default=None),
        parts=sum(map(_roundings, ops)),
        blockwise=any("dequantize_affine" in queries.op_name(node.target) for node in weights),
        fused_curve=is_curve(group.op) and any(map(is_product, group.ops)),
        softmax=queries.op_name(group.op.target).startswith("aten.softmax"),
    )


def _accumulators_error(group: Group, constants: Mapping[Node, Any]) -> float:
    """It is a few steps of the result, unless an outlier has made the input's step large."""
    weighted = [node for node in group.nodes if queries.op_name(node.target).startswith(queries.WEIGHTED)]
    if len(weighted) != 1 or not step_of(group.tap.node):
        return 0
    operands = list(map(queries.before_reshapes, weighted[0].all_input_nodes[:2]))
    if [queries.is_dequantize(node) and queries.quantized_bits(node) for node in operands] != [16, 8]:
        return 0
    x, weight = operands
    return _DROPPED_UNITS * (step_of(x) or 0) * float(constants[weight].abs().max()) / 127


def _roundings(op: Node) -> int:
    """HTP rounds each term of a quantized running sum to the result's step."""
    if queries.op_name(op.target).startswith("aten.cumsum.") and any(map(queries.is_quantize, op.users)):
        sizes = [value.shape[queries.arguments(op)["dim"]] for value in queries.values(op) if value.dim()]
        return min([_MOST_TERMS, *(size for size in sizes if isinstance(size, int))])
    return int(not (is_clamp(op) or queries.is_transpose(op)))


def _activation_bits(nodes: Sequence[Node]) -> int | None:
    """The narrowest, or None if the result is float."""
    if not _is_quantized(nodes[-1]):
        return None
    sources = (*nodes, queries.before_reshapes(nodes[-1]))
    return min(queries.quantized_bits(node) for node in sources if queries.is_dequantize(node))


def _is_quantized(node: Node) -> bool:
    return queries.is_dequantize(queries.before_reshapes(node))


def _only_ties(node: Node, redo: Redo) -> bool:
    if not (decision := ties.decision_of(node)):
        return False
    for position, reading in enumerate(redo.readings):
        values = {operand: redo.seen(operand, position) for operand in decision.op.all_input_nodes}
        slack = {operand: ties.rounding_of(operand, values[operand]) for operand in decision.operands}
        if not ties.is_tie(decision, reading[node], values, slack):
            return False
    return True


def _is_fp16_sum(group: Group) -> bool:
    plain = all(is_product(op) or is_clamp(op) or _SUMS.match(queries.op_name(op.target)) for op in group.computing)
    return plain and not _is_quantized(group.tap.node)


def _within_the_terms_rounding(node: Node, got: torch.Tensor, redo: Redo) -> bool:
    """Where the terms of a sum cancel, their rounding is large beside the result."""
    expected = _pooled(redo.plain, node)
    noise = torch.stack([_pooled(values, node) - expected for values in redo.shaken]).nan_to_num(0, 0, 0)
    error = Difference(*_within_range(node, got, expected))
    limit = _ROUNDINGS_IN_A_SUM * float(noise.double().square().mean().sqrt())
    return error.rms_error <= limit and error.max_error <= _ROUNDINGS_IN_A_SUM * float(noise.abs().max())


def _complaint(rule: Rounding, difference: Difference) -> str:
    start = f"given the same inputs, its SQNR against PyTorch is {difference.sqnr_db:.1f} dB"
    if difference.sqnr_db < rule.db:
        return f"{start}; a correct op reaches {rule.db:.0f} dB or more"
    return (
        f"{start}, with an error of {difference.max_error:.3g} and a scale of {difference.gain:.2f}; it needs {rule!r}"
    )
