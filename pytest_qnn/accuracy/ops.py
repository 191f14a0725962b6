"""Checking each op in place: its result on the target, against PyTorch's for the same inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from pytest_qnn.accuracy import floors, ties
from pytest_qnn.accuracy.difference import FP16_LARGEST, Difference, pool, sqnr_db
from pytest_qnn.accuracy.floors import FP16_SMALLEST, Rounding, op_rule
from pytest_qnn.accuracy.redo import Redo
from pytest_qnn.accuracy.taps import Group, plan
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import norms, queries
from pytest_qnn.graph.kinds import Kind, short_name
from pytest_qnn.graph.tensors import Tensors, describe

# A channel or a row may have this many times the noise that the whole result may have.
_IN_ONE_SLICE = 2
_SMALLEST_SLICE = 8
# In a quantized result, a faint slice is wrong if its RMS error is this many steps, and this many times the others'.
_FAINT_STEPS = 2
_STANDS_OUT = 4
_Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]  # each call's result, beside its reference


class Readings(NamedTuple):
    """What the target gave in some of the calls, when it was asked for each op's result."""

    calls: Sequence[int]
    results: Sequence[Mapping[Node, torch.Tensor]]
    outputs: Sequence[Tensors]
    apart: Collection[Node] = ()  # the ops that were read although that undoes a fusion
    in_pieces: bool = False


class OpResult(NamedTuple):
    group: Group
    sqnr_db: float | None  # None: its result is not float, or it was not checked
    error: str | None = None  # what is wrong with it
    checked: bool = True  # False: PyTorch cannot redo it from the target's inputs
    doubtful: bool = False  # it is a fused pair that is wrong, or that passes only on the lower floor of a fused curve


@dataclass(frozen=True)
class OpReport:
    calls: Sequence[int]
    results: Sequence[OpResult]
    outputs: Sequence[Tensors]  # of the program that was read, in those calls
    redo: Redo

    @property
    def wrong(self) -> list[OpResult]:
        return [result for result in self.results if result.error]


def check_ops(trace: Trace, readings: Readings) -> OpReport:
    groups = plan(trace, readings.apart)
    inputs = [trace.captured.calls[call] for call in readings.calls]
    extra = {group.tap.node for group in groups} - set(queries.outputs(trace.graph))

    def judged(unread: Collection[Node]) -> tuple[Redo, list[OpResult]]:
        some = plan(trace, readings.apart, unread) if unread else groups
        redo = Redo(trace, inputs, [{g.tap.node: each[g.tap.node] for g in some} for each in readings.results])
        return redo, [_judge(group, redo) for group in some]

    unread = {node for node in extra if _misshapen(trace, node, readings.results[0][node])}
    redo, results = judged(unread)
    # Reading a result can spoil it. Then the ops that use it are right only if they are given what PyTorch expects.
    suspects = [each.group.tap.node for each in results if each.error and each.group.tap.node in extra]
    suspects = [node for node in suspects if _users_disagree(node, results)]
    for some in dict.fromkeys([tuple(suspects), *((node,) for node in suspects[:4])]):
        if not unread.issuperset(some):
            trial = judged({*unread, *some})
            if not any(_users_disagree(node, trial[1]) for node in some):
                unread.update(some)
                redo, results = trial
    return OpReport(readings.calls, results, readings.outputs, redo)


def doubtful_pairs(report: OpReport) -> list[OpResult]:
    return [each for each in report.results if each.doubtful]


def with_pairs_told_apart(fused: OpReport, apart: OpReport) -> OpReport:
    """An op that is wrong by itself takes its pair's place. If neither is, the pair's own verdict stands."""

    def is_at_fault(member: OpResult, pair: OpResult) -> bool:
        # A curve that is far nearer by itself than fused did not make the pair's error.
        coarser_fused = member.group.op in Kind.CURVE and (member.sqnr_db or 0) > (pair.sqnr_db or 0) + 3
        return bool(member.error and (pair.error or not coarser_fused))

    def told_apart(pair: OpResult) -> list[OpResult]:
        members = [each for each in apart.results if each.group.op in pair.group.computing]
        return members if pair.doubtful and any(is_at_fault(each, pair) for each in members) else [pair]

    return dataclasses.replace(fused, results=[each for result in fused.results for each in told_apart(result)])


def accounts_for_outputs(trace: Trace, report: OpReport) -> bool:
    """False if an output is not what its ops made of it, as when a later write into it goes wrong."""
    final = trace.graph.graph.output_node()
    for got, values in zip(report.outputs, report.redo.plain, strict=True):
        for node, one, other in zip(queries.outputs(trace.graph), got, values[final], strict=True):
            rule = op_rule(_activation_bits([node]))
            if one.shape != other.shape or not rule.passes(Difference(one, other, queries.step_of(node))):
                return False
    return True


def _misshapen(trace: Trace, node: Node, reading: torch.Tensor) -> bool:
    """A dynamic size varies by call, so there only the rank can be held to."""
    expected = trace.values[node]
    return describe(reading) != describe(expected) if trace.captured.dims is None else reading.dim() != expected.dim()


def _users_disagree(node: Node, results: Sequence[OpResult]) -> bool:
    made = queries.producer(node)
    users = [r for r in results if any(queries.producer(x) is made for n in r.group.nodes for x in n.all_input_nodes)]
    return any(r.error or not r.checked for r in users if r.group.tap.node is not node)


def _judge(group: Group, redo: Redo) -> OpResult:
    node = group.tap.node
    expected = _pooled(redo.plain, node)
    if redo.raised & set(group.nodes):
        return OpResult(group, None, checked=False)
    if not expected.numel():
        return OpResult(group, None)
    if not expected.is_floating_point():
        count = int((_pooled(redo.readings, node) != expected).sum())
        if not count or _only_ties(node, redo):
            return OpResult(group, None)
        return OpResult(
            group, None, f"given the same inputs, {count} of its {len(expected)} values differ from PyTorch's"
        )

    rule = _rule(group)
    dropped = _dropped_steps(group, redo.constants)
    is_a_pair = len(group.computing) > 1
    complaints: list[OpResult] = []
    for pairs in _comparisons(group, redo):
        difference = Difference(pool(got for got, _ in pairs), pool(want for _, want in pairs), queries.step_of(node))
        if _is_quantized(node):  # at fp16, an offset does make the rounding coarser
            difference = difference.without_a_large_offset()
        eased = difference.sqnr_db >= floors.DROPPED_CAP.limit
        complaint = _complaint(Rounding(rule.steps + dropped, rule.db) if eased else rule, difference, pairs)
        if complaint and not complaints and _is_within_the_terms_rounding(group, difference, pairs, redo):
            complaint = None
        complaint = complaint or _wrong_faint_slice(group, rule.db, dropped, pairs, redo)
        if complaint is None:
            coarse = _has_a_coarse_curve(group) and not _is_quantized(node)
            doubtful = is_a_pair and coarse and bool(_complaint(op_rule(None), difference, pairs))
            return OpResult(group, difference.sqnr_db, doubtful=doubtful)
        complaints.append(
            OpResult(group, difference.sqnr_db, f"given the same inputs, {complaint}", doubtful=is_a_pair)
        )
    return complaints[0]


def _comparisons(group: Group, redo: Redo) -> Iterator[_Pairs]:
    """Each call's result beside what a right op may give. Each further reference costs a pass over the graph."""
    node = group.tap.node
    got = [each[node] for each in redo.readings]

    def beside(wanted: Sequence[torch.Tensor]) -> _Pairs:
        pairs = [(x.reshape(want.shape), want) for x, want in zip(got, wanted, strict=True)]
        return pairs if _is_quantized(node) else [_within_fp16(*pair, node, redo) for pair in pairs]

    plain = [each[node] for each in redo.plain]
    yield beside(plain)
    yield beside([each[node] for each in redo.fused])
    if norms.parts_before(node):
        yield beside([each[node] for each in redo.whole_norms])
    if _is_quantized(node):  # a target that keeps a value beyond the calibrated range is nearer to float, not wrong
        free = [each[node] for each in redo.unclipped]
        yield beside([a.where((x - a).abs() <= (x - b).abs(), b) for x, a, b in zip(got, plain, free, strict=True)])


def _within_fp16(got: torch.Tensor, want: torch.Tensor, node: Node, redo: Redo) -> tuple[torch.Tensor, torch.Tensor]:
    """HTP has no inf and no NaN. Beyond fp16's range it must saturate, and only then is an element set aside."""
    saturated = (want.abs() > FP16_LARGEST) & (got * want.sign() >= FP16_LARGEST)
    flushed = torch.maximum(want.abs(), got.abs()) < FP16_SMALLEST
    aside = saturated | flushed
    if not (want.isfinite() | aside).all() and redo.discards_what_is_not_finite(node):
        aside |= ~want.isfinite()
    return got.where(~aside, 0), want.where(~aside, 0)


def _pooled(values: Sequence[Mapping[Node, Any]], node: Node) -> torch.Tensor:
    return pool(each[node] for each in values)


def _complaint(rule: Rounding, difference: Difference, pairs: _Pairs) -> str | None:
    figure = f"its SQNR against PyTorch is {difference.sqnr_db:.1f} dB"
    if rule.passes(difference):
        where = next(filter(None, (_wrong_slice(*pair, rule, difference) for pair in pairs)), None)
        return where and f"{figure}, and {where} is off by far more than rounding"
    if difference.max_error == float("inf"):
        return "it differs from PyTorch in which of its values are infinite or NaN"
    if difference.sqnr_db < rule.db:
        return f"{figure}; a correct op reaches {rule.db:.0f} dB or more"
    return (
        f"{figure}, with an error of {difference.max_error:.3g} and a scale of {difference.gain:.2f}; it needs {rule!r}"
    )


def _wrong_slice(
    got: torch.Tensor, want: torch.Tensor, rule: Rounding, whole: Difference, noise: torch.Tensor | None = None
) -> str | None:
    """One wrong channel among many hardly shows in the SQNR. `noise` is an error that each element may have."""
    within_steps = (rule.steps + 0.005) * (whole.step or 0)
    if whole.max_error <= within_steps:
        return None
    error = (got - want).nan_to_num(0, 0, 0).square()
    power = want.nan_to_num(0, 0, 0).square()
    for dim, others in _slicings(want):
        allowed = power.mean(others).clamp(min=whole.rms**2) * _IN_ONE_SLICE**2 * 10 ** (-rule.db / 10)
        allowed = allowed if noise is None else allowed.maximum(noise.square().mean(others))
        wrong = (error.mean(others) > allowed) & (error.amax(others) > within_steps**2)
        if wrong.any():
            return f"index {int(wrong.nonzero()[0])} of dim {dim}"
    return None


def _wrong_faint_slice(group: Group, floor_db: float, dropped: int, pairs: _Pairs, redo: Redo) -> str | None:
    """Hold each channel or row to its own size, so that the large ones do not hide a faint one's error.

    The rounding of the values that it was computed from is no error. A curve comes from a table, whose error does not
    shrink with the result, so only ops without one are held to this.
    """
    if not all(op in Kind.SCALES_WITH_ITS_OPERANDS or op in Kind.CLAMP for op in group.computing):
        return None
    node = group.tap.node
    step = queries.step_of(node)
    least = (_FAINT_STEPS * len(group.computing) + dropped) * step if step else 2 * FP16_SMALLEST
    for position, (got, want) in enumerate(pairs):
        error = (got - want).nan_to_num(0, 0, 0).square()
        if not error.max() > least**2:
            continue
        power = want.nan_to_num(0, 0, 0).square()
        for dim, others in _slicings(want):
            allowed = (power.mean(others) * _IN_ONE_SLICE**2 * 10 ** (-floor_db / 10)).clamp(min=least**2)
            if step:
                allowed = allowed.clamp(min=_STANDS_OUT**2 * float(error.mean(others).median()))
            elif (error.mean(others) > allowed).any():
                allowed = allowed.maximum(_rounding_of_terms(node, position, redo).square().mean(0).mean(others))
            wrong = (error.mean(others) > allowed).nonzero()
            if len(wrong):
                index = int(wrong[0])
                db = sqnr_db(got.select(dim, index), want.select(dim, index))
                return f"index {index} of dim {dim} has an SQNR of {db:.1f} dB, which is far more error than rounding"
    return None


def _slicings(x: torch.Tensor) -> Iterator[tuple[int, list[int]]]:
    """Each dim whose slices are large enough to be judged, with the other dims."""
    for dim, size in enumerate(x.shape):
        if size > 1 and x.numel() >= size * _SMALLEST_SLICE:
            yield dim, [other for other in range(x.dim()) if other != dim]


def _rounding_of_terms(node: Node, position: int, redo: Redo) -> torch.Tensor:
    """A few draws of how far the fp16 rounding of an op's operands may move its result."""
    exact = redo.plain[position][node]
    draws = torch.stack([values[position][node] - exact for values in redo.shaken]).double()
    return draws.where(exact.abs() <= FP16_LARGEST, 0).nan_to_num(0, 0, 0)


def _rule(group: Group) -> Rounding:
    ops = [node for node in group.nodes if queries.is_op(node) and not queries.is_reshape(node)]
    weights = [cast(Node, node.args[1]) for node in ops if node in Kind.WEIGHTED]
    weights = [node for node in weights if queries.is_dequantize(node)]
    return op_rule(
        _activation_bits(group.nodes),
        min(map(queries.quantized_bits, weights), default=None),
        roundings=sum(map(_roundings, ops)),
        blockwise=any(map(queries.has_exact_block_scales, weights)),
        fused_curve=_has_a_coarse_curve(group),
        softmax_length=_length(group.op) if short_name(group.op.target) == "softmax" else None,
    )


def _has_a_coarse_curve(group: Group) -> bool:
    return group.op in Kind.COARSE_CURVE and any(op in Kind.PRODUCT for op in group.ops)


def _length(op: Node) -> int | None:
    """Along the op's dim. None if that size is dynamic."""
    (result,) = queries.values(op)
    size = result.shape[queries.arguments(op)["dim"]] if result.dim() else 1
    return size if isinstance(size, int) else None


def _dropped_steps(group: Group, constants: Mapping[Node, Any]) -> int:
    """At 16a8w, HTP drops the low bits of a sum. That is a few steps, unless an outlier has made the input's large."""
    weighted = [node for node in group.nodes if node in Kind.WEIGHTED]
    if len(weighted) != 1 or not (step := queries.step_of(group.tap.node)):
        return 0
    x, weight = (queries.before_reshapes(cast(Node, operand)) for operand in weighted[0].args[:2])
    if [queries.is_dequantize(node) and queries.quantized_bits(node) for node in (x, weight)] != [16, 8]:
        return 0
    unit = (queries.step_of(x) or 0) * float(constants[weight].abs().max()) / 127
    return round(floors.DROPPED.limit * unit / step)


def _roundings(op: Node) -> int:
    """HTP rounds each term of an 8-bit running sum to the result's step."""
    widths = [queries.quantized_bits(user) for user in op.users if queries.is_quantize(user)]
    if short_name(op.target) == "cumsum" and widths == [8]:
        return _length(op) or 1
    return int(not (op in Kind.CLAMP or op in Kind.TRANSPOSE))


def _activation_bits(nodes: Sequence[Node]) -> int | None:
    """The narrowest, or None if the result is float."""
    if not _is_quantized(nodes[-1]):
        return None
    sources = (*nodes, queries.before_reshapes(nodes[-1]))
    return min(queries.quantized_bits(node) for node in sources if queries.is_dequantize(node))


def _is_quantized(node: Node) -> bool:
    return queries.is_dequantize(queries.before_reshapes(node))


def _only_ties(node: Node, redo: Redo) -> bool:
    if not (decision := ties.decision_of(node)):
        return False
    for position, reading in enumerate(redo.readings):
        values = {operand: redo.seen(operand, position) for operand in decision.op.all_input_nodes}
        slack = {operand: ties.rounding_of(operand, values[operand]) for operand in decision.operands}
        if not ties.is_tie(decision, reading[node], values, slack):
            return False
    return True


def _is_within_the_terms_rounding(group: Group, error: Difference, pairs: _Pairs, redo: Redo) -> bool:
    """Where the terms of an fp16 sum cancel, their rounding is large beside the result."""
    node = group.tap.node
    is_a_sum = all(op in Kind.PRODUCT or op in Kind.CLAMP or op in Kind.SUM for op in group.computing)
    if _is_quantized(node) or not is_a_sum:
        return False
    noises = []
    for position, (got, want) in enumerate(pairs):
        draws = _rounding_of_terms(node, position, redo)
        noises.append(draws)
        if _wrong_slice(got, want, op_rule(None), error, draws.square().mean(0).sqrt()):
            return False
    noise = pool(noises)
    return error.rms_error <= float(noise.square().mean().sqrt()) and error.max_error <= float(noise.abs().max())
