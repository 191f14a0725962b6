"""The stages in a row: `export_and_verify` is the whole line, and `verify` is its tail."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.forecast import forecast, misses_by_far
from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.compat import conversions
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.diagnosis.render import CONVERSIONS, describe_patch, describe_path, notes_of
from pytest_qnn.errors import ExecutionError, OutputMismatch, QnnError
from pytest_qnn.faults.matching import patched_faults
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.lab.lab import Changes, Lab
from pytest_qnn.lab.observing import observe
from pytest_qnn.lab.reading import lowering_ahead
from pytest_qnn.pipeline.against_emulator import compare
from pytest_qnn.pipeline.decoding import diverged_at
from pytest_qnn.pipeline.failing import explained, explaining
from pytest_qnn.pipeline.head import run_in_float
from pytest_qnn.pipeline.masks import check_masks
from pytest_qnn.pipeline.origin import Origin, with_origins
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.records import Program, Result
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import UNSHARED, Execution, Job
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.quantize import Quantized


def verify_module(task: Task, stages: Stages, *, is_advice: bool = False) -> Result:
    """Capture, quantize, lower, run and judge. Advice is compiled only if its fake-quantized module passes."""
    __tracebackhide__ = True
    lab = lab_for(task, stages)
    quantized, expectation = _on_the_cpu(task, stages, lab)
    captured = quantized.captured
    origin = Origin.of(task, quantized)
    check_masks(origin.masks, captured.calls)
    doubtful = expectation.quantized and (is_advice or misses_by_far(expectation, quantized))
    if doubtful and not stages.settings.compile_only and (verdict := forecast(expectation)).blame == "quantization":
        stages.attempt.foresaw(verdict)
        scene = task.scene(captured)
        error = _error_for(verdict, None)
        failure = Failure(error=error, scene=scene, quantized=quantized, trace=expectation.trace, verdict=verdict)
        raise explained(failure, stages, lab)
    source = LoweringInput(quantized.graph, task.signature.example, task.lowering_options)
    with explaining(stages, lab, task.scene(captured), expectation.trace, quantized):  # noqa: SIM117
        with lowering_ahead(lab, None if task.waiver else expectation.trace):
            program = stages.lower(source, task.compiler, task.allow_cpu)
    return verify_program(task, stages, lab, with_origins(program, {task.method: origin}), quantized, expectation)


def _on_the_cpu(task: Task, stages: Stages, lab: Lab | None) -> tuple[Quantized, Expectation]:
    __tracebackhide__ = True
    captured = stages.capture(task)
    with explaining(stages, lab, task.scene(captured)):
        quantized = stages.quantize(task, captured)
        return quantized, stages.expect(task, quantized)


def verify_program(
    task: Task, stages: Stages, lab: Lab, program: Program, quantized: Quantized, expectation: Expectation
) -> Result:
    __tracebackhide__ = True
    result = stages.attempt.concluded(_unrun(stages, program, quantized.captured))
    if stages.settings.compile_only:
        notes = stages.hold_unrun(program, task)
        return stages.attempt.concluded(dataclasses.replace(result, notes=result.notes + notes))
    failure = functools.partial(Failure, scene=task.scene(quantized.captured), quantized=quantized, program=program)
    with stages.shelf.unless_it_fails(program):
        job = lab.job(program, task.method, expectation.calls, expectation.floats)
        try:
            if task.decoding:
                result, expectation, job, execution = _decode(task, stages, lab, result, quantized, expectation)
            else:
                execution = stages.run(job)
        except ExecutionError as error:
            differences = _against_the_emulator(task, stages, lab, job, expectation, None)
            explained(failure(error=error, trace=expectation.trace, against_emulator=differences), stages, lab)
            raise
        with stages.progress("judging"):
            verdict = observe(lab, job, expectation, execution.outputs, task.waiver)
        stages.attempt.judged(verdict)
        result = stages.attempt.concluded(_judged(stages, result, job, execution, verdict))
        differences = _against_the_emulator(task, stages, lab, job, expectation, verdict)
        if not verdict.passed:
            known = failure(
                error=_error_for(verdict, result), trace=verdict.expectation.trace, verdict=verdict, job=job
            )
            raise explained(dataclasses.replace(known, notes=result.notes, against_emulator=differences), stages, lab)
        profile, notes = stages.profile(program, job, execution, task.max_latency_ms)
    result = stages.attempt.concluded(dataclasses.replace(result, profile=profile, notes=result.notes + notes))
    stages.shelf.keep(stages.attempt.name, task, result, verdict, quantized, stages.settings)
    return result


def lab_for(task: Task, stages: Stages) -> Lab:
    def trial(settings: Settings, module: object, inputs: object, precision: Any = None, **options: Any) -> None:
        with stages.for_trials(settings).call(precision) as other:
            verify_module(other.task(module=module, inputs=inputs, **options), other)

    def retry(settings: Settings, changes: Changes) -> Result:
        varied = task.varied(changes)
        with stages.for_trials(settings).call(varied.config.precision.name) as other:
            return verify_module(varied, other, is_advice=True)

    def rehearse(changes: Changes) -> tuple[Quantized, Expectation]:
        varied = task.varied(changes)
        with stages.for_trials().call(varied.config.precision.name) as other:
            return _on_the_cpu(varied, other, None)

    return Lab(
        session=stages.session,
        settings=stages.settings,
        progress=stages.progress,
        compiler=task.compiler,
        options=task.lowering_options,
        allow_cpu=task.allow_cpu,
        trial=trial,
        retry=retry,
        rehearse=rehearse,
    )


def _unrun(stages: Stages, program: Program, captured: Captured) -> Result:
    patched = patched_faults(program)
    converted = [CONVERSIONS] if conversions.OP in program.delegated_ops else []
    return Result(
        outputs=(),
        soc=stages.soc,
        precision=stages.precision.name,
        target=stages.settings.target,
        partitions=program.partitions,
        cpu_ops=program.cpu_ops,
        accuracy=None,
        profile=None,
        program=program,
        ops=captured.ops,
        notes=(*captured.notes, *map(describe_patch, patched[:1]), *converted),
        workarounds=(*captured.workarounds, *patched),
    )


def _decode(
    task: Task, stages: Stages, lab: Lab, result: Result, quantized: Quantized, in_float: Expectation
) -> tuple[Result, Expectation, Job, Execution]:
    """From here on, the calls are the target's own. If more are added to exercise the ops, all are run again."""
    assert task.decoding
    calls = [task.signature.example]
    stages.attempt.called(calls, task.method)
    job = lab.job(result.program, task.method, calls)
    try:
        execution = task.decoding.on_the_target(job, lab, calls, stages.terminal)
    except ExecutionError:
        stages.attempt.answered(len(calls) - 1)
        raise
    stages.attempt.executed(execution)
    check_masks(result.program.masks.get(task.method, {}), calls)
    left_at = diverged_at(calls, in_float.calls[: len(calls)])
    result = dataclasses.replace(result, diverged_at=left_at, notes=(*result.notes, describe_path(left_at, len(calls))))
    captured = run_in_float(task, quantized.captured, calls)
    expectation = stages.expect(task, dataclasses.replace(quantized, captured=captured))
    job = lab.job(result.program, task.method, expectation.calls, expectation.floats)
    return result, expectation, job, stages.run(job) if expectation.added else execution


def _against_the_emulator(
    task: Task, stages: Stages, lab: Lab, job: Job, expectation: Expectation, device: Verdict | None
) -> list[str]:
    if not stages.settings.against_emulator:
        return []
    stages.attempt.compared_with_emulator(lines := compare(task, lab, job, expectation, device))
    return lines


def _judged(stages: Stages, result: Result, job: Job, execution: Execution, verdict: Verdict) -> Result:
    expectation = verdict.expectation
    outputs: Sequence[tuple[Any, ...]] = execution.outputs[: len(expectation.given)]
    if not verdict.wrong_form:
        outputs = [_among(*pair) for pair in zip(outputs, expectation.leaves, strict=False)]
    unshared = [UNSHARED] if stages.settings.shared_buffer and not job.method.shared_buffer else []
    return dataclasses.replace(
        result,
        accuracy=verdict.accuracy,
        device=execution.device,
        notes=(*result.notes, *unshared, *notes_of(verdict)),
        layers=verdict.layers,
        outputs=outputs[0] if verdict.passed else execution.outputs[0],
        all_outputs=tuple(outputs),
    )


def _among(outputs: Tensors, leaves: Sequence[Any]) -> tuple[Any, ...]:
    """Python scalars and None are constants of the program, and keep their places among the tensors."""
    tensors = iter(outputs)
    return tuple(next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)


def _error_for(verdict: Verdict, result: Result | None) -> QnnError:
    """Ops that could not be checked are no mismatch, and no fault of a stage that a test might expect."""
    if verdict.blame is None:
        return QnnError("", timed_out=bool(verdict.run.trouble and verdict.run.trouble.timed_out))
    error = OutputMismatch("", blame=verdict.blame, result=result)
    error.accuracy = verdict.accuracy
    return error
