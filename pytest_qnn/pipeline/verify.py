"""The stages in a row: `export_and_verify` is the whole line, and `verify` is its tail."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.precheck import misses_by_far, precheck
from pytest_qnn.accuracy.stand_ins import choose_target_calls, disagreement, with_stand_ins
from pytest_qnn.accuracy.verdict import Verdict
from pytest_qnn.compat import conversions
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.diagnosis.render import CONVERSIONS, describe_patch, describe_path, notes_of
from pytest_qnn.errors import ExecutionError, NeedsExecuTorch, OutputMismatch, QnnError
from pytest_qnn.execution.collect import collect_and_judge
from pytest_qnn.execution.estimate import Workload
from pytest_qnn.execution.intermediates import IntermediatesReader
from pytest_qnn.execution.runner import GraphRunner
from pytest_qnn.faults.matching import patched_faults
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.storage import DiskBackedCalls, picked
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.against_emulator import compare
from pytest_qnn.pipeline.decoding import diverged_at
from pytest_qnn.pipeline.explain import explain, explaining
from pytest_qnn.pipeline.masks import check_masks
from pytest_qnn.pipeline.origin import Origin, with_origins
from pytest_qnn.pipeline.references import run_in_float
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.records import Program, Result
from pytest_qnn.targets.base import UNSHARED, Execution, Job
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.quantize import Quantized

_EXPLAINING = "matching the failure with the known faults"


def verify_module(task: Task, stages: Stages, *, only_if_simulation_passes: bool = False) -> Result:
    """Capture, quantize, lower, run and judge. A module that misses by far in simulation is not compiled."""
    __tracebackhide__ = True
    quantized, expectation = quantize_and_expect(task, stages)
    captured = quantized.captured
    origin = Origin.of_a_whole_test(task, quantized)
    task = task.with_its_export(captured)
    check_masks(origin.masks, captured.calls)
    verdict = None
    if expectation.quantized and not stages.settings.compile_only:
        with stages.progress("judging the fake-quantized module"):
            if only_if_simulation_passes or misses_by_far(expectation, quantized):
                verdict = precheck(expectation)
    if verdict and verdict.blame == "quantization":
        stages.attempt.record_precheck(verdict)
        error = _error_for(verdict, None)
        context = task.context(captured)
        failure = Failure(error=error, context=context, quantized=quantized, trace=expectation.trace, verdict=verdict)
        with stages.progress(_EXPLAINING):
            raise explain(failure, task)
    with contextlib.closing(IntermediatesReader(stages.runner(task))) as reader:
        with explaining(task, captured, expectation.trace, quantized):
            if expectation.trace and not task.skip_ops:
                reader.start(expectation.trace)
            source = LoweringInput(quantized.graph, task.signature.example, task.lowering_options)
            program = stages.lower(source, task.compiler, task.allow_cpu)
            program = with_origins(program, {task.method: origin})
            if stages.settings.compile_only:  # a later run finds the segments in the cache
                reader.finish_lowering()
        return verify_program(task, stages, reader, program, quantized, expectation)


def quantize_and_expect(task: Task, stages: Stages) -> tuple[Quantized, Expectation]:
    """Run the stages that need only the CPU."""
    __tracebackhide__ = True
    captured = stages.capture(task)
    with explaining(task, captured):
        quantized = stages.quantize(task, captured)
        return quantized, stages.expect(task, quantized)


def verify_program(
    task: Task,
    stages: Stages,
    reader: IntermediatesReader,
    program: Program,
    quantized: Quantized,
    expectation: Expectation,
) -> Result:
    """Run a program, judge it, and hold it to its limits of time and cost."""
    __tracebackhide__ = True
    result = stages.attempt.concluded(_unrun(stages, program, quantized.captured))
    if stages.settings.compile_only:
        unapplied = stages.hold_unrun(program, task)
        return stages.attempt.concluded(dataclasses.replace(result, notes=result.notes + unapplied))
    runner = reader.runner
    failure = functools.partial(Failure, context=task.context(quantized.captured), quantized=quantized, program=program)
    with stages.verified_programs.unless_it_fails(program):
        on_target, why_all = _calls_for_the_target(task, stages, expectation)
        while True:  # a second time with all calls, if the target did not agree with its stand-in
            job = _job(runner, program, task, quantized, expectation, on_target)
            try:
                if task.decoding:
                    result, expectation, job, execution = _decode(task, stages, runner, result, quantized, expectation)
                else:
                    execution = _run(task, stages, reader, job, expectation, on_target)
            except ExecutionError as error:
                differences = _against_the_emulator(task, stages, reader, job, expectation, None)
                explain(failure(error=error, trace=expectation.trace, against_emulator=differences), task)
                raise
            with stages.progress(
                "judging", lambda: Workload.of(quantized.captured.graph).checking_seconds(stages.precision)
            ):
                verdict = collect_and_judge(reader, job, expectation, execution.outputs, task.skip_ops, on_target)
            if on_target is None or verdict.blame == "backend":
                break
            why_all = disagreement(expectation, on_target, execution.outputs)
            if not why_all:
                break
            on_target = None
        if verdict.blame is None and not verdict.passed and isinstance(verdict.run.trouble, NeedsExecuTorch):
            raise NeedsExecuTorch(
                "reading its ops' results takes more than a context binary", verdict.run.trouble.reason
            )
        stages.attempt.judged(verdict)
        notes = [f"all calls ran on the target, in spite of target_calls: {why_all}"] if why_all else []
        result = stages.attempt.concluded(_judged(stages, result, job, execution, verdict, notes))
        differences = _against_the_emulator(task, stages, reader, job, expectation, verdict)
        if not verdict.passed:
            known = failure(
                error=_error_for(verdict, result), trace=verdict.expectation.trace, verdict=verdict, job=job
            )
            with stages.progress(_EXPLAINING):
                raise explain(dataclasses.replace(known, notes=result.notes, against_emulator=differences), task)
        profile, more = stages.profile(program, job, execution, task.max_latency_ms)
    result = stages.attempt.concluded(dataclasses.replace(result, profile=profile, notes=result.notes + more))
    stages.verified_programs.keep(stages.attempt.name, task, result, verdict, quantized, stages.settings)
    return result


def _calls_for_the_target(task: Task, stages: Stages, expectation: Expectation) -> tuple[list[int] | None, str]:
    """The calls to run, or None for all; and why all must run, if `target_calls` asks for fewer."""
    count = stages.settings.target_calls
    if count is None or count >= len(expectation.user_calls):
        return None, ""
    if task.decoding:
        return None, "each step needs the target's outputs of the step before"
    if not (expectation.quantized and expectation.trace):
        return None, "there is no fake-quantized module to stand in"
    return choose_target_calls(expectation, count), ""


def _job(
    runner: GraphRunner,
    program: Program,
    task: Task,
    quantized: Quantized,
    expectation: Expectation,
    calls: list[int] | None,
) -> Job:
    numbers = calls or range(len(expectation.calls))
    inputs = picked(expectation.calls, numbers)
    return runner.job(program, task.method, inputs, picked(expectation.floats, numbers), quantized.captured.graph)


def _run(
    task: Task,
    stages: Stages,
    reader: IntermediatesReader,
    job: Job,
    expectation: Expectation,
    on_target: list[int] | None,
) -> Execution:
    """Run the job, and return the outputs of all the expectation's calls. One call leaves a core to read its ops."""
    trace = expectation.trace
    if trace and len(job.calls) == 1 and not task.skip_ops:
        job = dataclasses.replace(job, meanwhile=functools.partial(reader.read_ahead, trace))
    execution = stages.run(job)
    if on_target is not None and len(execution.outputs) == len(on_target):
        execution = dataclasses.replace(execution, outputs=with_stand_ins(expectation, on_target, execution.outputs))
        stages.attempt.executed(execution)
    return execution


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
    task: Task, stages: Stages, runner: GraphRunner, result: Result, quantized: Quantized, in_float: Expectation
) -> tuple[Result, Expectation, Job, Execution]:
    """Decode on the target, and take its own calls for the test's. If more are then added, all are run again."""
    assert task.decoding
    calls = [task.signature.example]
    stages.attempt.called(calls, task.method)
    job = runner.job(result.program, task.method, calls, (), quantized.captured.graph)
    try:
        execution = task.decoding.on_the_target(job, runner, calls)
    except ExecutionError:
        stages.attempt.answered(len(calls) - 1)
        raise
    stages.attempt.executed(execution)
    check_masks(result.program.masks.get(task.method, {}), calls)
    left_at = diverged_at(calls, in_float.calls[: len(calls)])
    result = dataclasses.replace(result, diverged_at=left_at, notes=(*result.notes, describe_path(left_at, len(calls))))
    captured = run_in_float(task, quantized.captured, calls)
    expectation = stages.expect(task, dataclasses.replace(quantized, captured=captured))
    job = _job(runner, result.program, task, quantized, expectation, None)
    return result, expectation, job, stages.run(job) if expectation.added else execution


def _against_the_emulator(
    task: Task, stages: Stages, reader: IntermediatesReader, job: Job, expectation: Expectation, device: Verdict | None
) -> list[str]:
    if not stages.settings.against_emulator:
        return []
    lines = compare(task, reader, job, expectation, device)
    stages.attempt.compared_with_emulator(lines)
    return lines


def _judged(
    stages: Stages, result: Result, job: Job, execution: Execution, verdict: Verdict, notes: list[str]
) -> Result:
    expectation = verdict.expectation
    given = execution.outputs[: len(expectation.user_calls)]
    outputs = (given if isinstance(given, DiskBackedCalls) else DiskBackedCalls(given)).mapped()
    if not verdict.wrong_form and not all(map(torch.is_tensor, expectation.leaves[0])):
        outputs = tuple(map(_among, outputs, expectation.leaves))
    unshared = [UNSHARED] if stages.settings.shared_buffer and not job.method.shared_buffer else []
    runtime = [execution.runtime] if execution.runtime else []
    return dataclasses.replace(
        result,
        accuracy=verdict.accuracy,
        device=execution.device,
        notes=(*result.notes, *unshared, *notes_of(verdict), *notes, *runtime),
        simulated_calls=verdict.simulated_calls,
        layers=verdict.layers,
        outputs=outputs[0] if verdict.passed else execution.outputs[0],
        all_outputs=outputs,
    )


def _among(outputs: Tensors, leaves: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs, with the Python values that the module returns in their places."""
    tensors = iter(outputs)
    return tuple(next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)


def _error_for(verdict: Verdict, result: Result | None) -> QnnError:
    """The error for a verdict, still without its text. Ops that could not be checked are no mismatch."""
    if verdict.blame is None:
        return QnnError("", timed_out=bool(verdict.run.trouble and verdict.run.trouble.timed_out))
    error = OutputMismatch("", blame=verdict.blame, result=result)
    error.accuracy = verdict.accuracy
    return error
