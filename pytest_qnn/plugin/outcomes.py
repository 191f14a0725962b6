"""Putting a test's records on its report, in builtin types, where the test runs."""

from __future__ import annotations

import contextlib
import platform
import shutil
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_qnn.errors import QnnError
from pytest_qnn.plugin.cases import parameter, rerun_command, soc_of, without_soc
from pytest_qnn.plugin.fixtures import CALLER
from pytest_qnn.plugin.markers import UNSUPPORTED
from pytest_qnn.plugin.state import STATE

if TYPE_CHECKING:
    from pytest_qnn.records import Record

_MESSAGE_LIMIT = 4000


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost: xfail and skip have had their say by then
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    soc = soc_of(item)
    if soc is None or (report.when != "call" and report.passed):
        return report
    from pytest_qnn.records import Record, plain
    from pytest_qnn.toolchain.sdk import versions

    target = item.config.stash[STATE].settings.target
    caller = item.stash.get(CALLER, None)
    records = caller.unreported() if caller else []
    outcome = _outcome(item, report, [record.stage for record in records])
    if outcome == "passed" and caller and caller.lowered and not caller.records:
        outcome, records = "compiled", [caller.lowered]
    error = call.excinfo.value if call.excinfo else None
    if outcome != "failed":
        for record in records:  # the test expected this error, so its folder is of no use
            if record.artifacts:
                shutil.rmtree(record.artifacts, ignore_errors=True)
                with contextlib.suppress(OSError):
                    item.config.stash[STATE].settings.artifacts_dir.rmdir()
                record.artifacts = None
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
        properties = _properties(record, sum(name.startswith("qnn.soc") for name, _ in item.user_properties))
        item.user_properties += properties
        report.user_properties += properties
        if record.profile or (record.accuracy and not record.stage):
            report.sections.append((f"qnn: {record.soc}, {record.precision}, {record.target}", _section(record)))
    return report


def _outcome(item: pytest.Item, report: pytest.TestReport, stages: list[str | None]) -> str:
    if report.skipped:
        return (
            "xfailed" if hasattr(report, "wasxfail") else "unsupported" if item.stash.get(UNSUPPORTED, 0) else "skipped"
        )
    if report.failed:
        return "failed"
    if stages and stages[-1] in ("quantize", "lower", "partition"):
        return "refused"  # the test passed by expecting that, which must not read as a working op
    return "compiled" if item.config.stash[STATE].settings.compile_only else "passed"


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


def _properties(record: Record, number: int) -> list[tuple[str, Any]]:
    """Flat values for JUnit. A test's second module gets `qnn.soc.2`, and so on."""
    from pytest_qnn.profiling import latency
    from pytest_qnn.records import plain

    values = {name: getattr(record, name) for name in ("soc", "target", "precision", "device")}
    values["sqnr_db"] = record.accuracy and record.accuracy.sqnr_db
    values |= latency.properties(record.profile) if record.profile else {}
    suffix = f".{number + 1}" if number else ""
    return [(f"qnn.{name}{suffix}", plain(value)) for name, value in values.items() if value not in (None, "")]


def _section(record: Record) -> str:
    from pytest_qnn.profiling import latency

    lines = [f"accuracy: {record.accuracy}"] if record.accuracy else []
    lines += [latency.describe(record.profile)] if record.profile else []
    return "\n".join(lines + ([f"baseline: {record.baseline}"] if record.baseline else []))
