"""Qualcomm's HTP emulator, through ExecuTorch's Python runtime, in a child process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from pytest_qnn.errors import ExecutionError, SetupError
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.settings import PERFORMANCE_MODES, Settings
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.run_cache import load_run, run_key, step_key, store_run
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.cache import ProgramCache
from pytest_qnn.toolchain.compile_pool import free_cores
from pytest_qnn.toolchain.isolate import Child, ChildFailure
from pytest_qnn.toolchain.loading import load_llama_kernels, load_toolchain

# A fork costs more than most runs, so one child serves many; it retires before leaks can add up.
_BYTES_PER_CHILD = 64 << 20
_RUNS_PER_CHILD = 200
_CALLS_PER_REQUEST = 8
_VALUES_PER_REQUEST = 1 << 21
# The Python runtime fills all of a debug buffer with zeros, so one that nobody reads is first tried small.
_SMALL_BUFFER_BYTES = 32 << 20
_SPREAD_FROM_SECONDS = 1.0  # a fork that loads the program takes about a tenth of that
# A run is cached if it took this long. So is any run of a program of this size, which is one of a large model's many.
_CACHED_FROM_SECONDS = 3.0
_CACHED_FROM_BYTES = 1 << 20
_loaded: dict[str, Any] = {}  # in the child


class Emulator:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._runs = self._bytes = self._libraries = 0

    def run(self, job: Job, settings: Settings) -> Execution:
        """Run the job, unless the cache has the outputs of an equal one."""
        _get_ready(job, settings)
        if job.traced and job.buffer_size != job.debug_buffer_size:
            try:
                return self._run(job, settings, _SMALL_BUFFER_BYTES)
            except ExecutionError as error:
                if error.timed_out:
                    raise
        if job.traced or job.repetitions > 1 or job.fresh_process or settings.no_cache or settings.performance_mode:
            return self._run(job, settings, job.buffer_size if job.traced else 0)
        cache = ProgramCache.of(settings)
        key = run_key(job, _host_cpu())
        if stored := load_run(cache, key, len(job.calls)):
            job.on_calls(len(job.calls))
            return Execution(*stored, "emulator", host_cpu=_host_cpu(), cached=True)
        started = time.monotonic()
        execution = self._run(job, settings, 0)
        if _is_worth_storing(job, started):
            store_run(cache, key, execution)
        return execution

    @contextlib.contextmanager
    def stepping(self, job: Job, settings: Settings) -> Iterator[Callable[[Tensors], Execution]]:
        """Keep the program loaded in one child, which starts at the first step that the cache lacks."""
        _get_ready(job, settings)
        cache = None if settings.no_cache or settings.performance_mode else ProgramCache.of(settings)
        key = run_key(dataclasses.replace(job, calls=()), _host_cpu()) if cache else ""
        has_state = job.has_state
        head = _head(job, settings, 0)
        unseen: list[Tensors] = []  # the cache answered these, and the child's state has yet to follow

        def step(call: Tensors) -> Execution:
            nonlocal key
            (call,) = dataclasses.replace(job, calls=[call]).calls
            own = step_key(key, call)
            key = own if has_state else key
            if cache and (stored := load_run(cache, own, 1)):
                unseen.extend([call] * has_state)
                return Execution(*stored, "emulator", host_cpu=_host_cpu(), cached=True)
            started = time.monotonic()
            with _as_an_execution_error():
                for each in (*unseen, call):
                    request = {"calls": [list(map(RawTensor.of, each))], "last": False}
                    ((outputs,), _, _), log = child().call(request, _timeout(job, settings))
            unseen.clear()
            execution = Execution([tuple(raw.tensor() for raw in outputs)], log, "emulator", host_cpu=_host_cpu())
            if cache and _is_worth_storing(job, started):
                store_run(cache, own, execution)
            return execution

        with contextlib.ExitStack() as stack:
            child = functools.cache(lambda: stack.enter_context(_child_for(head)))
            yield step

    def _run(self, job: Job, settings: Settings, buffer_size: int) -> Execution:
        outputs = DiskBackedCalls()
        logs = ""
        with _as_an_execution_error():
            for answer, log in self._answers(job, settings, _head(job, settings, buffer_size)):
                some, etdump, debug_buffer = answer
                outputs.extend([raw.tensor() for raw in each] for each in some)
                logs += log
                job.on_calls(len(some) // min(2, job.repetitions))
        return Execution(outputs, logs, "emulator", etdump, debug_buffer, host_cpu=_host_cpu())

    def _answers(self, job: Job, settings: Settings, head: dict[str, Any]) -> Iterator[tuple[Any, str]]:
        """Send the calls a few at a time, and yield each answer with its log, in the order of the calls."""
        cores = cores_for(job)
        at_once = _calls_per_request(job, cores)
        starts = range(0, len(job.calls), at_once)
        meanwhile = job.meanwhile if cores < free_cores() and job.call_seconds > _SPREAD_FROM_SECONDS else None

        def request(start: int) -> dict[str, Any]:
            calls = [list(map(RawTensor.of, each)) for each in job.calls[start : start + at_once]]
            return {"calls": calls, "last": start == starts[-1]}

        timeout = functools.partial(_timeout, job, settings)
        # A runtime option cannot be unset again.
        if not (head["options"] or job.fresh_process or settings.no_speedups or len(starts) > 1 or meanwhile):
            yield self._call_shared_child(head | request(0), timeout())
            return
        with contextlib.ExitStack() as stack:
            busy: deque[Child] = deque()
            for start in starts[:cores]:
                child = stack.enter_context(_child_for(head))
                child.send(request(start))
                busy.append(child)
            if meanwhile:
                meanwhile()
            for start in starts[cores:]:
                answer = busy[0].receive(timeout())
                busy[0].send(request(start))
                busy.rotate(-1)
                yield answer
            for child in busy:
                yield child.receive(timeout())

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _call_shared_child(self, request: dict[str, Any], timeout: float) -> tuple[Any, str]:
        libraries = len(torch.ops.loaded_libraries)  # a library loaded later may hold kernels that the child lacks
        if self._child and self._child.alive and libraries == self._libraries:
            try:
                return self._call(self._child, request, timeout)
            except ChildFailure as failure:
                # An earlier program may have done the damage, so this one gets a clean process to fail in.
                if failure.timed_out:
                    raise
        self.close()
        self._child = Child(_execute)
        self._runs = 0
        self._bytes = 0
        self._libraries = libraries
        return self._call(self._child, request, timeout)

    def _call(self, child: Child, request: dict[str, Any], timeout: float) -> tuple[Any, str]:
        answer = child.call(request, timeout)
        self._runs += 1
        self._bytes += len(request["pte"])
        if self._runs >= _RUNS_PER_CHILD or self._bytes >= _BYTES_PER_CHILD:
            self.close()
        return answer


def _get_ready(job: Job, settings: Settings) -> None:
    if settings.shared_buffer:
        raise SetupError("the emulator has no shared buffers. Mark the test qnn_requires(device=True).")
    load_toolchain(not settings.no_speedups)
    if any(name.startswith("llama.") for name in job.method.operators):
        load_llama_kernels()


def _head(job: Job, settings: Settings, buffer_size: int) -> dict[str, Any]:
    """The part of a job's first request that loads the program."""
    options = {"qnn_runtime_profile_level": job.profile_level} if job.profile_level else {}
    if settings.performance_mode:
        options["qnn_runtime_htp_performance_mode"] = PERFORMANCE_MODES.index(settings.performance_mode)
    head = {name: getattr(job, name) for name in ("pte", "profile_level", "debug_buffer_size", "repetitions")}
    return head | {"method": job.method.name, "options": options, "buffer_size": buffer_size}


def _child_for(head: dict[str, Any]) -> contextlib.closing[Child]:
    """A fork has the program already, so it need not go through the pipe."""
    return contextlib.closing(Child(lambda calls: _execute(calls if _loaded else head | calls)))


def _timeout(job: Job, settings: Settings) -> float:
    return max(0, min(settings.seconds_allowed, job.deadline - time.monotonic()))


def _is_worth_storing(job: Job, started: float) -> bool:
    return time.monotonic() - started > _CACHED_FROM_SECONDS or len(job.pte) > _CACHED_FROM_BYTES


@contextlib.contextmanager
def _as_an_execution_error() -> Iterator[None]:
    try:
        yield
    except ChildFailure as failure:
        message = f"the emulator failed: {failure}{nativelog.explain(failure.log)}"
        raise ExecutionError(message, log=failure.log, timed_out=failure.timed_out) from None


def cores_for(job: Job) -> int:
    """Return on how many cores the job's calls run side by side. Calls that share state, or are timed, cannot."""
    is_long = job.call_seconds * len(job.calls) > _SPREAD_FROM_SECONDS
    if not is_long or job.has_state or job.traced or job.repetitions > 1:
        return 1
    return min(free_cores(), len(job.calls))


def _calls_per_request(job: Job, cores: int) -> int:
    """Return how many calls to send at once, so that a request is small and quick, and each core gets one."""
    specs = filter(None, (*job.method.inputs, *job.method.outputs))
    values = sum(math.prod(spec.shape) for spec in specs)
    quick = int(_SPREAD_FROM_SECONDS / job.call_seconds) if job.call_seconds else _CALLS_PER_REQUEST
    return max(1, min(_CALLS_PER_REQUEST, _VALUES_PER_REQUEST // max(1, values), quick, len(job.calls) // cores))


@functools.cache
def _host_cpu() -> str:
    return str(torch.cpu.get_capabilities()["cpu_name"])


def _execute(request: dict[str, Any]) -> tuple[list[list[RawTensor]], bytes | None, bytes | None]:
    """Run a request's calls in the child. A job's first request brings the program, which stays until its last."""
    from executorch.runtime import Runtime

    if "pte" in request:
        if request["options"]:
            Runtime.get().backend_registry.set_option("QnnBackend", request["options"])
        traced = bool(request["profile_level"] or request["buffer_size"])
        program = Runtime.get().load_program(
            request["pte"], enable_etdump=traced, debug_buffer_size=request["buffer_size"]
        )
        _loaded.update(request, traced=traced, program=program, loaded=program.load_method(request["method"]))
    job = dict(_loaded)
    outputs = []
    if request["last"]:
        _loaded.clear()
    for call in request["calls"]:
        for repetition in range(job["repetitions"]):
            result = job["loaded"].execute([raw.tensor() for raw in call])
            if repetition in (0, job["repetitions"] - 1):
                outputs.append([RawTensor.of(tensor) for tensor in result])
    if not (job["traced"] and request["last"]):
        return outputs, None, None
    with tempfile.TemporaryDirectory() as folder:
        etdump = Path(folder, "etdump")
        buffer = Path(folder, "buffer")
        wanted = job["debug_buffer_size"]
        job["program"].write_etdump_result_to_file(str(etdump), str(buffer) if wanted else os.devnull)
        return outputs, etdump.read_bytes(), buffer.read_bytes() if wanted else None
