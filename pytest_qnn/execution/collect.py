"""Getting from the target all that `judge` needs, beyond the outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.expectation import Expectation, form_error
from pytest_qnn.accuracy.input_sensitivity import probes_for
from pytest_qnn.accuracy.ops import OpReport, check_ops, with_pairs_told_apart
from pytest_qnn.accuracy.outputs import wrong_outputs
from pytest_qnn.accuracy.tied_references import decisions_in
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.accuracy.verdict import Run, SkipOpsReason, Verdict, judge, perturbed_by_reading
from pytest_qnn.errors import ExecutionError
from pytest_qnn.execution.intermediates import FAULTS_OF_THE_GRAPH, IntermediatesReader
from pytest_qnn.execution.runner import GraphRunner
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.targets.base import Job

_CALLS_READ = 2  # the first and the worst
# With state, each call needs those before it; and a tie can be told only in a call that was read.
_CALLS_READ_IN_A_ROW = 32


def collect_and_judge(
    reader: IntermediatesReader,
    job: Job,
    expectation: Expectation,
    outputs: Sequence[Tensors],
    skip_ops: SkipOpsReason | None,
    on_target: Sequence[int] | None = None,
) -> Verdict:
    """Get from the target what the verdict needs beyond a job's outputs, and judge it.

    `outputs` has each of the expectation's calls. With `on_target`, the others are the fake-quantized module's.
    """
    run = Run(outputs, skip_ops=skip_ops, on_target=on_target)
    if expectation.trace is None or form_error(expectation.floats, outputs):
        return judge(expectation, run)
    worst, calls = _calls_to_read(expectation, run, expectation.trace)
    expectation = dataclasses.replace(expectation, trace=expectation.trace.at(worst))
    probes = []
    for probe in probes_for(expectation, outputs):
        with contextlib.suppress(ExecutionError):  # the input is none of the user's
            probes.append((probe, _last_outputs(reader.runner, job, probe.calls)))
    run = dataclasses.replace(run, probes=probes)
    try:
        if not skip_ops:
            run = dataclasses.replace(run, ops=_read_and_check_ops(reader, expectation, calls, outputs))
    except FAULTS_OF_THE_GRAPH as error:
        run = dataclasses.replace(run, trouble=error)
    return judge(expectation, run)


def _read_and_check_ops(
    reader: IntermediatesReader, expectation: Expectation, calls: Sequence[int], outputs: Sequence[Tensors]
) -> OpReport:
    """Check each op. Where the reading itself may be at fault, or a fused pair is in doubt, read again."""
    trace = expectation.trace
    assert trace
    intermediates = reader.read(trace, calls, outputs)
    report = check_ops(trace, intermediates)
    wrong = [each.group for each in report.wrong if not expectation.allow_inexact.covers_node(each.group.op)]
    cuts = reader.cuts_before(wrong)  # HTP has faults that only an op on a graph's input meets
    if cuts or perturbed_by_reading(expectation, outputs, report):
        intermediates = reader.read(trace, calls, outputs, halved=not cuts, uncut=cuts)
        report = check_ops(trace, intermediates)
    # Which op of a wrong pair is at fault changes the verdict only if one of them is excused.
    is_settled = report.wrong and reader.runner.settings.no_diagnosis and not expectation.allow_inexact.names
    if report.doubtful_ops and not is_settled:
        with contextlib.suppress(*FAULTS_OF_THE_GRAPH):  # each pair has been checked as a pair
            unfused = reader.read_unfused(trace, intermediates, report.doubtful_ops)
            report = with_pairs_told_apart(report, check_ops(trace, unfused))
    return report


def _last_outputs(runner: GraphRunner, job: Job, calls: Sequence[Tensors]) -> Tensors:
    """Run other calls, each in the shapes of one of the job's own, and return the outputs of the last."""
    shapes = None
    if job.output_shapes:
        pairs = zip(job.calls, job.output_shapes, strict=True)
        by_inputs = {tuple(x.shape for x in call): each for call, each in pairs}
        shapes = [by_inputs[tuple(x.shape for x in call)] for call in calls]
    return runner.run_job(dataclasses.replace(job, calls=calls, output_shapes=shapes))[-1]


def _calls_to_read(expectation: Expectation, run: Run, trace: Trace) -> tuple[int, list[int]]:
    """Return the call that is furthest off, and those to check the ops on: it, and those that make a tensor vary."""
    ran = range(len(run.outputs)) if run.on_target is None else run.on_target
    if len(ran) == 1:
        return 0, [0]
    errors = {
        call: [
            Difference(*pair).rms_error for pair in zip(run.outputs[call], expectation.references[call], strict=True)
        ]
        for call in ran
    }
    typical = [sum(column) / len(errors) or 1 for column in zip(*errors.values(), strict=True)]

    def badness(call: int) -> float:
        return max(
            error if math.isinf(error) else error / usual for error, usual in zip(errors[call], typical, strict=True)
        )

    failing = [wrong.output.calls[0] for wrong in wrong_outputs(expectation, run.outputs)]
    failing = [call for call in failing if call in errors][:1]
    ranked = [*failing, *sorted((call for call in ran if call in expectation.real_calls), key=badness, reverse=True)]
    needed = {0, *failing, *(call for call in expectation.covering if call in errors)}
    if trace.has_state:
        last = max(min(_CALLS_READ_IN_A_ROW, len(ran)) - 1, *needed)
        return next(call for call in ranked if call <= last), list(range(last + 1))
    hidden = [tensor for tensor in decisions_in(trace) if tensor.origin not in queries.outputs(trace.captured.graph)]
    count = _CALLS_READ_IN_A_ROW if hidden else _CALLS_READ
    return ranked[0], sorted(needed.union(list(dict.fromkeys([0, *ranked]))[:count]))
