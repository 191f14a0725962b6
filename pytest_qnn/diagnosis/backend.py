"""The op that the backend gets wrong.

The verdict has mostly found it already. If the extra outputs undid the fault, the graph is bisected instead.
"""

from __future__ import annotations

import bisect
import dataclasses

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.judging import Inside, Verdict, judge
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.references import step_of
from pytest_qnn.accuracy.taps import with_outputs
from pytest_qnn.accuracy.trace import Tap, Trace
from pytest_qnn.accuracy.verdict import judge_outputs
from pytest_qnn.diagnosis.subject import Figures, Finding, Subject
from pytest_qnn.errors import NotDelegated
from pytest_qnn.graph import queries

_STEP_CHANGE_DB = 10


def find(subject: Subject, trace: Trace, deadline: float) -> Finding:
    verdict = subject.verdict
    if trace.is_one_op:
        return Finding(trace.ops[0], "it is the only op", {})
    if verdict.report is None and subject.read:  # the test checks only outputs
        verdict = judge(verdict.expectation, subject.outputs, Inside(trace, subject.read))
    if (report := verdict.report) and verdict.cause:
        others = [each.group.tap.label for each in report.wrong if each.group.op is not verdict.cause.op]
        advice = f"also wrong: {', '.join(others[:3])}{' and more' if others[3:] else ''}" if others else ""
        return Finding(verdict.cause.op, verdict.cause.reason, _figures(verdict, report), advice)
    if report and _fails_alike(verdict, report):
        reason = "no single op; each op is within rounding on its own inputs, and the small errors add up"
        return Finding(None, reason, _figures(verdict, report))
    return _by_bisection(subject, trace, deadline)


def _figures(verdict: Verdict, report: OpReport) -> Figures:
    return {each.group.tap: (verdict.so_far.get(each.group.tap), each.sqnr_db) for each in report.results}


def _fails_alike(verdict: Verdict, report: OpReport) -> bool:
    """Whether the program whose ops were checked is as wrong as the real one."""
    accuracy, failures = judge_outputs(verdict.expectation.only(report.calls), report.outputs)
    real = (verdict.accuracy and verdict.accuracy.sqnr_db) or 0
    return bool(failures) and abs((accuracy.sqnr_db or 0) - real) <= _STEP_CHANGE_DB


def _by_bisection(subject: Subject, trace: Trace, deadline: float) -> Finding:
    seen: dict[Tap, float] = {}

    def wrong_up_to(index: int) -> bool:
        tap = trace.taps[index]
        try:
            (output,) = subject.run(with_outputs(trace.graph, [tap.node], instead=True), deadline)[trace.call]
        except NotDelegated:  # nothing but views so far
            return False
        difference = Difference(output, trace.values[tap.node], step_of(tap.node))
        seen[tap] = difference.sqnr_db
        if not output.is_floating_point():
            return difference.max_error > 0
        depth = sum(map(queries.is_op, queries.ancestors(tap.origin)))
        tolerances = dataclasses.replace(subject.verdict.expectation.tolerances, depth=depth)
        return not tolerances.backend_rule(None).passes(difference)

    try:
        index = bisect.bisect_left(range(len(trace.taps)), True, key=wrong_up_to)
    except TimeoutError:
        index = None
    figures: Figures = {tap: (seen[tap], None) for tap in trace.taps if tap in seen}
    if index is None:
        return Finding(None, "not found in time; the fault lies where the figures fall", figures)
    if index == len(trace.taps):
        return Finding(None, "not found; the fault does not show when the graph is cut short", figures)
    tap = trace.taps[index]
    if index and seen.get(trace.taps[index - 1], 200) - seen[tap] < _STEP_CHANGE_DB:
        return Finding(None, "no single op; the error grows a little at each op", figures)
    return Finding(
        tap.op, "the graph is right up to the op before, and wrong with this one; they may be fused", figures
    )
