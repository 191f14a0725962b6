"""Choosing the calls that a failure's folder keeps: those that show the failure, and not a whole validation set."""

from __future__ import annotations

from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.accuracy.tasks import Agreement
from pytest_qnn.accuracy.verdict import Verdict

_CALLS_KEPT = 8
# A target answers several calls at a time, so any of the next few may be the one that it failed in.
_UNANSWERED_CALLS_KEPT = 32


def calls_to_keep(count: int, verdict: Verdict | None, answered: int | None, *, has_state: bool) -> list[int]:
    """The numbers of the calls to keep, in order. The first call is always among them.

    Args:
        count: How many calls the test has.
        verdict: The verdict that failed, if the test got so far.
        answered: If the run failed, how many calls the target had answered.
        has_state: Whether a call can be repeated only after all those before it.
    """
    if count <= _CALLS_KEPT:
        return list(range(count))
    if answered is not None:
        unanswered = range(min(answered, count - 1), min(answered + _UNANSWERED_CALLS_KEPT, count))
        return list(range(unanswered.stop)) if has_state else sorted({0, *unanswered})
    if verdict is None or len(verdict.run.outputs) != count:
        return [0]
    blamed = _blamed_calls(verdict)
    worst_first = _worst_first(verdict)
    if has_state:
        return list(range(max(_CALLS_KEPT, (blamed or worst_first)[0] + 1)))
    return sorted(list(dict.fromkeys([0, *blamed, *worst_first]))[:_CALLS_KEPT])


def _blamed_calls(verdict: Verdict) -> list[int]:
    """The calls with a wrong output, and then those in which a wrong op was read."""
    calls = [wrong.output.calls[0] for wrong in verdict.wrong_outputs]
    trace = verdict.expectation.trace
    if verdict.causes and trace:
        calls += [trace.call, *(verdict.run.ops.calls if verdict.run.ops else ())]
    return calls


def _worst_first(verdict: Verdict) -> list[int]:
    """The user's calls: first those that miss float's class, and then by how far their outputs are from float's."""
    missed = [score.task for score in verdict.scores if not score.met and isinstance(score.task, Agreement)]

    def nearness(call: int) -> tuple[float, float]:
        outputs = verdict.run.outputs[call]
        floats = verdict.expectation.floats[call]
        agreement = min((task.measure([outputs], [floats]) for task in missed), default=1)
        return agreement, min(map(sqnr_db, outputs, floats), default=0)

    return sorted(verdict.expectation.user_calls, key=nearness)
