"""Letting the references follow the target where it broke a tie the other way, so that all after it is still judged."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.accuracy import near_ties
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.trace import Cause, OpTensor, Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import evaluate
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.storage import LazySequence, lazy_map, paired, picked
from pytest_qnn.graph.tensors import Tensors

# An error beyond this many times the typical one is clipping or a fault, and not rounding.
_TYPICAL = 5
Choices = dict[OpTensor, torch.Tensor]


def decisions_in(trace: Trace) -> list[OpTensor]:
    return [
        tensor
        for tensor in trace.tensors
        if near_ties.decision_of(tensor.origin) and near_ties.decision_of(tensor.node)
    ]


class Ties(NamedTuple):
    expectation: Expectation  # with the references following the target, where its other decisions are ties
    notes: Sequence[str] = ()
    too_many: Cause | None = None  # an op whose decisions differ too often, or by too much, to be ties


def follow_ties(expectation: Expectation, outputs: Sequence[Tensors], report: OpReport | None) -> Ties:
    """Let the references take the target's decisions, if those that differ from float's are few and near."""
    trace = expectation.trace
    if not (trace and (tensors := decisions_in(trace))):
        return Ties(expectation)
    calls = trace.captured.calls
    graphs = (trace.captured.graph, trace.graph)
    keep = {
        each
        for tensor in tensors
        for node in (tensor.origin, tensor.node)
        for each in (node, *_op(node).all_input_nodes)
    }
    keep |= {graph.graph.output_node() for graph in graphs}
    numbers = range(len(calls))
    chosen = LazySequence(
        functools.lru_cache(1)(lambda call: _choices(trace, tensors, outputs[call], call, report)), numbers
    )
    tensor_of = {node: tensor for tensor in tensors for node in (tensor.origin, tensor.node)}

    def force(call: int, node: Node, value: Any) -> Any:
        choice = chosen[call].get(tensor_of[node]) if node in tensor_of else None
        return value if choice is None else choice.to(value.dtype).reshape(value.shape)

    try:
        floats, values = (evaluate(graph, calls, force, keep) for graph in graphs)
    except (RuntimeError, IndexError):  # wild indices
        return Ties(expectation)
    notes = []
    differing = set[int]()
    wrong = set[int]()
    for tensor in tensors:
        decision = near_ties.decision_of(tensor.origin)
        assert decision
        made = [call for call in numbers if tensor in chosen[call]]
        other = [
            call for call in made if (chosen[call][tensor].flatten() != floats[call][tensor.origin].flatten()).any()
        ]
        if not other:
            continue
        count = near_ties.tally(
            decision, ((chosen[call][tensor], floats[call][tensor.origin], floats[call]) for call in made)
        )
        near = all(near_ties.is_near_in_rank(decision, chosen[call][tensor], floats[call]) for call in other)
        if count.differing > count.allowed or not near:
            why = f"at most {count.allowed} could be ties" if near else "some pick a value that is far from the best"
            reason = f"{count.differing} of its {count.total} results differ from float's, and {why}"
            return Ties(expectation, too_many=Cause(tensor.op, "quantization", reason))
        slack = _slack(tensor, floats, values, expectation, report)
        if slack is None:
            return Ties(expectation)
        differing.update(other)
        wrong.update(
            call for call in other if not near_ties.is_tie(decision, chosen[call][tensor], floats[call], slack[call])
        )
        notes.append(
            f"{tensor.label}: {count.differing} of {count.total} results differ from float's, each where the values "
            "behind it lie within rounding of each other"
        )
    tied = differing - wrong

    def merged(old: Sequence[Tensors], new: Sequence[Mapping[Node, Any]], graph: GraphModule) -> Sequence[Tensors]:
        final = graph.graph.output_node()
        return LazySequence(lambda call: tuple(new[call][final]) if call in tied else old[call], numbers)

    followed = dataclasses.replace(
        expectation,
        floats=merged(expectation.floats, floats, graphs[0]),
        quantized=expectation.quantized and merged(expectation.quantized, values, graphs[1]),
    )
    return Ties(followed, () if wrong else notes)


def _op(node: Node) -> Node:
    return decision.op if (decision := near_ties.decision_of(node)) else node


def _choices(trace: Trace, tensors: list[OpTensor], outputs: Tensors, call: int, report: OpReport | None) -> Choices:
    """The real program's own decisions where it returns them, and else those of the program that was read."""
    intermediates = report.read_in(call) if report else {}
    choices = {tensor: intermediates[tensor.node] for tensor in tensors if tensor.node in intermediates}
    by_origin = {tensor.origin: tensor for tensor in tensors}
    for node, output in zip(queries.outputs(trace.captured.graph), outputs, strict=True):
        moves = []
        while node in Kind.RESHAPE or node in Kind.TRANSPOSE or node in Kind.CAST:
            moves.append(node)
            node = node.all_input_nodes[0]
        if node in by_origin and (not moves or output.numel() == trace.floats.like(node).numel()):
            decided = output.round() if output.is_floating_point() else output
            choices[by_origin[node]] = _undone(trace, decided, node, moves[::-1]) if moves else decided
    return choices


def _undone(trace: Trace, output: torch.Tensor, source: Node, moves: list[Node]) -> torch.Tensor:
    places = torch.arange(output.numel()).view(trace.floats[source].shape)
    for move in moves:
        if move in Kind.TRANSPOSE:
            places = move.target(places, *map_arg(move.args[1:], trace.floats.__getitem__))  # type: ignore[operator]
        places = places.reshape(trace.floats[move].shape)
    return output.flatten()[places.flatten().argsort()].view(trace.floats[source].shape)


def _slack(
    tensor: OpTensor,
    floats: Sequence[Mapping[Node, Any]],
    values: Sequence[Mapping[Node, Any]],
    expectation: Expectation,
    report: OpReport | None,
) -> Sequence[dict[Node, torch.Tensor]] | None:
    """For each call, how far rounding moves each value behind the decision. None if the values are wrong."""
    varying = queries.input_dependent(cast(GraphModule, tensor.origin.graph.owning_module))
    operands = []
    for origin, node in zip(_op(tensor.origin).args[:2], _op(tensor.node).args[:2], strict=False):
        if not (isinstance(origin, Node) and isinstance(node, Node) and floats[0][origin].is_floating_point()):
            continue
        lost = Difference.pooled(paired(_of(values, node), _of(floats, origin)))
        if origin in varying and not expectation.tolerances.soundness_rule().passes(lost):
            return None
        operands.append(
            (origin, node, _TYPICAL * lost.rms_error, _backend_error(node, values, lost, expectation, report))
        )

    def in_call(exact: Mapping[Node, Any], rounded: Mapping[Node, Any]) -> dict[Node, torch.Tensor]:
        slack = {}
        for origin, node, most, backend in operands:
            moved = (rounded[node] - exact[origin]).abs().nan_to_num(0, 0, 0).clamp(max=most)
            slack[origin] = moved + near_ties.rounding_of(node, exact[origin]) + backend
        return slack

    return lazy_map(in_call, floats, values)


def _of(calls: Sequence[Mapping[Node, Any]], node: Node) -> Sequence[torch.Tensor]:
    return lazy_map(lambda values: values[node], calls)


def _backend_error(
    node: Node,
    values: Sequence[Mapping[Node, Any]],
    lost: Difference,
    expectation: Expectation,
    report: OpReport | None,
) -> float:
    """How far the backend moves an operand: measured if the ops were read, and else what an output may be off by."""
    if queries.producer(node).op in ("placeholder", "get_attr"):
        return 0.0
    if report is None:
        return 2 * lost.rms * float(10 ** (-expectation.tolerances.backend_rule(None).db / 20))
    error = Difference.pooled(paired(report.references.as_used(node), _of(picked(values, report.calls), node)))
    return _TYPICAL * error.rms_error if error.sqnr_db > 0 else 0.0
