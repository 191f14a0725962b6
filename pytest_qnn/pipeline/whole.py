"""`export_and_verify`: the five stages in a row."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.references import expect
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.faults.rewriting import Rewritten
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import check_state_is_captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.conclusion import run_and_judge, unrun
from pytest_qnn.pipeline.context import Context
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
    calls: list[Tensors]
    config: QuantConfig
    compiler: CompilerConfig
    lowering_options: Mapping[str, Any]
    checks: tuple[Check, ...]
    allow_cpu: Allowed
    allow_float: Allowed
    allow_inexact: Allowed
    workarounds: bool
    max_latency_ms: float | None


def verify_task(task: Task, stages: Stages, trials: Context, verify_another: Callable[..., object]) -> Result:
    """`trials` and `verify_another` are for trying out advice after an error."""
    __tracebackhide__ = True
    started = time.monotonic()
    stages.attempt.called(task.calls)
    captured = stages.capture(task.module, task.signature, task.calls, task.dims)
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
        expectation = expect(captured.eager, quantized.graph, task.calls, stages.precision, task.checks)
    stages.attempt.expected(expectation)
    trace = Trace.of(scene.captured, quantized.graph)
    source = LoweringInput.of(quantized, task.lowering_options)
    variants = Variants(stages, source, task.compiler, task.calls, task.allow_cpu)
    inside = variants.inside(trace, task.allow_inexact)
    with inquiry.explaining(trace, variants):
        with variants.lowering_taps(inside):
            program = stages.lower(variants.source, task.compiler, task.allow_cpu)
        return run_and_judge(
            stages,
            unrun(stages, program, ops, [*captured.notes, *unmade], made),
            stages.job(program, "forward", task.calls, expectation.floats),
            expectation,
            inside,
            eager=captured.eager,
            max_latency_ms=task.max_latency_ms,
            search=functools.partial(inquiry.search, quantized, variants),
        )


def _retry(
    task: Task, trials: Context, verify_another: Callable[..., object], *, allow_cpu: Iterable[str], timeout: float
) -> Result:
    task = dataclasses.replace(task, allow_cpu=Allowed.of(task.allow_cpu.names, allow_cpu))
    with trials.stages(task.config.precision.name, {"timeout": timeout}) as stages:
        return verify_task(task, stages, trials, verify_another)
