"""`--qnn-against-emulator`: where a device and the emulator differ on one program, by op."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_qnn.accuracy.difference import SQNR_LIMIT_DB, Difference
from pytest_qnn.accuracy.judging import Inside, Verdict
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.accuracy.verdict import Expectation
from pytest_qnn.errors import ExecutionError
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.source import place
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.targets.base import Job
from pytest_qnn.toolchain.quantize import QuantConfig


class Judged(NamedTuple):
    outputs: Sequence[Tensors]
    verdict: Verdict


def compare(stages: Stages, job: Job, expectation: Expectation, inside: Inside, device: Judged | None) -> list[str]:
    """A line for each difference. `device` is None if the program failed to run there."""
    emulated = stages.on_the_emulator()
    try:
        execution = emulated.run(job)
    except ExecutionError as error:
        problem = error.message.partition("\n")[0]
        found = [f"the program runs on the device, but {problem}"] if device else []
    else:
        verdict = emulated.judge(expectation, execution, dataclasses.replace(inside, read=inside.read_emulated))
        emulator = Judged(execution.outputs, verdict)
        found = list(_differences(stages, device, emulator)) if device else ["the program runs only on the emulator"]
    stages.attempt.compared_with_emulator(found)
    return found


def _differences(stages: Stages, device: Judged, emulator: Judged) -> Iterator[str]:
    trace, here, there = device.verdict.trace, device.verdict.report, emulator.verdict.report
    by_op = list(_wrong_on_one_side(stages, trace, here, there)) if trace and here and there else []
    yield from by_op
    if by_op:
        return
    if bool(device.verdict.mismatch) != bool(emulator.verdict.mismatch):
        wrong, right = ("device", "emulator") if device.verdict.mismatch else ("emulator", "device")
        subject = place(trace.ops[-1], trace.captured.model) if trace and trace.is_one_op and trace.ops else "an output"
        yield f"{subject} is wrong on the {wrong} and right on the {right}"
    elif (db := _likeness(device.outputs, emulator.outputs)) < SQNR_LIMIT_DB:
        first = _first_to_differ(trace, here, there) if trace and here and there else None
        start = f"; the first op to differ is {first}" if first else ""
        yield f"the verdict is the same, but the device's outputs are {db:.1f} dB from the emulator's{start}"


def _wrong_on_one_side(stages: Stages, trace: Trace, device: OpReport, emulator: OpReport) -> Iterator[str]:
    here, there = ({each.group.op: each.error for each in report.wrong} for report in (device, emulator))
    for op in sorted(here.keys() ^ there.keys()):
        name = place(op, trace.captured.model)
        if op in here:
            yield f"{name} is wrong on the device and right on the emulator: {here[op]}"
        else:
            matches = find_matches(Scene(trace.captured, QuantConfig(stages.soc, stages.precision)))
            known = ", ".join(match.entry.id for match in matches if match.site.node is op)
            fault = f"the device does not have the known fault {known}" if known else there[op]
            yield f"{name} is right on the device and wrong on the emulator: {fault}"


def _first_to_differ(trace: Trace, device: OpReport, emulator: OpReport) -> str | None:
    here, there = device.redo.readings[0], emulator.redo.readings[0]
    for result in device.results:
        node = result.group.tap.node
        if node in there and _likeness([(here[node],)], [(there[node],)]) < SQNR_LIMIT_DB:
            return place(result.group.op, trace.captured.model)
    return None


def _likeness(one: Sequence[Tensors], other: Sequence[Tensors]) -> float:
    pairs = [pair for calls in zip(one, other, strict=True) for pair in zip(*calls, strict=False)]
    return min(Difference(a, b).sqnr_db if a.shape == b.shape else -SQNR_LIMIT_DB for a, b in pairs)
