"""Compiled programs on disk, and their keys: a hash of everything that decides what is compiled.

An entry is one file: a line naming the format, the SHA-256 of the rest, a line of JSON, then the `.pte`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import inspect
import json
import os
import re
import sys
import time
import types
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from pytest_qnn import compat
from pytest_qnn.compat.internals import op_builders
from pytest_qnn.errors import InputError, SetupError
from pytest_qnn.graph.fingerprint import fingerprint, layout
from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.socs import find_soc
from pytest_qnn.toolchain import compile_worker, lower, nativelog, program_info, quantized_io
from pytest_qnn.toolchain.loading import SOURCE_PACKAGES, SOURCE_SUFFIXES
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.sdk import find_sdk, versions
from pytest_qnn.util.files import parse_as, replace_atomically, starts_with_mark, user_cache_dir

MARK = "pytest-qnn program "
_MAGIC = f"{MARK}1".encode()
_SUFFIX = ".qnn-program"
_PARTIAL = re.compile(rf"\.\w+\{_SUFFIX}\.[0-9a-f]{{8}}\.partial")
_ABANDONED_AFTER_SECONDS = 3600
_BACKEND = "executorch.backends.qualcomm"
_KNOWN_PACKAGES = {"executorch", "torch", "torchao", "pytest_qnn", *sys.stdlib_module_names}


class ProgramCache:
    def __init__(self, folder: Path, limit_bytes: float) -> None:
        self._folder = folder
        self._limit = limit_bytes
        self._unchecked = float("inf")  # bytes written since the size was last checked

    @staticmethod
    def of(settings: Settings) -> ProgramCache:
        """Return this process's one object for that folder, which knows when it is next due to be pruned."""
        return _cache_at(settings.cache_dir or user_cache_dir() / "programs", settings.cache_size * 2**20)

    def get(self, key: str) -> Program | None:
        """Read a program. None for a missing entry and for a damaged one, which the caller then writes anew."""
        try:
            with self.open(key) as file:
                magic, checksum, header, pte = file.read().split(b"\n", 3)
            if magic != _MAGIC or checksum != _checksum(key, header, pte):
                return None
            stored = parse_as(Program, json.dumps(json.loads(header) | {"pte": ""}), key)
            return dataclasses.replace(stored, pte=pte, soc=find_soc(stored.soc), cached=True)
        except (OSError, ValueError, InputError):
            return None

    def put(self, key: str, program: Program) -> None:
        stored = [item.name for item in dataclasses.fields(program) if item.init and item.name != "pte"]
        header = json.dumps({name: getattr(program, name) for name in stored}).encode()
        self.write(key, [b"\n".join([_MAGIC, _checksum(key, header, program.pte), header, b""]), program.pte])

    def open(self, key: str) -> IO[bytes]:
        """Open an entry, and note its use. It raises OSError if there is none."""
        path = self._folder / (key + _SUFFIX)
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by last use
        return path.open("rb")

    def write(self, key: str, parts: Iterable[bytes]) -> None:
        """Store an entry if that is possible. A cache that cannot be written costs time, never a test."""
        path = self._folder / (key + _SUFFIX)
        with contextlib.suppress(OSError):
            replace_atomically(path, parts)
            self._unchecked += path.stat().st_size
            if self._unchecked > self._limit / 50:
                self.prune()

    def prune(self) -> None:
        """Drop the entries used longest ago until the rest fit, and what killed writers left."""
        self._unchecked = 0
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}*"):
            with contextlib.suppress(OSError):  # another process may be pruning too
                status = path.stat()
                if path.suffix == _SUFFIX and starts_with_mark(path, MARK):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif _PARTIAL.fullmatch(path.name) and status.st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    path.unlink()
        room = self._limit
        for _, size, path in sorted(entries, reverse=True):
            if size <= self._limit:
                room -= size
            if room < 0 or size > self._limit:
                path.unlink(missing_ok=True)


_cache_at = functools.cache(ProgramCache)


def _checksum(key: str, header: bytes, pte: bytes) -> bytes:
    digest = hashlib.sha256(key.encode() + header)
    digest.update(pte)
    return digest.hexdigest().encode()


def source_key(source: LoweringInput) -> str | None:
    """Hash what is lowered.

    Calibration and the quantizer count through what they left in the graph: its scales and its weights.
    """
    boundaries = [(method, *boundary) for method, boundary in source.quantized_io.items()]
    return fingerprint([source.module, layout(source.inputs), sorted(source.all_options.items()), boundaries])


def program_key(
    graph_key: str | None, compiler: CompilerConfig, toolchain: str, *, speed_up: bool = True
) -> str | None:
    options = sorted(compiler.options.items())
    return graph_key and fingerprint(
        [graph_key, compiler.soc.name, compiler.precision.name, options, toolchain, speed_up]
    )


@functools.cache
def toolchain_fingerprint() -> str:
    """Hash the toolchain, with the files of ExecuTorch's lowering, so that an edit in a checkout makes a new one."""
    folders = [Path(path) for name in SOURCE_PACKAGES for path in importlib.import_module(name).__path__]
    native = Path(importlib.import_module("executorch.runtime").__path__[0]).parent / "lib"
    ours = [Path(inspect.getfile(module)) for module in (lower, program_info, nativelog, compile_worker, quantized_io)]
    ours += sorted(Path(compat.__path__[0]).glob("*.py"))
    parts = [hash_tree(folder) for folder in folders]
    parts += [hash_files([*sorted(native.glob("*qnn*.so")), *ours])]
    sdk = find_sdk()  # its build id tells it from any other, and hashing it would take a tenth of a second
    parts += [sdk.version if sdk.version != "unknown" else hash_files([sdk.libraries / "libQnnHtp.so"])]
    return hashlib.sha256(repr((versions(), parts)).encode()).hexdigest()


def builders_are_stock() -> bool:
    """False once an op builder is registered, or the backend is patched, from outside, where no hash would see it.

    Also false on a release whose builders cannot be listed, which then compiles every program anew.
    """
    from executorch.backends.qualcomm import builders

    try:
        kinds = op_builders().values()
    except SetupError:
        return False
    files = [getattr(getattr(kind.define_node, "__code__", None), "co_filename", "") for kind in kinds]
    return bool(files) and all(file.startswith(tuple(builders.__path__)) for file in files) and not _patched()


def _patched() -> bool:
    """Whether a mock or the user's own code has replaced a function or a method of the backend."""
    modules = [module for name, module in sys.modules.copy().items() if module and name.startswith(_BACKEND)]
    members = {id(value): value for module in modules for value in vars(module).values()}.values()
    classes = [value for value in members if issubclass(type(value), type) and not value.__module__.startswith("torch")]
    return any(map(_is_the_users, [*members, *(method for each in classes for method in vars(each).values())]))


def _is_the_users(value: Any) -> bool:
    kind = type(value)  # `isinstance` would wake lazy objects
    if kind in (staticmethod, classmethod, types.MethodType):
        return _is_the_users(value.__func__)
    if kind is functools.partial:
        return _is_the_users(value.func)
    if kind is not types.FunctionType:
        return kind.__module__ == "unittest.mock"
    file = value.__code__.co_filename
    if "site-packages" in file or file.startswith("<"):  # installed, or generated, as a dataclass's methods are
        return False
    return value.__globals__.get("__name__", "").partition(".")[0] not in _KNOWN_PACKAGES


def hash_tree(folder: Path) -> str:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix in SOURCE_SUFFIXES and not {"test", "tests"} & set(path.relative_to(folder).parts)
    )
    names = [path.relative_to(folder).as_posix() for path in files]
    return hashlib.sha256(repr((names, hash_files(files))).encode()).hexdigest()


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
