"""The `qnn_golden` fixture. Values are compared where the test runs, and written on the controller."""

from __future__ import annotations

import fnmatch
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, Protocol

import pytest

from pytest_qnn.errors import InputError
from pytest_qnn.plugin.cases import case_of, rerun_command, soc_of
from pytest_qnn.plugin.ledger import Ledger
from pytest_qnn.plugin.markers import has_known_faults
from pytest_qnn.plugin.state import PluginState
from pytest_qnn.records import Program, Result, Soc
from pytest_qnn.reports.goldens import GoldenStore, Lines, is_golden, key_of, lines_of
from pytest_qnn.reports.outcomes import FinishedTest

_SEEN = pytest.StashKey[dict[str, Lines]]()
_SELECTING = ("keyword", "markexpr", "lf", "deselect", "stepwise", "collectonly", "setuponly")


class CheckGolden(Protocol):
    def __call__(self, value: Result | Program | Iterable[str], name: str | None = None) -> None:
        """Compare `value` with its golden. A test with several values gives each a `name`."""


class Goldens:
    def __init__(self, state: PluginState, ledger: Ledger) -> None:
        self._state = state
        ledger.on_settled.append(self._add)
        self._store = GoldenStore(state.settings.golden_dir, state.config.rootpath, state.settings.precision)
        self._notes: list[str] = []

    @pytest.fixture
    def qnn_golden(self, request: pytest.FixtureRequest, qnn_soc: Soc) -> CheckGolden:
        """Compare what a Result or Program lowered to, or any lines of text in any order, with the golden."""
        request.node.stash[_SEEN] = {}

        def check(value: Result | Program | Iterable[str], name: str | None = None) -> None:
            __tracebackhide__ = True
            module, case = _split(case_of(request.node))
            key = key_of(case, name)
            lines = lines_of(value)
            if request.node.stash.setdefault(_SEEN, {}).setdefault(key, lines) != lines or not lines:
                raise InputError("qnn_golden was given nothing, or a second value. Give each value its own name=.")
            command = rerun_command(request.node, "--qnn-update-golden")
            complaint = self._store.complaint(module, key, qnn_soc.htp, lines, command)
            # A fault that stops the lowering leaves no golden. If it is gone, that is the news.
            fixed = has_known_faults(request.node, before_running=True) and not self._store.has(
                module, key, qnn_soc.htp
            )
            if complaint and not (self._state.settings.update_golden or fixed):
                pytest.fail(complaint, pytrace=False)

        return check

    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        """Keep pytest from collecting goldens.

        Each is named after its test file, so it matches the pattern for doctests.
        """
        patterns = config.getoption("doctestglob", None) or ["test*.txt"]
        if any(fnmatch.fnmatch(collection_path.name, each) for each in patterns) and is_golden(collection_path):
            return True
        return None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if "qnn_golden" in getattr(item, "fixturenames", ()):
            self._store.collect(*_split(case_of(item)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and "qnn_golden" in getattr(item, "fixturenames", ()) and (soc := soc_of(item)):
            report.qnn_golden = {"htp": soc.htp, "seen": {k: list(v) for k, v in item.stash.get(_SEEN, {}).items()}}
        return report

    def _add(self, test: FinishedTest) -> None:
        """An entry that a test did not use is stale only if all of that test passed."""
        if told := test.main["golden"]:
            from pytest_qnn.toolchain.sdk import describe_versions

            passed = all(part["outcome"] in ("passed", "refused", "compiled") for part in test.parts)
            toolchain = describe_versions(test.main["toolchain"])
            passed = passed and not self._state.settings.compile_only
            self._store.add(*_split(test.main["test"]), told["htp"], told["seen"], toolchain, passed)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._store.collected.update(getattr(node, "workeroutput", {}).get("qnn_golden", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        config = session.config
        if self._state.is_worker:
            getattr(config, "workeroutput")["qnn_golden"] = dict(self._store.collected)  # noqa: B009
            return
        partial = any(config.getoption(name, None) for name in _SELECTING) or any("::" in str(a) for a in config.args)
        full = not partial and not session.shouldfail and exitstatus in (0, 1)
        finish = self._store.update if self._state.settings.update_golden else self._store.list_stale
        for module in sorted(self._store.seen):
            try:
                self._notes += finish(module, full=full)
            except (InputError, OSError) as error:
                self._notes.append(f"golden: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if full and self._store.seen:
            self._notes += self._store.orphans()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for note in self._notes:
            terminalreporter.write_line(note, yellow=True)


def _split(test: str) -> tuple[str, str]:
    module, _, case = test.partition("::")
    return module, case
