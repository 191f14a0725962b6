"""Updating a test's saved programs and its failure's folder once it has ended, and telling of that in the summary."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest

from pytest_qnn.errors import QnnError
from pytest_qnn.plugin.cases import case_of, soc_of
from pytest_qnn.plugin.fixtures import VERIFIED_PROGRAMS, failure_folder_of
from pytest_qnn.plugin.state import PluginState
from pytest_qnn.precision import PRECISION_IN_AN_ID
from pytest_qnn.records import Record, Soc, plain
from pytest_qnn.reports.saved_files import Candidate, SavedPrograms, Update
from pytest_qnn.util.failure_folder import failures_of, remove_failure
from pytest_qnn.util.locks import Stamp
from pytest_qnn.util.tables import first_lines, printable

_LINES_SHOWN = 20


@dataclass
class _RunningTest:
    """A test with the reports of its phases and subtests so far."""

    item: pytest.Item
    soc: Soc
    earlier_failures: dict[Path, Stamp]  # the folders that it had when it started
    reports: list[pytest.TestReport] = field(default_factory=list)

    @property
    def outcome(self) -> Literal["passed", "failed", "skipped", "rerun"]:
        """The test's outcome. An attempt that is to be rerun does not count, and an expected failure is a failure."""
        if any(str(report.outcome) == "rerun" for report in self.reports):
            return "rerun"
        if any(report.failed for report in self.reports):
            return "failed"
        calls = [report for report in self.reports if report.when == "call"]  # the subtests come first
        if calls and calls[-1].passed:
            return "passed"
        return "failed" if calls and hasattr(calls[-1], "wasxfail") else "skipped"


class Saver:
    def __init__(self, state: PluginState) -> None:
        self._state = state
        self._programs = SavedPrograms.of(state.settings, state.config.rootpath)
        self._running: _RunningTest | None = None
        self._lines: list[str] = []
        self._modules: set[str] = set()  # those that were collected
        self._tests: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        soc = soc_of(item)
        self._running = _RunningTest(item, soc, failures_of(failure_folder_of(item))) if soc else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # no plugin has counted the report yet, or sent it to the controller
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        if test := self._running:
            test.reports.append(report)
            if report.when == "teardown":
                self._running = None
                self._end(test, report)
        self._lines += getattr(report, "qnn_saving", [])
        return (yield)

    def _end(self, test: _RunningTest, teardown: Any) -> None:
        if test.outcome == "passed":
            for folder, stamp in test.earlier_failures.items():
                remove_failure(folder, stamp, self._state.settings.target)
        candidates = []
        if VERIFIED_PROGRAMS in test.item.stash:
            candidates = test.item.stash[VERIFIED_PROGRAMS].take()
            del test.item.stash[VERIFIED_PROGRAMS]
        try:
            update = self._update(test, candidates)
        except QnnError as error:
            self._fail(test, teardown, f"{type(error).__name__}: {error.message}")
            return
        if update.saved or update.lines:
            teardown.qnn_saved = plain(update.saved)
            teardown.qnn_saving = plain(update.lines)

    def _update(self, test: _RunningTest, candidates: list[Candidate]) -> Update:
        if self._programs is None or test.outcome == "rerun":
            return Update()
        if test.outcome == "passed":
            return self._programs.after_a_pass(case_of(test.item), test.soc, candidates)
        if test.outcome == "failed":
            return self._programs.after_a_failure(case_of(test.item), test.soc)
        return self._programs.after_a_skip(case_of(test.item), test.soc)

    def _fail(self, test: _RunningTest, teardown: Any, message: str) -> None:
        """Make an error of the test's teardown, unless it has one."""
        if teardown.failed:
            teardown.qnn_saving = [message]
            return
        teardown.outcome = "failed"
        teardown.longrepr = message
        part = next(report.qnn for report in reversed(test.reports) if hasattr(report, "qnn"))
        record = Record(test.soc.name, part["records"][0]["precision"], self._state.settings.target)
        teardown.qnn = part | plain({"outcome": "failed", "message": message, "records": [record], "subtest": False})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if self._programs and report.passed and report.nodeid.endswith(".py"):
            self._modules.add(report.nodeid)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._programs:
            self._tests.add(plain(_at_any_precision(case_of(item))))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._state.is_worker:
            collected = [plain(sorted(self._modules)), sorted(self._tests)]
            getattr(session.config, "workeroutput")["qnn_collected"] = collected  # noqa: B009

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        modules, tests = getattr(node, "workeroutput", {}).get("qnn_collected", ((), ()))
        self._modules.update(modules)
        self._tests.update(tests)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._programs is None or self._state.is_worker:
            return
        lines = [*self._lines, *self._stale_lines(self._programs)]
        moves = [line for line in lines if line.startswith("moved: ")]  # no later run could show these again
        others = [line for line in lines if not line.startswith("moved: ")]
        others = first_lines(others, _LINES_SHOWN, whole=terminalreporter.verbosity > 0, rest="more on saved programs")
        for line in moves + others:
            terminalreporter.write_line(printable(line), yellow=True)

    def _stale_lines(self, programs: SavedPrograms) -> list[str]:
        """Tell of the saved programs whose tests are gone.

        A test is gone if its file is, or if that file was collected whole and without it.
        """
        config = self._state.config
        collects_whole_files = not (config.getoption("lf", False) or any("::" in str(path) for path in config.args))
        lines = []
        for path, test in programs.tests().items():
            module = test.partition("::")[0]
            is_missing = collects_whole_files and module in self._modules and _at_any_precision(test) not in self._tests
            if is_missing or not (config.rootpath / module).exists():
                lines.append(f"stale: {path} was saved by {test}, which no longer exists. Delete it and its record.")
        return lines


def _at_any_precision(test: str) -> str:
    """The id without its precision, since another run may ask for other precisions."""
    return PRECISION_IN_AN_ID.sub("", test)
