"""Loading torch, ExecuTorch and QNN into this process: once, in the order that works, and quietly."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_qnn.compat import refuse_an_old_executorch
from pytest_qnn.compat.mkldnn import host_is_amd
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import SetupError, summarize
from pytest_qnn.toolchain.sdk import find_sdk

# The files of ExecuTorch that decide what is compiled.
SOURCE_PACKAGES = ("executorch.exir", "executorch.backends.qualcomm", "executorch.backends.transforms")
SOURCE_SUFFIXES = (".py", ".so", ".fbs", ".yaml")
_MADE_BY_A_BUILD = "exir/_serialize/program.fbs"
_MODULES = (
    "torchao.quantization.pt2e.quantize_pt2e",
    "executorch.backends.qualcomm.utils.utils",
    "executorch.backends.qualcomm.quantizer.quantizer",
    "executorch.runtime",
)


@contextlib.contextmanager
def _muted_stdout() -> Iterator[None]:
    flush = ctypes.CDLL(None).fflush
    flush(None)
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(saved, 1)
        os.close(saved)


def refuse_a_shadow(search_path: Iterable[str]) -> None:
    """Refuse a clone of ExecuTorch that shadows the installed one.

    `executorch` is a namespace package, so a clone in the project's folder joins it, in front of the wheel.
    """
    folders = [folder for each in search_path if (folder := Path(each, "executorch").absolute()).is_dir()]
    installed = next((folder for folder in folders if (folder / _MADE_BY_A_BUILD).is_file()), None)
    for folder in folders[: folders.index(installed)] if installed else ():
        hidden = (path.name for path in folder.iterdir() if installed and (installed / path.name).exists())
        if (folder / "__init__.py").exists() or set(hidden) - {"__pycache__"}:
            raise SetupError(
                f"the folder {folder} shadows the installed executorch in {installed}, and it is not built. "
                "Move it out of the project, or rename it."
            )


@functools.cache
def load_sdk() -> None:
    """Load QNN's libraries, so that ExecuTorch's backend finds them."""
    refuse_an_old_executorch()
    refuse_a_shadow(sys.path)
    sdk = find_sdk()
    # With this unset, ExecuTorch downloads an SDK and may restart the interpreter.
    os.environ["QNN_SDK_ROOT"] = str(sdk.root_for_executorch())
    try:
        with quiet(), _muted_stdout():
            importlib.import_module("torchao")  # first: with libQnnHtp.so loaded before it, importing it segfaults
            # Loaded by full path, they are found later by bare name, with no LD_LIBRARY_PATH.
            for name in ("libQnnHtp.so", "libQnnSystem.so", "libQnnIr.so", "libQnnSaver.so"):
                if (sdk.libraries / name).exists():
                    ctypes.CDLL(str(sdk.libraries / name))
    except OSError as error:
        raise SetupError(
            f"the QNN libraries cannot be loaded: {error}\n"
            "The wheel needs glibc 2.35 or later; a full SDK needs libc++ (apt install libc++1)."
        ) from error


@functools.cache
def load_toolchain(speedups: bool = True) -> None:
    collecting = gc.isenabled()
    if speedups:
        gc.disable()
    try:
        load_sdk()
        with quiet(), _muted_stdout():
            for name in _MODULES:
                importlib.import_module(name)
            from pytest_qnn.compat.internals import annotation_keys
            from pytest_qnn.compat.speedups import tell_cpu_vendor

            if speedups:
                tell_cpu_vendor(host_is_amd())
            annotation_keys()  # asked first in a lowering child, their absence would pass for a fault of the module
    except (ImportError, AttributeError, OSError) as error:
        raise SetupError(
            f"ExecuTorch's QNN backend cannot be imported: {summarize(error)}\n"
            "Install executorch 1.6 for Linux x86-64, or a source build with the Qualcomm backend."
        ) from error
    finally:
        if speedups:
            gc.freeze()  # the imports leave a million objects that every collection would walk again
            atexit.register(_mute_native_errors)
        if collecting:
            gc.enable()


def load_llama_kernels() -> None:
    """Register the CPU kernels of ExecuTorch's language models, such as the op that stands between two shards."""
    try:
        with quiet():
            importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
    except Exception as error:
        raise SetupError(
            f"the program needs ExecuTorch's kernels for language models, which cannot be loaded: {summarize(error)}\n"
            "Install the executorch wheel, or build it with EXECUTORCH_BUILD_KERNELS_LLM_AOT=ON."
        ) from error


def _mute_native_errors() -> None:
    """Freeing the frozen objects would add two seconds to the exit, and native modules report them as leaks.

    Python's own stderr does not go through C's, so errors of other exit handlers are still shown.
    """
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    if null := libc.fopen(os.fsencode(os.devnull), b"w"):
        ctypes.c_void_p.in_dll(libc, "stderr").value = null
