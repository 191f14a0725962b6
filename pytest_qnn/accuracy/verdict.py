"""The verdict: each op, what the precision lost, and the outputs. `docs/accuracy.md` states the rule.

`judge` lowers nothing and runs nothing on a target, so it works without QNN.
"""

from __future__ import annotations

import dataclasses
import enum
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from pytest_qnn.accuracy import ops
from pytest_qnn.accuracy.cancellation import follow_cancelled
from pytest_qnn.accuracy.difference import sqnr_db, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation, form_error
from pytest_qnn.accuracy.input_sensitivity import Probe, lost_inputs
from pytest_qnn.accuracy.loss_source import beyond_fp16
from pytest_qnn.accuracy.losses import Losses
from pytest_qnn.accuracy.ops import OpReport, OpResult
from pytest_qnn.accuracy.outputs import ErrorBudget, WrongOutput, accuracy_of, wrong_outputs
from pytest_qnn.accuracy.tasks import TaskCheck, top1_agreement
from pytest_qnn.accuracy.tied_references import follow_ties
from pytest_qnn.accuracy.trace import Cause, OpTensor, Trace
from pytest_qnn.errors import Blame, QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.source import location
from pytest_qnn.graph.storage import LazyMapping, picked
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Accuracy, Layer

_NEAR_THE_WORST_DB = 10
_AS_COSTLY_DB = 3


class SkipOpsReason(enum.Enum):
    """Why a test may pass although its ops were not read."""

    OUTPUTS_ONLY = "outputs_only is set"
    SAVER = "the saver is on"
    LOWERED_ELSEWHERE = "the program is not what lower() or export_and_verify() made of this module in this process"
    NOT_RUN = "the fake-quantized module stands in for the target"


@dataclass(frozen=True, repr=False)
class Run:
    """All that the target gave."""

    outputs: Sequence[Tensors]
    ops: OpReport | None = None  # each op, judged as it was read
    skip_ops: SkipOpsReason | None = None
    trouble: QnnError | None = None  # why the ops could not be read, if that was tried
    probes: Sequence[tuple[Probe, Tensors]] = ()
    on_target: Sequence[int] | None = None  # the calls that ran, if the fake-quantized module stands in for others


class Score(NamedTuple):
    task: TaskCheck
    reached: float
    fake_quantized: float | None  # measured only if the task is not met

    @property
    def met(self) -> bool:
        return self.reached >= self.task.needed  # NaN fails


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `judge` found, as data."""

    expectation: Expectation  # after following the target's ties
    run: Run
    blame: Blame | None = None  # None: nothing was found wrong
    wrong_form: str = ""
    wrong_outputs: Sequence[WrongOutput] = ()
    causes: Sequence[Cause] = ()  # the wrong ops and the losses, the likeliest origin first
    scores: Sequence[Score] = ()
    unchecked: str = ""  # why some ops were not checked. Without a waiver, that fails too
    accepted: Sequence[Cause] = ()  # by `allow_inexact`
    ties: Sequence[str] = ()
    accuracy: Accuracy | None = None
    report: OpReport | None = None
    so_far: Mapping[OpTensor, float] = field(
        default_factory=dict
    )  # the target against float, where its result is known
    layers: tuple[Layer, ...] = ()

    @property
    def passed(self) -> bool:
        return not (self.blame or self.unchecked)

    @property
    def outputs_pass(self) -> bool:
        return not self.wrong_outputs and all(score.met for score in self.scores)

    @property
    def simulated_calls(self) -> int:
        """For how many of the user's calls the fake-quantized module stood in."""
        ran = self.run.on_target
        return 0 if ran is None else len(set(self.expectation.user_calls).difference(ran))

    @property
    def ops_checked(self) -> bool:
        return self.report is not None and not (self.unchecked or self.run.skip_ops)


def judge(expectation: Expectation, run: Run) -> Verdict:
    """Decide whether the run is right: each op, what the precision lost, the outputs and the task."""
    if problem := form_error(expectation.floats, run.outputs):
        return Verdict(expectation, run, "backend", wrong_form=problem)
    trace = expectation.trace
    perturbed = perturbed_by_reading(expectation, run.outputs, run.ops) if run.ops else ""
    report = None if perturbed else run.ops
    as_given = expectation
    ties = follow_ties(expectation, run.outputs, report)
    wrong, excused = _wrong_ops(expectation, report)
    expectation = follow_cancelled(ties.expectation, run.outputs)
    budget = _error_budget(ties.expectation, report, excused) if not wrong else None
    outputs = wrong_outputs(ties.expectation if expectation.checks else expectation, run.outputs, budget)
    results = _results(trace, report, run.outputs) if trace else {}
    backend_mismatch = _backend_mismatch(expectation, run.outputs, outputs, budget)
    losses = _losses(expectation, run, results, report, backend_mismatch)
    if ties.too_many and outputs and outputs[0].blame == "quantization" and not (losses or wrong):
        losses = [ties.too_many]
    accepted = [loss for loss in losses if loss.op and expectation.allow_inexact.covers_node(loss.op)]
    if trace and accepted:  # the variation that such a loss takes away has been accepted with it
        after = queries.descendants([loss.op for loss in accepted if loss.op])
        nodes = queries.outputs(trace.captured.graph)
        outputs = [each for each in outputs if each.variation_db is None or nodes[each.output.index] not in after]
    accuracy = _accuracy(as_given, run)
    causes = _in_order([loss for loss in losses if loss not in accepted], wrong, report, accuracy)
    scores = _scores(as_given, run.outputs)
    so_far = _so_far(trace, results) if trace else {}
    return Verdict(
        ties.expectation if expectation.checks else expectation,
        run,
        blame=_blame(causes, outputs, scores, backend_mismatch),
        wrong_outputs=outputs,
        causes=causes,
        scores=scores,
        unchecked="" if run.skip_ops else perturbed or _unchecked(expectation, run, report),
        accepted=[*map(_cause_of, excused), *accepted],
        ties=ties.notes,
        accuracy=accuracy,
        report=report,
        so_far=so_far,
        layers=_layers(trace, report, so_far) if trace else (),
    )


def perturbed_by_reading(expectation: Expectation, outputs: Sequence[Tensors], report: OpReport) -> str:
    """Say how reading the ops changed what the program computes, if it did. Such a fault is not the program's."""
    some = dataclasses.replace(expectation.only(report.calls), checks=(), tasks=())
    if form_error(some.floats, report.outputs):
        return "reading the ops' results changes the form of the outputs"
    real = picked(outputs, report.calls)
    if report.wrong and wrong_outputs(some, report.outputs) and not wrong_outputs(some, real):
        real_db, read_db = (accuracy_of(some, each).sqnr_db or 0 for each in (real, report.outputs))
        if real_db > read_db + _NEAR_THE_WORST_DB:
            return f"reading the ops' results makes {report.wrong[0].group.tensor.label} go wrong"
    return ""


def _wrong_ops(expectation: Expectation, report: OpReport | None) -> tuple[list[OpResult], list[OpResult]]:
    """The wrong ops that fail the test, and those that `allow_inexact` excuses."""
    if not (report and expectation.trace):
        return [], []
    excused = [each for each in report.wrong if expectation.allow_inexact.covers_node(each.group.op)]
    wrong = [each for each in report.wrong if each not in excused]
    if expectation.trace.is_one_op and expectation.checks:  # then the user's check is that op's check
        return [], excused
    return wrong, excused


def _error_budget(expectation: Expectation, report: OpReport | None, excused: list[OpResult]) -> ErrorBudget | None:
    """The error that the ops explain, or None. The output of a single op is its result, and cannot explain itself."""
    trace = expectation.trace
    if trace and report and (excused or not trace.is_one_op) and ops.accounts_for_outputs(trace, report):
        return ErrorBudget(trace, report, expectation.references, [each.group.op for each in excused])
    return None


def _unchecked(expectation: Expectation, run: Run, report: OpReport | None) -> str:
    if report is None:
        problem = " ".join(run.trouble.message.splitlines()[:2]).strip()[:300] if run.trouble else ""
        return (
            f"reading their results failed, also in smaller segments ({problem})"
            if problem
            else "the module cannot be exported for these calls"
        )
    missed = [each.group for each in report.results if not each.checked]
    missed = [group for group in missed if not expectation.allow_inexact.covers_node(group.op)]
    return f"PyTorch cannot redo {missed[0].tensor.label} from the inputs that it had on the target" if missed else ""


def _results(trace: Trace, report: OpReport | None, outputs: Sequence[Tensors]) -> Mapping[Node, Any]:
    """The target's results in the trace's call, as far as they are known, by their nodes in the user's graph."""
    returned = dict(zip(queries.outputs(trace.graph), outputs[trace.call], strict=True))
    known = ChainMap[Node, Any](report.read_in(trace.call) if report else {}, returned)  # type: ignore[arg-type]
    origins = [tensor.origin for tensor in trace.tensors if tensor.node in known]
    return LazyMapping(lambda origin: known[trace.lowered_as(origin)], origins)


def _so_far(trace: Trace, results: Mapping[Node, Any]) -> dict[OpTensor, float]:
    """The SQNR of each of the target's float results against the float module's."""
    figures = {}
    for tensor in trace.tensors:
        if tensor.origin in results and trace.floats.like(tensor.origin).is_floating_point():
            got, want = results[tensor.origin], trace.floats[tensor.origin]
            figures[tensor] = sqnr_db(with_masks_restored(got, want) if got.shape == want.shape else got, want)
    return figures


def _backend_mismatch(
    expectation: Expectation, outputs: Sequence[Tensors], wrong: list[WrongOutput], budget: ErrorBudget | None
) -> set[int]:
    """The outputs that are further from the references than rounding explains, whatever the user's checks say."""
    plain = dataclasses.replace(expectation, tasks=(), checks=())
    wrong = wrong_outputs(plain, outputs, budget) if expectation.checks or expectation.tasks else wrong
    suspects = [each.whole or each.output for each in wrong if each.blame == "backend"]
    return {output.index for output in suspects if not output.mostly_rounding}


def _losses(
    expectation: Expectation, run: Run, results: Mapping[Node, Any], report: OpReport | None, backend_mismatch: set[int]
) -> list[Cause]:
    """Find the lost slices and inputs. What follows from a wrong op or a wrong output is the backend's doing."""
    trace = expectation.trace
    nodes = queries.outputs(trace.captured.graph) if trace else []
    tainted = queries.descendants([each.group.op for each in report.wrong] if report else [])
    skipped = {index for index, node in enumerate(nodes) if node in tainted}
    if trace and expectation.quantized:
        inputs = trace.captured.graph.graph.find_nodes(op="placeholder")
        origins = [*inputs, *(tensor.origin for tensor in trace.tensors)]
        results = LazyMapping(lambda origin: trace.values[trace.lowered_as(origin)], origins)
    elif trace:  # an overflow takes an output astray with no fault of the backend's
        backend_mismatch = {index for index in backend_mismatch if not beyond_fp16(trace, nodes[index])}

    def without(indices: set[int]) -> list[Cause]:
        found = list(Losses(expectation, run.outputs, results, tainted, indices))
        return found or list(lost_inputs(expectation, run.outputs, run.probes, indices))

    found = without(skipped | backend_mismatch)
    return found or [
        Cause(None, "backend", loss.reason) for loss in (without(skipped) if backend_mismatch - skipped else ())
    ]


def _in_order(losses: list[Cause], wrong: list[OpResult], report: OpReport | None, accuracy: Accuracy) -> list[Cause]:
    """Order the findings by what each costs at the outputs. One that hands garbage to the costliest comes before it."""
    if not (report and wrong) or len(losses) + len(wrong) == 1:
        return [*losses, *map(_cause_of, wrong)]
    costs = ops.costs_at_the_outputs(report, wrong)
    wrong = sorted(wrong, key=lambda each: costs[each.group])
    worst = max(costs[wrong[0].group], 0)
    before = queries.ancestors(wrong[0].group.op)[:-1]
    sources = [each for each in wrong if each.group.op in before and costs[each.group] <= worst + _AS_COSTLY_DB]
    sources.sort(key=lambda each: each.group.op)
    wrong = [*sources, *(each for each in wrong if each not in sources)]
    is_minor = worst > (accuracy.sqnr_db or 0) + _NEAR_THE_WORST_DB  # then the losses make the outputs' error
    own = {each.group.op for each in wrong}  # an op that is wrong is named for that, before any loss at it
    early = [loss for loss in losses if loss.op not in own and (is_minor or loss.op in before)]
    return [*early, *map(_cause_of, wrong), *(loss for loss in losses if loss not in early)]


def _cause_of(result: OpResult) -> Cause:
    before = ", ".join(queries.op_name(op.target) for op in result.group.computing[:-1])
    fused = f"it is checked as fused with {before}; " if before else ""
    return Cause(result.group.op, "backend", f"{fused}{result.error}")


def _scores(expectation: Expectation, outputs: Sequence[Tensors]) -> list[Score]:
    count = len(expectation.user_calls)
    scores = []
    for task in expectation.tasks:
        score = Score(task, task.measure(outputs[:count], expectation.floats[:count]), None)
        if expectation.quantized and not score.met:
            score = score._replace(
                fake_quantized=task.measure(expectation.quantized[:count], expectation.floats[:count])
            )
        scores.append(score)
    return scores


def _blame(
    causes: list[Cause], outputs: list[WrongOutput], scores: list[Score], backend_mismatch: set[int]
) -> Blame | None:
    if causes or outputs:
        return causes[0].blame if causes else outputs[0].blame
    if all(score.met for score in scores):
        return None
    return "backend" if backend_mismatch else "quantization"


def _accuracy(expectation: Expectation, run: Run) -> Accuracy:
    """The figures of the user's calls that ran on the target."""
    outputs = run.outputs
    if run.on_target is not None:
        calls = [call for call in run.on_target if call in expectation.user_calls]
        expectation = expectation.only(calls)
        outputs = picked(outputs, calls)
    accuracy = accuracy_of(expectation, outputs)
    if not expectation.trace:
        return accuracy
    count = len(expectation.user_calls)
    agreement = top1_agreement(expectation.trace.captured.graph, outputs[:count], expectation.floats[:count])
    return dataclasses.replace(accuracy, top1_agreement=agreement)


def _layers(trace: Trace, report: OpReport | None, so_far: Mapping[OpTensor, float]) -> tuple[Layer, ...]:
    """A row for each op. One that was not read by itself has the figures of the op that it was checked with."""
    results = {op: each for each in reversed(report.results if report else []) for op in each.group.ops}
    results |= {each.group.op: each for each in (report.wrong if report else [])}
    reached = {tensor.op: db for tensor, db in so_far.items()}
    ends = [node for node in trace.captured.graph.graph.nodes if node.op == "output" or queries.writes_to(node)]
    used = queries.reached(ends, lambda node: node.all_input_nodes)  # lowering drops the others
    return tuple(
        Layer(
            op=queries.op_name(op.target),
            module=queries.module_path(op),
            location=location(op, trace.captured.model),
            sqnr_db=result and result.sqnr_db,
            sqnr_so_far_db=so_far.get(result.group.tensor) if result else reached.get(op),
            checked=result.checked if result else report is not None and _only_moves(op),
            error=result.error if result and op is result.group.op else None,
        )
        for op in trace.ops
        if op in used
        for result in [results.get(op)]
    )


def _only_moves(op: Node) -> bool:
    """A write, or a view that is written to, shows in whatever reads the tensor next."""
    written = queries.writes_to(op)
    if written is None:
        return queries.is_view(op)
    return queries.is_view(written) or written.op == "get_attr" or not op.users
