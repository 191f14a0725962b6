"""What the watching process loads once, and whether the files behind that have changed since."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from pytest_qnn.compat.probes import package_folders
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import summarize
from pytest_qnn.toolchain.loading import SOURCE_PACKAGES, SOURCE_SUFFIXES, load_toolchain


class Preloaded:
    """`problem` says why loading failed, if it did."""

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
