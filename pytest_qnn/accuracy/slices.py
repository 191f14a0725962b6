"""Does each channel or slice of a tensor survive quantization, and what is the SQNR of what varies in it?"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.accuracy.difference import MASK, SQNR_LIMIT_DB, Pairs
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import GraphInterpreter
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.storage import DiskBackedCalls, lazy_map
from pytest_qnn.graph.tensors import Tensors

# A slice is lost if its error is half its size, while the rest of its tensor is this much more exact.
LOST_DB = 6
STANDS_OUT_DB = 20
# A slice is dead if it is below this, or below this share of a tensor that is itself small.
DEAD = 1e-3
# A variation of this size matters whatever stands beside it: a score beside pixels, or on top of an offset.
_MATTERS = 0.02
# A constant below this share of the peak is lost even at 16 bits, and harms nothing: a class token of 1e-6.
_NEGLIGIBLE_CONSTANT = 1e-4
# Fewer values can all lie near zero by chance: of twelve healthy one-logit heads, one does on 3 inputs of 25.
_FEWEST_VALUES = 4
_MOSTLY_ZEROS = 0.25  # a slice with a smaller share of other values is dead
Calls = Sequence[torch.Tensor]  # one tensor, in each of several calls
# With fewer values, it is chance how much they vary.
_FEWEST_IN_A_CALL = 8
_FEWEST_IN_A_SLICE = 16
# Each channel's own offset can be signal in part, as a class's prior is.
_SLICE_MARGIN_DB = 3


@dataclass(frozen=True)
class Axis:
    """A way to cut a tensor into slices: along a dim, or by the labels of a concatenation's parts."""

    dim: int = 0
    labels: Calls = ()
    numbers: torch.Tensor | None = None  # the different labels, in order

    def sums(self, call: int, values: torch.Tensor) -> torch.Tensor:
        if self.numbers is None:
            others = [dim for dim in range(values.dim()) if dim != self.dim]
            return values.sum(others) if others else values
        return self._slices(call).flatten().bincount(values.flatten().double(), len(self.numbers))

    def spread_over(self, call: int, chosen: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """A mask of the elements of the chosen slices."""
        if self.numbers is None:
            return chosen.view(-1, *[1] * (like.dim() - 1 - self.dim)).expand(like.shape)
        return chosen[self._slices(call)]

    def _slices(self, call: int) -> torch.Tensor:
        assert self.numbers is not None
        return torch.searchsorted(self.numbers, self.labels[call].contiguous())


@dataclass(frozen=True)
class Lost:
    axis: Axis
    slices: torch.Tensor  # for each one, whether it is lost
    db: float  # their SQNR: of their variation, or else of their values
    in_variation: bool


class _Moments:
    """For each slice, over all calls: the count, the mean square, the variance, and the share that is not zero."""

    def __init__(self, sums: torch.Tensor) -> None:
        self.count = sums[0]
        self.power = sums[2] / self.count
        self.variance = (self.power - (sums[1] / self.count).square()).clamp(min=0)
        self.active = sums[3] / self.count


def _moments(axes: Sequence[Axis], calls: Calls) -> list[_Moments]:
    """Along each axis, in one pass over the calls."""
    totals = [torch.zeros(1, dtype=torch.float64) for _ in axes]
    for call, x in enumerate(calls):
        x = x.double()
        for at, axis in enumerate(axes):
            terms = (x.new_ones(()).expand(x.shape), x, x.square(), x != 0)
            totals[at] = totals[at] + torch.stack([axis.sums(call, each).double() for each in terms])
    return list(map(_Moments, totals))


def lost_slices(
    got: Calls,
    want: Calls,
    step: float | None,
    *,
    labels: Calls = (),
    part_db: float = LOST_DB,
    pre_activation: Callable[[], Calls] | None = None,
) -> Iterator[Lost]:
    """Yield the slices that are lost, along each axis in turn.

    `pre_activation` gives the tensor without its last activations, which tells faint slices from dead ones.
    """
    errors = lazy_map(lambda x, exact: (x - exact).nan_to_num(0, 0, 0), got, want)
    signals = lazy_map(lambda exact: exact.where(exact > MASK, 0).nan_to_num(0, 0, 0), want)
    peak = _peak(signals)
    if not (peak and _peak(errors)):
        return
    axes = list(_axes(want, labels))
    for axis, signal, error in zip(axes, _moments(axes, signals), _moments(axes, errors), strict=True):
        lost = _without_variation(axis, signal, error, step or 0, peak, pre_activation)
        if lost.any():
            yield Lost(axis, lost, float(_db(*_rest(~lost, signal.variance, error.variance))), in_variation=True)
        lost = _with_wrong_values(axis, signal, error, step or 0, peak, part_db)
        if lost.any():
            yield Lost(axis, lost, float(_db(*_rest(~lost, signal.power, error.power))), in_variation=False)


def _without_variation(
    axis: Axis, signal: _Moments, error: _Moments, step: float, peak: float, pre_activation: Callable[[], Calls] | None
) -> torch.Tensor:
    """The slices whose variation is under one step, or far smaller than the others' and not by saturation."""
    enough = signal.count >= _FEWEST_VALUES + 2 * math.log10(len(signal.count))
    alive = enough & (signal.variance >= (DEAD * min(1, peak)) ** 2) & (signal.active > _MOSTLY_ZEROS)
    flat = alive & (_db(signal.variance, error.variance) < LOST_DB)
    lost = flat & (signal.variance >= _MATTERS**2) & (signal.variance < step**2)
    if pre_activation and flat.any() and _db(*_rest(flat, signal.variance, error.variance)) >= LOST_DB + STANDS_OUT_DB:
        opened = pre_activation()
        would_be = _moments([axis], opened)[0].variance * (peak / (_peak(opened) or 1)) ** 2
        lost |= flat & (_db(would_be, error.variance) < LOST_DB + STANDS_OUT_DB / 2)
    return lost


def _with_wrong_values(
    axis: Axis, signal: _Moments, error: _Moments, step: float, peak: float, part_db: float
) -> torch.Tensor:
    """The parts of a concatenation that are under their floor, and the slices with far more error than the others."""
    db = _db(signal.power, error.power)
    wrong = db < (LOST_DB if axis.numbers is None else part_db)
    rest, noise = _rest(wrong, signal.power, error.power)
    lost = wrong & ~wrong.all() & (_db(rest, noise) >= db.clamp(min=0) + STANDS_OUT_DB)
    if axis.numbers is not None:
        matters = signal.power > (axis.numbers < 0) * (_NEGLIGIBLE_CONSTANT * peak) ** 2
        return lost & matters & (signal.count >= _FEWEST_VALUES) & (signal.active > _MOSTLY_ZEROS)
    noise = torch.where(signal.count < _FEWEST_VALUES, error.power.where(~wrong, 0).max(), noise)
    return lost & (_db(error.power, noise) >= STANDS_OUT_DB) & (error.power > max(DEAD * min(1, peak), 2 * step) ** 2)


def _axes(calls: Calls, labels: Calls) -> Iterator[Axis]:
    shapes = {x.shape for x in calls}
    for dim, size in enumerate(calls[0].shape):
        if size > 1 and all(shape[dim] == size for shape in shapes):
            yield Axis(dim)
    numbers = torch.cat([each.unique() for each in labels]).unique() if labels else ()
    if len(numbers) > 1:
        yield Axis(labels=labels, numbers=torch.as_tensor(numbers))


def _rest(chosen: torch.Tensor, signal: torch.Tensor, error: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The means over the slices that are not chosen."""
    return signal[~chosen].mean(), error[~chosen].mean()


def _db(signal: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    return 10 * (signal / noise).log10()


def _peak(calls: Calls) -> float:
    return max(float(x.abs().max()) for x in calls)


def label_parts(graph: GraphModule, calls: Sequence[Tensors]) -> Sequence[Tensors]:
    """Label each element of each call's outputs with the operand of a concatenation that it comes from.

    A constant's label is negative. The result is empty if no output is a concatenation.
    """
    joined = _joined(graph)
    outputs = queries.outputs(graph)
    if joined.isdisjoint(outputs):
        return []
    varying = queries.input_dependent(graph)
    labels: dict[Node, Any] = {}
    found = DiskBackedCalls()

    def label(_: int, node: Node, value: Any) -> Any:
        if node.op == "output":
            found.append(tuple(labels[output] for output in outputs))
            labels.clear()
        elif not isinstance(value, torch.Tensor):  # a dynamic size
            labels[node] = value
        elif node not in joined:
            number = (len(labels) + 1) * (1 if node in varying else -1)
            labels[node] = torch.tensor(number, dtype=torch.int32).expand(value.shape)
        elif _keeps_places(node):
            labels[node] = next(labels[x] for x in node.all_input_nodes if x in joined).expand(value.shape)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), labels.__getitem__)
            labels[node] = node.target(*args, **kwargs).contiguous()  # type: ignore[operator]
        return value

    GraphInterpreter(graph).run(calls, label)
    return found


def _joined(graph: GraphModule) -> set[Node]:
    """The joins, and the ops after them that only move or change each element."""
    joined: set[Node] = set()
    for node in graph.graph.nodes:
        moves = node in Kind.RESHAPE or node in Kind.TRANSPOSE or node in Kind.PICK
        sources = node.all_input_nodes[:1] if moves or node in Kind.CAST else node.all_input_nodes
        if node in Kind.JOIN or ((moves or _keeps_places(node)) and not joined.isdisjoint(sources)):
            joined.add(node)
    return joined


def _keeps_places(node: Node) -> bool:
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return pointwise or node in Kind.CAST or queries.is_quantize(node) or queries.is_dequantize(node)


class Variation(NamedTuple):
    db: float = SQNR_LIMIT_DB
    margin_db: float = 0

    def needed(self, floor_db: float) -> float:
        return max(0, floor_db - self.margin_db)

    def reaches(self, floor_db: float) -> bool:
        return self.db >= self.needed(floor_db)


def variation_of(calls: Pairs) -> Variation:
    """The worst SQNR around the mean of each call, or of each slice along one dim."""
    if calls[0][1].numel() < _FEWEST_IN_A_CALL:
        results, references = ([x.flatten() for x in side] for side in zip(*calls, strict=True))
        calls = [(torch.cat(results), torch.cat(references))]
    sums: dict[int | None, torch.Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    peak = 0.0
    for got, want in calls:
        ordinary = want.isfinite() & (want > MASK)
        error = (got - want).nan_to_num(0, 0, 0).where(ordinary, 0).float()
        want = want.where(ordinary, 0).float()
        peak = max(peak, float(want.abs().max()))
        for dim, others in _ways_to_centre(want):
            variances = [float(x.var(others, correction=0).mean()) for x in (want, error)]
            sums[dim] += want.numel() * torch.tensor([*variances, 1], dtype=torch.float64)
    found = [Variation()]
    for dim, (signal, noise, count) in ((dim, each.tolist()) for dim, each in sums.items()):
        if noise and signal / count > (DEAD * min(1, peak)) ** 2:
            found.append(Variation(10 * math.log10(signal / noise), 0 if dim is None else _SLICE_MARGIN_DB))
    return min(found, key=lambda each: each.db + each.margin_db)


def _ways_to_centre(x: torch.Tensor) -> Iterator[tuple[int | None, list[int]]]:
    if x.numel() >= _FEWEST_IN_A_CALL:
        yield None, list(range(x.dim()))
    for dim, size in enumerate(x.shape):
        if size > 1 and x.numel() >= size * _FEWEST_IN_A_SLICE:
            yield dim, [other for other in range(x.dim()) if other != dim]
