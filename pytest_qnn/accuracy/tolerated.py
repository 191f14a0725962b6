"""What a right op may return. `TOLERATED` is the table of exceptions, which `docs/accuracy.md` shows.

Each op is computed on the CPU from the inputs that it had on the target, so that it answers only for its own error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Node

from pytest_qnn.accuracy.difference import FP16_LARGEST, Pairs
from pytest_qnn.accuracy.floors import BLOCKS_DB, FP16_ROUNDING, FP16_SMALLEST, added_db, op_rule
from pytest_qnn.accuracy.instrument import FusedGroup
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import Compute, GraphInterpreter, run_graph
from pytest_qnn.graph.kinds import Kind, short_name
from pytest_qnn.graph.storage import DiskBackedCalls, lazy_map
from pytest_qnn.graph.tensors import Tensors

DROPPED_BITS_DB = 35  # the extra steps of a row count only for an op that reaches this
_DROPPED_UNITS = 640
_TERMS_ROUNDINGS = 6
_LONGEST_SOFTMAX = 32
_MOST_FOR_ROUNDINGS_DB = 6
_JITTERED_DRAWS = 4


class OpReferences:
    """Each method runs only the nodes between a result and those that were read before it, and gives it by call."""

    def __init__(
        self, trace: Trace, calls: Sequence[Tensors], results: Sequence[Mapping[Node, Any]], read: Collection[Node]
    ) -> None:
        """`results` holds the target's results in each of the calls. Only those in `read` are used."""
        self.trace = trace
        self.calls = calls
        self.results = results
        self.read = read
        self._read_as = {twin: node for node in read for twin in queries.twins(node)}
        self._cuts = set(filter(trace.cutter.can_cut_at, read))
        self._interpreter = GraphInterpreter(trace.graph)

    def plain(self, node: Node, *, unread: Collection[Node] = ()) -> Sequence[Any]:
        """As the fake-quantized module computes it. It raises if an operand is garbage, such as a wild index."""
        return self._compute(node, lambda _, value: value, unread=unread)

    def as_used(self, node: Node) -> Sequence[Any]:
        """The value as the next op got it on the target."""
        if node in self._read_as:
            return lazy_map(lambda results: results[self._read_as[node]], self.results)
        return self.plain(node)

    def fused(self, node: Node) -> Sequence[Any]:
        """As a fused op computes it: with no rounding between its parts, and with fp16 inputs and weights."""
        unrounded: dict[Node, Any] = {}

        def change(each: Node, value: Any) -> Any:
            if queries.is_op(each):
                unrounded[each] = value
            elif each not in self._read_as and queries.is_dequantize(each) and queries.producer(each) in unrounded:
                return unrounded[queries.producer(each)].clone()
            return value.half().to(value.dtype) if _is_held_in_fp16(each, value) else value

        return self._compute(node, change)

    def whole_norm(self, node: Node) -> Sequence[Any]:
        """A spelled-out RMS norm from its input, as its fused op computes it, whatever its parts gave."""
        return self.plain(node, unread=queries.rms_norm_parts(node))

    def unclipped(self, node: Node) -> Sequence[Any]:
        """With each value that lies beyond its calibrated range kept as it is."""
        unrounded: dict[Node, Any] = {}

        def change(each: Node, value: Any) -> Any:
            if any(map(queries.is_quantize, each.users)):
                unrounded[each] = value
            step = queries.step_of(each) if queries.is_dequantize(each) else None
            exact = unrounded.get(queries.producer(each))
            return value.where((value - exact).abs() <= step, exact) if step and exact is not None else value

        return self._compute(node, change)

    def jittered(self, node: Node, roundings: float) -> list[Sequence[Any]]:
        """A few draws, each with the operands off by this many fp16 roundings. They show how large the terms are."""
        generator = torch.Generator().manual_seed(0)

        def jitter(value: torch.Tensor) -> torch.Tensor:
            if not value.is_floating_point():
                return value.clone()
            share = torch.where(value.abs() < FP16_SMALLEST, 1, roundings * FP16_ROUNDING)  # HTP flushes the smallest
            return value * (1 + share * torch.randn(value.shape, generator=generator)).to(value.dtype)

        def change(each: Node, value: Any) -> Any:
            return jitter(value) if _is_held_in_fp16(each, value) else value

        return [self._compute(node, change, alter=jitter) for _ in range(_JITTERED_DRAWS)]

    def discards_what_is_not_finite(self, read: Node) -> bool:
        """Whether no output depends on what the target has in place of an inf or a NaN, as after a `where`."""

        def as_on_the_target(position: int, values: Mapping[Node, Any]) -> Any:
            args, kwargs = torch.fx.map_arg((read.args, read.kwargs), values.__getitem__)
            value = read.target(*args, **kwargs)  # type: ignore[operator]
            return value.where(value.isfinite(), self.results[position][read])

        graph = self.trace.graph
        calls = zip(run_graph(graph, self.calls), run_graph(graph, self.calls, {read: as_on_the_target}), strict=True)
        pairs = (pair for call in calls for pair in zip(*call, strict=True))
        return all(one.double().allclose(other.double(), 0, 0, equal_nan=True) for one, other in pairs)

    def _compute(
        self,
        result: Node,
        change: Callable[[Node, Any], Any],
        *,
        alter: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
        unread: Collection[Node] = (),
    ) -> Sequence[Any]:
        """`change` is applied to each value that is computed, and `alter` to each that is the target's."""
        segment = self.trace.cutter.segment([result], self._cuts.difference(unread) if unread else self._cuts)

        def from_the_target(node: Node) -> Compute:
            return lambda position, _: alter(self.results[position][node])

        given = {twin: from_the_target(node) for node in segment.cut_at for twin in queries.twins(node)}
        found = DiskBackedCalls()

        def replace(position: int, node: Node, value: Any) -> Any:
            if node in given:
                return value
            value = change(node, value)
            if node is result:
                found.append([value.clone() if node in self._interpreter.overwritten else value])
            if node in self._read_as and node not in unread:  # a later write or state uses the target's own
                return alter(self.results[position][self._read_as[node]])
            return value

        self._interpreter.run(self.calls, replace, nodes=sorted({*segment.nodes, *given}), instead=given)
        return found.column(0)


def _is_held_in_fp16(node: Node, value: Any) -> bool:
    """An input or a weight that is not quantized. State is left alone: a write to a copy of it would be lost."""
    given = node.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor) and value.is_floating_point()
    quantized = any(queries.is_quantize(user) or queries.is_dequantize(user) for user in node.users)
    return given and not quantized and not any(queries.writes_to(user) is node for user in node.users)


class OpRun:
    """One group of ops, with what the target gave for it in the calls that were read."""

    def __init__(self, group: FusedGroup, references: OpReferences) -> None:
        self.group = group
        self.references = references
        self.node = group.tensor.node
        self.step = queries.step_of(self.node)
        self.got = lazy_map(lambda results: results[self.node], references.results)
        self.ops = [node for node in group.nodes if queries.is_op(node) and not queries.is_reshape(node)]
        self.bits = activation_bits(group.nodes)

    @functools.cached_property
    def plain(self) -> Sequence[torch.Tensor]:
        return self.references.plain(self.node)

    @functools.cached_property
    def weights(self) -> list[Node]:
        """The dequantize of each quantized weight."""
        weights = [cast(Node, node.args[1]) for node in self.ops if node in Kind.WEIGHTED]
        return list(filter(queries.is_dequantize, weights))

    @functools.cached_property
    def rounding_of_terms(self) -> Sequence[torch.Tensor]:
        """For each call, a few draws of how far the fp16 rounding of the operands may move the result."""

        def moved(exact: torch.Tensor, *draws: torch.Tensor) -> torch.Tensor:
            return (torch.stack(draws) - exact).where(exact.abs() <= FP16_LARGEST, 0).nan_to_num(0, 0, 0)

        return lazy_map(moved, self.plain, *self.references.jittered(self.node, _TERMS_ROUNDINGS))

    def beside(self, wanted: Sequence[torch.Tensor]) -> Pairs:
        """Each call's result beside a reference."""

        def pair(got: torch.Tensor, want: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            got = got.reshape(want.shape)
            return (got, want) if self.bits else self._within_fp16(got, want)

        return lazy_map(pair, self.got, wanted)

    def _within_fp16(self, got: torch.Tensor, want: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Both without the elements that rightly saturate or are flushed to zero. HTP has no inf and no NaN."""
        saturated = (want.abs() > FP16_LARGEST) & (got * want.sign() >= FP16_LARGEST)
        aside = saturated | (torch.maximum(want.abs(), got.abs()) < FP16_SMALLEST)
        if not (want.isfinite() | aside).all() and self._is_discarded_where_not_finite:
            aside |= ~want.isfinite()
        return got.where(~aside, 0), want.where(~aside, 0)

    @functools.cached_property
    def _is_discarded_where_not_finite(self) -> bool:
        return self.references.discards_what_is_not_finite(self.node)


@dataclass(frozen=True, kw_only=True)
class Tolerated:
    """One row. It sets one of the last four fields, which says how the op is then judged."""

    ops: str
    precisions: str
    may_return: str
    measured: str
    fault: str = ""  # the id of the catalogue's fault that begins where this row ends
    applies: Callable[[OpRun], bool]
    floor_db: Callable[[OpRun], float] | None = None
    extra_steps: Callable[[OpRun], int] | None = None
    reference: Callable[[OpRun], Sequence[torch.Tensor]] | None = None
    noise: Callable[[OpRun], Sequence[torch.Tensor]] | None = None


def activation_bits(nodes: Sequence[Node]) -> int | None:
    """The narrowest among the nodes, or None if the last one's result is float."""
    last = queries.before_reshapes(nodes[-1])
    if not queries.is_dequantize(last):
        return None
    return min(queries.quantized_bits(node) for node in (*nodes, last) if queries.is_dequantize(node))


def is_a_fused_coarse_curve(run: OpRun) -> bool:
    return not run.bits and run.group.op in Kind.COARSE_CURVE and any(op in Kind.PRODUCT for op in run.group.ops)


def _length(op: Node) -> int | None:
    """The size of the result along the op's dim, or None if that is dynamic."""
    (result,) = queries.values(op)
    size = result.shape[queries.arguments(op)["dim"]] if result.dim() else 1
    return size if isinstance(size, int) else None


def _is_a_short_softmax(run: OpRun) -> bool:
    is_a_softmax = short_name(run.group.op.target) == "softmax"
    return bool(run.bits) and is_a_softmax and 0 < (_length(run.group.op) or 0) <= _LONGEST_SOFTMAX


def _roundings(run: OpRun) -> int:
    """How often the group rounds. HTP rounds each term of an 8-bit running sum to the result's step."""
    count = 0
    for op in run.ops:
        widths = [queries.quantized_bits(user) for user in op.users if queries.is_quantize(user)]
        if short_name(op.target) == "cumsum" and widths == [8]:
            count += _length(op) or 1
        elif not (op in Kind.CLAMP or op in Kind.TRANSPOSE):
            count += 1
    return count


def _operands_of_the_product(run: OpRun) -> list[Node]:
    weighted = [node for node in run.ops if node in Kind.WEIGHTED]
    return [queries.before_reshapes(cast(Node, x)) for x in weighted[0].args[:2]] if len(weighted) == 1 else []


def _is_a_16_by_8_bit_product(run: OpRun) -> bool:
    widths = [queries.is_dequantize(node) and queries.quantized_bits(node) for node in _operands_of_the_product(run)]
    return bool(run.step) and widths == [16, 8]


def _dropped_steps(run: OpRun) -> int:
    """That is a few steps, unless an outlier has made the input's step large."""
    x, weight = _operands_of_the_product(run)
    unit = (queries.step_of(x) or 0) * float(run.references.trace.values[weight].abs().max()) / 127
    return round(_DROPPED_UNITS * unit / (run.step or 1))


def _clipped_or_not(run: OpRun) -> Sequence[torch.Tensor]:
    def nearer(got: torch.Tensor, clipped: torch.Tensor, free: torch.Tensor) -> torch.Tensor:
        return clipped.where((got - clipped).abs() <= (got - free).abs(), free)

    return lazy_map(nearer, run.got, run.plain, run.references.unclipped(run.node))


def _is_an_fp16_sum(run: OpRun) -> bool:
    return not run.bits and all(op in Kind.PRODUCT or op in Kind.CLAMP or op in Kind.SUM for op in run.group.computing)


TOLERATED = (
    Tolerated(
        ops=f"a softmax of up to {_LONGEST_SOFTMAX} values",
        precisions="quantized",
        may_return="31 dB at 8 bits, and 45 dB at 16",
        measured="34 to 53 dB, and 49 to 82 dB",
        fault="softmax-long-rows",
        applies=_is_a_short_softmax,
        floor_db=lambda run: 45 if run.bits == 16 else 31,
    ),
    Tolerated(
        ops="GELU, SiLU, sigmoid or tanh, fused into a product",
        precisions="fp16",
        may_return="37 dB",
        measured="37.5 to 49 dB",
        fault="tanh-after-linear",
        applies=is_a_fused_coarse_curve,
        floor_db=lambda _: 37,
    ),
    Tolerated(
        ops="a product",
        precisions="2-bit weights",
        may_return="35 dB",
        measured="49 dB, where the weights leave 9.5",
        applies=lambda run: 2 in map(queries.quantized_bits, run.weights),
        floor_db=lambda _: 35,
    ),
    Tolerated(
        ops="a product",
        precisions="block weights that you quantized yourself",
        may_return=f"{BLOCKS_DB} dB",
        measured="35 dB, since lowering rounds their scales",
        applies=lambda run: any(map(queries.has_exact_block_scales, run.weights)),
        floor_db=lambda _: BLOCKS_DB,
    ),
    Tolerated(
        ops="an op that rounds n times",
        precisions="any",
        may_return=f"10 log10(n) dB less, and at most {_MOST_FOR_ROUNDINGS_DB} dB less",
        measured="at 8 bits, attention has 34 dB and cumsum 30",
        applies=lambda run: _roundings(run) > 1,
        floor_db=lambda run: op_rule(run.bits).db - min(_MOST_FOR_ROUNDINGS_DB, added_db(_roundings(run))),
    ),
    Tolerated(
        ops="a product",
        precisions="16a8w",
        may_return=f"an error of {_DROPPED_UNITS} times input step times weight step, down to {DROPPED_BITS_DB} dB",
        measured="HTP drops up to 552 times that from the sum; 37 dB beside an outlier",
        applies=_is_a_16_by_8_bit_product,
        extra_steps=_dropped_steps,
    ),
    Tolerated(
        ops="ops that HTP fuses",
        precisions="any",
        may_return="the result with no rounding between them",
        measured="it is nearer to float",
        applies=lambda _: True,
        reference=lambda run: run.references.fused(run.node),
    ),
    Tolerated(
        ops="an RMS norm that is spelled out",
        precisions="any",
        may_return="the norm of its input, whatever its parts return",
        measured="lowering makes one op of it",
        fault="rms-norm-many-rows",
        applies=lambda run: bool(queries.rms_norm_parts(run.node)),
        reference=lambda run: run.references.whole_norm(run.node),
    ),
    Tolerated(
        ops="any",
        precisions="quantized",
        may_return="a value beyond the calibrated range, unclipped",
        measured="it is nearer to float",
        applies=lambda run: bool(run.bits),
        reference=_clipped_or_not,
    ),
    Tolerated(
        ops="a sum or a product whose terms cancel",
        precisions="fp16",
        may_return=f"the error of {_TERMS_ROUNDINGS} roundings of each term",
        measured="that is 50 dB below the terms",
        applies=_is_an_fp16_sum,
        noise=lambda run: run.rounding_of_terms,
    ),
)
