"""The `qnn_golden` fixture and the goldens' life cycle: compare where the test runs, write on the controller."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_qnn.errors import InputError, SetupError
from pytest_qnn.names import plural
from pytest_qnn.plugin.cases import rerun_command, soc_of, without_soc
from pytest_qnn.plugin.state import State
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.reports.goldens import Golden, Lines, canonical, describe_lowering, is_golden
from pytest_qnn.socs import Soc

_SEEN = pytest.StashKey[dict[str, Lines]]()
_PRECISION = re.compile(rf"(?<=[\[-])(?:{'|'.join(PRECISIONS)})(?=[\]-])")
_NAMED = " # "
_SELECTING = ("keyword", "markexpr", "lf", "deselect", "stepwise", "collectonly", "setuponly")


class Goldens:
    def __init__(self, state: State) -> None:
        self._state = state
        self._read: dict[str, Golden] = {}
        self._collected: dict[str, list[str]] = defaultdict(list)  # by test module
        self._seen: dict[str, dict[tuple[str, int], Lines]] = defaultdict(dict)
        self._passed: set[tuple[str, str, int]] = set()
        self._toolchains: dict[str, None] = {}
        self._notes: list[str] = []

    @pytest.fixture
    def qnn_golden(self, request: pytest.FixtureRequest, qnn_soc: Soc) -> Callable[..., None]:
        """Compare what a Result or Program lowered to, or any lines of text in any order, with the golden."""

        def check(value: Any, name: str | None = None) -> None:
            __tracebackhide__ = True
            module, case = _split(request.node.nodeid)
            key, lines = _NAMED.join(filter(None, [case, " ".join(str(name or "").split())])), _lines(value)
            if request.node.stash.setdefault(_SEEN, {}).setdefault(key, lines) != lines or not lines:
                raise InputError("qnn_golden was given nothing, or a second value. Give each value its own name=.")
            try:
                golden = self._read[module] = self._read.get(module) or Golden.read(self._path(module))
            except InputError as error:
                raise SetupError(error.message) from None
            recorded = golden.cases.get(key, {}).get(qnn_soc.htp)
            if recorded != lines and not self._state.settings.update_golden:
                pytest.fail(self._complaint(request.node, golden, recorded, lines), pytrace=False)

        return check

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if "qnn_golden" in getattr(item, "fixturenames", ()):
            module, case = _split(item.nodeid)
            self._collected[module].append(_PRECISION.sub("", case))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and "qnn_golden" in getattr(item, "fixturenames", ()) and (soc := soc_of(item)):
            report.qnn_golden = {"htp": soc.htp, "seen": {k: list(v) for k, v in item.stash.get(_SEEN, {}).items()}}
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (told := getattr(report, "qnn_golden", None)) and not self._state.is_worker:
            from pytest_qnn.toolchain.sdk import describe_versions

            module, case = _split(report.nodeid)
            self._seen[module].update({(key, told["htp"]): tuple(lines) for key, lines in told["seen"].items()})
            self._toolchains[describe_versions(getattr(report, "qnn")["toolchain"])] = None  # noqa: B009
            if report.passed and not self._state.settings.compile_only:
                self._passed.add((module, case, told["htp"]))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._collected.update(getattr(node, "workeroutput", {}).get("qnn_golden", {}))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        config = session.config
        if self._state.is_worker:
            getattr(config, "workeroutput")["qnn_golden"] = dict(self._collected)  # noqa: B009
            return
        partial = any(config.getoption(name, None) for name in _SELECTING) or any("::" in str(a) for a in config.args)
        full = not partial and not session.shouldfail and exitstatus in (0, 1)
        for module in sorted(self._seen):
            try:
                self._finish(module, full=full)
            except (InputError, OSError) as error:
                self._notes.append(f"golden: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if full and self._seen:
            self._find_orphans()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for note in self._notes:
            terminalreporter.write_line(note, yellow=True)

    def _finish(self, module: str, *, full: bool) -> None:
        from pytest_qnn.locks import locked

        path, seen = self._path(module), self._seen[module]
        if not self._state.settings.update_golden:
            stale = sorted({key for key, _ in self._stale(module, Golden.read(path))}) if full else []
            self._notes += [f"stale golden: {path.name}: {key} (--qnn-update-golden removes it)" for key in stale]
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):  # one job per SoC may be updating the same file
            golden = Golden.read(path)
            changed = sum(golden.cases.get(key, {}).get(htp) != lines for (key, htp), lines in seen.items())
            stale_entries = self._stale(module, golden) if full else []
            for key, htp in stale_entries:
                del golden.cases[key][htp]
            for (key, htp), lines in seen.items():
                golden.cases.setdefault(key, {})[htp] = lines
            golden.cases = {key: versions for key, versions in golden.cases.items() if versions}
            if changed or stale_entries:
                renewed = all((key, htp) in seen for key, versions in golden.cases.items() for htp in versions)
                golden.toolchains = list(dict.fromkeys([*([] if renewed else golden.toolchains), *self._toolchains]))
                golden.write(path)
                self._notes.append(f"golden: {path}: {changed} recorded, {len(stale_entries)} stale removed")

    def _stale(self, module: str, golden: Golden) -> list[tuple[str, int]]:
        """Entries of tests that are gone, or that passed without using them. Precisions not asked for are kept."""
        collected = set(self._collected.get(module, ()))

        def unused(key: str, htp: int) -> bool:
            words = key.split(_NAMED)  # a test's own id may hold the separator too
            cases = [_NAMED.join(words[:count]) for count in range(1, len(words) + 1)]
            gone = not any(_PRECISION.sub("", case) in collected for case in cases)
            return gone or any((module, case, htp) in self._passed for case in cases)

        entries = [(key, htp) for key, versions in golden.cases.items() for htp in versions]
        return [entry for entry in entries if collected and entry not in self._seen[module] and unused(*entry)]

    def _find_orphans(self) -> None:
        folder, root = self._state.settings.golden_dir, self._state.config.rootpath
        for path in sorted(folder.rglob("*.txt")):
            module = path.relative_to(folder).with_suffix(".py")
            if not (root / module).exists() and not (root / "tests" / module).exists() and is_golden(path):
                self._notes.append(f"stale golden: {path} has no test module. Move it with its tests, or delete it")

    def _path(self, module: str) -> Path:
        relative = Path(module.removeprefix("tests/"))
        if not module or ".." in relative.parts:
            raise InputError("this test lies outside pytest's rootdir, so its golden has no place. Pass --rootdir.")
        root = self._state.config.rootpath
        if (root / relative).exists() and (root / "tests" / relative).exists():
            raise InputError(f"{relative} and tests/{relative} would share one golden. Rename one of them.")
        return self._state.settings.golden_dir / relative.with_suffix(".txt")

    def _complaint(self, item: pytest.Item, golden: Golden, recorded: Lines | None, lines: Lines) -> str:
        from pytest_qnn.toolchain.sdk import describe_versions, versions

        where = f"{self._path(_split(item.nodeid)[0])}, for HTP v{getattr(soc_of(item), 'htp', '')}"
        command = rerun_command(item, "--qnn-update-golden")
        if recorded is None:
            return (
                f"no golden in {where}. This run gave {plural(len(lines), 'line')}:\n  {lines[0]}\nrecord it: {command}"
            )
        now = f"now ({describe_versions(versions())})"
        diff = difflib.unified_diff(recorded, lines, f"golden ({' | '.join(golden.toolchains)})", now, n=0, lineterm="")
        shown = "\n".join(line for line in diff if not line.startswith("@@"))
        return f"the golden differs, in {where}:\n{shown}\nif the change is right: {command}"


def _split(nodeid: str) -> tuple[str, str]:
    module, _, case = without_soc(nodeid).partition("::")
    return module, case


def _lines(value: Any) -> Lines:
    program = getattr(value, "program", value)
    if hasattr(program, "delegated_ops"):
        facts = (program.delegated_ops, program.cpu_ops, program.partitions, program.achieved_precision)
        return (describe_lowering(getattr(value, "ops", ()), *facts),)
    whole = isinstance(value, str | Mapping) or not hasattr(value, "__iter__")  # a dict would give only its keys
    lines = [value] if whole else list(value)
    if not all(isinstance(line, str) for line in lines):
        raise InputError(f"qnn_golden takes a Result, a Program or lines of text, not {type(value).__name__}.")
    return canonical(lines)
