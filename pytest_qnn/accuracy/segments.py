"""Dividing the ops that are read into segments of bounded size. A small model is one segment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from pytest_qnn.accuracy.instrument import FusedGroup
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind


class Size(NamedTuple):
    ops: int = 0
    weights: int = 0
    activation_bytes: int = 0  # in float, of one call

    def plus(self, other: Size) -> Size:
        return Size(*(mine + its for mine, its in zip(self, other, strict=True)))

    def exceeds(self, limit: Size) -> bool:
        return any(mine > most for mine, most in zip(self, limit, strict=True))


# Lowering takes about 30 bytes for each weight, and a run holds its results about four times over.
LIMIT = Size(ops=250, weights=16_000_000, activation_bytes=128 << 20)


def divide(trace: Trace, groups: Sequence[FusedGroup]) -> list[list[FusedGroup]]:
    """Return runs of groups, each within the limit unless it cannot be cut."""
    starts = _possible_starts(trace, groups)
    segments: list[list[FusedGroup]] = []
    size = Size()
    for start, end in zip(starts, [*starts[1:], len(groups)], strict=True):
        added = Size()
        for group in groups[start:end]:
            added = added.plus(_size_of(trace, group))
        if not segments or size.plus(added).exceeds(LIMIT):
            segments.append([])
            size = Size()
        segments[-1] += groups[start:end]
        size = size.plus(added)
    return segments


def can_cut_at(trace: Trace, node: Node) -> bool:
    """Whether a result can become a later segment's input as it is: a quantized tensor, or one in fp16.

    Integers and booleans are computed again instead, since HTP has faults that only inputs of those types meet.
    """
    value = trace.values.like(node)
    is_plain = queries.is_dequantize(node) or not queries.is_dequantize(queries.before_reshapes(node))
    return bool(value.is_floating_point() and value.dim() and is_plain and trace.cutter.can_cut_at(node))


def _possible_starts(trace: Trace, groups: Sequence[FusedGroup]) -> list[int]:
    """The positions at which a segment may start.

    It may not within an RMS norm, between a read and a write of state, or where that would change an op's layout.
    """
    group_of = {op: at for at, group in enumerate(groups) for op in group.ops}
    position = {node: at for at, group in enumerate(groups) for node in (group.tensor.origin, group.tensor.node)}
    spans = []
    for at, group in enumerate(groups):
        spans.append(
            [at, *(position[part] for part in queries.rms_norm_parts(group.tensor.origin) if part in position)]
        )
        if all(queries.is_reshape(op) or op in Kind.TRANSPOSE for op in group.ops):  # alone, it leaves nothing to lower
            spans.append([at - 1, at])
        spans += [[group_of.get(_layout_from(op), at), at] for op in group.ops if "dim" in queries.arguments(op)]
    for write in filter(queries.writes_to, trace.graph.graph.nodes):
        state = queries.root(write)
        if state.op == "get_attr":
            readers = [at for at, group in enumerate(groups) if state in group.nodes]
            sources = [position[node] for node in trace.cutter.segment([write], position).cut_at]
            spans.append([min(readers, default=len(groups)), max(sources, default=0)] if readers else [0])
    inside = {at for span in spans for at in range(min(span) + 1, max(span) + 1)}
    return [at for at in range(len(groups)) if at == 0 or at not in inside]


def _layout_from(op: Node) -> Node:
    """The convolution whose channels-last layout HTP keeps up to this op, or else the op itself.

    A graph's input has the usual layout, in which an op that works along a dim can be right although it is wrong here.
    """
    node = op
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if node in Kind.CONVOLUTION:
            return node
        if not (torch.Tag.pointwise in getattr(node.target, "tags", ()) or node in Kind.BATCH_NORM):
            break
    return op


def _size_of(trace: Trace, group: FusedGroup) -> Size:
    ops = list(filter(queries.is_op, group.nodes))
    stored = {queries.producer(operand) for op in ops for operand in op.all_input_nodes}
    weights = [trace.values.like(node) for node in stored if node.op == "get_attr"]
    results = [trace.values.like(op) for op in ops]
    return Size(
        len(group.ops),
        sum(x.numel() for x in weights if isinstance(x, torch.Tensor)),
        sum(x.nbytes for x in results if isinstance(x, torch.Tensor)),
    )
