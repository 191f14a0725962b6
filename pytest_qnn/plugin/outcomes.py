"""Putting a test's records on its report, in builtin types, where the test runs."""

from __future__ import annotations

import platform
from collections.abc import Generator
from typing import Any

import pytest

from pytest_qnn.errors import NothingRuns, QnnError, UnsupportedPrecision
from pytest_qnn.plugin.cases import case_of, parameter, rerun_command, soc_of
from pytest_qnn.plugin.fixtures import RECORDER
from pytest_qnn.plugin.markers import NOT_RUN, UNSUPPORTED, has_known_faults, what_was_fixed
from pytest_qnn.plugin.state import STATE
from pytest_qnn.records import Outcome, Record, plain
from pytest_qnn.reports.outcomes import discard_artifacts, junit_properties, outcome_of_pass, section

_MESSAGE_LIMIT = 12_000
_IN_THE_CALL = pytest.StashKey[bool]()  # a report that is made meanwhile is a subtest's
_SUBTESTS = pytest.StashKey[list[Outcome]]()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Forget an earlier attempt, so that a test that is run again starts afresh."""
    item.stash[_SUBTESTS] = []
    item.stash[NOT_RUN] = ""
    item.user_properties[:] = [each for each in item.user_properties if not str(each[0]).startswith("qnn.")]
    if RECORDER in item.stash:
        del item.stash[RECORDER]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    item.stash[_IN_THE_CALL] = True
    try:
        return (yield)
    finally:
        item.stash[_IN_THE_CALL] = False


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost: xfail and skip have had their say by then
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    soc = soc_of(item)
    if soc is None or (report.when != "call" and report.passed):
        return report
    from pytest_qnn.toolchain.sdk import versions

    error = call.excinfo.value if call.excinfo else None
    subtest = item.stash.get(_IN_THE_CALL, False)
    subtests = item.stash.setdefault(_SUBTESTS, []) if report.when == "call" else []
    _correct(item, report, error, spare_strict=subtest or "xfailed" in subtests)
    recorder = item.stash.get(RECORDER, None)
    records = recorder.unreported() if recorder else []
    outcome = _outcome(item, report, error, records)
    if recorder and report.when == "call" and not subtest:
        lowered = recorder.unverified.records(recorder.name, len(recorder.records))
        if outcome == "passed" and lowered and not recorder.records:
            outcome = "compiled"
        if report.passed or any(record.stage for record in lowered):  # the gate on cost sets the stage
            records += lowered
    if outcome != "failed":
        discard_artifacts(records)
    elif isinstance(error, QnnError) and call.excinfo and not item.config.getoption("fulltrace", False):
        report.longrepr = _short_traceback(item, call.excinfo)
    if subtest:
        subtests.append(outcome)
    shown = records or [
        Record(soc.name, parameter(item, "qnn_precision") or "", item.config.stash[STATE].settings.target)
    ]
    xpassed = error is None and not subtest and not report.skipped and "failed" not in subtests
    report.qnn = plain(
        {
            "test": case_of(item),
            "outcome": outcome,
            "message": _message(report, error)[:_MESSAGE_LIMIT],
            "rerun": rerun_command(item, from_the_root=True),
            "host": platform.node(),
            "toolchain": versions(),
            "records": shown,
            "subtest": subtest,
            "not_run": item.stash.get(NOT_RUN, ""),
            "fixed": what_was_fixed(item) if xpassed and not item.config.stash[STATE].settings.against_emulator else "",
            "after_a_failed_subtest": not subtest and "failed" in subtests,
        }
    )
    earlier = sum(str(name).startswith("qnn.soc") for name, _ in item.user_properties)
    for number, record in enumerate(records if earlier or subtest else shown, earlier):
        properties = junit_properties(record, number)
        item.user_properties += properties
        report.user_properties += properties
        if record.profile or (record.accuracy and not record.stage):
            report.sections.append((f"qnn: {record.soc}, {record.precision}, {record.target}", section(record)))
    return report


def _correct(item: pytest.Item, report: pytest.TestReport, error: BaseException | None, *, spare_strict: bool) -> None:
    """Correct a report's outcome.

    Subtests and unittest catch errors before any hook sees them, and a strict xfail is applied to each subtest.
    """
    if report.failed and isinstance(error, UnsupportedPrecision | NothingRuns):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error.message}")
    elif report.failed and error is None and spare_strict and has_known_faults(item):
        reason = str(report.longrepr).removeprefix("[XPASS(strict)] ")
        report.longrepr = None
        if item.stash.get(_IN_THE_CALL, False):
            report.outcome = "passed"
        else:
            report.outcome = "skipped"
            report.wasxfail = reason


def _outcome(
    item: pytest.Item, report: pytest.TestReport, error: BaseException | None, records: list[Record]
) -> Outcome:
    if report.skipped:
        unsupported = item.stash.get(UNSUPPORTED, False) or isinstance(error, UnsupportedPrecision)
        return "xfailed" if hasattr(report, "wasxfail") else "unsupported" if unsupported else "skipped"
    if report.failed:
        return "failed"
    return outcome_of_pass(records, ran=not item.config.stash[STATE].settings.compile_only)


def _message(report: pytest.TestReport, error: BaseException | None) -> str:
    detail = f"{type(error).__name__}: {getattr(error, 'message', error)}" if error else str(report.longrepr or "")
    if hasattr(report, "wasxfail"):
        return f"{report.wasxfail}\n{detail}".strip()
    return report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else detail


def _short_traceback(item: pytest.Item, failure: pytest.ExceptionInfo[BaseException]) -> Any:
    """The user's frames and our message. The chain of third-party errors behind it is left to --full-trace."""

    def users_frames(info: pytest.ExceptionInfo[BaseException]) -> Any:
        def outside(entry: Any) -> bool:
            module = entry.frame.f_globals.get("__name__", "")
            return module.partition(".")[0] not in ("pytest_qnn", "_pytest", "pluggy", "contextlib")

        return info.traceback.filter(outside).filter(info)

    style = item.config.getoption("tbstyle", "auto")
    return failure.getrepr(style="short" if style == "auto" else style, tbfilter=users_frames, chain=False)
