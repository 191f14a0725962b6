"""The cache key: a hash of everything that decides what is compiled."""

from __future__ import annotations

import functools
import hashlib
import importlib
import inspect
from collections.abc import Iterable
from pathlib import Path

from pytest_qnn import compat
from pytest_qnn.compat.internals import op_builders
from pytest_qnn.errors import SetupError
from pytest_qnn.graph.fingerprint import fingerprint, layout
from pytest_qnn.toolchain import compile_worker, lower, nativelog, program_info
from pytest_qnn.toolchain.loading import SOURCE_PACKAGES, SOURCE_SUFFIXES
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.sdk import find_sdk, versions


def source_key(source: LoweringInput) -> str | None:
    """Calibration and the quantizer count through what they left in the graph: its scales and its weights."""
    return fingerprint([source.module, layout(source.inputs), sorted(source.all_options.items())])


def program_key(
    graph_key: str | None, compiler: CompilerConfig, toolchain: str, *, speed_up: bool = True
) -> str | None:
    options = sorted(compiler.options.items())
    return graph_key and fingerprint(
        [graph_key, compiler.soc.name, compiler.precision.name, options, toolchain, speed_up]
    )


@functools.cache
def toolchain_fingerprint() -> str:
    """Covers the files of ExecuTorch's lowering, so an edit in a source checkout is a new toolchain."""
    folders = [Path(path) for name in SOURCE_PACKAGES for path in importlib.import_module(name).__path__]
    native = Path(importlib.import_module("executorch.runtime").__path__[0]).parent / "lib"
    ours = [Path(inspect.getfile(module)) for module in (lower, program_info, nativelog, compile_worker)]
    ours += sorted(Path(compat.__path__[0]).glob("*.py"))
    parts = [hash_tree(folder) for folder in folders]
    parts += [hash_files([*sorted(native.glob("*qnn*.so")), *ours])]
    sdk = find_sdk()  # its build id tells it from any other, and hashing it would take a tenth of a second
    parts += [sdk.version if sdk.version != "unknown" else hash_files([sdk.libraries / "libQnnHtp.so"])]
    return hashlib.sha256(repr((versions(), parts)).encode()).hexdigest()


def builders_are_stock() -> bool:
    """False once an op builder is registered or patched from outside the backend, where no hash would see it.

    Also false on a release whose builders cannot be listed, which then compiles every program anew.
    """
    from executorch.backends.qualcomm import builders

    try:
        kinds = op_builders().values()
    except SetupError:
        return False
    files = [getattr(getattr(kind.define_node, "__code__", None), "co_filename", "") for kind in kinds]
    return bool(files) and all(file.startswith(tuple(builders.__path__)) for file in files)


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
