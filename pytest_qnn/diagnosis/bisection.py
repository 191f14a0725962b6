"""Finding the first op with which the graph fails, when neither the error nor the reading of the ops tells."""

from __future__ import annotations

import bisect
import dataclasses

from torch.fx import Node

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.trace import OpTensor, Trace
from pytest_qnn.diagnosis.findings import Failure, Suspect
from pytest_qnn.errors import LoweringError, NotDelegated, QnnError
from pytest_qnn.execution.runner import GraphRunner
from pytest_qnn.graph import queries

_STEP_CHANGE_DB = 10


def by_bisection(failure: Failure, trace: Trace, runner: GraphRunner) -> Suspect:
    """Run ever shorter starts of the graph, each uncut, and return the op with which the failure begins."""
    expectation = failure.verdict.expectation if failure.verdict else None
    # What follows from an op that the user has accepted differs from the reference by right.
    excused = queries.descendants([op for op in trace.ops if expectation and expectation.allow_inexact.covers_node(op)])
    tensors = [tensor for tensor in trace.tensors if tensor.origin not in excused]
    seen: dict[OpTensor, float] = {}

    def fails_up_to(index: int) -> bool:
        last = tensors[index]
        ends = (
            [last]
            if expectation
            else [tensor for tensor in tensors[: index + 1] if _is_open(tensor.origin, last.origin)]
        )
        graph = trace.cutter.segment([tensor.node for tensor in ends]).as_graph()
        try:
            program = runner.lower(graph, trace.captured.signature.example)
            if isinstance(failure.error, LoweringError):
                return False
            outputs = runner.run(graph, program, trace.calls if expectation else trace.captured.calls)
        except QnnError as other:
            if expectation and not isinstance(other, NotDelegated):  # that one means: nothing but views so far
                raise
            return type(other) is type(failure.error)
        if expectation is None:
            return False
        difference = Difference(outputs[-1][0], trace.values[last.node], queries.step_of(last.node))
        seen[last] = difference.sqnr_db
        return (
            _is_wrong(last, difference, expectation) if outputs[-1][0].is_floating_point() else difference.max_error > 0
        )

    if expectation is None:  # the whole graph is known to fail
        index = bisect.bisect_left(range(len(tensors) - 1), True, key=fails_up_to)
        reason = "the graph up to the op before does not fail in this way, and with this op it does"
        return Suspect(tensors[index].op, reason) if tensors else Suspect(None)
    try:
        index = bisect.bisect_left(range(len(tensors)), True, key=fails_up_to)
    except TimeoutError:
        index = -1
    figures = {tensor: (seen[tensor], None) for tensor in tensors if tensor in seen}
    if index < 0:
        return Suspect(None, "not found in time; the fault lies where the figures fall", figures)
    if index == len(tensors):
        return Suspect(None, "not found; the fault does not show when the graph is cut short", figures)
    if index and seen.get(tensors[index - 1], 200) - seen.get(tensors[index], 0) < _STEP_CHANGE_DB:
        return Suspect(None, "no single op; the error grows a little at each op", figures)
    reason = "the graph is right up to the op before, and wrong with this one; they may be fused"
    return Suspect(tensors[index].op, reason, figures)


def _is_wrong(tensor: OpTensor, difference: Difference, expectation: Expectation) -> bool:
    depth = sum(map(queries.is_op, queries.ancestors(tensor.origin)))
    return not dataclasses.replace(expectation.tolerances, depth=depth).backend_rule(None).passes(difference)


def _is_open(node: Node, last: Node) -> bool:
    """Whether nothing up to `last` uses it, so that it would be dropped unless it is returned."""
    return all(last < user for user in node.users if queries.is_op(user) or user.users)
