"""Letting the references follow the target where it broke a tie the other way, so that all after it is still judged."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.accuracy import ties
from pytest_qnn.accuracy.difference import Difference, pool
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.trace import Cause, Tap, Trace, evaluate
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.tensors import Tensors

# An error beyond this many times the typical one is clipping or a fault, and not rounding.
_TYPICAL = 5
Choices = dict[Tap, torch.Tensor]


def decisions_in(trace: Trace) -> list[Tap]:
    return [tap for tap in trace.taps if ties.decision_of(tap.origin) and ties.decision_of(tap.node)]


class Ties(NamedTuple):
    expectation: Expectation  # with the references following the target, where its other decisions are ties
    notes: Sequence[str] = ()
    too_many: Cause | None = None  # an op whose decisions differ too often, or by too much, to be ties


def follow_ties(expectation: Expectation, outputs: Sequence[Tensors], report: OpReport | None) -> Ties:
    """Let the references take the target's decisions, if those that differ from float's are few and near."""
    trace = expectation.trace
    if not (trace and (taps := decisions_in(trace))):
        return Ties(expectation)
    calls = trace.captured.calls
    graphs = (trace.captured.graph, trace.graph)
    keep = {each for tap in taps for node in (tap.origin, tap.node) for each in (node, *_op(node).all_input_nodes)}
    keep |= {graph.graph.output_node() for graph in graphs}
    chosen: list[Choices] = [_choices(trace, taps, outputs[call], call, report) for call in range(len(calls))]
    forced = [{n: x for tap, x in each.items() for n in (tap.origin, tap.node)} for each in chosen]

    def force(call: int, node: Node, value: Any) -> Any:
        return forced[call][node].to(value.dtype).reshape(value.shape) if node in forced[call] else value

    try:
        floats, values = (evaluate(graph, calls, force, keep) for graph in graphs)
    except (RuntimeError, IndexError):  # wild indices
        return Ties(expectation)
    notes = []
    differing = set[int]()
    wrong = set[int]()
    for tap in taps:
        made = {call: each[tap] for call, each in enumerate(chosen) if tap in each}
        other = {call: int((x.flatten() != floats[call][tap.origin].flatten()).sum()) for call, x in made.items()}
        if not any(other.values()):
            continue
        slack = _slack(tap, floats, values, expectation, report)
        decision = ties.decision_of(tap.origin)
        if not decision:
            return Ties(expectation)
        count = ties.tally(decision, [(x, floats[call][tap.origin], floats[call]) for call, x in made.items()])
        near = all(ties.is_near_in_rank(decision, x, floats[call]) for call, x in made.items() if other[call])
        if count.differing > count.allowed or not near:
            why = f"at most {count.allowed} could be ties" if near else "some pick a value that is far from the best"
            reason = f"{count.differing} of its {count.total} results differ from float's, and {why}"
            return Ties(expectation, too_many=Cause(tap.op, "quantization", reason))
        if not slack:
            return Ties(expectation)
        differing |= {call for call in made if other[call]}
        wrong |= {c for c in made if other[c] and not ties.is_tie(decision, made[c], floats[c], slack[c])}
        notes.append(
            f"{tap.label}: {sum(other.values())} of {count.total} results differ from float's, each where the values "
            "behind it lie within rounding of each other"
        )

    def merged(old: Sequence[Tensors], new: Sequence[Mapping[Node, Any]], final: Node) -> list[Tensors]:
        return [tuple(new[call][final]) if call in differing - wrong else old[call] for call in range(len(calls))]

    followed = dataclasses.replace(
        expectation,
        floats=merged(expectation.floats, floats, graphs[0].graph.output_node()),
        quantized=expectation.quantized and merged(expectation.quantized, values, graphs[1].graph.output_node()),
    )
    return Ties(followed, () if wrong else notes)


def _op(node: Node) -> Node:
    return decision.op if (decision := ties.decision_of(node)) else node


def _choices(trace: Trace, taps: list[Tap], outputs: Tensors, call: int, report: OpReport | None) -> Choices:
    """The real program's own decisions where it returns them, and else those of the program that was read."""
    readings = report.redo.readings[report.calls.index(call)] if report and call in report.calls else {}
    choices = {tap: readings[tap.node] for tap in taps if tap.node in readings}
    by_origin = {tap.origin: tap for tap in taps}
    for node, output in zip(queries.outputs(trace.captured.graph), outputs, strict=True):
        moves = []
        while node in Kind.RESHAPE or node in Kind.TRANSPOSE or node in Kind.CAST:
            moves.append(node)
            node = node.all_input_nodes[0]
        if node in by_origin and (not moves or output.numel() == trace.floats[node].numel()):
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
    tap: Tap,
    floats: Sequence[Mapping[Node, Any]],
    values: Sequence[Mapping[Node, Any]],
    expectation: Expectation,
    report: OpReport | None,
) -> list[dict[Node, torch.Tensor]]:
    """For each call, how far rounding moves each value behind the decision. Empty if the values are wrong."""
    slack: list[dict[Node, torch.Tensor]] = [{} for _ in floats]
    varying = queries.input_dependent(cast(GraphModule, tap.origin.graph.owning_module))
    for origin, node in zip(_op(tap.origin).args[:2], _op(tap.node).args[:2], strict=False):
        if not (isinstance(origin, Node) and isinstance(node, Node) and floats[0][origin].is_floating_point()):
            continue
        lost = Difference(pool(each[node] for each in values), pool(each[origin] for each in floats))
        if origin in varying and not expectation.tolerances.soundness_rule().passes(lost):
            return []
        backend = _backend_error(node, values, lost, expectation, report)
        for call, (exact, rounded) in enumerate(zip(floats, values, strict=True)):
            moved = (rounded[node] - exact[origin]).abs().nan_to_num(0, 0, 0).clamp(max=_TYPICAL * lost.rms_error)
            slack[call][origin] = moved + ties.rounding_of(node, exact[origin]) + backend
    return slack


def _backend_error(
    node: Node,
    values: Sequence[Mapping[Node, Any]],
    lost: Difference,
    expectation: Expectation,
    report: OpReport | None,
) -> float:
    """Measured if the ops were read, and else what the rule for an output would allow."""
    if queries.producer(node).op in ("placeholder", "get_attr"):
        return 0.0
    if report is None:
        return 2 * lost.rms * float(10 ** (-expectation.tolerances.backend_rule(None).db / 20))
    seen = pool(report.redo.seen(node, position) for position in range(len(report.calls)))
    error = Difference(seen, pool(values[call][node] for call in report.calls))
    return _TYPICAL * error.rms_error if error.sqnr_db > 0 else 0.0
