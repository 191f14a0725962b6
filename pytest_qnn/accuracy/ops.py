"""Checking each op: its result on the target, against PyTorch's for the same inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pytest_qnn.accuracy import near_ties
from pytest_qnn.accuracy.difference import Difference, Pairs, sqnr_db
from pytest_qnn.accuracy.floors import FP16_SMALLEST, Rounding, op_rule
from pytest_qnn.accuracy.instrument import FusedGroup, plan
from pytest_qnn.accuracy.tolerated import (
    DROPPED_BITS_DB,
    TOLERATED,
    OpReferences,
    OpRun,
    activation_bits,
    is_a_fused_coarse_curve,
)
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import evaluate
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.storage import LazyMapping, picked
from pytest_qnn.graph.tensors import Tensors, describe

# A channel or a row may have this many times the noise that the whole result may have.
_IN_ONE_SLICE = 2
_SMALLEST_SLICE = 8
# In a quantized result, a faint slice is wrong if its RMS error is this many steps, and this many times the others'.
_FAINT_STEPS = 2
_STANDS_OUT = 4
_SUSPECTS_TRIED_ALONE = 4
_OPS_COSTED = 8  # each takes a run of the fake-quantized module


@dataclass(frozen=True, repr=False)
class Intermediates:
    """What the target gave in some of the calls, when it was asked for each op's result."""

    calls: Sequence[int]
    results: Sequence[Mapping[Node, torch.Tensor]]
    outputs: Sequence[Tensors]  # as the segments computed them
    unfused: Collection[Node] = ()  # the ops that were read although that undoes a fusion


class OpResult(NamedTuple):
    group: FusedGroup
    sqnr_db: float | None  # None: its result is not float, or it was not checked
    error: str | None = None  # what is wrong with it
    checked: bool = True  # False: PyTorch cannot redo it from the target's inputs
    doubtful: bool = False  # it is a fused pair that is wrong, or that passes only on the lower floor of a fused curve


@dataclass(frozen=True, repr=False)
class OpReport:
    calls: Sequence[int]
    results: Sequence[OpResult]
    outputs: Sequence[Tensors]  # of the segments, in those calls
    references: OpReferences

    @property
    def wrong(self) -> list[OpResult]:
        return [result for result in self.results if result.error]

    @property
    def doubtful_ops(self) -> list[Node]:
        """The ops of each fused pair that should be read unfused."""
        return [op for result in self.results if result.doubtful for op in result.group.computing]

    def read_in(self, call: int) -> Mapping[Node, torch.Tensor]:
        """The target's results in one of the test's calls, without those that reading has spoiled."""
        if call not in self.calls:
            return {}
        return LazyMapping(self.references.results[self.calls.index(call)].__getitem__, self.references.read)


def check_ops(trace: Trace, intermediates: Intermediates) -> OpReport:
    """Judge each group of ops that was read; of unfused ones, only those that were read for that."""
    inputs = picked(trace.captured.calls, intermediates.calls)
    extra = {group.tensor.node for group in plan(trace, intermediates.unfused)} - set(queries.outputs(trace.graph))
    known: dict[tuple[Node, ...], OpResult] = {}

    def judged(unread: Collection[Node]) -> OpReport:
        groups = plan(trace, intermediates.unfused, unread)
        references = OpReferences(trace, inputs, intermediates.results, [group.tensor.node for group in groups])
        groups = [group for group in groups if group.op in intermediates.unfused or not intermediates.unfused]
        for group in groups:
            if group.nodes not in known:
                known[group.nodes] = _judge(OpRun(group, references))
        return OpReport(
            intermediates.calls, [known[group.nodes] for group in groups], intermediates.outputs, references
        )

    unread = {node for node in extra if _is_misshapen(trace, node, intermediates.results[0][node])}
    report = judged(unread)
    # Reading a result can spoil it. Then the ops that use it are right only if they are given what PyTorch expects.
    suspects = [each.group.tensor.node for each in report.wrong if each.group.tensor.node in extra]
    suspects = [node for node in suspects if _users_disagree(node, report.results)]
    for some in dict.fromkeys([tuple(suspects), *((node,) for node in suspects[:_SUSPECTS_TRIED_ALONE])]):
        if not unread.issuperset(some):
            trial = judged({*unread, *some})
            if not any(_users_disagree(node, trial.results) for node in some):
                unread.update(some)
                report = trial
    return report


def with_pairs_told_apart(fused: OpReport, unfused: OpReport) -> OpReport:
    """An op that is wrong by itself takes its pair's place. If neither is, the pair's own verdict stands."""

    def is_at_fault(member: OpResult, pair: OpResult) -> bool:
        # A curve that is far nearer by itself than fused did not make the pair's error.
        coarser_fused = member.group.op in Kind.CURVE and (member.sqnr_db or 0) > (pair.sqnr_db or 0) + 3
        return bool(member.error and (pair.error or not coarser_fused))

    def told_apart(pair: OpResult) -> list[OpResult]:
        members = [each for each in unfused.results if each.group.op in pair.group.computing]
        return members if pair.doubtful and any(is_at_fault(each, pair) for each in members) else [pair]

    return dataclasses.replace(fused, results=[each for result in fused.results for each in told_apart(result)])


def accounts_for_outputs(trace: Trace, report: OpReport) -> bool:
    """False if an output is not what its ops made of it, as when a later write into it goes wrong."""
    try:
        computed = report.references.plain(trace.graph.graph.output_node())
    except (RuntimeError, IndexError):
        return False
    for got, want in zip(report.outputs, computed, strict=True):
        for node, one, other in zip(queries.outputs(trace.graph), got, want, strict=True):
            rule = op_rule(activation_bits([node]))
            if one.shape != other.shape or not rule.passes(Difference(one, other, queries.step_of(node))):
                return False
    return True


def costs_at_the_outputs(report: OpReport, wrong: Sequence[OpResult]) -> dict[FusedGroup, float]:
    """For each wrong op, the outputs' SQNR if its own error were the only one.

    Of many wrong ops, only the worst of each kind is measured.
    """
    by_error = sorted(wrong, key=lambda each: each.sqnr_db or 0)
    worst_of_kind = {each.group.op.target: each.group for each in reversed(by_error)}
    measured = [each.group for each in wrong] if len(wrong) <= _OPS_COSTED else worst_of_kind.values()
    costs = {group: _cost_of(group.tensor.node, report) for group in measured}
    return {each.group: costs.get(each.group, costs[worst_of_kind[each.group.op.target]]) for each in wrong}


def _cost_of(result: Node, report: OpReport) -> float:
    trace = report.references.trace
    position = report.calls.index(trace.call)
    got = report.references.results[position][result]
    error = got - report.references.plain(result)[position] if got.is_floating_point() else None
    twins = queries.twins(result)
    final = trace.graph.graph.output_node()

    def with_the_error(call: int, node: Node, value: Any) -> Any:
        if node not in twins or call + 1 < len(trace.calls):
            return value
        return got.clone() if error is None else value + error.nan_to_num(0)

    try:
        outputs = evaluate(trace.graph, trace.calls, with_the_error, {final})[-1][final]
    except (RuntimeError, IndexError):  # wild indices
        return -math.inf
    return min(map(sqnr_db, outputs, trace.values[final]))


def _is_misshapen(trace: Trace, node: Node, reading: torch.Tensor) -> bool:
    """A dynamic size varies by call, so there only the rank can be held to."""
    expected = trace.values.like(node)
    return describe(reading) != describe(expected) if trace.captured.dims is None else reading.dim() != expected.dim()


def _users_disagree(node: Node, results: Sequence[OpResult]) -> bool:
    """Whether an op that takes this result is wrong too, or could not be checked."""
    made = queries.producer(node)
    for result in results:
        if (result.error or not result.checked) and result.group.tensor.node is not node:
            operands = (operand for each in result.group.nodes for operand in each.all_input_nodes)
            if made in map(queries.producer, operands):
                return True
    return False


def _judge(run: OpRun) -> OpResult:
    try:
        first = run.plain[0]
    except (RuntimeError, IndexError):
        return OpResult(run.group, None, checked=False)
    if not first.numel():
        return OpResult(run.group, None)
    return _judge_floats(run) if first.is_floating_point() else _judge_integers(run)


def _judge_integers(run: OpRun) -> OpResult:
    pairs = zip(run.got, run.plain, strict=True)
    count = sum(int((got.flatten() != want.flatten()).sum()) for got, want in pairs)
    if not count or _has_only_ties(run):
        return OpResult(run.group, None)
    total = sum(want.numel() for want in run.plain)
    return OpResult(run.group, None, f"given the same inputs, {count} of its {total} values differ from PyTorch's")


def _judge_floats(run: OpRun) -> OpResult:
    """The op passes if it is near enough to any reference. Each further one is computed only if it is needed."""
    rows = [row for row in TOLERATED if row.applies(run)]
    usual = op_rule(run.bits)
    floor_db = min([usual.db, *(row.floor_db(run) for row in rows if row.floor_db)])
    extra_steps = sum(row.extra_steps(run) for row in rows if row.extra_steps)
    is_a_pair = len(run.group.computing) > 1
    failure = None
    for reference in [lambda run: run.plain, *(row.reference for row in rows if row.reference)]:
        pairs = run.beside(reference(run))
        difference = Difference.pooled(pairs, run.step)
        if run.bits:  # at fp16, an offset does make the rounding coarser
            difference = difference.without_a_large_offset()
        rule = Rounding(usual.steps + extra_steps * (difference.sqnr_db >= DROPPED_BITS_DB), floor_db)
        complaint = _complaint(rule, difference, pairs)
        if (
            complaint
            and not failure
            and any(_is_within(row.noise(run), difference, pairs) for row in rows if row.noise)
        ):
            complaint = None
        complaint = complaint or _wrong_faint_slice(run, floor_db, extra_steps, pairs)
        if complaint is None:
            doubtful = is_a_pair and is_a_fused_coarse_curve(run) and bool(_complaint(usual, difference, pairs))
            return OpResult(run.group, difference.sqnr_db, doubtful=doubtful)
        error = f"given the same inputs, {complaint}"
        failure = failure or OpResult(run.group, difference.sqnr_db, error, doubtful=is_a_pair)
    assert failure
    return failure


def _complaint(rule: Rounding, difference: Difference, pairs: Pairs) -> str | None:
    figure = f"its SQNR against PyTorch is {difference.sqnr_db:.1f} dB"
    if rule.passes(difference):
        where = next(filter(None, (_wrong_slice(*pair, rule, difference) for pair in pairs)), None)
        return where and f"{figure}, and {where} is off by far more than rounding"
    if difference.max_error == math.inf:
        return "it differs from PyTorch in which of its values are infinite or NaN"
    if difference.sqnr_db < rule.db:
        return f"{figure}; a correct op reaches {rule.db:.0f} dB or more"
    return (
        f"{figure}, with an error of {difference.max_error:.3g} and a scale of {difference.gain:.2f}; it needs {rule!r}"
    )


def _wrong_slice(
    got: torch.Tensor, want: torch.Tensor, rule: Rounding, whole: Difference, noise: torch.Tensor | None = None
) -> str | None:
    """Find a wrong channel or row, which among many hardly shows in the SQNR. Each element may be off by `noise`."""
    within_steps = (rule.steps + 0.005) * (whole.step or 0)
    if whole.max_error <= within_steps:
        return None
    error, power = _squares(got, want)
    for dim, others in _slicings(want):
        allowed = power.mean(others).clamp(min=whole.rms**2) * _IN_ONE_SLICE**2 * 10 ** (-rule.db / 10)
        allowed = allowed if noise is None else allowed.maximum(noise.square().mean(others))
        wrong = (error.mean(others) > allowed) & (error.amax(others) > within_steps**2)
        if wrong.any():
            return f"index {int(wrong.nonzero()[0])} of dim {dim}"
    return None


def _wrong_faint_slice(run: OpRun, floor_db: float, extra_steps: int, pairs: Pairs) -> str | None:
    """Hold each channel or row to its own size, so that the large ones do not hide a faint one's error.

    The rounding of the values that it was computed from is no error. A curve comes from a table, whose error does not
    shrink with the result, so only ops without one are held to this.
    """
    ops = run.group.computing
    if not all(op in Kind.SCALES_WITH_ITS_OPERANDS or op in Kind.CLAMP for op in ops):
        return None
    least = (_FAINT_STEPS * len(ops) + extra_steps) * run.step if run.step else 2 * FP16_SMALLEST
    for position, (got, want) in enumerate(pairs):
        error, power = _squares(got, want)
        for dim, others in _slicings(want) if error.max() > least**2 else ():
            errors = error.mean(others)
            allowed = (power.mean(others) * _IN_ONE_SLICE**2 * 10 ** (-floor_db / 10)).clamp(min=least**2)
            if run.step:
                allowed = allowed.clamp(min=_STANDS_OUT**2 * float(errors.median()))
            elif (errors > allowed).any():
                allowed = allowed.maximum(run.rounding_of_terms[position].square().mean(0).mean(others))
            for index in (errors > allowed).nonzero().flatten().tolist():
                db = sqnr_db(got.select(dim, index), want.select(dim, index))
                return f"index {index} of dim {dim} has an SQNR of {db:.1f} dB, which is far more error than rounding"
    return None


def _squares(got: torch.Tensor, want: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each element's error, and of its reference."""
    return (got - want).nan_to_num_(0, 0, 0).square_(), want.nan_to_num(0, 0, 0).square_()


def _slicings(x: torch.Tensor) -> Iterator[tuple[int, list[int]]]:
    """Each dim whose slices are large enough to be judged, with the other dims."""
    for dim, size in enumerate(x.shape):
        if size > 1 and x.numel() >= size * _SMALLEST_SLICE:
            yield dim, [other for other in range(x.dim()) if other != dim]


def _is_within(noise: Sequence[torch.Tensor], error: Difference, pairs: Pairs) -> bool:
    """Whether the error is no larger than these draws of noise: in all, at its worst, and in each slice."""
    power = largest = 0.0
    for draws, (got, want) in zip(noise, pairs, strict=True):
        each = draws.double().square().mean(0)
        if _wrong_slice(got, want, op_rule(None), error, each.sqrt()):
            return False
        power += float(each.sum())
        largest = max(largest, float(draws.abs().max()))
    return error.rms_error <= math.sqrt(power / error.size) and error.max_error <= largest


def _has_only_ties(run: OpRun) -> bool:
    decision = near_ties.decision_of(run.node)
    if decision is None:
        return False
    operands = {operand: run.references.as_used(operand) for operand in decision.op.all_input_nodes}
    for position, got in enumerate(run.got):
        values = {operand: each[position] for operand, each in operands.items()}
        slack = {operand: near_ties.rounding_of(operand, values[operand]) for operand in decision.operands}
        if not near_ties.is_tie(decision, got, values, slack):
            return False
    return True
