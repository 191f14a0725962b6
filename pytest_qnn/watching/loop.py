"""Waiting for a save, and then running pytest again, or starting over if the toolchain itself was edited."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import watchfiles

from pytest_qnn.toolchain.loading import SOURCE_SUFFIXES
from pytest_qnn.util.tables import printable
from pytest_qnn.watching.forked import Seen, run_anew, run_forked
from pytest_qnn.watching.preloaded import Preloaded

# Not any file, or a test that writes a log would run for ever.
_WATCHED = (*SOURCE_SUFFIXES, ".toml", ".ini", ".cfg")
_QUIET_MS = 30


def watch(arguments: Sequence[str]) -> int:
    """It ends only on Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    environment = dict(os.environ)
    # Python takes bytecode for current if the file's size and second are the same, and two saves can be that close.
    sys.dont_write_bytecode = True
    _say("loading the toolchain")
    preloaded = Preloaded()
    seen = Seen()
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
            seen = Seen(sorted({*seen.folders, *latest.folders}), latest.outputs or seen.outputs)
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
