"""`--qnn-report`: results.json, kept up to date while the tests run, and the page at the end."""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path

import pytest

from pytest_qnn.errors import InputError
from pytest_qnn.plugin.ledger import Ledger
from pytest_qnn.reports import page
from pytest_qnn.reports.outcomes import FinishedTest
from pytest_qnn.reports.results import ResultRow, Results, check_folder, keep_previous, rows_of, write_results
from pytest_qnn.util.files import write_atomically
from pytest_qnn.util.locks import sole_writer

# Saving takes at most this share of the run. A job that is killed outright loses what ended since the last save.
_SHARE_OF_THE_RUN = 0.02
_ALWAYS_SAVED = 20


class ResultsWriter:
    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self._folder = folder
        self._rows: list[ResultRow] = []
        self._due = -math.inf
        self._all_collected = True
        self._problem = ""
        ledger.on_settled.append(self._add)
        self._lock = contextlib.ExitStack()
        try:
            check_folder(folder)
            self._lock.enter_context(sole_writer(folder))
            keep_previous(folder)
        except OSError as error:
            raise pytest.UsageError(f"--qnn-report: cannot write to {error.filename}: {error.strerror}.") from None
        except InputError as error:
            raise pytest.UsageError(f"--qnn-report: {error}") from None
        self._save(complete=False)  # an earlier run's results must not pass for this one's
        if self._problem:
            raise pytest.UsageError(f"--qnn-report: {self._problem}")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._all_collected &= not report.failed  # under xdist the other modules' tests still run

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        complete = exitstatus in (0, 1) and self._all_collected and not (session.shouldfail or session.shouldstop)
        self._save(complete=complete)
        if self._problem:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._problem:
            terminalreporter.write_line(f"SetupError: the qnn report is not up to date: {self._problem}", red=True)
        else:
            terminalreporter.write_line(f"qnn report: {self._folder / 'index.html'}")

    def pytest_unconfigure(self) -> None:
        self._lock.close()

    def _add(self, test: FinishedTest) -> None:
        self._rows += [row for part in test.parts_with_results for row in rows_of(part)]
        if len(self._rows) < _ALWAYS_SAVED or time.monotonic() > self._due:
            self._save(complete=False)

    def _save(self, *, complete: bool) -> None:
        started = time.monotonic()
        try:
            check_folder(self._folder)  # a test may have written there meanwhile
            write_results(self._folder, self._rows, complete=complete)
            results = Results(self._rows, [] if complete else ["it stopped before its end"])
            write_atomically(self._folder / "index.html", page.render(results))
            self._problem = ""
        except OSError as error:
            self._problem = f"cannot write to {error.filename}: {error.strerror}."
        except InputError as error:
            self._problem = error.message
        self._due = started + (time.monotonic() - started) / _SHARE_OF_THE_RUN
