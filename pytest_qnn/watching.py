"""`pytest-qnn watch`: a process that holds the toolchain, and runs pytest in a fork of itself on each save."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import importlib.metadata
import os
import pkgutil
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest
import watchfiles

from pytest_qnn.compat.digests import package_folders
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import summarize
from pytest_qnn.plugin.state import STATE
from pytest_qnn.toolchain.isolate import end_with_the_parent
from pytest_qnn.toolchain.loading import SOURCE_PACKAGES, SOURCE_SUFFIXES, load_toolchain
from pytest_qnn.util.tables import printable

# Not any file, or a test that writes a log would run for ever.
_WATCHED = (*SOURCE_SUFFIXES, ".toml", ".ini", ".cfg")
_QUIET_MS = 30
_SECONDS_TO_STOP = 10
# Variables that the toolchain reads as it is loaded.
_READ_AT_LOAD = ("QNN_", "EXECUTORCH_", "ET_", "TORCH", "PYTORCH_", "OMP_", "MKL_", "ONEDNN_")


def watch(arguments: Sequence[str]) -> int:
    """Run pytest on each save, until Ctrl-C or SIGTERM. If the toolchain itself was edited, load it again."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    environment = dict(os.environ)
    # Python takes bytecode for current if the file's size and second are the same, and two saves can be that close.
    sys.dont_write_bytecode = True
    _say("loading the toolchain")
    preloaded = Preloaded()
    seen = ProjectFacts()
    while True:
        if changed := preloaded.changed():
            _say(f"{changed} is part of the loaded toolchain and has changed, so it is loaded again")
            os.execve(sys.executable, sys.orig_argv, environment)
        started = time.time_ns()
        if preloaded.problem:
            why = f"the toolchain could not be loaded ({preloaded.problem})"
        else:
            latest = run_forked(arguments)
            # A run that breaks early has not seen all of the project, so what earlier ones saw stays.
            seen = ProjectFacts(sorted({*seen.folders, *latest.folders}), latest.outputs or seen.outputs)
            why = latest.needs_a_new_process
        if why:
            _say(f"{why}, so the tests run in a new process")
            run_anew(arguments, environment)
        _say(f"{_next_save([Path.cwd(), *seen.folders, *preloaded.folders], seen.outputs, started)} changed")
        if preloaded.problem:
            os.execve(sys.executable, sys.orig_argv, environment)


def _next_save(folders: Sequence[Path], outputs: Sequence[Path], since: int) -> str:
    """The first file that is saved, or that was saved since then, while the tests ran."""
    folders = [folder for folder in folders if folder.is_dir()]
    roots = {folder for folder in folders if set(folder.parents).isdisjoint(folders)}
    ignored = tuple(f"{path}{os.sep}" for path in outputs if not any(f.is_relative_to(path) for f in folders))
    libraries = {*watchfiles.DefaultFilter.ignore_dirs, "site-packages"}

    def counts(path: str) -> bool:
        # A folder that was asked for counts even if it lies in an environment.
        below = (Path(path).relative_to(folder).parts for folder in folders if Path(path).is_relative_to(folder))
        return path.endswith(_WATCHED) and not path.startswith(ignored) and any(map(libraries.isdisjoint, below))

    changes = watchfiles.watch(
        *roots,
        watch_filter=lambda _, path: counts(path),
        step=_QUIET_MS,
        rust_timeout=_QUIET_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    saved = [path for _, path in next(changes)]  # the watcher is now in place
    for root in set(folders):
        for folder, below, names in os.walk(root):
            below[:] = [name for name in below if name not in libraries and Path(folder, name) not in folders]
            paths = (os.path.join(folder, name) for name in names if name.endswith(_WATCHED))
            saved += [path for path in paths if _saved_after(path, since) and counts(path)]
    if not saved:
        _say("waiting for a save; Ctrl-C ends it")
    while not saved:
        saved = [path for _, path in next(changes)]
    changes.close()
    return min(saved)


def _saved_after(path: str, moment: int) -> bool:
    return os.path.exists(path) and moment < os.stat(path).st_mtime_ns <= time.time_ns()


def _say(text: str) -> None:
    print(printable(f"qnn watch: {text.replace(os.getcwd() + os.sep, '')}"), flush=True)


class Preloaded:
    """The toolchain, loaded once, and the files behind it. `problem` says why loading failed, if it did."""

    def __init__(self) -> None:
        self._since = time.time_ns()
        self.problem = ""
        inside = [name.split(".")[1:] for name in SOURCE_PACKAGES]
        trees = [root.joinpath(*parts).resolve() for root in package_folders("executorch") for parts in inside]
        self._trees = [tree for tree in trees if tree.is_dir()]
        try:
            _load()
        except Exception as error:
            self.problem = summarize(error, lines=2)
        self._modules = loaded_files()
        self.folders = [*self._trees, *outside_libraries(map(os.path.dirname, self._modules))]
        self._stamps = self._read_stamps()

    def changed(self) -> str | None:
        """A file that is not as it was loaded. One that was saved while it was being loaded counts too."""
        now = time.time_ns()
        stamps = self._read_stamps()
        differing = {path for path, _ in stamps.items() ^ self._stamps.items()}
        return min(differing or (path for path, stamp in stamps.items() if self._since < stamp <= now), default=None)

    def _read_stamps(self) -> dict[str, int]:
        walked = (
            os.path.join(folder, name) for tree in self._trees for folder, _, names in os.walk(tree) for name in names
        )
        stamps = {}
        for path in {
            *self._modules,
            *(path for path in walked if path.endswith(SOURCE_SUFFIXES) and "/tests/" not in path),
        }:
            with contextlib.suppress(OSError):
                stamps[path] = os.stat(path).st_mtime_ns
        return stamps


def loaded_files() -> set[str]:
    # Through the dict, since some lazy modules import on any attribute.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {file for file in files if isinstance(file, str) and os.path.isabs(file)}


def outside_libraries(folders: Iterable[str]) -> list[Path]:
    """Those of the folders whose files someone may be editing, such as an editable install's."""
    libraries = (os.path.dirname(os.__file__), sys.prefix + os.sep + "lib", sys.prefix + os.sep + "bin")
    own = {folder for folder in folders if not (folder.startswith(libraries) or "-packages/" in f"{folder}/")}
    return [Path(folder).resolve() for folder in sorted(own)]


def _load() -> None:
    with quiet():
        for plugin in importlib.metadata.entry_points(group="pytest11"):
            with contextlib.suppress(Exception):  # pytest will tell, unless it is switched off
                plugin.load()
    load_toolchain(True)
    importlib.import_module("pytest_qnn.api")
    from pytest_qnn.toolchain.warm_up import warm_up

    warm_up()


class ProjectFacts(NamedTuple):
    """What a run has learnt about the project."""

    folders: Sequence[Path] = ()  # that hold its code
    outputs: Sequence[Path] = ()  # that it writes to
    needs_a_new_process: str = ""  # why a fork could give another result


class _Observer:
    def __init__(self) -> None:
        self.seen = ProjectFacts()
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
        """Watch the import path too, since a module that fails to import is not among the loaded ones."""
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


def run_forked(arguments: Sequence[str]) -> ProjectFacts:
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
        return ours.recv() if ours.poll() else ProjectFacts()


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
    """Wait for the run to end, and stop it on Ctrl-C only if it does not stop by itself.

    A terminal sends Ctrl-C to the run too, and a second one would keep it from saving its results.
    """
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
    """End the forked process. Returning would lead back into the watching loop."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)
