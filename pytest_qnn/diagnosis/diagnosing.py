"""Finding a failure's culprit and known faults; and with a Lab, tried advice and a reproducer."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from pytest_qnn.accuracy.checks import Check, Sqnr
from pytest_qnn.accuracy.expectation import refuse_vacuous_checks
from pytest_qnn.accuracy.judging import Run, Verdict, Waiver
from pytest_qnn.accuracy.outputs import accuracy_of, wrong_outputs
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis import quantization, reproducer
from pytest_qnn.diagnosis.bisection import by_bisection
from pytest_qnn.diagnosis.costs import Meter
from pytest_qnn.diagnosis.findings import CpuTrial, Diagnosis, Failure, Figures, Suspect
from pytest_qnn.diagnosis.remedies import find_remedy
from pytest_qnn.diagnosis.suspects import cpu_culprits, users_op
from pytest_qnn.errors import (
    ExecutionError,
    InputError,
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QnnError,
    QuantizeError,
)
from pytest_qnn.faults.entry import ANY_OP
from pytest_qnn.faults.matching import Match
from pytest_qnn.faults.rewriting import as_faults
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.graph.tensors import Tensors, identical
from pytest_qnn.lab.lab import Lab
from pytest_qnn.lab.observing import observe

_AN_OPS_DOING = (QuantizeError, LoweringError, NotDelegated, ExecutionError, OutputMismatch)
# Up to this size, advice is tried on the whole module. Beyond it that would cost a long compile.
_OPS_TRIED_WHOLE = 60
_ALIKE_DB = 10
_WORTH_ACCEPTING_DB = 20


def diagnose(failure: Failure, lab: Lab | None) -> Diagnosis:
    """Without a Lab, it finds what needs no further lowering. If a step fails, what was found before it stands."""
    diagnosis = Diagnosis()
    try:
        for diagnosis in _steps(failure, lab):  # noqa: B007
            pass
    except Exception as error:
        return dataclasses.replace(diagnosis, stopped_by=error)
    return diagnosis


def _other_faults(failure: Failure, diagnosis: Diagnosis) -> Iterator[tuple[Failure, Diagnosis]]:
    """Each further kind of wrong op, as if it were the only one. An op in several layers is one kind."""
    if not (verdict := failure.verdict) or not diagnosis.culprit:
        return
    kinds = {diagnosis.culprit.op, *(fault.id for fault in diagnosis.faults)}
    for cause in verdict.causes[1:]:
        if cause.op and queries.op_name(cause.op.target) not in kinds:
            alone = dataclasses.replace(verdict, blame=cause.blame, causes=[cause], wrong_outputs=(), scores=())
            found = _name(failure, Suspect(cause.op, cause.reason))
            if kinds.isdisjoint(fault.id for fault in found.faults):
                found = dataclasses.replace(found, also_wrong=(), faults_elsewhere=())
                yield dataclasses.replace(failure, verdict=alone, notes=()), found
            kinds |= {queries.op_name(cause.op.target), *(fault.id for fault in found.faults)}


def _steps(failure: Failure, lab: Lab | None) -> Iterator[Diagnosis]:
    error = failure.error
    verdict = failure.verdict
    scene = failure.scene
    trace = failure.trace
    if error.timed_out or not (isinstance(error, _AN_OPS_DOING) or error.suspect):  # slowness is no op's fault
        return
    yield (found := _name(failure, _suspect(failure)))
    yield dataclasses.replace(found, others=list(_other_faults(failure, found)))
    if not (lab and scene):
        return
    if not trace:  # it failed as it was quantized
        with lab.searching("trying what might help"):
            yield dataclasses.replace(found, remedy=find_remedy(failure, found, None, lab))
        return
    if verdict and verdict.blame == "backend" and verdict.run.waiver is Waiver.OUTPUTS_ONLY and failure.job:
        verdict = observe(lab, failure.job, verdict.expectation, verdict.run.outputs, None)
        failure = dataclasses.replace(failure, verdict=verdict)
        yield (found := _name(failure, _suspect(failure)))
    meter = None
    if verdict and verdict.blame == "quantization" and verdict.expectation.quantized and failure.quantized:
        centred = any(each.variation_db is not None for each in verdict.wrong_outputs[:1])
        meter = Meter(failure.quantized, verdict.expectation, lab, centred=centred)
    with lab.searching("looking for the culprit"):
        if searched := _search(failure, found.suspect, trace, meter, lab):
            yield (found := _name(failure, searched))
        if verdict and verdict.blame == "backend":
            unrepeatable = _is_unrepeatable(failure, verdict.run.outputs, lab)
            yield (found := dataclasses.replace(found, unrepeatable=unrepeatable))
        if meter and verdict and not verdict.outputs_pass:
            yield (found := dataclasses.replace(found, costs=meter.costs()))
    with lab.searching("trying what might help"):
        yield (found := dataclasses.replace(found, remedy=find_remedy(failure, found, meter, lab)))
        if verdict and verdict.run.waiver is Waiver.NOT_RUN and (on_target := _on_the_target(verdict, lab)):
            yield (found := dataclasses.replace(found, would_pass=_would_pass(on_target)))
        cured = found.remedy and found.remedy.result
        if isinstance(error, NotDelegated) and found.on_cpu and not (error.advice or cured):
            yield (found := dataclasses.replace(found, cpu_trial=_try_the_cpu(error, scene, trace, lab)))
    if op := found.suspect.op:
        with lab.searching("making a reproducer"):
            files = reproducer.that_fails(trace, op, scene.config, type(error), lab.verify)
        yield dataclasses.replace(found, files=files)


def _suspect(failure: Failure) -> Suspect:
    """From what the verdict or the error knows already."""
    error = failure.error
    verdict = failure.verdict
    scene = failure.scene
    if verdict and verdict.causes and verdict.causes[0].op:
        return Suspect(verdict.causes[0].op, verdict.causes[0].reason, _figures(verdict))
    if scene is None:
        return Suspect(error.suspect if isinstance(error.suspect, Node) else None)
    fitting = failure.shown
    if isinstance(error, NotDelegated) and (on_cpu := cpu_culprits(error, scene, failure.trace)):
        op = next((match.site.node for match in fitting if match.site.node in on_cpu), min(on_cpu))
        return Suspect(op, on_cpu[op].reason)
    if named := users_op(error.suspect, scene.captured.graph, failure.trace):
        if isinstance(error.suspect, Node):
            return Suspect(named)
        faulty = [each.site.node for each in fitting if each.entry.ops != ANY_OP]
        if named not in faulty and (fed := [op for op in faulty if named in op.all_input_nodes]):
            return Suspect(fed[0], "the exception came while its operand was being lowered")
        return Suspect(named, "the exception came while this op was being lowered")
    if any(not match.entry.ops for match in fitting):  # an option is at fault
        return Suspect(None)
    if only := queries.only_op(scene.captured.graph):
        return Suspect(only, "it is the only op")
    if verdict and not verdict.wrong_form:
        return Suspect(None)
    if fitting:  # a bisection has the last word
        return Suspect(fitting[0].site.node, "it has a known fault that ends in this very error", sure=False)
    return Suspect(None, sure=False)


def _search(failure: Failure, known: Suspect, trace: Trace, meter: Meter | None, lab: Lab) -> Suspect | None:
    """A better suspect than the one that is known, if there may be one."""
    verdict = failure.verdict
    if verdict is None:
        crashed = isinstance(failure.error, LoweringError | ExecutionError)
        return by_bisection(failure, trace, lab) if crashed and not known.sure else None
    only_variation = verdict.wrong_outputs and all(each.variation_db is not None for each in verdict.wrong_outputs)
    if meter and known.op and verdict.causes and not (verdict.outputs_pass or only_variation):
        return quantization.in_place_of(known.op, meter, trace)
    if any(cause.op for cause in verdict.causes) or verdict.wrong_form:
        return None
    if verdict.blame == "quantization":
        return quantization.locate(meter, trace) if meter else quantization.locate_at_fp16(verdict, trace)
    if known.op or verdict.run.waiver is Waiver.LOWERED_ELSEWHERE:
        return None
    if _fails_alike(verdict):
        return Suspect(None, quantization.ADDS_UP, _figures(verdict))
    return by_bisection(failure, trace, lab)  # reading the ops has undone the fault


def _name(failure: Failure, suspect: Suspect) -> Diagnosis:
    """The suspect as a culprit, with its known faults."""
    error = failure.error
    verdict = failure.verdict
    scene = failure.scene
    trace = failure.trace
    fitting = failure.shown
    on_cpu = cpu_culprits(error, scene, trace) if scene and isinstance(error, NotDelegated) else {}
    causes = {cause.op: cause.reason for cause in (verdict.causes if verdict else ()) if cause.op}
    causes.pop(suspect.op, None)  # type: ignore[arg-type]
    if scene and verdict and suspect.op and (maker := _faulty_constant(suspect.op, scene, fitting)):
        suspect = Suspect(maker, "it makes a constant for the op that comes out wrong", suspect.figures)
    here = [match for match in fitting if match.site.node in (suspect.op, *on_cpu) or not match.entry.ops]
    here.sort(key=lambda match: (match.site.node is not suspect.op, match.entry.ops == ANY_OP, match.entry.may))
    culprit = None
    if suspect.op and trace and verdict:
        culprit = trace.describe(suspect.op, suspect.reason)
    elif suspect.op:
        culprit = culprit_at(suspect.op, scene.captured.model if scene else None, suspect.reason)
    return Diagnosis(
        suspect=suspect,
        culprit=culprit,
        also_wrong=[trace.describe(op, reason) for op, reason in causes.items()] if trace else (),
        on_cpu=list(on_cpu.values()),
        faults=as_faults(here),
        faults_elsewhere=[match.fault for match in failure.matches if match not in here],
        would_pass=_would_pass(verdict) if verdict and not verdict.causes else None,
    )


def _figures(verdict: Verdict) -> Figures:
    trace = verdict.expectation.trace
    if trace and verdict.blame == "quantization" and verdict.expectation.quantized:
        return quantization.figures(trace)
    results = verdict.report.results if verdict.report else ()
    return {each.group.tap: (verdict.so_far.get(each.group.tap), each.sqnr_db) for each in results}


def _faulty_constant(op: Node, scene: Scene, fitting: list[Match]) -> Node | None:
    """A constant's own result is never read, so its error shows in the op that uses it."""
    constants = {node for each in op.all_input_nodes if each not in scene.varying for node in queries.ancestors(each)}
    return next((m.site.node for m in fitting if m.site.node in constants and m.entry.ops != ANY_OP), None)


def _fails_alike(verdict: Verdict) -> bool:
    """Whether the program whose ops were checked is as wrong as the real one."""
    if not (verdict.report and verdict.accuracy):
        return False
    some = dataclasses.replace(verdict.expectation.only(verdict.report.calls), tasks=())
    read_db = accuracy_of(some, verdict.report.outputs).sqnr_db or 0
    return (
        bool(wrong_outputs(some, verdict.report.outputs))
        and abs(read_db - (verdict.accuracy.sqnr_db or 0)) <= _ALIKE_DB
    )


def _on_the_target(foreseen: Verdict, lab: Lab) -> Verdict | None:
    """For a test that asks too much: the verdict on the target's outputs, if they pass the default check."""
    expectation = foreseen.expectation.only(foreseen.expectation.given)
    if expectation.checks and not (expectation.tasks or foreseen.causes):
        with contextlib.suppress(QnnError, TimeoutError):
            result = lab.verify_with({"check": ()})
            outputs = [tuple(x for x in call if isinstance(x, torch.Tensor)) for call in result.all_outputs]
            wrong = wrong_outputs(expectation, outputs)
            return Verdict(expectation, Run(outputs), wrong_outputs=wrong, accuracy=result.accuracy)
    return None


def _would_pass(verdict: Verdict) -> Check | None:
    """A looser check, if the outputs are near enough to be worth accepting, and one has been seen to pass."""
    expectation = verdict.expectation
    worth_it = min(_WORTH_ACCEPTING_DB, expectation.tolerances.quantization_rule().db)
    unknown = verdict.unchecked or verdict.run.waiver is Waiver.NOT_RUN
    if unknown or verdict.accuracy is None or (verdict.accuracy.sqnr_db or 0) < worth_it:
        return None
    for output, _, check, *_ in verdict.wrong_outputs[:3]:
        for fitted in filter(None, (check.fitted(output.against(check)), Sqnr(0).fitted(output.overall))):
            with contextlib.suppress(InputError):
                refuse_vacuous_checks(trial := dataclasses.replace(expectation, checks=(fitted,)))
                if not wrong_outputs(trial, verdict.run.outputs):
                    return fitted
    return None


def _is_unrepeatable(failure: Failure, outputs: Sequence[Tensors], lab: Lab) -> bool:
    """The emulator's process serves many programs, and some ops read memory that they did not write."""
    if failure.job is None or lab.settings.device:
        return False
    try:
        again = lab.run_job(dataclasses.replace(failure.job, fresh_process=True))
    except ExecutionError:
        return True
    return not identical(again, outputs)


def _try_the_cpu(error: NotDelegated, scene: Scene, trace: Trace, lab: Lab) -> CpuTrial:
    """The CPU may have no kernel for an op, and the backend keeps some ops whole that it then cannot place."""
    names = sorted(error.ops)
    whole = len(trace.ops) <= _OPS_TRIED_WHOLE
    try:
        if whole:
            lab.verify_with({"allow_cpu": names})
        for op in [] if whole else {str(op.target): op for op in cpu_culprits(error, scene, trace)}.values():
            reproducer.run_alone(trace, op, scene.config, lambda *a, **k: lab.verify(*a, **k, allow_cpu=names))
    except (QnnError, TimeoutError) as problem:
        return CpuTrial(names, whole, problem)
    return CpuTrial(names, whole, None)
