"""The five stages, each from one frozen value to the next.

capture -> Captured -> quantize -> Quantized -> lower -> Program -> run -> Execution -> judge -> Verdict
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from pytest_qnn.accuracy.judging import Inside, Verdict, judge
from pytest_qnn.accuracy.verdict import Expectation
from pytest_qnn.errors import QnnError
from pytest_qnn.faults.rewriting import Rewritten, rewrite
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured, capture, run_eagerly
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.recorder import Attempt
from pytest_qnn.pipeline.session import Session
from pytest_qnn.pipeline.timing import Timer, hold_to_limits
from pytest_qnn.precision import Precision
from pytest_qnn.profiling.baseline import Entry
from pytest_qnn.profiling.layers import layer_names
from pytest_qnn.records import Profile, Program
from pytest_qnn.settings import Settings
from pytest_qnn.socs import Soc
from pytest_qnn.targets.base import Execution, Job, Target
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.delegation import check_delegated
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput, Recipe
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import QuantConfig, Quantized, quantize
from pytest_qnn.util.progress import bar

Progress = Callable[[str], AbstractContextManager[None]]


@dataclass(frozen=True)
class Stages:
    """The stages for one SoC at one precision. They tell `attempt` what a report or a failure's folder needs."""

    soc: Soc
    precision: Precision
    settings: Settings
    session: Session
    attempt: Attempt
    progress: Progress
    baseline: Entry | None
    expects: Callable[[QnnError], bool]  # whether the test has marked this error as a known fault
    terminal: int

    def capture(
        self,
        model: Any,
        signature: Signature,
        calls: Sequence[Tensors],
        dims: tuple[Any, ...] | None = None,
        *,
        training: bool = False,
        after: Callable[[list[Any]], None] = lambda _: None,
    ) -> Captured:
        with self.progress("exporting"):
            graph, shared = capture(model, signature, dims, training=training, speed_up=not self.settings.no_speedups)
            eager = run_eagerly(model, signature, calls, shared, after)
            captured = Captured(model, signature, dims, calls, graph, eager, shared)
        self.attempt.captured(graph)
        return captured

    def avoid_faults(self, scene: Scene) -> Rewritten:
        """Between capturing and quantizing, if the user asks for it."""
        with self.progress("rewriting"):
            rewritten = rewrite(scene)
        self.attempt.rewrote(rewritten.made)
        return rewritten

    def quantize(self, captured: Captured, config: QuantConfig, allow_float: Allowed) -> Quantized:
        with self.progress("quantizing"):
            quantized = quantize(captured, config)
        widths.check_quantized(
            quantized.graph, self.precision, custom=config.custom, allow_float=allow_float, layers=config.layers
        )
        return quantized

    def lower(self, source: LoweringInput | Recipe, compiler: CompilerConfig, allow_cpu: Allowed) -> Program:
        with self.progress("lowering"):
            early = allow_cpu if isinstance(source, LoweringInput) and not isinstance(source.module, Mapping) else None
            return self.accept(self.session.lower(source, compiler, self.settings, early), allow_cpu)

    def run(self, job: Job) -> Execution:
        doing = f"running on the {self.settings.target}"
        with self.progress(doing), bar(doing, len(job.calls), self.terminal) as advance:
            execution = self.target.run(dataclasses.replace(job, on_calls=advance), self.settings)
        self.attempt.executed(execution)
        return execution

    def judge(self, expectation: Expectation, execution: Execution, inside: Inside) -> Verdict:
        with self.progress("judging"):
            verdict = judge(expectation, execution.outputs, inside)
        self.attempt.judged(verdict)
        return verdict

    def accept(self, program: Program, allow_cpu: Allowed, *, from_a_file: bool = False) -> Program:
        """The end of `lower`, and all of it for a program that was lowered elsewhere."""
        self.attempt.lowered(program, None if from_a_file else program.cached)
        check_delegated(program, allow_cpu)
        return program

    def job(self, program: Program, method: str, calls: Sequence[Tensors], like: Sequence[Tensors] = ()) -> Job:
        """`like` holds tensors in the shapes of each call's outputs, if they are known."""
        shapes = [[tensor.shape for tensor in call] for call in like] or None
        return Job(program.pte, read_method(program.pte, method), calls, self.soc, shapes)

    def profile(
        self, program: Program, job: Job, verified: Tensors | None, max_latency_ms: float | None
    ) -> tuple[Profile | None, tuple[str, ...]]:
        with self.progress("profiling"):
            timer = Timer(self.target, job, self.settings, verified, layer_names(program.htp_nodes))
            return hold_to_limits(timer, self.baseline, max_latency_ms, self.attempt)

    def compiler(self, options: Mapping[str, Any] | None = None) -> CompilerConfig:
        shared = {"shared_buffer": True} if self.settings.shared_buffer else {}
        return CompilerConfig(self.soc, self.precision, {**shared, **(options or {})})

    def on_the_emulator(self) -> Stages:
        """The same stages, for a second opinion on a device's run. They record nothing."""
        settings = dataclasses.replace(self.settings, device=(), shared_buffer=False)
        return dataclasses.replace(self, settings=settings, attempt=self.attempt.unrecorded())

    @property
    def target(self) -> Target:
        return self.session.target if self.settings.device else self.session.emulator
