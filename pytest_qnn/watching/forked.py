"""One run of pytest, in a fork of the watching process."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import os
import pkgutil
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Generator, Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest

from pytest_qnn.plugin.state import STATE
from pytest_qnn.toolchain.isolate import end_with_the_parent
from pytest_qnn.watching.preloaded import loaded_files, outside_libraries

_SECONDS_TO_STOP = 10
# Variables that the toolchain reads as it is loaded.
_READ_AT_LOAD = ("QNN_", "EXECUTORCH_", "ET_", "TORCH", "PYTORCH_", "OMP_", "MKL_", "ONEDNN_")


class Seen(NamedTuple):
    """What a run has learnt about the project."""

    folders: Sequence[Path] = ()  # that hold its code
    outputs: Sequence[Path] = ()  # that it writes to
    needs_a_new_process: str = ""  # why a fork could give another result


class _Observer:
    def __init__(self) -> None:
        self.seen = Seen()
        self._path = set(sys.path)
        self._variables = _variables()
        self._names = {name.partition(".")[0] for name in sys.modules} - {*sys.stdlib_module_names, "__main__"}
        self._files = loaded_files()

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:  # a conftest that cannot be imported ends the run here
            self._note_the_import_path()

    def pytest_collection_finish(self) -> None:
        self._note_the_import_path()

    def _note_the_import_path(self) -> None:
        """A module that fails to import is not among the loaded ones, and its folder must still be watched."""
        self._add(outside_libraries(os.path.abspath(folder) for folder in sys.path))

    def _add(self, folders: Sequence[Path]) -> None:
        self.seen = self.seen._replace(folders=[*self.seen.folders, *(folder.resolve() for folder in folders)])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        homes = {os.path.dirname(os.path.dirname(file)) for file in self._files}
        added = [folder for folder in sys.path if folder not in self._path | homes]
        shadowing = [f"has its own {each.name}" for each in pkgutil.iter_modules(added) if each.name in self._names]
        changed = [f"sets {name}" for name, _ in sorted(_variables().items() ^ self._variables.items())]
        reasons = shadowing + changed
        if STATE in session.config.stash and session.config.stash[STATE].settings.no_speedups:
            reasons.append("asks for --qnn-no-speedups")
        if reasons:
            self.seen = self.seen._replace(needs_a_new_process=f"the project {reasons[0]}")
            pytest.exit("a new process is needed")

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        named = [Path(config.invocation_params.dir, argument.partition("::")[0]) for argument in config.args]
        folders = [*(path if path.is_dir() else path.parent for path in named if path.exists())]
        folders += [config.inipath.parent] if config.inipath else []
        folders += outside_libraries(map(os.path.dirname, loaded_files() - self._files))
        settings = config.stash[STATE].settings if STATE in config.stash else None
        written = [settings.artifacts_dir, settings.golden_dir, settings.report] if settings else []
        outputs = [Path(path).resolve() for path in (*written, config.getoption("basetemp")) if path]
        self._add(folders)
        self.seen = self.seen._replace(outputs=outputs)


def run_forked(arguments: Sequence[str]) -> Seen:
    ours, theirs = Pipe(duplex=False)
    if (pid := _fork()) == 0:
        status = 3
        observer = _Observer()
        try:
            _start_afresh()
            # The plugins were imported before pytest could rewrite their assertions.
            status = pytest.main([*arguments, "-W", "ignore::pytest.PytestAssertRewriteWarning"], [observer])
            theirs.send(observer.seen)
            getattr(atexit, "_run_exitfuncs")()  # noqa: B009
        except BaseException:
            traceback.print_exc()
        _exit(status)
    with ours, theirs:
        _wait(pid)
        return ours.recv() if ours.poll() else Seen()


def run_anew(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    if (pid := _fork()) == 0:
        os.execve(sys.executable, [sys.executable, "-BPm", "pytest", *arguments], environment)
    _wait(pid)


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_LOAD)}


def _fork() -> int:
    sys.stdout.flush()
    with warnings.catch_warnings(action="ignore"):  # Python 3.12 warns of any fork beside threads
        pid = os.fork()
    if pid == 0:
        end_with_the_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return pid


def _start_afresh() -> None:
    import numpy
    import torch

    importlib.invalidate_caches()
    numpy.random.seed()
    torch.default_generator.seed()


def _wait(pid: int) -> None:
    """A terminal sends Ctrl-C to the run too, and a second one would keep it from saving its results."""
    try:
        os.waitpid(pid, 0)
    except KeyboardInterrupt:
        for seconds, then in ((1, signal.SIGINT), (_SECONDS_TO_STOP, signal.SIGKILL)):
            with contextlib.suppress(KeyboardInterrupt):
                if _ends_within(pid, seconds):
                    break
            os.kill(pid, then)
        raise


def _ends_within(pid: int, seconds: int) -> bool:
    for _ in range(seconds * 20):
        if os.waitpid(pid, os.WNOHANG)[0]:
            return True
        time.sleep(0.05)
    return False


def _exit(status: int) -> NoReturn:
    """Returning would lead back into the watching loop."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)
