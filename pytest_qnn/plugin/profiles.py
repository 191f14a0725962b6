"""Where a run's profiles go: the terminal table, the JSON file and the baseline."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_qnn.errors import InputError
from pytest_qnn.files import write_document
from pytest_qnn.plugin.state import State
from pytest_qnn.tables import table

_ROWS_SHOWN = 30


class Profiles:
    def __init__(self, state: State) -> None:
        self._state = state
        self._profiled: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._notes: list[str] = []
        self._any_test = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._state.is_worker and (test := getattr(report, "qnn", None)):
            self._any_test = True
            self._profiled += [(test, record) for record in test["records"] if record["profile"]]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings, typed = self._state.settings, session.config.getoption
        if not self._any_test:
            return
        if typed("qnn_max_slowdown") and not settings.baseline:
            self._notes.append("warning: --qnn-max-slowdown checks nothing without --qnn-baseline.")
        if not self._profiled:
            if settings.baseline or settings.save_baseline:
                self._fail(session, "no test was profiled, so there is nothing to compare or save as a baseline.")
            elif typed("qnn_profile_json"):
                self._notes.append("warning: no test was profiled, so --qnn-profile-json wrote nothing. Add --profile.")
            return
        self._profiled.sort(key=lambda pair: (pair[1]["name"], pair[1]["soc"]))
        if all((record["baseline"] or "").startswith("not compared") for _, record in self._profiled):
            self._fail(
                session,
                "nothing was compared with the baseline. Save it again for these tests; and write "
                "--qnn-baseline=FILE with '=', or pytest may take the file for a test path and rename every test.",
            )
        try:
            self._write_json()
            self._save_baseline()
        except (OSError, InputError) as error:
            self._fail(session, f"the profiles could not be saved: {error}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._profiled:
            self._write_table(terminalreporter)
        for note in self._notes:
            terminalreporter.write_line(note)

    def _fail(self, session: pytest.Session, reason: str) -> None:
        self._notes.append(f"error: {reason}")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _write_table(self, terminalreporter: pytest.TerminalReporter) -> None:
        on_device = bool(self._state.settings.device)
        terminalreporter.section(
            f"qnn latency in ms, on the {'device' if on_device else 'emulator: not device latency'}"
        )
        records = sorted((record for _, record in self._profiled), key=lambda record: -record["profile"]["p50_ms"])
        shown = records if terminalreporter.verbosity > 0 else records[:_ROWS_SHOWN]
        figures = ("min", "p50", "p90", "mean", "stdev", "load", "accelerator", "framework")
        rows = [
            [
                record["name"].rpartition("/")[2],
                record["soc"],
                f"{record['profile']['device']} ({record['profile']['thermal']})" if on_device else "emulator",
                *(record["profile"][f"{name}_ms"] for name in figures),
            ]
            for record in shown
        ]
        lines = table(["test", "SoC", "device (thermal)" if on_device else "target", *figures], rows, left=3)
        if len(shown) < len(records):
            lines.append(f"... and {len(records) - len(shown)} faster ones; -v shows all")
        lines += [f"baseline: {r['name']} on {r['soc']}: {r['baseline']}" for r in shown if r["baseline"]]
        if uncompared := sum((record["baseline"] or "").startswith("not compared") for record in records):
            lines.append(f"warning: {uncompared} of {len(records)} profiles were not compared with the baseline")
        for line in lines:
            terminalreporter.write_line(line)

    def _write_json(self) -> None:
        settings = self._state.settings
        path = settings.profile_json or settings.artifacts_dir / "profile.json"
        profiles = [
            {name: record[name] for name in ("name", "soc", "precision", "baseline")}
            | {"toolchain": test["toolchain"], **record["profile"]}
            for test, record in self._profiled
        ]
        write_document(path, "profiles", 1, {"profiles": profiles})
        self._notes.append(f"profiles: {path}")

    def _save_baseline(self) -> None:
        from pytest_qnn.profiling.baseline import Entries, entry_of, group_of, save_baseline

        if path := self._state.settings.save_baseline:
            fresh: Entries = {}
            for test, record in self._profiled:
                if record["stage"] is None:  # a regression must not become the new normal by accident
                    group = fresh.setdefault(group_of(record["soc"], record["target"]), {})
                    group[record["name"]] = entry_of(record["profile"], test["toolchain"])
            save_baseline(path, fresh)
            self._notes.append(f"baseline: {sum(map(len, fresh.values()))} saved in {path}")
