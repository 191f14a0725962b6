"""The child processes that lower graphs on the free cores, and the errors that their failures become."""

from __future__ import annotations

import gc
import math
import multiprocessing.connection
import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from pytest_qnn.compat import retracing, speedups
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import LoweringError, QnnError, SetupError
from pytest_qnn.graph.capture import is_captured
from pytest_qnn.records import CpuNode, Program
from pytest_qnn.toolchain import nativelog, program_info, size
from pytest_qnn.toolchain.compile_worker import Raised, Request, serve
from pytest_qnn.toolchain.isolate import Child, ChildFailure
from pytest_qnn.toolchain.lower import LoweringInput, Recipe
from pytest_qnn.toolchain.program_info import not_delegated

Untimed = Callable[[], AbstractContextManager[None]]
_MOST_AT_ONCE = 8  # each takes about a gigabyte


@dataclass(eq=False, repr=False)
class Lowering:
    """One graph's lowering: queued, under way in a child, or finished."""

    pool: CompilePool
    source: LoweringInput | Recipe
    request: Request
    graph_key: str | None  # the source's fingerprint: only equal graphs and weights share an edge program
    timeout: float
    is_heavy: bool = False  # it takes so much memory that it starts only when its result is asked for
    on_success: Callable[[Program], object] = lambda _: None
    outcome: Program | QnnError | None = None
    child: Child | None = None
    started: float = 0
    deadline: float = math.inf  # on the monotonic clock

    def result(self) -> Program:
        """Wait for the program, while the pool goes on with the other lowerings. Past the deadline, it times out."""
        self.pool.wait_for(self)
        if isinstance(self.outcome, QnnError):
            raise self.outcome
        assert self.outcome
        return self.outcome

    def close(self) -> None:
        """Abandon it, unless it has finished."""
        self.pool.withdraw(self)


class CompilePool:
    """Runs as many lowerings at once as this process has cores to itself.

    With several SoCs it keeps the latest test's children alive, so that the next SoC finds its edge programs ready.
    """

    def __init__(self, *, speed_up: bool, several_socs: bool, untimed: Untimed = nullcontext) -> None:
        self._several_socs = several_socs
        self._untimed = untimed
        self._speedups = speed_up
        self._queued: list[Lowering] = []
        self._running: list[Lowering] = []
        # One for the program that ships and one for a segment, each with its graph's key.
        self._kept: dict[bool, tuple[str | None, Child]] = {}

    def submit(self, lowering: Lowering) -> None:
        self._queued.append(lowering)
        self._start_some(free_cores() - 1)  # this process goes on working

    def wait_for(self, wanted: Lowering) -> None:
        while wanted.outcome is None:
            if wanted in self._queued and len(self._running) < free_cores():
                self._start(wanted)
            self._start_some(free_cores() if wanted.child else 0)
            ends = min(each.started + each.timeout for each in self._running)
            children: list[Any] = [each.child for each in self._running]
            answered: list[Any] = multiprocessing.connection.wait(children, max(0, ends - time.monotonic()))
            for each in list(self._running):
                if each.child in answered or time.monotonic() >= each.started + each.timeout:
                    self._finish(each)
        self._start_some(free_cores() - 1)

    def withdraw(self, lowering: Lowering) -> None:
        if lowering in self._queued:
            self._queued.remove(lowering)
        if lowering.child and lowering in self._running:
            self._running.remove(lowering)
            lowering.child.close()

    def close(self) -> None:
        for lowering in (*self._queued, *self._running):
            self.withdraw(lowering)
        while self._kept:
            self._kept.popitem()[1][1].close()

    def _start_some(self, most_running: int) -> None:
        for lowering in [each for each in self._queued if not each.is_heavy]:
            if len(self._running) < most_running:
                self._start(lowering)

    def _start(self, lowering: Lowering) -> None:
        source = lowering.source
        request = lowering.request
        if lowering.is_heavy:
            size.return_freed_memory()
        if not self._speedups:
            request = replace(request, allow_cpu=None)  # it serves only to stop early
        if self._shares_its_edge_program(lowering):
            lowering.child = self._child_for(cast(LoweringInput, source), request, lowering.graph_key)
            lowering.child.send(request)
        else:  # a user's recipe may print or pickle graphs, so their code is not deferred, and each pass retraces them
            recipe = source.lower if isinstance(source, LoweringInput) else source
            lowering.child = self._fork(lambda _: serve(recipe, request))
            lowering.child.send(None)
        lowering.started = time.monotonic()
        lowering.timeout = max(0, min(lowering.timeout, lowering.deadline - lowering.started))
        self._queued.remove(lowering)
        self._running.append(lowering)

    def _finish(self, lowering: Lowering) -> None:
        assert lowering.child
        self._running.remove(lowering)
        try:
            lowering.outcome = program = _receive(lowering.child, lowering)
        except QnnError as error:
            lowering.outcome = error
            lowering.child.close()
            return
        if self._several_socs and self._shares_its_edge_program(lowering):
            role = lowering.request.allow_cpu is None
            if role in self._kept:
                self._kept[role][1].close()
            self._kept[role] = lowering.graph_key, lowering.child
        else:
            lowering.child.close()
        if program.pte:
            lowering.on_success(program)

    def _shares_its_edge_program(self, lowering: Lowering) -> bool:
        return bool(isinstance(lowering.source, LoweringInput) and self._speedups and lowering.graph_key)

    def _child_for(self, source: LoweringInput, request: Request, graph_key: str | None) -> Child:
        if not request.compiler.options:
            with quiet():
                speedups.decode_ahead(request.compiler.specs())
        key, child = self._kept.pop(request.allow_cpu is None, (None, None))
        if child and key != graph_key:
            child.close()
        if not (child and child.alive):
            edge = speedups.SharedEdge(source.lower, source.partitioner_options)
            plain = [each for each in source.modules.values() if is_captured(each) and not source.options]

            def lower(request: Request) -> dict[str, Any] | Raised:
                retracing.patch_child()
                with speedups.deferred_code(), ExitStack() as stack:
                    for each in plain:
                        stack.enter_context(speedups.quick_export(each))
                    return serve(edge.lower, request)

            child = self._fork(lower)
        return child

    def _fork(self, lower: Callable[[Any], Any]) -> Child:
        def speed_up() -> None:
            gc.set_threshold(200_000)
            speedups.patch_child()

        def lower_quickly(request: object) -> object:
            with speedups.quick_decompositions():
                return lower(request)

        if not self._speedups:
            return Child(lower)
        with self._untimed():
            speedups.warm_up()
        return Child(lower_quickly, speed_up)


def share_the_cores() -> None:
    """Keep torch to this worker's cores, unless the user has chosen. Its idle threads spin, and slow the others."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), free_cores()))


def free_cores() -> int:
    """This process's share of the cores, so that xdist's workers do not oversubscribe them."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
    return max(1, min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)) // workers))


def _receive(child: Child, lowering: Lowering) -> Program:
    """Turn a child's answer into a Program, or raise the error that it stands for."""
    compiler = lowering.request.compiler

    def shown(log: str) -> str:
        return log if compiler.options.get("debug") else nativelog.without_chatter(log)

    try:
        facts, log = child.receive(lowering.timeout, since=lowering.started)
    except ChildFailure as failure:
        raise _error(str(failure), shown(failure.log), timed_out=failure.timed_out) from None
    if isinstance(facts, Raised) and facts.of_the_setup:
        raise SetupError(facts.text)
    if isinstance(facts, Raised):
        raise _error(facts.text, shown(log)).blaming(facts.source or None)
    precision = compiler.precision.name
    if "partitions" not in facts:  # a recipe has returned a file
        described = program_info.describe_pte(facts["pte"], compiler.soc, precision)
        facts = {"partitions": described.partitions, "cpu_ops": described.cpu_ops} | facts
    return Program(**facts, soc=compiler.soc, precision=precision, log=shown(log), traffic=nativelog.traffic(log))


def _error(text: str, log: str, *, timed_out: bool = False) -> QnnError:
    if stranded := re.search(r"EdgeOpOverload: (\S+?)>.* was not decomposed or delegated", text):
        advice = "The backend keeps this op whole, so it has no CPU fallback and allow_cpu cannot help. Rewrite it."
        return not_delegated([CpuNode(stranded[1], "", "")], log, advice)
    return LoweringError(f"lowering failed: {text}{nativelog.explain(log)}", log=log, timed_out=timed_out)
