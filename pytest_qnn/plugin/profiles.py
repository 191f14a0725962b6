"""Gathering profiles from the tests' reports, and handing them on when the run ends."""

from __future__ import annotations

import time

import pytest

from pytest_qnn.errors import InputError
from pytest_qnn.plugin.ledger import Ledger
from pytest_qnn.plugin.state import PluginState
from pytest_qnn.reports.profiles import (
    Profiled,
    add_to_baseline,
    baseline_lines,
    cost_table,
    latency_table,
    profiled_in,
    write_profiles,
    write_trace,
)


class Profiles:
    def __init__(self, state: PluginState, ledger: Ledger) -> None:
        self._state = state
        self._tests = ledger.tests
        self._measured: list[Profiled] = []
        self._profiled: list[Profiled] = []
        self._notes: list[str] = []
        self._started_ns = time.time_ns()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings = self._state.settings
        typed = session.config.getoption
        if not self._tests:
            return
        self._measured = [record for test in self._tests for part in test.parts for record in profiled_in(part)]
        self._measured.sort(key=lambda record: (record["name"], record["soc"]))
        self._profiled = [record for record in self._measured if record["profile"]]
        if typed("qnn_max_slowdown") and not settings.baseline:
            self._notes.append("warning: --qnn-max-slowdown checks nothing without --qnn-baseline.")
        if not self._measured:
            if settings.baseline or settings.save_baseline:
                self._fail(session, "no test was profiled, so there is nothing to compare or save as a baseline.")
            elif typed("qnn_profile_json"):
                self._notes.append("warning: no test was profiled, so --qnn-profile-json wrote nothing. Add --profile.")
            return
        if all(record["compared"] is False for record in self._measured):
            self._fail(
                session,
                "nothing was compared with the baseline. Save it again for these tests; and write "
                "--qnn-baseline=FILE with '=', or pytest may take the file for a test path and rename every test.",
            )
        if not self._profiled:
            return
        path = settings.profile_json or settings.artifacts_dir / "profile.json"
        try:
            self._notes.append(write_profiles(path, self._profiled, self._started_ns))
        except (OSError, InputError) as error:
            cause = error.strerror if isinstance(error, OSError) else "the file holds something else"
            problem = f"cannot write the profiles to {path}: {cause}. Set --qnn-profile-json to another place."
            if settings.profile_json:
                self._fail(session, problem)
            else:
                self._notes.append(f"warning: {problem}")
        if any(record["profile"]["layer_cycles"] for record in self._profiled):
            try:
                self._notes.append(write_trace(settings.artifacts_dir / "trace.json", self._profiled, self._started_ns))
            except (OSError, InputError) as error:
                self._notes.append(f"warning: the trace was not written: {error}")
        try:
            if settings.save_baseline:
                self._notes.append(add_to_baseline(settings.save_baseline, self._profiled))
        except (OSError, InputError) as error:
            self._fail(session, f"the baseline {settings.save_baseline} could not be saved: {error}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        on_device = bool(self._state.settings.device)
        whole = terminalreporter.verbosity > 0
        sections = {}
        if self._profiled:
            where = "device" if on_device else "emulator: not device latency"
            sections[f"qnn latency in ms, on the {where}"] = latency_table(
                self._profiled, on_device=on_device, whole=whole
            )
        if self._measured:
            sections["qnn cost: the compiler's count of DDR traffic in one call"] = cost_table(
                self._measured, whole=whole
            )
        for title, lines in sections.items():
            terminalreporter.section(title)
            terminalreporter.write_line("\n".join(lines))
        for line in (*baseline_lines(self._measured, whole=whole), *self._notes):
            terminalreporter.write_line(line)

    def _fail(self, session: pytest.Session, reason: str) -> None:
        self._notes.append(f"error: {reason}")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
