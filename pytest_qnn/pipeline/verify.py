"""The stages in a row: `export_and_verify` is the whole line, and `verify` is its tail."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.precheck import misses_by_far, precheck
from pytest_qnn.accuracy.stand_ins import choose_target_calls, disagreement, with_stand_ins
from pytest_qnn.accuracy.verdict import Verdict
from pytest_qnn.compat import conversions
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.diagnosis.render import CONVERSIONS, describe_patch, describe_path, notes_of
from pytest_qnn.errors import ExecutionError, LoweringError, NeedsExecuTorch, NotDelegated, OutputMismatch, QnnError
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
from pytest_qnn.toolchain.quantize import Quantized, hash_of

_EXPLAINING = "matching the failure with the known faults"


class _Method(NamedTuple):
    """One method of a program, ready to be lowered."""

    task: Task
    quantized: Quantized
    expectation: Expectation
    origin: Origin

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        return explaining(self.task, self.quantized.captured, self.expectation.trace, self.quantized)


def verify_module(task: Task, stages: Stages, *, only_if_simulation_passes: bool = False) -> Result:
    """Capture, quantize, lower, run and judge each method, and return the last one's result."""
    __tracebackhide__ = True
    *earlier, task = task.each_method
    last = _simulate(task, stages, only_if_simulation_passes)
    # The last method has seen every position of the cache, so its ranges hold for all.
    configs = (dataclasses.replace(each.config, cache_ranges=last.quantized.cache_ranges) for each in earlier)
    tasks = (dataclasses.replace(each, config=config) for each, config in zip(earlier, configs, strict=True))
    methods = [*(_simulate(each, stages, only_if_simulation_passes) for each in tasks), last]
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(contextlib.closing(IntermediatesReader(stages.runner(task)))) for _ in methods]
        for method, reader in zip(methods, readers, strict=True):
            if method.expectation.trace and not task.skip_ops:
                with method.explaining():
                    reader.start(method.expectation.trace)
        program = _lower(methods, stages)
        results: list[Result] = []
        for (task, quantized, expectation, _), reader in zip(methods, readers, strict=True):
            if stages.settings.compile_only:  # a later run finds the segments in the cache
                reader.finish_lowering()
            if results:
                stages.attempt.next_method()
                stages.attempt.lowered(program, program.cached)
            if results and results[-1].all_outputs and task.decoding:
                decoding = task.decoding.after(methods[len(results) - 1].expectation.calls[0], results[-1].outputs)
                task = dataclasses.replace(task, decoding=decoding)
            stages.attempt.called(expectation.calls, task.method)
            stages.attempt.captured(quantized.captured)
            stages.attempt.expected(expectation)
            results.append(verify_program(task, stages, reader, program, quantized, expectation))
        return results[-1]


def _simulate(task: Task, stages: Stages, must_pass: bool) -> _Method:
    """Quantize one method. One that misses by far in simulation fails now, and is not compiled."""
    __tracebackhide__ = True
    stages.attempt.called(task.calls, task.method)
    quantized, expectation = quantize_and_expect(task, stages)
    captured = quantized.captured
    origin = Origin.of_a_whole_test(task, quantized)
    task = task.with_its_export(captured)
    check_masks(origin.masks, captured.calls)
    verdict = None
    if expectation.quantized and not stages.settings.compile_only:
        with stages.progress("judging the fake-quantized module"):
            if must_pass or misses_by_far(expectation, quantized):
                verdict = precheck(expectation)
    if verdict and verdict.blame == "quantization":
        stages.attempt.record_precheck(verdict)
        error = _error_for(verdict, None)
        context = task.context(captured)
        failure = Failure(error=error, context=context, quantized=quantized, trace=expectation.trace, verdict=verdict)
        with stages.progress(_EXPLAINING):
            raise explain(failure, task)
    return _Method(task, quantized, expectation, origin)


def _lower(methods: Sequence[_Method], stages: Stages) -> Program:
    """Lower the methods into one program. A failure is explained by the first that fails by itself."""
    __tracebackhide__ = True
    task = methods[-1].task
    graphs: Any = {each.task.method: each.quantized.graph for each in methods}
    examples: Any = {each.task.method: each.task.signature.example for each in methods}
    if task.method == "forward":
        graphs, examples = graphs["forward"], examples["forward"]
    boundaries = {each.task.method: each.quantized.boundary for each in methods}
    source = LoweringInput(graphs, examples, task.lowering_options, boundaries)
    with methods[-1].explaining() if len(methods) == 1 else contextlib.nullcontext():
        try:
            program = stages.lower(source, task.compiler, task.allow_cpu)
        except (LoweringError, NotDelegated) as error:
            for method in methods if len(methods) > 1 and not error.timed_out else ():
                _lower([method], stages)
            raise
    return with_origins(program, {each.task.method: each.origin for each in methods})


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
    graph = quantized.captured.graph
    failure = functools.partial(Failure, context=task.context(quantized.captured), quantized=quantized, program=program)
    with stages.verified_programs.unless_it_fails(program):
        on_target, why_all = _calls_for_the_target(task, stages, expectation)
        in_float = result, quantized, expectation
        while True:  # a second time with all calls, if the target did not agree with its stand-in
            job = _job(runner, program, task, quantized, expectation, on_target)
            try:
                if task.decoding:
                    result, quantized, expectation, execution = _decode(task, stages, runner, job, on_target, *in_float)
                    if on_target is not None:
                        steps = expectation.user_calls
                        on_target = [*filter(steps.__contains__, on_target), *range(len(steps), len(execution.outputs))]
                    job = _job(runner, program, task, quantized, expectation, on_target)
                else:
                    execution = _run(task, stages, reader, job, expectation, on_target)
            except ExecutionError as error:
                differences = _against_the_emulator(task, stages, reader, job, expectation, None)
                explain(failure(error=error, trace=expectation.trace, against_emulator=differences), task)
                raise
            with stages.progress("judging", lambda: Workload.of(graph).checking_seconds(stages.precision)):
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
    if task.decoding and not task.forcing:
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
    task: Task,
    stages: Stages,
    runner: GraphRunner,
    job: Job,
    on_target: Sequence[int] | None,
    result: Result,
    quantized: Quantized,
    in_float: Expectation,
) -> tuple[Result, Quantized, Expectation, Execution]:
    """Decode on the target, and take its own calls for the test's. Then run any calls that are added to those."""
    decoding = task.decoding
    assert decoding
    calls = DiskBackedCalls([decoding.start or task.signature.example])
    stages.attempt.called(calls, task.method)
    job = dataclasses.replace(job, calls=calls[:1], output_shapes=None)
    simulated = set(range(decoding.steps)).difference(on_target) if on_target else set()
    try:
        execution = decoding.on_the_target(job, runner, calls, quantized.graph, simulated)
    except ExecutionError:
        stages.attempt.answered(len(calls) - 1)
        raise
    stages.attempt.executed(execution)
    check_masks(result.program.masks.get(task.method, {}), calls)
    if forcing := decoding.forcing:  # float keeps its own cache, so that errors that add up in the target's count
        captured = dataclasses.replace(quantized.captured, calls=calls)
        quantized = dataclasses.replace(quantized, seen=set(map(hash_of, calls[: forcing.calibrated_steps])))
    else:
        left_at = diverged_at(calls, in_float.calls[: len(calls)])
        notes = (*result.notes, describe_path(left_at, len(calls)))
        result = dataclasses.replace(result, diverged_at=left_at, notes=notes)
        captured = run_in_float(task, quantized.captured, calls)
    expectation = stages.expect(task, dataclasses.replace(quantized, captured=captured))
    if expectation.added:
        kept = 0 if job.has_state else len(calls)
        more = stages.run(dataclasses.replace(job, calls=expectation.calls[kept:]))
        execution = dataclasses.replace(more, outputs=DiskBackedCalls(chain(execution.outputs[:kept], more.outputs)))
        stages.attempt.executed(execution)
    return result, quantized, expectation, execution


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
