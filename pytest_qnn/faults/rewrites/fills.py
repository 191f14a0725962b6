"""The rewrite of `mask-fill`: a mask's huge fill values become mild ones, which hide the same scores.

A value on its way to a softmax is a score plus the fills that masks have put on it, which are its level. A softmax
weighs only the values of each row's highest level. So other fills give the same result if they keep the levels apart,
and in their order. The levels are worked out from the graph, and only the range of the scores is measured.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pytest_qnn.faults.entries.attention import ATTENTION, products, softmaxes_after, weighed
from pytest_qnn.faults.entry import MASK_FROM
from pytest_qnn.faults.rewrites import Unsupported, rewrites_the_graph
from pytest_qnn.faults.rewrites.attention import fill_for
from pytest_qnn.faults.site import Range, Scene, Site
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured, recapture
from pytest_qnn.graph.copies import copy_graph, stored
from pytest_qnn.graph.kinds import Kind

_ONE_FILL = 100  # values of a constant that are nearer than this are one fill, with a bias on top
_ABSORBS_FROM = -(2**25)  # beside such a fill, float32 has steps of 4 or more
_NO_SCORES = Range(0, 0)


class _Level(NamedTuple):
    fills: tuple[float, ...] = ()
    has_a_score: bool = True

    @property
    def offset(self) -> float:
        return float(torch.tensor(self.fills, dtype=torch.float32).sum())


class _Masked(NamedTuple):
    """What a tensor can hold."""

    levels: frozenset[_Level]
    scores: Range
    varies: bool = False  # whether the inputs or the state decide which values are masked

    @property
    def has_fills(self) -> bool:
        return any(level.fills for level in self.levels)

    def either(self, other: _Masked) -> _Masked:
        scores = Range(min(self.scores.low, other.scores.low), max(self.scores.high, other.scores.high))
        return _Masked(self.levels | other.levels, scores, self.varies or other.varies)

    def plus(self, other: _Masked) -> _Masked:
        pairs = itertools.product(self.levels, other.levels)
        levels = {_Level(tuple(sorted(a.fills + b.fills)), a.has_a_score or b.has_a_score) for a, b in pairs}
        scores = Range(self.scores.low + other.scores.low, self.scores.high + other.scores.high)
        return _Masked(frozenset(levels), scores, self.varies or other.varies)


def _unmasked(scores: Range, factor: float = 1) -> _Masked:
    return _Masked(frozenset([_Level()]), Range(*sorted(end * factor for end in scores)))


def _fills_in(values: Tensor) -> Tensor:
    """For each value, the fill that it holds, or 0."""
    fills = torch.zeros_like(values)
    previous = math.inf
    for value in values[values < MASK_FROM].unique().flip(0).tolist():
        if previous - value > _ONE_FILL:
            fills[values <= value] = value
        previous = value
    return fills


class _Tracer:
    """Follows the scores of softmaxes back to the fills in them."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        # By op and constant operand: what the operand is multiplied by on its way to the softmax.
        self.sources: dict[tuple[Node, Any], float] = {}
        self.carriers: set[Node] = set()  # the results that can hold a fill
        self.ends: set[Node] = set()  # the softmaxes, and the ops that are dropped before them
        self._known: dict[tuple[Node, float], _Masked | None] = {}

    def constant(self, operand: Any) -> Tensor | None:
        if isinstance(operand, Node):
            return self.scene.value_of(operand).double() if operand in self.scene.constants else None
        return torch.tensor(operand, dtype=torch.float64)

    def follow(self, user: Site, operand: Any, factor: float = 1) -> _Masked:
        """What `factor` times an operand can hold."""
        if (values := self.constant(operand)) is not None:
            return self._of_a_constant(user, operand, values * factor, factor)
        if (operand, factor) not in self._known:
            self._known[operand, factor] = self._of_an_op(Site(self.scene, operand), factor)
        masked = self._known[operand, factor]
        if masked and masked.has_fills:
            self.carriers.add(operand)
            return masked
        return _unmasked(user.range_of(operand), factor)

    def _of_a_constant(self, user: Site, operand: Any, values: Tensor, factor: float) -> _Masked:
        fills = _fills_in(values)
        if fills.any() and self.sources.setdefault((user.node, operand), factor) != factor:
            raise Unsupported("one mask reaches its softmaxes at different scales")
        scores = (values - fills).nan_to_num(0)
        levels = {
            _Level((fill,) if fill else (), bool(scores[fills == fill].any())) for fill in fills.unique().tolist()
        }
        return _Masked(frozenset(levels), _NO_SCORES.including(scores))

    def _of_an_op(self, site: Site, factor: float) -> _Masked | None:
        """None for an op that hands no fill on."""
        node = site.node
        moves = queries.is_reshape(node) or node in Kind.TRANSPOSE or node in Kind.PICK
        if moves or site.name in ("expand", "repeat") or (node in Kind.CAST and site.kinds[1] == "float"):
            return self.follow(site, node.args[0], factor)
        match site.name:
            case "add" | "sub":
                scale = site["alpha"] * (1 if site.name == "add" else -1)
                return self.follow(site, site["input"], factor).plus(self.follow(site, site["other"], factor * scale))
            case "where" | "masked_fill":
                mask, other = ("condition", "other") if site.name == "where" else ("mask", "value")
                masked = self.follow(site, site["input"], factor).either(self.follow(site, site[other], factor))
                return masked._replace(varies=masked.varies or site.varies(mask))
            case "cat":
                masked, *others = (self.follow(site, each, factor) for each in site["tensors"])
                for each in others:
                    masked = masked.either(each)
                return masked
            case "mul":
                return self._of_a_product(site, "input", "other", factor) or self._of_a_product(
                    site, "other", "input", factor
                )
            case "div" if not site["rounding_mode"]:
                divisor = self.constant(site["other"])
                if divisor is not None and divisor.numel() == 1 and divisor:
                    return self.follow(site, site["input"], factor / float(divisor))
            case "max" | "maximum" | "clamp" | "clamp_min" if factor > 0 and site["max"] is None:
                return self._of_a_floor(site, site["min"] if site["other"] is None else site["other"], factor)
        return None

    def _of_a_product(self, site: Site, name: str, other: str, factor: float) -> _Masked | None:
        """Of a mask and a fill, or of masked scores and a number."""
        values = self.constant(site[other])
        if values is None or not site.varies(name):
            return None
        for sign in (1, -1):
            if (values * factor * sign).min() < MASK_FROM and site.bounds(name).is_zero_or(sign):
                masked = self.follow(site, site[other], factor * sign).either(_unmasked(_NO_SCORES))
                return masked._replace(varies=True)
        return self.follow(site, site[name], factor * float(values)) if values.numel() == 1 and values else None

    def _of_a_floor(self, site: Site, floor: Any, factor: float) -> _Masked | None:
        """Of `torch.max(scores, fill)`, which brings a sum of fills back from -inf."""
        values = None if floor is None else self.constant(floor)
        if values is None or values.numel() != 1:
            return None
        fill = float(values) * factor
        masked = self.follow(site, site["input"], factor)
        if fill >= MASK_FROM or not masked.has_fills or any(min(x.fills, default=fill) > fill for x in masked.levels):
            return None
        self.follow(site, floor, factor)
        return masked._replace(levels=frozenset(_Level((fill,)) if x.fills else x for x in masked.levels))


@rewrites_the_graph("mask-fill")
def with_a_mild_fill(scene: Scene, sites: list[Site]) -> Captured:
    tracer = _Tracer(scene)
    softmaxes = dict.fromkeys(softmax for site in sites for softmax in softmaxes_after(site))
    traced = {softmax: _traced(tracer, softmax) for softmax in softmaxes}
    step = min(fill_for(masked.scores) for masked in traced.values())
    fills = {fill for masked in traced.values() for level in masked.levels for fill in level.fills}
    mild = {fill: step * rank for rank, fill in enumerate(sorted(fills, reverse=True), 1)}
    if all(fill > 2 * mild[fill] for fill in fills):
        if fills and all(masked.scores.low >= MASK_FROM for masked in traced.values()):
            return scene.captured
        raise Unsupported("the fill comes from an input or from state, or multiplies what can be other than 0 and 1")
    _refuse_other_uses(tracer)

    graph = copy_graph(scene.captured.graph)
    nodes = {node.name: node for node in graph.graph.nodes}
    for (user, operand), factor in tracer.sources.items():
        node = nodes[user.name]
        values = torch.as_tensor(tracer.constant(operand)) * factor
        its_fills = _fills_in(values)
        values = (values - its_fills).nan_to_num(0) + its_fills.apply_(lambda fill: mild.get(fill, 0))
        if isinstance(operand, Node):
            changed = stored(graph, (values / factor).to(scene.value_of(operand).dtype), before=node)
            node.replace_input_with(nodes[operand.name], changed)
        else:
            number = type(operand)(values / factor)
            node.args = tuple(number if not isinstance(x, Node) and x == operand else x for x in node.args)
    for softmax, masked in traced.items():
        node = nodes[softmax.node.name]
        if shift := _shift_by_the_maximum(softmax):
            node.update_arg(0, nodes[shift["input"].name])
        if replacement := _for_blind_rows(softmax, masked, mild, step):
            queries.replace(node, replacement, "mask-fill")
    return recapture(scene.captured, graph)


def _traced(tracer: _Tracer, softmax: Site) -> _Masked:
    tracer.ends.add(softmax.node)
    if softmax.name == ATTENTION:
        masked = tracer.follow(softmax, softmax["attn_mask"]).plus(_unmasked(softmax.measured(products)))
    elif shift := _shift_by_the_maximum(softmax):
        masked = tracer.follow(shift, shift["input"])
        peak = shift["other"]
        tracer.ends |= {shift.node, peak.args[0] if peak.target is operator.getitem else peak}
    else:
        masked = tracer.follow(softmax, softmax["input"])
    if not all(map(math.isfinite, masked.scores)):
        raise Unsupported("its scores have no calibrated range, so no finite fill is sure to hide them")
    return masked


def _shift_by_the_maximum(softmax: Site) -> Site | None:
    """The subtraction in `(x - x.amax(dim, keepdim=True)).softmax(dim)`, which changes no probability."""
    shift = softmax.before[0]
    if softmax.name == ATTENTION or shift.name != "sub" or len(shift.before) != 2 or len(shift.after) != 1:
        return None
    peak = shift.before[1]
    if len(peak.after) != 1:
        return None
    if peak.node.target is operator.getitem and not peak.before[0].uses_result(1):
        peak = peak.before[0]
    if peak.name not in ("amax", "max") or peak["input"] is not shift["input"] or not peak["keepdim"]:
        return None
    dims = [peak["dim"]] if peak.name == "max" else peak["dim"]
    rank = len(softmax.shape())
    return shift if [dim % rank for dim in dims] == [softmax["dim"] % rank] and shift["alpha"] == 1 else None


def _refuse_other_uses(tracer: _Tracer) -> None:
    for node in tracer.carriers:
        for user in Site(tracer.scene, node).after:
            is_weighed = user.node in tracer.ends and node not in (user["query"], user["key"], user["value"])
            if not (is_weighed or user.node in tracer.carriers or user.node in Kind.TAKES_A_SHAPE):
                raise Unsupported(f"the masked values also go to {user.name or 'the outputs'}, where the fill shows")


def _for_blind_rows(softmax: Site, masked: _Masked, mild: dict[float, float], step: float) -> Callable[..., Any] | None:
    """The op, changed so that a row in which every score is masked comes out as it did. None if it needs no change.

    Float32 loses a score that is added to a huge fill, so such a row is uniform. With -inf, an attention gives zeros.
    """
    dim = -1 if softmax.name == ATTENTION else softmax["dim"]
    if not masked.varies and not _shift_by_the_maximum(softmax) and weighed(softmax).amax(dim).min() > MASK_FROM:
        return None
    offsets = sorted({(level.offset, sum(map(mild.__getitem__, level.fills))) for level in masked.levels}, reverse=True)
    for (offset, new), (lower, new_lower) in itertools.pairwise(offsets):
        if offset > -math.inf and not (lower <= offset + step and new_lower < new):
            raise Unsupported("its masks have fills of different sizes, whose order no mild fills would keep")
    infinite = [new for offset, new in offsets if offset == -math.inf]
    lost = [new for offset, new in offsets if -math.inf < offset < _ABSORBS_FROM]
    if infinite and any(user.name in ("nan_to_num", "isnan") for user in softmax.after):
        raise Unsupported("a row that is masked whole gives NaN, which the module looks for")

    def level_with_the_fill(x: Tensor) -> Tensor:
        if len(lost) == 1 and not infinite:
            return x.clamp(min=lost[0] + masked.scores.span)
        levelled = x
        for new in (*lost, *infinite):
            levelled = levelled.masked_fill(x < new - step / 2, new)
        return levelled

    op: Any = softmax.node.target
    if softmax.name != ATTENTION:
        needs_it = lost and any(level.fills and level.has_a_score for level in masked.levels)
        return (lambda x, *rest, **keywords: op(level_with_the_fill(x), *rest, **keywords)) if needs_it else None

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *rest: Any, **keywords: Any) -> Any:
        def sees_above(levels: list[float]) -> Tensor:
            return (mask > max(levels) - step / 2).any(-1, keepdim=True)

        if lost:
            query = torch.where(sees_above(lost), query, 0.0)
        result = op(query, key, value, level_with_the_fill(mask) if lost else mask, *rest, **keywords)
        return torch.where(sees_above(infinite), result, 0.0) if infinite else result

    return attend if lost or infinite else None
