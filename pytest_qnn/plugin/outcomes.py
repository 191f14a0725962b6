"""Putting a test's records on its report, in builtin types, where the test runs."""

from __future__ import annotations

import platform
from collections.abc import Generator
from typing import Any

import pytest

from pytest_qnn.errors import QnnError
from pytest_qnn.plugin.cases import parameter, rerun_command, soc_of, without_soc
from pytest_qnn.plugin.fixtures import RECORDER
from pytest_qnn.plugin.markers import UNSUPPORTED
from pytest_qnn.plugin.state import STATE
from pytest_qnn.records import Outcome, Record, plain
from pytest_qnn.reports.outcomes import discard_artifacts, junit_properties, outcome_of_pass, section

_MESSAGE_LIMIT = 4000


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost: xfail and skip have had their say by then
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    soc = soc_of(item)
    if soc is None or (report.when != "call" and report.passed):
        return report
    from pytest_qnn.toolchain.sdk import versions

    target = item.config.stash[STATE].settings.target
    recorder = item.stash.get(RECORDER, None)
    records = recorder.unreported() if recorder else []
    outcome = _outcome(item, report, records)
    if outcome == "passed" and recorder and recorder.lowered and not recorder.records:
        outcome, records = "compiled", [recorder.lowered]
    error = call.excinfo.value if call.excinfo else None
    if outcome != "failed":
        discard_artifacts(records)
    elif isinstance(error, QnnError) and call.excinfo and not item.config.getoption("fulltrace", False):
        report.longrepr = _short_traceback(item, call.excinfo)
    shown = records or [Record(soc.name, parameter(item, "qnn_precision") or "", target)]
    report.qnn = plain(
        {
            "test": without_soc(item.nodeid),
            "outcome": outcome,
            "message": _message(report, error)[:_MESSAGE_LIMIT],
            "rerun": rerun_command(item),
            "host": platform.node(),
            "toolchain": versions(),
            "records": shown,
        }
    )
    for record in shown:
        properties = junit_properties(record, sum(name.startswith("qnn.soc") for name, _ in item.user_properties))
        item.user_properties += properties
        report.user_properties += properties
        if record.profile or (record.accuracy and not record.stage):
            report.sections.append((f"qnn: {record.soc}, {record.precision}, {record.target}", section(record)))
    return report


def _outcome(item: pytest.Item, report: pytest.TestReport, records: list[Record]) -> Outcome:
    if report.skipped:
        return (
            "xfailed" if hasattr(report, "wasxfail") else "unsupported" if item.stash.get(UNSUPPORTED, 0) else "skipped"
        )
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
