"""The header and the summary, gathered from reports so that they hold under xdist."""

from __future__ import annotations

from collections import Counter

import pytest

from pytest_qnn.plugin.ledger import Ledger
from pytest_qnn.plugin.options import FOREIGN_FLAGS
from pytest_qnn.plugin.state import PluginState
from pytest_qnn.reports.outcomes import emulator_lines, model_lines, note_lines
from pytest_qnn.settings import flag_of
from pytest_qnn.util.names import plural
from pytest_qnn.util.tables import printable


class Reporter:
    def __init__(self, state: PluginState, ledger: Ledger) -> None:
        self._state = state
        self.tests = ledger.tests

    def pytest_report_header(self) -> list[str]:
        if not self._state.configured:
            return []
        from pytest_qnn.compat.digests import describe_speedups
        from pytest_qnn.toolchain.sdk import toolchain_remarks, versions

        settings = self._state.settings
        speedups = describe_speedups(not settings.no_speedups)
        remarks = [speedups, *toolchain_remarks(), *(f"warning: {text}" for text in self._state.target.warnings())]
        return [self._headline([versions()]), *(f"qnn: {remark}" for remark in remarks)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        part = getattr(report, "qnn", {})
        compiled = part.get("outcome") == "compiled" and not (part["subtest"] or part["after_a_failed_subtest"])
        return ("passed", "c", "COMPILED (not run)") if compiled and report.passed else None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.tests:
            return

        write = terminalreporter.write_line
        terminalreporter.section("qnn")
        write(self._headline([test.main["toolchain"] for test in self.tests]))
        for reason in self._state.passed_over:
            write(f"not used: {reason}", yellow=True)
        for warning in self._state.target.warnings():
            write(f"warning: {warning}", yellow=True)
        for soc in self._state.socs:
            counts = Counter(test.outcome for test in self.tests if test.records[0]["soc"] == soc)
            if counts:
                write(f"{soc}: " + ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
        for runtime in dict.fromkeys(r["runtime"] for test in self.tests for r in test.records if r["runtime"]):
            write(printable(runtime))
        for reason, count in Counter(filter(None, (test.main.get("not_run") for test in self.tests))).most_common():
            write(f"skipped {plural(count, 'test')}: ONNX Runtime cannot run a program if {reason}", yellow=True)
        for line in note_lines(self.tests, whole=terminalreporter.verbosity > 0):
            write(line, yellow=True)
        for line in emulator_lines(self.tests) if self._state.settings.against_emulator else []:
            write(line)
        for line in model_lines(self.tests, whole=terminalreporter.verbosity > 0):
            write(line)
        cached = [r["cached"] for test in self.tests for r in test.records if r["cached"] is not None]
        if cached and not self._state.settings.no_cache:
            runs = sum(record["cached_run"] for test in self.tests for record in test.records)
            reused = f"; the outputs of {plural(runs, 'earlier emulator run')} were judged again" if runs else ""
            write(f"cache: {plural(sum(cached), 'hit')} of {plural(len(cached), 'program')}{reused}")
        for fixed in dict.fromkeys(test.main["fixed"] for test in self.tests if test.main.get("fixed")):
            write(printable(f"fixed: {fixed}"), green=True)
        for flag, name in self._state.config.stash.get(FOREIGN_FLAGS, {}).items():
            if not getattr(self._state.settings, name):
                warning = f"warning: {flag} belongs to another plugin or a conftest, so pytest-qnn did not see it."
                write(f"{warning} Use {flag_of(name)} for QNN tests.", yellow=True, bold=True)

    def _headline(self, toolchains: list[dict[str, str]]) -> str:
        from pytest_qnn.toolchain.sdk import describe_versions

        socs = ", ".join(f"{soc} (v{soc.htp})" for soc in self._state.socs)
        where = self._state.target.describe()
        if self._state.settings.compile_only:
            where = "compile-only: nothing is run, and no output is judged"
        return f"qnn: {socs}, {where}; " + " | ".join(dict.fromkeys(map(describe_versions, filter(None, toolchains))))
