"""The outputs of long emulator runs on disk, so that a test whose program and inputs are unchanged only judges again.

An entry is one file beside the cached programs. After a line that names the format, it has the log and then each call,
as a line of JSON that is followed by the call's tensors. It ends in the SHA-256 of all that.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from pytest_qnn.graph.fingerprint import fingerprint
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.toolchain.cache import MARK, ProgramCache, hash_files, toolchain_fingerprint

_MAGIC = f"{MARK}outputs 1\n".encode()


def run_key(job: Job, host_cpu: str) -> str:
    """Hash all that decides the outputs. The emulator's last bits depend on the host's CPU."""
    digest = hashlib.sha256(job.pte)
    digest.update(repr((job.method.name, toolchain_fingerprint(), host_cpu)).encode())
    if job.method.operators:
        digest.update(_cpu_kernels(*sorted(torch.ops.loaded_libraries)).encode())
    for call in job.calls:
        digest.update(str(fingerprint(call)).encode())
    return digest.hexdigest()


def step_key(before: str, call: Tensors) -> str:
    """The key of one more call, after the run or the step whose key is `before`."""
    return hashlib.sha256(f"{before} {fingerprint(call)}".encode()).hexdigest()


@functools.cache
def _cpu_kernels(*loaded_libraries: str) -> str:
    """Hash ExecuTorch's native libraries and those that were loaded into torch, which run the ops on the CPU."""
    root = Path(importlib.import_module("executorch.runtime").__path__[0]).parent
    own = [*root.glob("lib/*.so*"), *root.glob("extension/pybindings/*.so")]
    return hash_files(path for path in sorted({*own, *map(Path, loaded_libraries)}) if path.is_file())


def store_run(cache: ProgramCache, key: str, execution: Execution) -> None:
    def parts() -> Iterator[bytes]:
        yield _MAGIC
        yield json.dumps(execution.log).encode() + b"\n"
        for call in execution.outputs:
            tensors = list(map(RawTensor.of, call))
            yield json.dumps([(each.dtype, each.shape) for each in tensors]).encode() + b"\n"
            yield from (each.data for each in tensors)

    def signed() -> Iterator[bytes]:
        digest = hashlib.sha256(key.encode())
        for part in parts():
            digest.update(part)
            yield part
        yield digest.digest()

    cache.write(key, signed())


def load_run(cache: ProgramCache, key: str, calls: int) -> tuple[DiskBackedCalls, str] | None:
    """Return each call's outputs, and the log. None for a missing entry, and for a damaged one."""
    with contextlib.suppress(OSError), cache.open(key) as file:
        if _is_intact(file, key) and file.readline() == _MAGIC:
            log = json.loads(file.readline())
            return DiskBackedCalls(list(_read_call(file)) for _ in range(calls)), log
    return None


def _is_intact(file: IO[bytes], key: str) -> bool:
    digest = hashlib.sha256(key.encode())
    end = file.seek(-digest.digest_size, 2)
    expected = file.read()
    file.seek(0)
    while file.tell() < end:
        digest.update(file.read(min(end - file.tell(), 1 << 20)))
    file.seek(0)
    return digest.digest() == expected


def _read_call(file: IO[bytes]) -> Iterator[torch.Tensor]:
    for dtype, shape in json.loads(file.readline()):
        yield RawTensor(file.read(math.prod(shape) * getattr(torch, dtype).itemsize), dtype, shape).tensor()
