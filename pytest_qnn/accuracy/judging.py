"""The verdict: each op, what quantization lost, and the outputs. `docs/accuracy.md` states the rule."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from pytest_qnn.accuracy import ranges
from pytest_qnn.accuracy.allowance import Allowance
from pytest_qnn.accuracy.checks import Sqnr
from pytest_qnn.accuracy.defaults import FP16_HARMED_DB, FP16_OP_DB
from pytest_qnn.accuracy.difference import Difference, pool, sqnr_db
from pytest_qnn.accuracy.explain import explain
from pytest_qnn.accuracy.following import decisions_in, follow_ties
from pytest_qnn.accuracy.losses import find_losses
from pytest_qnn.accuracy.ops import OpReport, OpResult, Reader, Unreadable, accounts_for_outputs, check_ops
from pytest_qnn.accuracy.parts import too_few_to_judge
from pytest_qnn.accuracy.tasks import first_unmet, top1_agreement
from pytest_qnn.accuracy.trace import Cause, Tap, Trace
from pytest_qnn.accuracy.verdict import Expectation, Failure, form_error, judge_outputs, refuse_vacuous_checks
from pytest_qnn.errors import Blame, InputError, OutputMismatch
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import state_of
from pytest_qnn.graph.source import location, place
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Accuracy, Layer
from pytest_qnn.util.names import plural

_CALLS_READ, _CALLS_READ_FOR_TIES = 3, 32
_NOTED = 3
_WORTH_ACCEPTING_DB = 20
# An op is the cause if it is nearly as bad as the worst one: a milder error before it is not.
_NEAR_THE_WORST_DB = 10


@dataclass(frozen=True)
class Inside:
    """The means to look inside a program. Without `read`, `unread` says why its ops go unchecked."""

    trace: Trace | None
    read: Reader | None = None
    unread: str = ""
    allow_inexact: Allowed = dataclasses.field(default_factory=Allowed)
    thorough: bool = True  # whether a wrong fused pair is worth another lowering, to tell which op it is
    read_emulated: Reader | None = None  # as `read`, on the emulator whatever the target


@dataclass(frozen=True)
class Verdict:
    expectation: Expectation  # after following the target's ties
    accuracy: Accuracy | None  # None: the outputs have the wrong form
    mismatch: OutputMismatch | None = None
    failure: Failure | None = None  # of an output
    cause: Cause | None = None
    trace: Trace | None = None  # of the call that is furthest off
    report: OpReport | None = None
    ops_checked: bool = False
    notes: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()
    so_far: Mapping[Tap, float] = dataclasses.field(default_factory=dict)


def judge(expectation: Expectation, outputs: Sequence[Tensors], inside: Inside | None = None) -> Verdict:
    inside = inside or Inside(None)
    if problem := form_error(expectation, outputs):
        return Verdict(expectation, None, OutputMismatch(f"{problem}. blame: backend"), trace=inside.trace)
    if inside.trace is None:
        accuracy, failures = _judge_outputs(expectation, outputs, None)
        return _conclude(
            Verdict(expectation, accuracy, ops_checked=not inside.unread, notes=_unchecked(inside.unread)),
            failures,
            outputs,
        )
    worst, calls = calls_to_read(expectation, outputs, inside.trace)
    trace, allowed = inside.trace.at(worst), inside.allow_inexact
    report, notes = _read(expectation, outputs, trace, calls, inside)
    expectation, tied = follow_ties(expectation, outputs, trace, report)
    wrong = _in_order_of_blame(report.wrong) if report else []
    # The outputs of a single op are its result, and their rule is its check.
    by_the_outputs = trace.is_one_op and not expectation.tasks
    faults = [each for each in wrong if not (by_the_outputs or allowed.covers_node(each.group.op))]
    excused = [each for each in wrong if allowed.covers_node(each.group.op)]
    allowance = None
    if report and not faults and (excused or not trace.is_one_op) and accounts_for_outputs(trace, report):
        allowance = Allowance(
            trace, report, expectation.quantized or expectation.floats, [each.group.op for each in excused]
        )
    accuracy, failures = _judge_outputs(expectation, outputs, allowance)
    agreement = top1_agreement(trace.captured.graph, outputs, expectation.floats)
    accuracy = dataclasses.replace(accuracy, top1_agreement=agreement)

    so_far = _so_far(trace, report, outputs[worst])
    found = _causes(expectation, trace, faults, so_far, outputs_fail=bool(failures))
    notes += _listed(
        trace, [cause for cause in found if cause.harmless], "it costs the outputs less than rounding does"
    )
    found = [cause for cause in found if not cause.harmless]
    causes = [cause for cause in found if not allowed.covers_node(cause.op)]
    accepted = [*map(cause_of, excused), *(cause for cause in found if cause not in causes)]
    notes += tied + _listed(trace, accepted, "allow_inexact accepts it")
    if expectation.checks and not (failures or expectation.tasks):
        notes, causes = notes + _listed(trace, causes, "the test's own check decides"), []
    notes += [f"allow_inexact: {name!r} is no op or layer of this module" for name in allowed.unused(trace.ops)]
    notes += _small_parts(expectation, outputs)
    layers = _layers(trace, report, so_far)
    missed = [layer.op for layer in layers if not layer.checked] if report and not trace.is_one_op else []
    notes += [f"no output depends on {', '.join(dict.fromkeys(missed))} in this call, so it was not checked"] * bool(
        missed
    )
    checked = (report is not None or trace.is_one_op) and not missed
    cause = causes[0] if causes else None
    verdict = Verdict(expectation, accuracy, None, None, cause, trace, report, checked, tuple(notes), layers, so_far)
    return _conclude(verdict, failures, outputs)


def _judge_outputs(
    expectation: Expectation, outputs: Sequence[Tensors], allowance: Allowance | None
) -> tuple[Accuracy, list[Failure]]:
    """A task check takes the place of the default floors. An explicit check beside it still holds."""
    floors = not expectation.tasks or bool(expectation.checks)
    accuracy, failures = judge_outputs(expectation, outputs, allowance if floors else None)
    return accuracy, failures if floors else []


def _unmet_task(expectation: Expectation, outputs: Sequence[Tensors], verdict: Verdict) -> tuple[Blame, str] | None:
    if not (task := first_unmet(expectation.tasks, outputs, expectation.floats)):
        return None
    rounded = expectation.quantized and task.measure(expectation.quantized, expectation.floats)
    reached = task.show(task.measure(outputs, expectation.floats))
    # With every op right, nothing but rounding is left. Otherwise the target must at least follow the rounded module.
    follows = all(failure.blame != "backend" for failure in judge_outputs(expectation, outputs)[1])
    only_rounding = verdict.ops_checked or (isinstance(rounded, float) and not rounded >= task.needed and follows)
    blame: Blame = verdict.cause.blame if verdict.cause else "quantization" if only_rounding else "backend"
    beside = f" The fake-quantized module reaches {task.show(rounded)}." if isinstance(rounded, float) else ""
    calls = plural(len(outputs), "call")
    needed = task.show(task.needed)
    return blame, f"check={task!r} fails: over {calls}, the target reaches {reached}, and needs {needed}.{beside}"


def calls_to_read(expectation: Expectation, outputs: Sequence[Tensors], trace: Trace) -> tuple[int, list[int]]:
    """The call that is furthest off, and the few on which the ops are checked: the first and the worst."""
    if len(outputs) == 1:
        return 0, [0]
    references = expectation.quantized or expectation.floats
    errors = [
        [Difference(*pair).rms_error for pair in zip(*call, strict=True)]
        for call in zip(outputs, references, strict=True)
    ]
    typical = [sum(column) / len(errors) or 1 for column in zip(*errors, strict=True)]
    badness = [max(e if e == float("inf") else e / t for e, t in zip(each, typical, strict=True)) for each in errors]
    ranked = sorted(range(len(outputs)), key=lambda call: -badness[call])
    failing = [failure.output.call for failure in judge_outputs(expectation, outputs)[1]]
    ranked = list(dict.fromkeys([*failing[:1], *ranked]))
    if state_of(trace.graph):  # each call needs those before it
        last = max([min(_CALLS_READ, len(outputs)) - 1, *failing[:1]])
        return next(call for call in ranked if call <= last), list(range(last + 1))
    hidden = [tap for tap in decisions_in(trace) if tap.origin not in queries.outputs(trace.captured.graph)]
    count = _CALLS_READ_FOR_TIES if hidden else _CALLS_READ
    return ranked[0], sorted(list(dict.fromkeys([0, *ranked]))[:count])


def cause_of(result: OpResult) -> Cause:
    group = result.group
    before = " and ".join(queries.op_name(op.target) for op in group.computing[:-1])
    return Cause(group.op, "backend", f"fused with {before} and {result.error}" if before else str(result.error))


def _in_order_of_blame(wrong: list[OpResult]) -> list[OpResult]:
    worst = max(min((each.sqnr_db or 0 for each in wrong), default=0), 0)
    return sorted(wrong, key=lambda each: (each.sqnr_db or 0) > worst + _NEAR_THE_WORST_DB)


def _read(
    expectation: Expectation, outputs: Sequence[Tensors], trace: Trace, calls: list[int], inside: Inside
) -> tuple[OpReport | None, list[str]]:
    if inside.read is None and not trace.is_one_op:
        return None, list(_unchecked(inside.unread))
    try:
        report = check_ops(trace, inside.read or _nothing_more, calls, outputs)
    except Unreadable as error:
        return None, [] if trace.is_one_op else list(_unchecked(str(error)))
    if problem := _spoiled(expectation, outputs, report):
        return None, list(_unchecked(problem))
    pairs = [each.group for each in report.wrong if len(each.group.computing) > 1]
    if pairs and inside.read and (inside.allow_inexact.names or (inside.thorough and not expectation.checks)):
        with contextlib.suppress(Unreadable):
            apart = check_ops(trace, inside.read, calls, outputs, [op for group in pairs for op in group.computing])
            report = _with_pairs_told_apart(report, apart)
    return report, []


def _nothing_more(*_: object) -> list[Tensors]:
    raise Unreadable


def _spoiled(expectation: Expectation, outputs: Sequence[Tensors], report: OpReport) -> str | None:
    """A fault that only the extra outputs bring about is not the real program's."""
    some = expectation.only(report.calls)
    if form_error(some, report.outputs):
        return "reading the ops' results changes the form of the outputs"
    if not report.wrong:
        return None
    some = dataclasses.replace(some, checks=())
    (real, real_failures), (read, failures) = (
        judge_outputs(some, each) for each in ([outputs[call] for call in report.calls], report.outputs)
    )
    if failures and not real_failures and (real.sqnr_db or 0) > (read.sqnr_db or 0) + _NEAR_THE_WORST_DB:
        return f"reading the ops' results makes {report.wrong[0].group.tap.label} go wrong"
    return None


def _with_pairs_told_apart(fused: OpReport, apart: OpReport) -> OpReport:
    """An op that is wrong by itself takes its pair's place. If neither is, their fusion is at fault."""

    def culprits(result: OpResult) -> list[OpResult]:
        members = [each for each in apart.results if each.group.op in result.group.computing]
        return members if result.error and any(each.error for each in members) else [result]

    return dataclasses.replace(fused, results=[each for result in fused.results for each in culprits(result)])


def _so_far(trace: Trace, report: OpReport | None, outputs: Tensors) -> dict[Tap, float]:
    """The target's SQNR against float, wherever its result is known."""
    known = dict(zip(queries.outputs(trace.graph), outputs, strict=True))
    if report:
        known |= report.redo.readings[report.calls.index(trace.call)]
    return {
        tap: sqnr_db(known[tap.node], trace.floats[tap.origin])
        for tap in trace.taps
        if tap.node in known and known[tap.node].is_floating_point()
    }


def _causes(
    expectation: Expectation, trace: Trace, faults: list[OpResult], so_far: dict[Tap, float], *, outputs_fail: bool
) -> list[Cause]:
    """The likeliest first. A loss comes before the faults that follow it, since it hands them garbage."""
    tolerances, backend = expectation.tolerances, list(map(cause_of, faults))
    floor = tolerances.quantization_rule().db
    losses = list(find_losses(trace, floor, outputs_fail=outputs_fail)) if expectation.quantized else []
    if tolerances.activation_bits is None:
        suspects = [cause.op for cause in backend] + (trace.ops if trace.is_one_op and outputs_fail else [])
        losses += filter(None, [ranges.beyond_fp16(trace, so_far, FP16_OP_DB if outputs_fail else FP16_HARMED_DB)])
        losses += filter(None, map(ranges.huge_constant, suspects[:1]))
    early = [loss for loss in losses if not backend or loss.op in queries.ancestors(backend[0].op)]
    return [*early, *backend, *(loss for loss in losses if loss not in early)]


def _conclude(verdict: Verdict, failures: list[Failure], outputs: Sequence[Tensors]) -> Verdict:
    cause, trace = verdict.cause, verdict.trace
    if failures:
        blame = cause.blame if cause else failures[0].blame
        message = explain(failures, verdict.expectation, blame) + (
            "" if cause else _would_pass(verdict, failures, outputs)
        )
    elif unmet := _unmet_task(verdict.expectation, outputs, verdict):
        blame, message = unmet[0], f"{unmet[1]} blame: {unmet[0]}"
    elif cause and trace:
        blame, name = cause.blame, place(cause.op, trace.captured.model)
        what = f"{name} is wrong on the target" if blame == "backend" else f"the precision does not hold at {name}"
        accept = f"to accept it, pass allow_inexact={ {queries.op_name(cause.op.target)} }, or its layer's path"
        message = f"{what}, although the outputs pass their check. blame: {blame}\n{accept}"
    else:
        tasks, floats = verdict.expectation.tasks, verdict.expectation.floats
        met = (f"check={task!r} is met, with {task.show(task.measure(outputs, floats))}" for task in tasks)
        return dataclasses.replace(verdict, notes=(*verdict.notes, *met))
    mismatch = OutputMismatch(message, blame=blame)
    if cause and trace:
        mismatch.culprit, mismatch.suspect = trace.describe(cause.op, cause.reason), cause.op
    return dataclasses.replace(verdict, mismatch=mismatch, failure=failures[0] if failures else None)


def _would_pass(verdict: Verdict, failures: list[Failure], outputs: Sequence[Tensors]) -> str:
    """A looser check, if the outputs are near enough to be worth accepting, and one has been seen to pass."""
    expectation, accuracy = verdict.expectation, verdict.accuracy
    if accuracy is None or (accuracy.sqnr_db or 0) < min(
        _WORTH_ACCEPTING_DB, expectation.tolerances.quantization_rule().db
    ):
        return ""
    for failure in failures[:_NOTED]:
        check, output = failure.check, failure.output
        for fitted in (check.fitted(output.against(check)), Sqnr(0).fitted(output.overall)):
            with contextlib.suppress(InputError):
                refuse_vacuous_checks(trial := dataclasses.replace(expectation, checks=(fitted,) if fitted else ()))
                if fitted and not judge_outputs(trial, outputs)[1]:
                    return f"\nwould pass: check={fitted!r}"
    return ""


def _small_parts(expectation: Expectation, outputs: Sequence[Tensors]) -> list[str]:
    columns = [zip(*calls, strict=True) for calls in (expectation.parts, expectation.floats, outputs)]
    return [
        f"in output {index}, a part of under four values is rounded away; more_inputs would tell if that is chance"
        for index, each in enumerate(zip(*columns, strict=False))
        if too_few_to_judge(*map(pool, each))
    ]


def _unchecked(why: str) -> tuple[str, ...]:
    return (f"only the outputs were checked, and not each op: {why}",) if why else ()


def _listed(trace: Trace, causes: list[Cause], why_no_failure: str) -> list[str]:
    notes = [f"{place(c.op, trace.captured.model)}: {c.reason} ({why_no_failure})" for c in causes[:_NOTED]]
    return notes + [f"and {len(causes) - _NOTED} more ops ({why_no_failure})"] * (len(causes) > _NOTED)


def _only_moves(op: Node) -> bool:
    """A write, or a view that is written to, shows in whatever reads the tensor next."""
    written = queries.writes_to(op)
    return queries.is_view(op) or (written is not None and (queries.is_view(written) or written.op == "get_attr"))


def _layers(trace: Trace, report: OpReport | None, so_far: dict[Tap, float]) -> tuple[Layer, ...]:
    """An op that was not read by itself has the figures of the op that it was checked with."""
    results = {op: each for each in reversed(report.results if report else []) for op in each.group.ops}
    results |= {each.group.op: each for each in (report.wrong if report else [])}
    reached = {tap.op: db for tap, db in so_far.items()}
    return tuple(
        Layer(
            op=queries.op_name(op.target),
            module=queries.module_path(op),
            location=location(op, trace.captured.model),
            sqnr_db=result and result.sqnr_db,
            sqnr_so_far_db=so_far.get(result.group.tap) if result else reached.get(op),
            checked=result is not None or (report is not None and _only_moves(op)),
            error=result.error if result and op is result.group.op else None,
        )
        for op in trace.ops
        for result in [results.get(op)]
    )
