"""Getting from the target all that `judge` needs, beyond the outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.effects import probes_for
from pytest_qnn.accuracy.expectation import Expectation, form_error
from pytest_qnn.accuracy.following import decisions_in
from pytest_qnn.accuracy.judging import Run, Verdict, Waiver, judge
from pytest_qnn.accuracy.ops import doubtful_pairs
from pytest_qnn.accuracy.outputs import wrong_outputs
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import ExecutionError
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.lab.lab import Lab
from pytest_qnn.lab.reading import FAULTS_OF_THE_GRAPH, read_ops
from pytest_qnn.targets.base import Job

_CALLS_READ = 3
# With state, each call needs those before it; and a tie can be told only in a call that was read.
_CALLS_READ_IN_A_ROW = 32


def observe(lab: Lab, job: Job, expectation: Expectation, outputs: Sequence[Tensors], waiver: Waiver | None) -> Verdict:
    """The verdict on a job that has been run. Where that leaves a doubt, the ops are read once more."""
    run = Run(outputs, waiver=waiver)
    if expectation.trace is None or form_error(expectation.floats, outputs):
        return judge(expectation, run)
    worst, calls = _calls_to_read(expectation, outputs, expectation.trace)
    trace = expectation.trace.at(worst)
    expectation = dataclasses.replace(expectation, trace=trace)
    probes = []
    for probe in probes_for(expectation, outputs):
        with contextlib.suppress(ExecutionError):  # the input is none of the user's
            probes.append((probe, _last_outputs(lab, job, probe.calls)))
    run = dataclasses.replace(run, probes=probes)
    if waiver:
        return judge(expectation, run)

    def judged(*, in_pieces: bool) -> Verdict:
        try:
            read = dataclasses.replace(run, readings=read_ops(lab, trace, calls, outputs, in_pieces=in_pieces))
        except FAULTS_OF_THE_GRAPH as error:
            read = dataclasses.replace(run, trouble=error)
        return judge(expectation, read)

    verdict = judged(in_pieces=False)
    if verdict.spoiled and verdict.run.readings and not verdict.run.readings.in_pieces:
        verdict = judged(in_pieces=True)
    pairs = doubtful_pairs(verdict.report) if verdict.report else []
    # Which op of a wrong pair is at fault changes the verdict only if one of them is excused.
    if pairs and (verdict.passed or expectation.allow_inexact.names or not lab.settings.no_diagnosis):
        try:
            apart = read_ops(lab, trace, calls, outputs, apart=[op for each in pairs for op in each.group.computing])
        except FAULTS_OF_THE_GRAPH:  # each pair has been checked as a pair
            return verdict
        return judge(expectation, dataclasses.replace(verdict.run, apart=apart))
    return verdict


def _last_outputs(lab: Lab, job: Job, calls: Sequence[Tensors]) -> Tensors:
    """Each of these calls has the shapes of the job's call in the same place, or else of one of its calls."""
    shapes = None
    if job.output_shapes:
        by_inputs = {
            tuple(x.shape for x in call): each for call, each in zip(job.calls, job.output_shapes, strict=True)
        }
        shapes = [by_inputs[tuple(x.shape for x in call)] for call in calls]
    return lab.run_job(dataclasses.replace(job, calls=calls, output_shapes=shapes))[-1]


def _calls_to_read(expectation: Expectation, outputs: Sequence[Tensors], trace: Trace) -> tuple[int, list[int]]:
    """The call that is furthest off; and those to check the ops on: the worst, and the ones that exercise them."""
    if len(outputs) == 1:
        return 0, [0]
    errors = [
        [Difference(*pair).rms_error for pair in zip(*call, strict=True)]
        for call in zip(outputs, expectation.references, strict=True)
    ]
    typical = [sum(column) / len(errors) or 1 for column in zip(*errors, strict=True)]
    badness = [max(e if math.isinf(e) else e / t for e, t in zip(each, typical, strict=True)) for each in errors]
    failing = [wrong.output.calls[0] for wrong in wrong_outputs(expectation, outputs)[:1]]
    ranked = [*failing, *sorted(expectation.lifelike, key=lambda call: -badness[call])]
    needed = {0, *failing, *expectation.exercising}
    if trace.has_state:
        last = max(min(_CALLS_READ_IN_A_ROW, len(outputs)) - 1, *needed)
        return next(call for call in ranked if call <= last), list(range(last + 1))
    hidden = [tap for tap in decisions_in(trace) if tap.origin not in queries.outputs(trace.captured.graph)]
    count = _CALLS_READ_IN_A_ROW if hidden else _CALLS_READ
    return ranked[0], sorted(needed.union(list(dict.fromkeys([0, *ranked]))[:count]))
