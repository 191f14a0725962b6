"""The search that follows a failure: for its culprit, for a setting that passes, and for a reproducer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from pytest_qnn.accuracy.loss_source import ADDS_UP, costliest_op, origin_at_fp16
from pytest_qnn.accuracy.outputs import accuracy_of, wrong_outputs
from pytest_qnn.accuracy.simulation import SensitivityAnalysis
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.accuracy.verdict import SkipOpsReason
from pytest_qnn.advice import reproducer
from pytest_qnn.advice.other_settings import OPS_TRIED_WHOLE, find_advice
from pytest_qnn.advice.trials import Trials
from pytest_qnn.diagnosis.bisection import by_bisection
from pytest_qnn.diagnosis.diagnose import cpu_culprits, diagnose, figures_of, is_an_ops_doing, name_culprit
from pytest_qnn.diagnosis.findings import CpuTrial, Failure, Suspect
from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, QnnError
from pytest_qnn.execution.collect import collect_and_judge
from pytest_qnn.execution.estimate import Workload
from pytest_qnn.execution.intermediates import IntermediatesReader
from pytest_qnn.graph import queries
from pytest_qnn.graph.storage import picked
from pytest_qnn.graph.tensors import identical
from pytest_qnn.pipeline.explain import Explanation, put_in_words
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.util import progress

_TIMES_THE_TEST = 4
_AT_LEAST_SECONDS = 60
_EQUALLY_WRONG_DB = 10


@contextlib.contextmanager
def advising(stages: Stages) -> Iterator[None]:
    """Add to the body's failure what further lowerings and runs can find. One that the test expects gets none."""
    __tracebackhide__ = True
    try:
        yield
    except QnnError as error:
        explanation = error.explanation
        error.explanation = None  # it holds the test's graphs and tensors
        if isinstance(explanation, Explanation) and explanation.task and is_an_ops_doing(error):
            saves_a_record = explanation.task.compiler.options.get("saver")  # another program would overwrite it
            if not (stages.settings.no_diagnosis or saves_a_record or stages.expects(error)):
                _Search(explanation, explanation.task, stages).run()
        raise


class _Search:
    """It adds to the diagnosis step by step, so that what it has found stands if a later step fails."""

    def __init__(self, explanation: Explanation, task: Task, stages: Stages) -> None:
        self._failure = explanation.failure
        self._found = explanation.diagnosis
        self._stages = stages
        self._runner = dataclasses.replace(stages.runner(task), deadline=_deadline(stages, self._failure))
        self._trials = Trials(task, stages, self._runner)

    def run(self) -> None:
        failure = self._failure
        try:
            searching = progress.Step("looking into the failure", deadline=self._runner.deadline)
            with _shown_first(failure.error, self._stages), self._stages.progress.of(searching):
                self._take_the_steps()
        except Exception as error:
            self._add(stopped_by=error)
        put_in_words(failure.error, failure, self._found)
        self._stages.attempt.attach(self._found.files or {})

    def _take_the_steps(self) -> None:
        trace = self._failure.trace
        analysis = self._analysis()
        if trace:  # without one, it failed as it was quantized
            with self._stages.progress("finding the culprit"):
                self._read_the_ops_if_they_were_skipped()
                self._look_for_the_culprit(trace, analysis)
        self._add(advice=find_advice(self._failure, self._found, analysis, self._trials))
        if trace:
            self._try_the_cpu(trace)
        op = self._found.suspect.op
        if trace and op and not (self._found.advice and self._found.advice.out_of_time):
            with self._stages.progress("making a reproducer"):
                kind = type(self._failure.error)
                self._add(files=reproducer.that_fails(trace, op, self._trials.task.config, kind, self._trials))

    def _add(self, **findings: Any) -> None:
        self._found = dataclasses.replace(self._found, **findings)

    def _analysis(self) -> SensitivityAnalysis | None:
        """What measures the cost of each rounding, if quantization is to blame."""
        verdict = self._failure.verdict
        quantized = self._failure.quantized
        if not (verdict and verdict.blame == "quantization" and verdict.expectation.quantized and quantized):
            return None
        centred = any(each.variation_db is not None for each in verdict.wrong_outputs[:1])
        return SensitivityAnalysis(quantized, verdict.expectation, self._runner.check_the_time, centred=centred)

    def _read_the_ops_if_they_were_skipped(self) -> None:
        verdict = self._failure.verdict
        job = self._failure.job
        if verdict and verdict.blame == "backend" and verdict.run.skip_ops is SkipOpsReason.OUTPUTS_ONLY and job:
            with contextlib.closing(IntermediatesReader(self._runner)) as reader:
                verdict = collect_and_judge(
                    reader, job, verdict.expectation, verdict.run.outputs, None, verdict.run.on_target
                )
            self._failure = dataclasses.replace(self._failure, verdict=verdict)
            self._found = diagnose(self._failure)

    def _look_for_the_culprit(self, trace: Trace, analysis: SensitivityAnalysis | None) -> None:
        suspect = self._better_suspect(trace, analysis)
        if suspect:
            self._found = name_culprit(self._failure, suspect)
        verdict = self._failure.verdict
        if verdict and verdict.blame == "backend":
            self._add(unrepeatable=self._is_unrepeatable())
        if verdict and analysis and not verdict.outputs_pass:
            self._add(costs=analysis.costs())

    def _better_suspect(self, trace: Trace, analysis: SensitivityAnalysis | None) -> Suspect | None:
        known = self._found.suspect
        verdict = self._failure.verdict
        if verdict is None:
            crashed = isinstance(self._failure.error, LoweringError | ExecutionError)
            if not crashed or known.sure:
                return None
            found = by_bisection(self._failure, trace, self._runner)
            # An op whose known fault ends in this error can spoil its result, so that only the next op fails.
            return known._replace(sure=True) if found.op and known.op in _makers(found.op) else found
        only_variation = verdict.wrong_outputs and all(each.variation_db is not None for each in verdict.wrong_outputs)
        if analysis and known.op and verdict.causes and not (verdict.outputs_pass or only_variation):
            cause = costliest_op(analysis, trace, known.op)
        elif any(cause.op for cause in verdict.causes) or verdict.wrong_form:
            return None
        elif verdict.blame == "quantization":
            cause = costliest_op(analysis, trace) if analysis else origin_at_fp16(trace, verdict.so_far)
        elif known.op or verdict.run.skip_ops is SkipOpsReason.LOWERED_ELSEWHERE:
            return None
        elif self._segments_are_as_wrong():
            return Suspect(None, ADDS_UP, figures_of(verdict))
        else:  # reading the ops, or a cut, has undone the fault
            return by_bisection(self._failure, trace, self._runner)
        return Suspect(cause.op, cause.reason, figures_of(verdict)) if cause else None

    def _segments_are_as_wrong(self) -> bool:
        """Whether the segments, whose ops were all right, give outputs as wrong as the shipped program's."""
        verdict = self._failure.verdict
        if not (verdict and verdict.report and verdict.accuracy):
            return False
        some = dataclasses.replace(verdict.expectation.only(verdict.report.calls), tasks=())
        gap = (accuracy_of(some, verdict.report.outputs).sqnr_db or 0) - (verdict.accuracy.sqnr_db or 0)
        return bool(wrong_outputs(some, verdict.report.outputs)) and abs(gap) <= _EQUALLY_WRONG_DB

    def _is_unrepeatable(self) -> bool:
        """Whether a fresh process gives other outputs. Some ops read memory that an earlier program wrote."""
        job = self._failure.job
        verdict = self._failure.verdict
        if not (job and verdict) or self._runner.target is not self._runner.session.emulator:
            return False
        outputs = picked(verdict.run.outputs, verdict.run.on_target or range(len(job.calls)))
        try:
            return not identical(self._runner.run_job(dataclasses.replace(job, fresh_process=True)), outputs)
        except ExecutionError as error:
            return not error.timed_out

    def _try_the_cpu(self, trace: Trace) -> None:
        """Try `allow_cpu`. The CPU may have no kernel for an op, and the backend keeps some ops for itself."""
        error = self._failure.error
        context = self._failure.context
        is_cured = self._found.advice and self._found.advice.result
        if not (isinstance(error, NotDelegated) and context and self._found.on_cpu) or error.advice or is_cured:
            return
        names = sorted(error.ops)
        whole = len(trace.ops) <= OPS_TRIED_WHOLE
        try:
            if whole:
                self._trials.verify_with({"allow_cpu": names})
            else:
                for op in {str(op.target): op for op in cpu_culprits(error, context, trace)}.values():
                    reproducer.run_alone(trace, op, context.config, self._trials, allow_cpu=names)
        except QnnError as problem:
            self._add(cpu_trial=CpuTrial(names, whole, problem))
        else:
            self._add(cpu_trial=CpuTrial(names, whole, None))


def _makers(op: Node) -> list[Node]:
    """The ops that give this one its operands."""
    operands = map(queries.before_reshapes, op.all_input_nodes)
    return [each.all_input_nodes[0] if each.target is operator.getitem else each for each in operands]


@contextlib.contextmanager
def _shown_first(error: QnnError, stages: Stages) -> Iterator[None]:
    """Write the failure's folder now. Print the failure too, unless the body is quick and the test was."""
    stages.attempt.failed(error)
    text = f"qnn: {type(error).__name__}: {error}"
    show = functools.cache(lambda: stages.progress.write(text))
    timer = threading.Timer(max(0, stages.started + progress.FIRST_AFTER_SECONDS - time.monotonic()), show)
    timer.start()
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The search for advice was interrupted. The test had failed: {error}")
        show()
        raise
    finally:
        timer.cancel()


def _deadline(stages: Stages, failure: Failure) -> float:
    """When the search must end. The test's own time says nothing after a cache hit, nor of trying finer settings."""
    now = time.monotonic()
    cached = failure.program and failure.program.cached
    too_coarse = failure.verdict and failure.verdict.blame == "quantization"
    at_least = stages.settings.seconds_allowed if cached or too_coarse else _AT_LEAST_SECONDS
    own_seconds = now - stages.started
    if failure.trace and not stages.settings.timeout:
        estimate = Workload.of(failure.trace.captured.graph).estimate(stages.precision, checks_ops=True)
        own_seconds = max(own_seconds, estimate.cpu_seconds)
    return now + max(at_least, _TIMES_THE_TEST * own_seconds)
