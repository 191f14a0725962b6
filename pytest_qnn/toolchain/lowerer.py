"""The child processes that lower, and the errors that their failures become."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from pytest_qnn.compat import retracing, speedups
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import LoweringError, QnnError, SetupError
from pytest_qnn.graph.capture import is_captured
from pytest_qnn.records import CpuNode, Program
from pytest_qnn.toolchain import lowered, nativelog
from pytest_qnn.toolchain.delegation import not_delegated
from pytest_qnn.toolchain.isolate import Child, ChildFailure
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput, Recipe
from pytest_qnn.toolchain.worker import Raised, Request, serve

Untimed = Callable[[], AbstractContextManager[None]]
_CHILDREN_KEPT = 2  # for the real program, and for the one that returns each op's result


@dataclass(frozen=True)
class Lowering:
    """A lowering that a child has started."""

    child: Child
    compiler: CompilerConfig
    kept: bool

    def finish(self, timeout: float) -> Program:
        try:
            facts, log = self.child.receive(timeout)
        except ChildFailure as failure:
            raise _error(str(failure), self._shown(failure.log), timed_out=failure.timed_out) from None
        traffic = nativelog.traffic(log)
        log = self._shown(log)
        if isinstance(facts, Raised):
            self.child.close()
            if facts.of_the_setup:
                raise SetupError(facts.text)
            raise _error(facts.text, log).blaming(facts.source or None)
        if not self.kept:
            self.child.close()
        soc = self.compiler.soc
        precision = self.compiler.precision.name
        if "partitions" not in facts:  # a recipe has returned a file
            described = lowered.describe_pte(facts["pte"], soc, precision)
            facts = {"partitions": described.partitions, "cpu_ops": described.cpu_ops} | facts
        return Program(**facts | {"soc": soc, "precision": precision, "log": log, "traffic": traffic})

    def _shown(self, log: str) -> str:
        return log if self.compiler.options.get("debug") else nativelog.without_chatter(log)


class Lowerer:
    """Keeps the latest test's children alive, so that the next SoC finds its edge programs ready."""

    def __init__(self, *, speed_up: bool, several_socs: bool, untimed: Untimed = nullcontext) -> None:
        self._several_socs = several_socs
        self._untimed = untimed
        self._speedups = speed_up
        self._kept: dict[str, Child] = {}

    def start(self, source: LoweringInput | Recipe, request: Request, graph_key: str | None) -> Lowering:
        """`graph_key` is the source's fingerprint: only equal graphs and weights share an edge program."""
        compiler = request.compiler
        if not self._speedups:
            request = replace(request, allow_cpu=None)  # it serves only to stop early
        if isinstance(source, LoweringInput) and self._speedups and graph_key:
            child = self._child_for(source, compiler, graph_key)
            child.send(request)
            return Lowering(child, compiler, kept=self._several_socs)
        # A user's recipe may print or pickle graphs, so their code is not deferred, and each pass retraces them.
        child = self._fork(lambda _: serve(source.lower if isinstance(source, LoweringInput) else source, request))
        child.send(None)
        return Lowering(child, compiler, kept=False)

    def _child_for(self, source: LoweringInput, compiler: CompilerConfig, graph_key: str) -> Child:
        if not compiler.options:
            with quiet():
                speedups.decode_ahead(compiler.specs())
        child = self._kept.pop(graph_key, None)
        while len(self._kept) >= _CHILDREN_KEPT:
            self._kept.pop(next(iter(self._kept))).close()
        if not (child and child.alive):
            edge = speedups.SharedEdge(source.lower, source.partitioner_options)
            plain = is_captured(source.module) and not source.options

            def lower(request: Request) -> dict[str, Any] | Raised:
                retracing.patch_child()
                with speedups.deferred_code(), speedups.quick_export(source.module) if plain else nullcontext():
                    return serve(edge.lower, request)

            child = self._fork(lower)
        self._kept[graph_key] = child
        return child

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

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


def _error(text: str, log: str, *, timed_out: bool = False) -> QnnError:
    if stranded := re.search(r"EdgeOpOverload: (\S+?)>.* was not decomposed or delegated", text):
        advice = "The backend keeps this op whole, so it has no CPU fallback and allow_cpu cannot help. Rewrite it."
        return not_delegated([CpuNode(stranded[1], "", "")], log, advice)
    return LoweringError(f"lowering failed: {text}{nativelog.explain(log)}", log=log, timed_out=timed_out)
