"""`--qnn-against-emulator`: where a device and the emulator differ on one program, by op."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_qnn.accuracy.difference import SQNR_LIMIT_DB, Difference
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.ops import OpReport
from pytest_qnn.accuracy.stand_ins import with_stand_ins
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.accuracy.verdict import Verdict
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.errors import ExecutionError, OutputMismatch
from pytest_qnn.execution.collect import collect_and_judge
from pytest_qnn.execution.intermediates import IntermediatesReader
from pytest_qnn.graph.source import place
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.task import Task
from pytest_qnn.targets.base import Job


def compare(
    task: Task, reader: IntermediatesReader, job: Job, expectation: Expectation, device: Verdict | None
) -> list[str]:
    """A line for each difference. `device` is None if the program failed to run there."""
    names = ("remote emulator", "local emulator") if reader.runner.settings.remote_emulator else ("device", "emulator")
    remote, local = names
    reader = reader.on_the_emulator()
    try:
        outputs = reader.runner.run_job(job)
    except ExecutionError as error:
        return [f"the program runs on the {remote}, but {error.statement.splitlines()[0]}"] if device else []
    if device is None:
        return [f"the program runs only on the {local}"]
    on_target = device.run.on_target
    outputs = outputs if on_target is None else with_stand_ins(expectation, on_target, outputs)
    emulator = collect_and_judge(reader, job, expectation, outputs, task.skip_ops, on_target)
    trace = expectation.trace
    first = None
    if trace and device.report and emulator.report:
        if by_op := list(_wrong_on_one_side(task, trace, device.report, emulator, *names)):
            return by_op
        first = _first_to_differ(trace, device.report, emulator.report)
    if device.passed != emulator.passed:
        wrong, right = (local, remote) if device.passed else (remote, local)
        subject = place(trace.ops[-1], trace.captured.model) if trace and trace.is_one_op and trace.ops else "an output"
        return [f"{subject} is wrong on the {wrong} and right on the {right}"]
    if (db := _likeness(device.run.outputs, outputs)) < SQNR_LIMIT_DB:
        start = f"; the first op to differ is {first}" if first else ""
        return [f"the verdict is the same, but the {remote}'s outputs are {db:.1f} dB from the {local}'s{start}"]
    return []


def _wrong_on_one_side(
    task: Task, trace: Trace, device: OpReport, emulator: Verdict, remote: str, local: str
) -> Iterator[str]:
    assert emulator.report
    here, there = ({each.group.op: each.error for each in report.wrong} for report in (device, emulator.report))
    error = OutputMismatch("", blame=emulator.blame or "backend")
    failure = Failure(error=error, context=task.context(trace.captured), trace=trace, verdict=emulator)
    for op in sorted(here.keys() ^ there.keys()):
        name = place(op, trace.captured.model)
        if op in here:
            yield f"{name} is wrong on the {remote} and right on the {local}: {here[op]}"
        else:
            known = ", ".join(match.entry.id for match in failure.shown if match.op.node is op)
            fault = f"the {remote} does not have the known fault {known}" if known else there[op]
            yield f"{name} is right on the {remote} and wrong on the {local}: {fault}"


def _first_to_differ(trace: Trace, device: OpReport, emulator: OpReport) -> str | None:
    here, there = (report.read_in(report.calls[0]) for report in (device, emulator))
    for result in device.results:
        node = result.group.tensor.node
        if node in here and node in there and _likeness([(here[node],)], [(there[node],)]) < SQNR_LIMIT_DB:
            return place(result.group.op, trace.captured.model)
    return None


def _likeness(one: Sequence[Tensors], other: Sequence[Tensors]) -> float:
    pairs = (pair for calls in zip(one, other, strict=True) for pair in zip(*calls, strict=False))
    return min(Difference(a, b).sqnr_db if a.shape == b.shape else -SQNR_LIMIT_DB for a, b in pairs)
