"""From a program to a Result: run it and judge it, and follow up a mismatch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pytest_qnn.accuracy.judging import Inside, Verdict
from pytest_qnn.accuracy.verdict import Expectation
from pytest_qnn.diagnosis.report import culprit_lines
from pytest_qnn.errors import ExecutionError, OutputMismatch
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.pipeline.against_emulator import Judged, compare
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.records import Fault, Program, Result
from pytest_qnn.targets.base import UNSHARED, Execution, Job

Search = Callable[[OutputMismatch, Verdict, Sequence[Tensors]], None]


def unrun(
    stages: Stages, program: Program, ops: tuple[str, ...], notes: Sequence[str] = (), made: tuple[Fault, ...] = ()
) -> Result:
    stages.attempt.noted(notes)
    where = (stages.soc, stages.precision.name, stages.settings.target)
    return Result(
        (), *where, program.partitions, program.cpu_ops, None, None, program, ops, notes=tuple(notes), workarounds=made
    )


def run_and_judge(
    stages: Stages,
    result: Result,
    job: Job,
    expectation: Expectation,
    inside: Inside,
    *,
    eager: Sequence[Sequence[Any]],
    max_latency_ms: float | None,
    search: Search | None = None,
    execution: Execution | None = None,
    layer_precision: Mapping[str, str] | None = None,
) -> Result:
    """With `execution`, the job has been run already."""
    __tracebackhide__ = True
    if stages.settings.compile_only:
        return result
    if stages.settings.shared_buffer and not job.method.shared_buffer:
        stages.attempt.noted([UNSHARED])
        result = dataclasses.replace(result, notes=(*result.notes, UNSHARED))

    def against_the_emulator(device: Judged | None) -> str:
        found = compare(stages, job, expectation, inside, device) if stages.settings.against_emulator else []
        return "".join(f"\nagainst the emulator: {line}" for line in found)

    try:
        stages.attempt.executed(execution := execution or stages.run(job))
    except ExecutionError as error:
        error.message += against_the_emulator(None)
        raise
    verdict = stages.judge(expectation, execution, inside)
    differences = against_the_emulator(Judged(execution.outputs, verdict))
    # Python scalars and None are constants of the program, and keep their places among the tensors.
    whole = [_among(*pair) for pair in zip(execution.outputs, eager, strict=True)] if verdict.accuracy else []
    result = dataclasses.replace(
        result,
        accuracy=verdict.accuracy,
        device=execution.device,
        notes=result.notes + verdict.notes,
        layers=verdict.layers,
        outputs=execution.outputs[0] if verdict.mismatch else whole[0],
        all_outputs=tuple(whole or execution.outputs),
    )
    if not (mismatch := verdict.mismatch):
        profile, notes = stages.profile(result.program, job, execution.outputs[0], max_latency_ms)
        result = dataclasses.replace(result, profile=profile, notes=result.notes + notes)
        details = {"method": job.method.name, "calls": len(job.calls), "layer_precision": layer_precision or {}}
        stages.attempt.verified(result, stages.settings.save_programs, details)
        return result
    mismatch.result = result
    if mismatch.culprit and not (verdict.failure and stages.settings.no_diagnosis):
        mismatch.message += culprit_lines(mismatch.culprit)
    if not stages.expects(mismatch):
        if search and not stages.settings.no_diagnosis:
            search(mismatch, verdict, execution.outputs)
        _tell_if_unrepeatable(mismatch, stages, job, execution)
    mismatch.message += differences + "".join(f"\nnote: {note}" for note in result.notes)
    raise mismatch


def _among(outputs: Tensors, leaves: Sequence[Any]) -> tuple[Any, ...]:
    tensors = iter(outputs)
    return tuple(next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)


def _tell_if_unrepeatable(mismatch: OutputMismatch, stages: Stages, job: Job, first: Execution) -> None:
    """The emulator's process serves many programs, and some ops read memory that they did not write."""
    if first.target != "emulator" or mismatch.blame != "backend":
        return
    try:
        again = stages.target.run(dataclasses.replace(job, fresh_process=True), stages.settings).outputs
    except ExecutionError:
        again = []
    if _raw(again) != _raw(first.outputs):
        mismatch.message += (
            "\nThis output does not repeat: in a fresh emulator process, the same program and inputs gave another "
            "result. An op may read memory before it is written."
        )


def _raw(outputs: Sequence[Tensors]) -> list[RawTensor]:
    return [RawTensor.of(tensor) for call in outputs for tensor in call]
