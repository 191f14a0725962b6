"""What quantization can lose while the outputs still clear their floor. Finding it needs only the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.difference import pool, sqnr_db
from pytest_qnn.accuracy.ranges import swamping_mask
from pytest_qnn.accuracy.references import step_of
from pytest_qnn.accuracy.taps import is_clamp
from pytest_qnn.accuracy.trace import Cause, Tap, Trace, evaluate
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN, run_graph
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.tensors import Tensors

_INT32_END = 2**31 - 256
_LOST_DB = 3
# A trained network has dead channels. Losing them is harmless if it adds less error than rounding does anyway.
_HARMLESS_DB = 3
# A program responds if it moves by this share of what the float module moves, which must be this many steps.
_RESPONSE, _CLEAR_STEPS = 0.25, 2
_FEWEST_VALUES = 8


def find_losses(trace: Trace, floor: float, *, outputs_fail: bool) -> Iterator[Cause]:
    """`floor` is the quantizer's, in dB. If the outputs fail, the diagnosis tells where the input was lost."""
    yield from _dropped_writes(trace)
    yield from _overflowing_biases(trace, floor)
    yield from filter(None, [swamping_mask(trace, floor)])
    yield from () if outputs_fail else _ignored_inputs(trace)


def _dropped_writes(trace: Trace) -> Iterator[Cause]:
    """A quantize between a tensor and its slice makes the slice a copy, so a write to it goes nowhere."""
    for write in trace.captured.graph.graph.nodes:
        if (target := queries.writes_to(write)) and queries.is_view(target):
            matters = [_matters(graph, write.name, trace) for graph in (trace.captured.graph, trace.graph)]
            if matters == [True, False]:
                reason = "the quantized graph drops this assignment to a slice, so the tensor keeps its old values"
                yield Cause(write, "quantization", reason)


def _matters(graph: GraphModule, origin: str, trace: Trace) -> bool:
    without = copy_graph(graph)
    for node in [node for node in without.graph.nodes if node.meta.get(ORIGIN) == origin and queries.writes_to(node)]:
        node.replace_all_uses_with(node.args[0])
        without.graph.erase_node(node)
    without.recompile()
    return not all(map(torch.equal, run_graph(graph, trace.calls)[-1], run_graph(without, trace.calls)[-1]))


class _Overflow(NamedTuple):
    tap: Tap
    op: Node  # in the quantized graph
    axis: int
    channels: list[int]


def _overflowing_biases(trace: Trace, floor: float) -> Iterator[Cause]:
    """A bias is stored in steps of the input's scale times the weight's, which is tiny for a faint channel."""
    found = []
    for tap in trace.taps:
        for op in [part for part in tap.parts if queries.op_name(part.target).startswith(queries.WEIGHTED)]:
            bias = queries.arguments(op).get("bias")
            if isinstance(bias, Node) and queries.is_dequantize(bias):
                full = (trace.values[bias.all_input_nodes[0]].double().abs() >= _INT32_END).flatten().nonzero()
                axis = -1 if "linear" in queries.op_name(op.target) else 1 - trace.values[op.all_input_nodes[-2]].dim()
                lost = [int(each) for each in full if _is_lost(trace, _after_clamp(trace, tap), axis, each, floor)]
                found += [_Overflow(tap, op, axis, lost)] if lost else []
    harmless = bool(found) and _cost_db(trace, found) < _HARMLESS_DB
    for tap, _, _, lost in found:
        listed = ", ".join(map(str, lost[:4])) + (f" and {len(lost) - 4} more" if lost[4:] else "")
        reason = f"the bias of channel {listed} overflows int32, as its step is so small, and the channel is lost"
        yield Cause(tap.op, "quantization", reason, harmless)


def _cost_db(trace: Trace, overflows: list[_Overflow]) -> float:
    """How much nearer to float the last float results would be, had these channels kept their values."""
    by_op = {each.op: each for each in overflows if trace.values[each.op].shape == trace.floats[each.tap.origin].shape}

    def mend(_: int, node: Node, value: Any) -> Any:
        if (lost := by_op.get(node)) is None:
            return value
        index = torch.tensor(lost.channels)
        return value.index_copy(lost.axis, index, trace.floats[lost.tap.origin].index_select(lost.axis, index))

    floats = [tap for tap in trace.taps if trace.floats[tap.origin].is_floating_point()]
    last = [tap for tap in floats if tap.origin in queries.outputs(trace.captured.graph)] or floats[-1:]
    mended = evaluate(trace.graph, trace.calls, mend, {tap.node for tap in last})[-1]
    return max(sqnr_db(mended[tap.node], trace.floats[tap.origin]) - trace.quantization_db[tap] for tap in last)


def _after_clamp(trace: Trace, tap: Tap) -> Tap:
    """A channel that a ReLU silences anyway has nothing to lose."""
    users = list(tap.origin.users)
    return next((each for each in trace.taps if [each.origin] == users and is_clamp(each.origin)), tap)


def _is_lost(trace: Trace, tap: Tap, axis: int, channel: torch.Tensor, floor: float) -> bool:
    rounded, exact = trace.values[tap.node], trace.floats[tap.origin]
    got, want = rounded.select(axis, int(channel)), exact.select(axis, int(channel))
    error = _rms(got - want)
    return (
        sqnr_db(got, want) < floor
        and error > 2 * (step_of(tap.node) or 0)
        and error > 10 ** (-floor / 20) * _rms(exact)
    )


def _ignored_inputs(trace: Trace) -> Iterator[Cause]:
    """Biases alone can reach the floor. An input is tried only if some tensor after it has lost its variation."""
    placeholders = trace.captured.graph.graph.find_nodes(op="placeholder")
    lost = dict(_flattened(trace, placeholders))
    for position, placeholder in enumerate(placeholders):
        where = next((node for node in lost if placeholder in queries.ancestors(node)), None)
        if where is not None and not _responds(trace, position):
            name = trace.captured.signature.names[position]
            reason = (
                f"the quantized module no longer depends on {name}, and the float module does: {lost[where]}. "
                "Calibrate on data like the real inputs"
            )
            yield Cause(where if queries.is_op(where) else next(iter(where.users)), "quantization", reason)


def _flattened(trace: Trace, placeholders: list[Node]) -> Iterator[tuple[Node, str]]:
    pairs = [(tap.origin, tap.node, f"the result of {tap.label}") for tap in trace.taps]
    for origin, node in zip(placeholders, trace.graph.graph.find_nodes(op="placeholder"), strict=True):
        pairs.insert(0, (origin, queries.dequantized(node), "this op's input"))
    for origin, node, name in pairs:
        exact, rounded = trace.floats[origin], trace.values[node]
        if step_of(node) and exact.numel() >= _FEWEST_VALUES and exact.isfinite().all():
            constant = rounded.min() == rounded.max() and exact.min() != exact.max()
            if constant or sqnr_db(rounded, exact) < _LOST_DB:
                spans = [f"{x.min():.3g} to {x.max():.3g}" for x in (exact, rounded)]
                yield origin, f"{name} spans {spans[0]}, and once quantized {spans[1]}"


def _responds(trace: Trace, position: int) -> bool:
    call = trace.calls[-1]
    x = call[position]
    probes = [x.flatten().flip(0).roll(1).view_as(x), *([x / 2] if x.is_floating_point() else [])]
    calls = [(*call[:position], probe, *call[position + 1 :]) for probe in probes]

    def answers(graph: GraphModule, known: dict[Node, Any]) -> list[Tensors]:
        first = run_graph(graph, [call])[0] if trace.calls[1:] else tuple(known[graph.graph.output_node()])
        return [first, *(run_graph(graph, [each])[0] for each in calls)]

    with contextlib.suppress(RuntimeError, IndexError):  # a probe may leave the module's domain
        exact, rounded = answers(trace.captured.graph, trace.floats), answers(trace.graph, trace.values)
        moves = [
            [_rms(pool(each[index] - outputs[0][index] for each in outputs[1:])) / step for outputs in (exact, rounded)]
            for index, node in enumerate(queries.outputs(trace.graph))
            if (step := step_of(node))
        ]
        clear = [moved >= _RESPONSE * should for should, moved in moves if _CLEAR_STEPS <= should < float("inf")]
        return not clear or any(clear)
    return True


def _rms(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt())
