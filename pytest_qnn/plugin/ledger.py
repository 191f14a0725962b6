"""Each test's one outcome, settled on the controller from all its reports. Whatever is summarized or saved reads it."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_qnn.plugin.cases import without_soc
from pytest_qnn.plugin.state import PluginState
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Record, plain
from pytest_qnn.reports.outcomes import FinishedTest, Part
from pytest_qnn.socs import SOCS


class Ledger:
    def __init__(self, state: PluginState) -> None:
        self._state = state
        self.tests: list[FinishedTest] = []
        self.on_settled: list[Callable[[FinishedTest], None]] = []
        self._pending: dict[tuple[str, object], list[Part]] = {}
        self._handles_sigterm = False

    def pytest_sessionstart(self) -> None:
        """Take SIGTERM, which a cancelled CI job gets, as Ctrl-C. That leaves time to save what has finished."""
        settings = self._state.settings
        saves = settings.report or settings.update_golden or settings.profiling
        unclaimed = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if saves and unclaimed and not self._state.is_worker and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, _interrupt)
            self._handles_sigterm = True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._state.is_worker:
            return
        key = report.nodeid, getattr(report, "node", None)
        if str(report.outcome) == "rerun":  # only the last attempt counts
            self._pending.pop(key, None)
            return
        crashed = report.when not in ("setup", "call", "teardown")
        if part := self._crash(report) if crashed else getattr(report, "qnn", None):
            self._pending.setdefault(key, []).append(part | {"golden": getattr(report, "qnn_golden", None)})
        if crashed or report.when == "teardown":
            parts = self._pending.pop(key, [])
            saved = getattr(report, "qnn_saved", {})
            for record in (record for each in parts for record in each["records"]):
                record["saved"] = saved.get(record["name"])
            self._settle(parts)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        if self._handles_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            for parts in self._pending.values():
                self._settle(parts if any(not part["subtest"] for part in parts) else [])
            return (yield)
        finally:
            if self._handles_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _settle(self, parts: list[Part]) -> None:
        if parts:
            test = FinishedTest(parts)
            self.tests.append(test)
            for listener in self.on_settled:
                listener(test)

    def _crash(self, report: pytest.TestReport) -> Part | None:
        """Make up the record of a test whose worker has died. All that is left of it is its id."""
        words = report.nodeid.partition("[")[2].rpartition("]")[0].split("-")
        if not (soc := next((word for word in reversed(words) if word in SOCS), None)):
            return None
        precision = next((word for word in words if word in PRECISIONS), "")
        test = {"test": without_soc(report.nodeid), "outcome": "failed", "message": str(report.longrepr)}
        records = [plain(Record(soc, precision, self._state.settings.target))]
        return test | {"rerun": "", "host": "", "toolchain": {}, "records": records, "subtest": False}


def _interrupt(*_: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt("the run was ended with SIGTERM")
