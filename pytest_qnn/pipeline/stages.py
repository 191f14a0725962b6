"""The stages, with the collaborators of one test or script. They tell its recorder what reports need."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.errors import InputError, QnnError
from pytest_qnn.execution.estimate import Workload
from pytest_qnn.execution.runner import GraphRunner, check_the_time, in_time, run_in_time
from pytest_qnn.execution.session import Session
from pytest_qnn.faults.workarounds import rewrite
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured
from pytest_qnn.pipeline.recorder import Attempt, Recorder
from pytest_qnn.pipeline.references import expectation_of, export_task
from pytest_qnn.pipeline.saved import VerifiedPrograms
from pytest_qnn.pipeline.task import Task
from pytest_qnn.pipeline.timing import Timer, budget_notes, hold_to_its_cost, hold_to_limits
from pytest_qnn.precision import DEFAULT_PRECISION, PRECISIONS, Precision, find_precision
from pytest_qnn.profiling.baseline import Entries, Entry, find_entry
from pytest_qnn.profiling.latency import layer_names
from pytest_qnn.records import Profile, Program, Soc
from pytest_qnn.settings import Settings, check_threshold, override, resolve_arguments
from pytest_qnn.socs import find_soc
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.emulator import cores_for
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.compile_worker import Request
from pytest_qnn.toolchain.encodings import IoEncodings
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput, Recipe
from pytest_qnn.toolchain.program_info import check_delegated
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import Quantized, quantize
from pytest_qnn.toolchain.stored import check_stored
from pytest_qnn.util.progress import Progress, Step


@dataclass(frozen=True, kw_only=True, repr=False)
class Stages:
    """Each stage of the pipeline, for one test or script."""

    soc: Soc
    settings: Settings
    session: Session
    recorder: Recorder
    verified_programs: VerifiedPrograms = field(default_factory=VerifiedPrograms)
    precision: Precision = PRECISIONS[DEFAULT_PRECISION]
    baseline: Entries = field(default_factory=dict)
    expects: Callable[[QnnError], bool] = lambda _: False  # whether the test has marked this error as a known fault
    progress: Progress = field(default_factory=Progress)
    deadline: float = math.inf  # of a search, on the monotonic clock
    # Of one call:
    attempt: Attempt = field(default_factory=Attempt.unrecorded)
    started: float = 0

    @classmethod
    def standalone(cls, soc: str, given: Mapping[str, object]) -> Stages:
        settings = resolve_arguments({"soc": find_soc(soc), **given})
        if settings.baseline or settings.save_baseline or settings.max_slowdown:
            raise InputError(
                "baselines are keyed by test, so they and max_slowdown need pytest. Compare `result.profile` yourself."
            )
        recorder = Recorder(folder=settings.artifacts_dir / settings.soc[0] if "artifacts_dir" in given else None)
        verified_programs = VerifiedPrograms(settings.save_programs)
        session = Session(settings)
        return cls(
            soc=settings.soc[0],
            settings=session.target.settings,
            session=session,
            recorder=recorder,
            verified_programs=verified_programs,
        )

    def for_trials(self, deadline: float = math.inf) -> Stages:
        """The stages for trying out advice. They record nothing, gate on no baseline, and look for no culprit."""
        off: dict[str, Any] = {"against_emulator": False, "profile": False}
        off |= dict.fromkeys(("baseline", "save_baseline", "max_slowdown"))
        settings = dataclasses.replace(self.settings, no_diagnosis=True, **off)
        return dataclasses.replace(
            self, settings=settings, recorder=Recorder(), verified_programs=VerifiedPrograms(), deadline=deadline
        )

    @contextlib.contextmanager
    def call(
        self, precision: str | None, settings: Mapping[str, object] | None = None, *, whole: bool = False
    ) -> Iterator[Stages]:
        """The stages for one call of a public function, recorded as one attempt."""
        __tracebackhide__ = True
        own = override(self.settings, settings or {})
        if own.max_slowdown != self.settings.max_slowdown:
            check_threshold(own, "the argument max_slowdown")
        wanted = self.precision if precision is None else find_precision(precision)
        recording = self.recorder.attempt(self.soc, wanted, own.target, self.expects, whole=whole)
        # Export and lowering cannot work with inference tensors, and both draw random numbers.
        with recording as attempt, torch.inference_mode(False), torch.random.fork_rng(devices=[]), mkldnn_off_on_amd():
            yield dataclasses.replace(self, settings=own, precision=wanted, attempt=attempt, started=time.monotonic())

    def runner(self, task: Task) -> GraphRunner:
        return GraphRunner(
            session=self.session,
            settings=self.settings,
            target=self.session.target,
            progress=self.progress,
            compiler=task.compiler,
            options=task.lowering_options,
            allow_cpu=task.allow_cpu,
            deadline=self.deadline,
        )

    def task(self, module: Any, inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any) -> Task:
        task = Task.parse(self.soc, self.precision, self.settings, module, inputs, kwargs, **options)
        self.attempt.called(task.calls, task.method)
        return task

    def capture(self, task: Task) -> Captured:
        check_the_time(self.deadline)
        with self.progress("exporting"):
            captured = export_task(task)
        if task.workarounds:
            with self.progress("applying work-arounds", lambda: Workload.of(captured.graph).rewriting_seconds):
                context = dataclasses.replace(task.context(captured), earlier_ranges=task.ranges)
                captured = rewrite(context, task.workarounds)
        self.attempt.captured(captured)
        return captured

    def quantize(self, task: Task, captured: Captured) -> Quantized:
        check_the_time(self.deadline)
        batches = task.calls if task.config.calibration is None else task.config.calibration
        count = len(batches) if isinstance(batches, Sequence) else 1
        with self.progress("quantizing", lambda: Workload.of(captured.graph).quantizing_seconds(count)):
            quantized = quantize(captured, task.config)
        widths.check_quantized(quantized.graph, task.config, task.allow_float)
        check_stored(quantized, task.allow_inexact)
        return quantized

    def expect(self, task: Task, quantized: Quantized) -> Expectation:
        check_the_time(self.deadline)
        captured = quantized.captured
        with self.progress(
            "running the fake-quantized module",
            lambda: Workload.of(captured.graph).simulating_seconds(len(captured.calls)),
        ):
            expectation = expectation_of(task, quantized, will_run=not self.settings.compile_only)
        self.attempt.expected(expectation)
        return expectation

    def lower(self, source: LoweringInput | Recipe, compiler: CompilerConfig, allow_cpu: Allowed) -> Program:
        modules = list(source.modules.values()) if isinstance(source, LoweringInput) else []
        request = Request(compiler, allow_cpu if len(modules) == 1 else None)
        graphs = [each for each in modules if isinstance(each, GraphModule)]
        estimate = (lambda: sum(Workload.of(each).lowering_seconds for each in graphs)) if graphs else None
        with self.progress("lowering", estimate), in_time(self.deadline):
            lowering = self.session.start_lowering(source, request, self.settings, self.deadline)
            with contextlib.closing(lowering):
                program = lowering.result()
        self.attempt.lowered(program, program.cached)
        check_delegated(program, allow_cpu)
        for method, boundary in source.quantized_io.items() if isinstance(source, LoweringInput) else ():
            IoEncodings.of(program.pte, read_method(program.pte, method)).check_covers(boundary)
        return program

    def run(self, job: Job) -> Execution:
        step = Step(f"running on the {self.settings.target}", calls=len(job.calls))
        if not self.session.target.is_device:
            step.estimate = lambda: job.call_seconds * math.ceil(len(job.calls) / cores_for(job))
        if step.calls > 1 and not self.settings.target_calls:
            step.if_long = "with target_calls=N, only N calls run there, and the others are simulated"
        with self.progress.with_a_bar(step) as advance:

            def on_calls(count: int) -> None:
                advance(count)
                self.attempt.answered(count)

            job = dataclasses.replace(job, on_calls=on_calls)
            execution = run_in_time(self.session.target, job, self.settings, self.deadline)
        self.attempt.executed(execution)
        return execution

    def profile(
        self, program: Program, job: Job, verified: Execution | None = None, max_latency_ms: float | None = None
    ) -> tuple[Profile | None, tuple[str, ...]]:
        before = self._baseline_entry()
        outputs = verified.outputs[0] if verified else None
        with self.progress("profiling"):
            timer = Timer(self.session.target, job, self.settings, outputs, layer_names(program.htp_nodes))
            measured = hold_to_limits(timer, before, max_latency_ms, self.attempt)
        self._hold_to_its_cost(program, job.method.name)
        return measured

    def hold_unrun(self, program: Program, task: Task) -> tuple[str, ...]:
        """Hold a program that is only compiled to its cost. The notes say which limits could not be applied."""
        self._hold_to_its_cost(program, task.method)
        return budget_notes(task.max_latency_ms, self.session.target)

    def _hold_to_its_cost(self, program: Program, method: str) -> None:
        if self.settings.gates_a_count:
            hold_to_its_cost(program.cost_of(method), method, self._baseline_entry(), self.settings, self.attempt)

    def _baseline_entry(self) -> Entry | None:
        return find_entry(self.baseline, self.soc, self.attempt.name, self.settings)

    def compiler(self, options: Mapping[str, Any] | None = None) -> CompilerConfig:
        return CompilerConfig.of(self.soc, self.precision, options, shared_buffer=self.settings.shared_buffer)
