"""`--qnn-report`: results.json, kept up to date while the tests run, and the page at the end."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import pytest

from pytest_qnn.errors import InputError
from pytest_qnn.plugin.cases import without_soc
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Record, plain
from pytest_qnn.reports import page
from pytest_qnn.reports.results import Results, Row, check_folder, rows_of, write_results
from pytest_qnn.settings import TargetName
from pytest_qnn.socs import SOCS
from pytest_qnn.util.files import write_atomically

# A job that is killed outright loses at most this much.
_SAVE_EVERY_SECONDS = 20


class ResultsWriter:
    def __init__(self, folder: Path, target: TargetName) -> None:
        self._folder, self._target = folder, target
        self._rows: list[Row] = []
        self._saved_at = -float("inf")
        self._all_collected = True
        try:
            check_folder(folder)
            self._save(complete=False)  # an earlier run's results must not pass for this one's
        except OSError as error:
            raise pytest.UsageError(f"--qnn-report: cannot write to {folder}: {error.strerror}.") from None
        except InputError as error:
            raise pytest.UsageError(f"--qnn-report: {error}") from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if test := getattr(report, "qnn", None) or self._crashed(report):
            self._rows += rows_of(test)
            if len(self._rows) < 20 or time.monotonic() > self._saved_at + _SAVE_EVERY_SECONDS:
                self._save(complete=False)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._all_collected &= not report.failed  # under xdist the other modules' tests still run

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        complete = exitstatus in (0, 1) and self._all_collected and not (session.shouldfail or session.shouldstop)
        self._save(complete=complete)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.write_line(f"qnn report: {self._folder / 'index.html'}")

    def _save(self, *, complete: bool) -> None:
        write_results(self._folder, self._rows, complete=complete)
        results = Results(self._rows, [] if complete else ["it stopped before its end"])
        write_atomically(self._folder / "index.html", page.render(results))
        self._saved_at = time.monotonic()

    def _crashed(self, report: pytest.TestReport) -> dict[str, Any] | None:
        """When a worker dies, all that is left of its test is the id."""
        words = report.nodeid.partition("[")[2].rpartition("]")[0].split("-")
        if not report.failed or words[-1] not in SOCS:
            return None
        precision = next((word for word in words if word in PRECISIONS), "")
        test = {"test": without_soc(report.nodeid), "outcome": "failed", "message": str(report.longrepr)}
        records = [plain(Record(words[-1], precision, self._target))]
        return test | {"rerun": "", "host": "", "toolchain": {}, "records": records}
