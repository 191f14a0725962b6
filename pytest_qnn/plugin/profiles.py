"""Profiles and the gate on a baseline: gathered from the tests' reports, and settled when the run ends."""

from __future__ import annotations

import time
from collections.abc import Generator

import pytest

from pytest_qnn.errors import InputError, LatencyError
from pytest_qnn.plugin.fixtures import RECORDER
from pytest_qnn.plugin.ledger import Ledger
from pytest_qnn.plugin.markers import settings_for
from pytest_qnn.plugin.state import PluginState
from pytest_qnn.records import BY_QNN
from pytest_qnn.reports.profiles import (
    Profiled,
    add_to_baseline,
    baseline_gaps,
    baseline_lines,
    budget_lines,
    cost_table,
    latency_table,
    measured_in,
    skipped_in_baseline,
    write_profiles,
    write_trace,
)
from pytest_qnn.util.names import plural
from pytest_qnn.util.tables import printable


class Profiles:
    def __init__(self, state: PluginState, ledger: Ledger) -> None:
        self._state = state
        self._tests = ledger.tests
        self._measured: list[Profiled] = []
        self._profiled: list[Profiled] = []
        self._notes: list[str] = []
        self._errors: list[str] = []
        self._started_ns = time.time_ns()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Hold to the baseline the methods that a test lowered and did not verify, known only at its end."""
        __tracebackhide__ = True
        yield
        recorder = item.stash.get(RECORDER, None)
        if recorder and self._state.settings.baseline:
            from pytest_qnn.pipeline.timing import hold_unverified

            records = recorder.unverified.records(recorder.name, len(recorder.records))
            try:
                hold_unverified(records, self._state.baseline, settings_for(item))
            except LatencyError as error:
                error.rerun = recorder.rerun
                raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        settings = self._state.settings
        if self._state.is_worker or not self._state.runs_tests:
            return
        self._measured = measured_in(self._tests, every_cost=settings.profile or settings.save_baseline is not None)
        self._profiled = [record for record in self._measured if record["profile"]]
        if self._profiled:
            self._write_profiles()
        elif self._tests and session.config.getoption("qnn_profile_json"):
            self._notes.append("warning: no test was profiled, so --qnn-profile-json wrote nothing. Add --profile.")
        if self._tests or not self._picked_other_tests():
            ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            if settings.baseline and ended:
                self._close_the_gate()
            if settings.save_baseline and (ended or self._measured):
                self._save_baseline()
        if self._errors:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _picked_other_tests(self) -> bool:
        """Whether the user picked some tests, and did not ask for a baseline in this run.

        A baseline that the ini file names for the whole project asks nothing of a few tests that use no QNN.
        """
        config = self._state.config
        asked_now = [
            name
            for name in ("baseline", "save_baseline")
            if name in self._state.sources and not self._state.sources[name].startswith("the ini key")
        ]
        picked = config.args_source == config.ArgsSource.ARGS or any(
            config.getoption(name, None) for name in ("keyword", "markexpr", "lf")
        )
        return picked and not asked_now

    def _close_the_gate(self) -> None:
        self._errors += baseline_gaps(self._tests, self._state.baseline)
        if skipped := skipped_in_baseline(self._tests, self._state.baseline):
            name, soc = skipped[0]
            line = f"warning: the run skipped {plural(len(skipped), 'test')} of the baseline, such as {name} on {soc}"
            self._notes.append(printable(line))

    def _save_baseline(self) -> None:
        path = self._state.settings.save_baseline
        assert path
        if not self._measured:
            self._errors.append("no test was profiled or lowered without an error, so no baseline was saved.")
            return
        try:
            self._notes.append(add_to_baseline(path, self._measured))
        except (OSError, InputError) as error:
            self._errors.append(f"the baseline {path} could not be saved: {error}")

    def _write_profiles(self) -> None:
        settings = self._state.settings
        path = settings.profile_json or settings.artifacts_dir / "profile.json"
        try:
            self._notes.append(write_profiles(path, self._profiled, self._started_ns))
        except (OSError, InputError) as error:
            cause = error.strerror if isinstance(error, OSError) else "the file holds something else"
            problem = f"cannot write the profiles to {path}: {cause}. Set --qnn-profile-json to another place."
            if settings.profile_json:
                self._errors.append(problem)
            else:
                self._notes.append(f"warning: {problem}")
        if any(record["profile"]["layer_cycles"] for record in self._profiled):
            try:
                self._notes.append(write_trace(settings.artifacts_dir / "trace.json", self._profiled, self._started_ns))
            except (OSError, InputError) as error:
                self._notes.append(f"warning: the trace was not written: {error}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        whole = terminalreporter.verbosity > 0
        sections = {}
        if self._profiled:
            on_device = self._state.target.is_device
            where = "device" if on_device else "emulator: not device latency"
            if self._state.settings.over_ssh:
                where += f"; timed by {BY_QNN}"
            sections[f"qnn latency in ms, on the {where}"] = latency_table(
                self._profiled, on_device=on_device, whole=whole
            )
        if self._measured:
            sections["qnn cost: the compiler's estimate of DDR traffic in one call"] = cost_table(
                self._measured, whole=whole
            )
        for title, lines in sections.items():
            terminalreporter.section(title)
            terminalreporter.write_line("\n".join(lines))
        for line in (*baseline_lines(self._measured, whole=whole), *budget_lines(self._tests), *self._notes):
            terminalreporter.write_line(line)
        for error in self._errors:
            terminalreporter.write_line(f"error: {error}", red=True, bold=True)
