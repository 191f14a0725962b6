"""The child processes that lower, and the errors that their failures become."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
from collections.abc import Callable
from typing import Any

from pytest_qnn import compat
from pytest_qnn.compat import speedups
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import LoweringError, QnnError
from pytest_qnn.records import Program
from pytest_qnn.toolchain import lowered, nativelog
from pytest_qnn.toolchain.delegation import not_delegated
from pytest_qnn.toolchain.isolate import Child, ChildFailure
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput, Recipe, compile_program

_M_PERTURB = -6


class Lowerer:
    """Keeps the latest module's child alive, so that the next SoC finds its edge program ready."""

    def __init__(self, *, speed_up: bool) -> None:
        self._speedups = speed_up and compat.is_checked()
        self._kept: dict[str, Child] = {}

    def lower(self, source: LoweringInput, compiler: CompilerConfig, graph_key: str | None, timeout: float) -> Program:
        """`graph_key` is the source's fingerprint: only equal graphs and weights share an edge program."""
        if not (self._speedups and graph_key):
            return self.lower_with(source.lower, compiler, timeout)
        if not compiler.options:
            with quiet():
                speedups.decode_ahead(compiler.specs())
        if graph_key not in self._kept or not self._kept[graph_key].alive:
            self.close()
            edge = speedups.SharedEdge(source.lower, source.partitioner_options)

            def lower(wanted: CompilerConfig) -> dict[str, Any]:
                with speedups.deferred_code():
                    return _compile(edge.lower, wanted)

            self._kept[graph_key] = self._fork(lower)
        return _ask(self._kept[graph_key], compiler, compiler, timeout)

    def lower_with(self, recipe: Recipe, compiler: CompilerConfig, timeout: float) -> Program:
        """A user's recipe may print or pickle graphs, so their code is not deferred."""
        with contextlib.closing(self._fork(lambda _: _compile(recipe, compiler))) as child:
            return _ask(child, None, compiler, timeout)

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    def _fork(self, lower: Callable[[Any], Any]) -> Child:
        def speed_up() -> None:
            gc.set_threshold(200_000)
            speedups.patch_child()

        if self._speedups:
            speedups.warm_up()
        return Child(lower, speed_up if self._speedups else None)


def _compile(recipe: Recipe, compiler: CompilerConfig) -> dict[str, Any]:
    if compiler.precision.blockwise:
        # For block weights the compiler reads heap memory that it never wrote, and a large stale value there spoils
        # the program. With this, glibc hands out zeros, so that one module always compiles alike.
        ctypes.CDLL(None).mallopt(_M_PERTURB, 0xFF)
    return compile_program(recipe, compiler)


def _ask(child: Child, request: Any, compiler: CompilerConfig, timeout: float) -> Program:
    try:
        facts, log = child.call(request, timeout)
    except ChildFailure as failure:
        raise _error(failure) from None
    if set(facts) == {"pte"}:
        facts = vars(lowered.describe_pte(facts["pte"], compiler.soc, compiler.precision.name))
    return Program(**facts | {"soc": compiler.soc, "precision": compiler.precision.name, "log": log})


def _error(failure: ChildFailure) -> QnnError:
    if stranded := re.search(r"EdgeOpOverload: (\S+?)>.* was not decomposed or delegated", str(failure)):
        advice = "The backend keeps this op whole, so it has no CPU fallback and allow_cpu cannot help. Rewrite it."
        return not_delegated([stranded[1]], failure.log, advice)
    return LoweringError(f"lowering failed: {failure}{nativelog.explain(failure.log)}", log=failure.log)
