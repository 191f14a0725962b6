"""`export_and_verify`: the five stages in a row."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.references import expect
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.faults.rewriting import Rewritten
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured, check_state_is_captured, run_eagerly
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.conclusion import run_and_judge, unrun
from pytest_qnn.pipeline.context import Context
from pytest_qnn.pipeline.decoding import Decoding, describe_path, diverged_at
from pytest_qnn.pipeline.inquiry import Inquiry
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.variants import Variants
from pytest_qnn.records import Result
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.quantize import QuantConfig


@dataclass(frozen=True)
class Task:
    """The arguments of `export_and_verify`, checked."""

    module: Any
    signature: Signature
    dims: tuple[Any, ...] | None
    calls: Sequence[Tensors]
    config: QuantConfig
    compiler: CompilerConfig
    lowering_options: Mapping[str, Any]
    checks: tuple[Check | TaskCheck, ...]
    allow_cpu: Allowed
    allow_float: Allowed
    allow_inexact: Allowed
    workarounds: bool
    max_latency_ms: float | None
    decoding: Decoding | None


def verify_task(task: Task, stages: Stages, trials: Context, verify_another: Callable[..., object]) -> Result:
    """`trials` and `verify_another` are for trying out advice after an error."""
    __tracebackhide__ = True
    started = time.monotonic()
    stages.attempt.called(task.calls)
    stages.attempt.named(task.signature.keywords(task.module) or task.signature.names)
    captured = _capture(task, stages)
    task.config.layers.refuse_unknown_paths(captured.graph)
    check_state_is_captured(captured)
    ops, scene = (
        queries.op_names(captured.graph),
        Scene(captured, task.config, {**task.compiler.options, **task.lowering_options}),
    )
    scene, made, unmade = stages.avoid_faults(scene) if task.workarounds else Rewritten(scene)
    used_up = isinstance(task.config.calibration, Iterator)  # so the test cannot be made again
    retry = None if used_up else functools.partial(_retry, task, trials, verify_another)
    inquiry = Inquiry(stages, scene, started, verify_another, retry)
    with inquiry.explaining():
        quantized = stages.quantize(scene.captured, task.config, Allowed(task.allow_cpu.names | task.allow_float.names))
        expectation = expect(captured.eager, quantized.graph, captured.calls, stages.precision, task.checks)
    stages.attempt.expected(expectation)
    trace = Trace.of(scene.captured, quantized.graph)
    source = LoweringInput.of(quantized, task.lowering_options)
    variants = Variants(stages, source, task.compiler, captured.calls, task.allow_cpu)
    inside = variants.inside(trace, task.allow_inexact)
    with inquiry.explaining(trace, variants):
        with variants.lowering_taps(inside):
            program = stages.lower(variants.source, task.compiler, task.allow_cpu)
        notes, execution, left_at = [*captured.notes, *unmade], None, None
        if task.decoding and not stages.settings.compile_only:  # from here on, the calls are the target's own
            calls, execution = task.decoding.on_the_target(stages, program)
            notes.append(describe_path(left_at := diverged_at(calls, captured.calls), len(calls)))
            eager = run_eagerly(task.module, task.signature, calls, captured.shared)
            captured = dataclasses.replace(scene.captured, calls=calls, eager=eager)
            expectation = expect(eager, quantized.graph, calls, stages.precision, task.checks)
            variants = dataclasses.replace(variants, calls=calls)
            inside = variants.inside(dataclasses.replace(trace, captured=captured), task.allow_inexact)
        return run_and_judge(
            stages,
            dataclasses.replace(unrun(stages, program, ops, notes, made), diverged_at=left_at),
            stages.job(program, "forward", captured.calls, expectation.floats),
            expectation,
            inside,
            eager=captured.eager,
            max_latency_ms=task.max_latency_ms,
            search=functools.partial(inquiry.search, quantized, variants, task.allow_inexact),
            execution=execution,
            layer_precision=task.config.layers.names,
        )


def _capture(task: Task, stages: Stages) -> Captured:
    """With feedback, the calls are those of float's own path, which also calibrate."""
    if (decoding := task.decoding) is None:
        return stages.capture(task.module, task.signature, task.calls, task.dims)
    calls, done = list(task.calls), itertools.count(1)
    return stages.capture(
        task.module, task.signature, calls, after=lambda leaves: decoding.extend(calls, next(done), leaves)
    )


def _retry(
    task: Task, trials: Context, verify_another: Callable[..., object], *, allow_cpu: Iterable[str], timeout: float
) -> Result:
    task = dataclasses.replace(task, allow_cpu=Allowed.of(task.allow_cpu.names, allow_cpu))
    with trials.stages(task.config.precision.name, {"timeout": timeout}) as stages:
        return verify_task(task, stages, trials, verify_another)
