"""The first op that the backend gets wrong.

The graph is lowered again with every op's result as an extra output. Each op is then redone on the CPU from the
target's own inputs, which tells an op that errs from one that inherits an error. Unlike QNN's tensor dump, this
needs no guessing at layouts and renamed nodes. Extra outputs can undo a fusion; if that changes the fault, the
graph is bisected instead.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import re
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.references import step_of
from pytest_qnn.accuracy.trace import Tap, Trace, evaluate
from pytest_qnn.accuracy.verdict import judge
from pytest_qnn.diagnosis.subject import Finding, Subject
from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import Tensors

# An op is a culprit if it is nearly as bad as the worst one: a milder error before it is not the cause.
_NEAR_THE_WORST_DB = 10


def find(subject: Subject, trace: Trace, deadline: float) -> Finding:
    taps = trace.taps
    if len({tap.op for tap in taps}) == 1:
        return Finding(taps[0], "it is the only op", {})
    outputs = queries.outputs(trace.graph)
    extra = [tap.node for tap in taps if tap.node not in outputs]
    with contextlib.suppress(LoweringError, NotDelegated, ExecutionError):
        calls = _run(subject, trace, [*outputs, *extra], deadline)
        if _fails_alike(subject, [call[: len(outputs)] for call in calls]):
            return _from_taps(subject, trace, dict(zip([*outputs, *extra], calls[trace.call], strict=True)))
    return _by_bisection(subject, trace, deadline)


def _fails_alike(subject: Subject, outputs: list[Tensors]) -> bool:
    """Whether the extra outputs left the fault as it was, and brought no worse one of their own."""
    now, before = judge(subject.expectation, outputs), subject.verdict.accuracy
    return bool(now[1]) and (now[0].sqnr_db or 0) >= ((before and before.sqnr_db) or 0) - _NEAR_THE_WORST_DB


def _from_taps(subject: Subject, trace: Trace, on_target: dict[Node, torch.Tensor]) -> Finding:
    def from_the_target(node: Node, value: Any) -> Any:
        source = node if node in on_target else None
        if source is None and queries.is_dequantize(node):  # each consumer has a dequantize of its own
            source = next((twin for twin in node.all_input_nodes[0].users if twin in on_target), None)
        return value if source is None else on_target[source].clone()

    redone = evaluate(trace.graph, trace.captured.calls[: trace.call + 1], from_the_target)
    alone = {tap: Difference(on_target[tap.node], redone[tap.node], step_of(tap.node)) for tap in trace.taps}
    figures: dict[Tap, tuple[float, float | None]] = {
        tap: (Difference(on_target[tap.node], trace.values[tap.node]).sqnr_db, alone[tap].sqnr_db) for tap in trace.taps
    }
    wrong = {
        tap: alone[tap].sqnr_db
        for tap in trace.taps
        if not _is_rounding(subject, trace, tap, alone[tap], len(tap.parts))
    }
    if not wrong:
        return Finding(
            None, "no single op; each op is within rounding on its own inputs, and the small errors add up", figures
        )
    first = next(tap for tap, db in wrong.items() if db <= max(min(wrong.values()), 0) + _NEAR_THE_WORST_DB)
    reason = f"given the target's own inputs, its output is off by {wrong[first]:.1f} dB: a step change, not rounding"
    others = [tap.label for tap in wrong if tap.op is not first.op]
    advice = f"also beyond rounding: {', '.join(others[:3])}{' and more' if others[3:] else ''}" if others else ""
    return Finding(first, reason, figures, advice)


def _by_bisection(subject: Subject, trace: Trace, deadline: float) -> Finding:
    seen: dict[Tap, float] = {}

    def wrong_up_to(index: int) -> bool:
        tap = trace.taps[index]
        try:
            (output,) = _run(subject, trace, [tap.node], deadline)[trace.call]
        except NotDelegated:  # nothing but views so far
            return False
        difference = Difference(output, trace.values[tap.node], step_of(tap.node))
        seen[tap] = difference.sqnr_db
        return not _is_rounding(subject, trace, tap, difference, index + 1)

    try:
        index = bisect.bisect_left(range(len(trace.taps)), True, key=wrong_up_to)
    except TimeoutError:
        index = None
    figures: dict[Tap, tuple[float, float | None]] = {tap: (seen[tap], None) for tap in trace.taps if tap in seen}
    if index is None:
        return Finding(None, "not found in time; the fault lies where the figures fall", figures)
    if index == len(trace.taps):
        return Finding(None, "not found; the fault does not show when the graph is cut short", figures)
    tap = trace.taps[index]
    if index and seen.get(trace.taps[index - 1], 200) - seen[tap] < _NEAR_THE_WORST_DB:
        return Finding(None, "no single op; the error grows a little at each op", figures)
    return Finding(tap, "the graph is right up to the op before, and wrong with this one; they may be fused", figures)


def _is_rounding(subject: Subject, trace: Trace, tap: Tap, difference: Difference, depth: int) -> bool:
    if not trace.values[tap.node].is_floating_point():
        return difference.max_error == 0
    scale = dataclasses.replace(subject.expectation.tolerances, depth=depth)
    return scale.backend_rule(None).passes(difference)


def _out_of_place(node: Node) -> None:
    """`hidden += residual` would overwrite the result that is read out before it. A write to state stays."""
    name = re.fullmatch(r"aten\.(\w+[a-z0-9])_\.(\w+)", queries.op_name(node.target))
    if name and node.all_input_nodes[0].op == "call_function":
        node.target = getattr(getattr(torch.ops.aten, name[1], None), name[2], node.target)


def _run(subject: Subject, trace: Trace, outputs: list[Node], deadline: float) -> list[Tensors]:
    graph, copies = Graph(), dict[Node, Node]()
    graph.graph_copy(trace.graph.graph, copies)
    graph.output(tuple(copies[node] for node in outputs))
    for node in graph.nodes:
        _out_of_place(node)
    module = GraphModule(trace.graph, graph)
    graph.eliminate_dead_code()
    module.recompile()
    return subject.run(module, deadline)
