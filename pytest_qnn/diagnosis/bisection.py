"""Finding the first op with which the graph fails, when neither the error nor the reading of the ops tells."""

from __future__ import annotations

import bisect
import dataclasses

from torch.fx import Node

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.taps import with_outputs
from pytest_qnn.accuracy.trace import Tap, Trace
from pytest_qnn.diagnosis.findings import Failure, Suspect
from pytest_qnn.errors import LoweringError, NotDelegated, QnnError
from pytest_qnn.graph import queries
from pytest_qnn.lab.lab import Lab

_STEP_CHANGE_DB = 10


def by_bisection(failure: Failure, trace: Trace, lab: Lab) -> Suspect:
    expectation = failure.verdict.expectation if failure.verdict else None
    # What follows from an op that the user has accepted differs from the reference by right.
    excused = queries.descendants([op for op in trace.ops if expectation and expectation.allow_inexact.covers_node(op)])
    taps = [tap for tap in trace.taps if tap.origin not in excused]
    seen: dict[Tap, float] = {}

    def fails_up_to(index: int) -> bool:
        last = taps[index]
        ends = [last] if expectation else [tap for tap in taps[: index + 1] if _is_open(tap.origin, last.origin)]
        graph = with_outputs(trace.graph, [tap.node for tap in ends], instead=True)
        try:
            program = lab.lower(graph, trace.captured.signature.example)
            if isinstance(failure.error, LoweringError):
                return False
            outputs = lab.run(graph, program, trace.calls if expectation else trace.captured.calls)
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
        index = bisect.bisect_left(range(len(taps) - 1), True, key=fails_up_to)
        reason = "the graph up to the op before does not fail in this way, and with this op it does"
        return Suspect(taps[index].op, reason) if taps else Suspect(None)
    try:
        index = bisect.bisect_left(range(len(taps)), True, key=fails_up_to)
    except TimeoutError:
        index = -1
    figures = {tap: (seen[tap], None) for tap in taps if tap in seen}
    if index < 0:
        return Suspect(None, "not found in time; the fault lies where the figures fall", figures)
    if index == len(taps):
        return Suspect(None, "not found; the fault does not show when the graph is cut short", figures)
    if index and seen.get(taps[index - 1], 200) - seen.get(taps[index], 0) < _STEP_CHANGE_DB:
        return Suspect(None, "no single op; the error grows a little at each op", figures)
    reason = "the graph is right up to the op before, and wrong with this one; they may be fused"
    return Suspect(taps[index].op, reason, figures)


def _is_wrong(tap: Tap, difference: Difference, expectation: Expectation) -> bool:
    depth = sum(map(queries.is_op, queries.ancestors(tap.origin)))
    return not dataclasses.replace(expectation.tolerances, depth=depth).backend_rule(None).passes(difference)


def _is_open(node: Node, last: Node) -> bool:
    """Whether nothing up to `last` uses it, so that it would be dropped unless it is returned."""
    return all(last < user for user in node.users if queries.is_op(user) or user.users)
