"""Which results are read from the target, and the graph that has them as extra outputs.

An extra output undoes a fusion, so the first op of a pair that HTP fuses is not read. Nor is a reshape, which computes
nothing, or a transpose: as outputs, two in a row come back wrong. Such ops are checked with the next op that is read.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from pytest_qnn.accuracy.trace import Tap, Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind, short_name

_HIGHEST_RANK = 5
_MISREAD_FROM = 8192  # elements


@dataclass(frozen=True, eq=False)
class Group:
    """A result that is read, with all that is computed since the results that were read before it."""

    tap: Tap
    ops: tuple[Node, ...]  # in the user's graph, in order
    nodes: tuple[Node, ...]  # in the graph that is lowered

    @property
    def computing(self) -> list[Node]:
        """The user's ops, less reshapes and transposes if there are others, and less a folded BatchNorm."""
        ops = [op for op in self.ops if not (queries.is_reshape(op) or queries.is_folded_norm(op))]
        return [op for op in ops if op not in Kind.TRANSPOSE] or ops or [self.tap.op]

    @property
    def op(self) -> Node:
        return self.computing[-1]


def plan(trace: Trace, apart: Collection[Node] = (), unread: Collection[Node] = ()) -> list[Group]:
    """The ops in `apart` are read even where that undoes a fusion. The results in `unread` are not."""
    outputs = set(queries.outputs(trace.captured.graph))
    overwritten = queries.overwritten(trace.graph)
    # QNN cannot return one tensor twice.
    returned = {source for node in outputs for source in _same_values(trace, node)}
    from_values = _computed_from_values(trace.captured.graph)

    def is_read(tap: Tap) -> bool:
        if tap.node in overwritten and queries.is_view(tap.node):  # a copy in its place would not pass a write on
            return False
        if tap.origin in outputs:
            return True
        if tap.origin in returned or tap.origin not in from_values or _handed_on(trace, tap.origin):
            return False
        if trace.is_one_op or queries.is_reshape(tap.origin) or not _can_be_returned(trace.values[tap.node]):
            return False
        if _rescales_a_tanh(tap) or _selects_the_only_value(trace, tap):
            return False
        return tap.op in apart or not (tap.op in Kind.TRANSPOSE or _fuses_with_the_next(tap))

    read = [tap for tap in trace.taps if tap.node not in unread and is_read(tap)]
    origins = {tap.origin for tap in read}
    nodes = {twin for tap in read for twin in twins(tap.node)}
    varying = {
        node for graph in (trace.captured.graph, trace.graph) for node in queries.input_dependent(graph, state=True)
    }
    return [
        Group(tap, tuple(filter(queries.is_op, _since(tap.origin, origins, varying))), _since(tap.node, nodes, varying))
        for tap in read
    ]


def twins(node: Node) -> Iterable[Node]:
    """Each consumer of a quantized tensor has a dequantize of its own."""
    return filter(queries.is_dequantize, node.all_input_nodes[0].users) if queries.is_dequantize(node) else [node]


def with_outputs(
    module: GraphModule, nodes: Iterable[Node], *, instead: bool = False, given: Sequence[Node] = ()
) -> GraphModule:
    """A graph that returns these nodes' results after its own outputs, or instead of them.

    It takes the results of the nodes in `given` as further inputs, and does not compute them.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    graph.graph_copy(module.graph, copies)
    overwritten = queries.overwritten(module)
    for node in given:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            placeholder = graph.placeholder(f"given_{node.name}")
        if queries.is_dequantize(node):
            copies[node.all_input_nodes[0]].update_arg(0, placeholder)
        else:
            copies[node].replace_all_uses_with(placeholder)

    def as_first_made(node: Node) -> Node:
        if node not in overwritten:
            return copies[node]
        with graph.inserting_after(copies[node]):
            if queries.is_dequantize(node):
                return graph.node_copy(node, copies.__getitem__)
            return graph.call_function(torch.ops.aten.clone.default, (copies[node],))

    own = [] if instead else [copies[node] for node in queries.outputs(module)]
    graph.output((*own, *map(as_first_made, nodes)))
    tapped = GraphModule(module, graph)
    graph.eliminate_dead_code()
    tapped.recompile()
    return tapped


def make_returnable(tapped: GraphModule) -> dict[int, Callable[[torch.Tensor], torch.Tensor]]:
    """Make the graph return in another form what it cannot return in its own. It gives what undoes that, by output.

    HTP can return a large 8-bit tensor with every fourth level one step too high, while the ops that use it get the
    right values, and so would seem wrong. A tensor that becomes state is returned already. And a sort's indices
    meet the fault `sort-indices` unless they are cast, as the graph's own ops do.
    """
    graph = tapped.graph
    outputs = queries.outputs(tapped)
    state = {_source(node.all_input_nodes[-1]) for node in graph.nodes if _writes_state(node)}
    undo: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {}
    with graph.inserting_before(graph.output_node()):
        for position, node in enumerate(outputs):
            shape = tuple(size for value in queries.values(queries.producer(node))[:1] for size in value.shape)
            if _are_indices_that_are_cast(node):
                cast = graph.call_function(torch.ops.aten.to.dtype, (node, torch.int32))
                outputs[position] = graph.call_function(torch.ops.aten.add.Tensor, (cast, 0))
                undo[position] = torch.Tensor.long
            elif all(isinstance(size, int) for size in shape) and (_source(node) in state or _is_misread(node, shape)):
                flat = graph.call_function(torch.ops.aten.reshape.default, (node, [-1] if shape[1:] else [1, -1]))
                for step in (node.all_input_nodes[0], node) if queries.is_dequantize(node) else ():
                    flat = graph.create_node("call_function", step.target, (flat, *step.args[1:]), step.kwargs)
                outputs[position] = flat
                undo[position] = functools.partial(torch.reshape, shape=shape)
    graph.output_node().args = (tuple(outputs),)
    tapped.recompile()
    return undo


def _are_indices_that_are_cast(node: Node) -> bool:
    users = [user for user in node.users if queries.is_op(user)]
    sorted_by = node.target is operator.getitem and node.args[1] == 1 and node.all_input_nodes[0] in Kind.ORDERING
    return bool(sorted_by and users) and all(user in Kind.CAST for user in users)


def _source(node: Node) -> Node:
    node = queries.producer(node)
    return _source(node.all_input_nodes[0]) if queries.is_reshape(node) else node


def _is_misread(node: Node, shape: tuple[int, ...]) -> bool:
    if not (queries.is_dequantize(node) and queries.step_of(node) and queries.quantized_bits(node) <= 8):
        return False
    used = any(user.op != "output" for twin in twins(node) for user in twin.users)
    return used and len(shape) > 1 and math.prod(shape) >= _MISREAD_FROM


def _fuses_with_the_next(tap: Tap) -> bool:
    """Between quantized ops, only a clamp is fused."""
    node = tap.origin
    while len(users := [user for user in node.users if queries.is_op(user) or user.op == "output"]) == 1:
        if not queries.is_reshape(node := users[0]):
            if node in Kind.CLAMP:
                return tap.op in Kind.PRODUCT or short_name(tap.op.target) == "add"
            return node in Kind.CURVE and tap.op in Kind.PRODUCT and not queries.is_dequantize(tap.node)
    return False


def _rescales_a_tanh(tap: Tap) -> bool:
    """As an output, such a result can meet the fault `tanh-rescaled`. GPT-2's GELU has one."""
    names = [short_name(node.target) for node in (tap.op, *tap.op.all_input_nodes)]
    rescales = names in (["add", "tanh"], ["mul", "tanh"])
    return rescales and queries.is_dequantize(tap.node) and queries.quantized_bits(tap.node) > 8


def _selects_the_only_value(trace: Trace, tap: Tap) -> bool:
    """Lowering removes such an op, unless it is an output, and then leaves it on the CPU."""
    return short_name(tap.op.target) == "select" and math.prod(trace.floats[tap.op.all_input_nodes[0]].shape) == 1


def _can_be_returned(result: torch.Tensor) -> bool:
    return result.dim() <= _HIGHEST_RANK and result.numel() > 0 and not result.is_complex()


def _computed_from_values(module: GraphModule) -> set[Node]:
    """`zeros_like(x)` takes only a shape, so lowering makes it a constant, which QNN cannot return."""
    found = queries.mutated_roots(module)
    for node in module.graph.nodes:
        takes_values = not (node in Kind.TAKES_A_SHAPE or _fills_with_a_number(node))
        if node.op == "placeholder" or (takes_values and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _fills_with_a_number(node: Node) -> bool:
    return short_name(node.target) == "fill" and not isinstance(node.args[1], Node)


def _writes_state(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "get_attr"


def _handed_on(trace: Trace, node: Node) -> Node | None:
    """The input that an op returns as it is, as a dropout or a full slice does. Lowering removes such an op."""
    moves = queries.is_view(node) or queries.is_reshape(node) or node in Kind.COPY
    if not (moves and isinstance(result := trace.floats[node], torch.Tensor)):
        return None
    tensors = [each for each in node.all_input_nodes if isinstance(trace.floats[each], torch.Tensor)]
    return next(
        (x for x in tensors if trace.floats[x].dtype == result.dtype and torch.equal(trace.floats[x], result)), None
    )


def _same_values(trace: Trace, node: Node) -> Iterator[Node]:
    """The node, and those that it only hands on or transposes."""
    yield node
    if source := node.all_input_nodes[0] if node in Kind.TRANSPOSE else _handed_on(trace, node):
        yield from _same_values(trace, source)


def _since(last: Node, read: Collection[Node], varying: Collection[Node]) -> tuple[Node, ...]:
    found = {last}
    pending = [last]
    while pending:
        for node in pending.pop().all_input_nodes:
            if node in varying and node not in read and node not in found and node.op != "placeholder":
                found.add(node)
                pending.append(node)
    return tuple(sorted(found))
