"""Which results are read from the target, and the graph that has them as extra outputs.

An extra output undoes a fusion, so the first op of a pair that HTP fuses is not read. Nor is a reshape, which computes
nothing, or a transpose: as outputs, two in a row come back wrong. Such ops are checked with the next op that is read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from pytest_qnn.accuracy.trace import Tap, Trace, is_folded_norm
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import Tensors

_HIGHEST_RANK = 5
_MISREAD_FROM = 8192  # elements
_CLAMPS = re.compile(r"aten\.(clamp|clamp_min|hardtanh|relu|relu6)_?\.")
_COPIES = re.compile(r"aten\.(cat|copy|expand_copy|pad|repeat|slice_copy)_?\.")
_TAKES_A_SHAPE = re.compile(r"aten\.((empty|full|ones|zeros)_like|new_(empty|full|ones|zeros)|fill_?\.Scalar)")
_CURVES = re.compile(r"aten\.(elu|gelu|hardsigmoid|hardswish|leaky_relu|sigmoid|silu|tanh)_?\.")
_PRODUCTS = re.compile(r"aten\.(addmm|bmm|conv[123]d|conv_transpose[123]d|convolution|linear|matmul|mm)\.")


@dataclass(frozen=True, eq=False)
class Group:
    """A result that is read, with all that is computed since the results that were read before it."""

    tap: Tap
    ops: tuple[Node, ...]  # in the user's graph, in order
    nodes: tuple[Node, ...]  # in the graph that is lowered

    @property
    def computing(self) -> list[Node]:
        """The user's ops, less reshapes and transposes if there are others, and less a folded BatchNorm."""
        ops = [op for op in self.ops if not (queries.is_reshape(op) or is_folded_norm(op))]
        return [op for op in ops if not queries.is_transpose(op)] or ops or [self.tap.op]

    @property
    def op(self) -> Node:
        return self.computing[-1]


def plan(trace: Trace, apart: Collection[Node] = (), unread: Collection[Node] = ()) -> list[Group]:
    """The ops in `apart` are read even where that undoes a fusion. The results in `unread` are not."""
    outputs = set(queries.outputs(trace.captured.graph))
    overwritten = queries.overwritten(trace.graph)
    # QNN cannot return one tensor twice, and the program returns these already: as an output, or as new state.
    written = [node.all_input_nodes[-1] for node in trace.captured.graph.graph.nodes if _writes_state(node)]
    returned = {source for node in (*outputs, *written) for source in _same_values(trace, node)}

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
        if _rescales_a_tanh(tap):
            return False
        return tap.op in apart or not (queries.is_transpose(tap.op) or _fuses_with_the_next(tap))

    read = [tap for tap in trace.taps if tap.node not in unread and is_read(tap)]
    origins, nodes = {tap.origin for tap in read}, {twin for tap in read for twin in twins(tap.node)}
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


def with_outputs(module: GraphModule, nodes: Iterable[Node], *, instead: bool = False) -> GraphModule:
    """A graph that returns these nodes' results after its own outputs, or instead of them."""
    graph, copies = Graph(), dict[Node, Node]()
    graph.graph_copy(module.graph, copies)
    overwritten = queries.overwritten(module)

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


def for_reading(module: GraphModule, nodes: Iterable[Node]) -> GraphModule:
    """As `with_outputs`, but a large 8-bit result that other ops use is returned flat, and `as_read` undoes that.

    In its own shape, HTP can return such a tensor with every fourth level one step too high. The ops that use it get
    the right values, so they would seem wrong.
    """
    tapped = with_outputs(module, nodes)
    graph, outputs, shapes = tapped.graph, list(queries.outputs(tapped)), {}
    for position, node in enumerate(outputs):
        if shape := _shape_if_misread(node):
            quantize, shapes[position] = node.all_input_nodes[0], shape
            with graph.inserting_before(graph.output_node()):
                flat = graph.call_function(torch.ops.aten.reshape.default, (node, [-1]))
                for step in (quantize, node):
                    flat = graph.create_node("call_function", step.target, (flat, *step.args[1:]), step.kwargs)
            outputs[position] = flat
    graph.output_node().args = (tuple(outputs),)
    tapped.recompile()
    tapped.meta = {**tapped.meta, "flattened": shapes}
    return tapped


def as_read(graph: GraphModule, outputs: Tensors) -> Tensors:
    shapes = graph.meta["flattened"]
    return tuple(x.view(shapes[at]) if at in shapes else x for at, x in enumerate(outputs))


def _shape_if_misread(node: Node) -> tuple[int, ...] | None:
    if not (queries.is_dequantize(node) and "per_tensor" in queries.op_name(node.target)):
        return None
    used = any(user.op != "output" for twin in twins(node) for user in twin.users)
    shape = tuple(size for value in queries.values(queries.producer(node))[:1] for size in value.shape)
    large = len(shape) > 1 and all(isinstance(size, int) for size in shape) and math.prod(shape) >= _MISREAD_FROM
    return shape if used and large and queries.quantized_bits(node) <= 8 else None


def is_curve(op: Node) -> bool:
    return bool(_CURVES.match(queries.op_name(op.target)))


def is_clamp(op: Node) -> bool:
    return bool(_CLAMPS.match(queries.op_name(op.target)))


def is_product(op: Node) -> bool:
    return bool(_PRODUCTS.match(queries.op_name(op.target)))


def _fuses_with_the_next(tap: Tap) -> bool:
    """Between quantized ops, only a clamp is fused."""
    node = tap.origin
    while len(users := [user for user in node.users if queries.is_op(user) or user.op == "output"]) == 1:
        if not queries.is_reshape(node := users[0]):
            if is_clamp(node):
                return is_product(tap.op) or queries.op_name(tap.op.target).startswith(("aten.add.", "aten.add_."))
            return is_curve(node) and is_product(tap.op) and not queries.is_dequantize(tap.node)
    return False


def _rescales_a_tanh(tap: Tap) -> bool:
    """As an output, such a result can meet the fault `tanh-rescaled`. GPT-2's GELU has one."""
    names = [queries.op_name(node.target) for node in (tap.op, *tap.op.all_input_nodes)]
    rescales = names[0].startswith(("aten.add.", "aten.mul.")) and names[1:] == ["aten.tanh.default"]
    return rescales and queries.is_dequantize(tap.node) and queries.quantized_bits(tap.node) > 8


def _can_be_returned(result: torch.Tensor) -> bool:
    return result.dim() <= _HIGHEST_RANK and not result.is_complex()


def _computed_from_values(module: GraphModule) -> set[Node]:
    """`zeros_like(x)` takes only a shape, so lowering makes it a constant, which QNN cannot return."""
    found = queries.mutated_roots(module)
    for node in module.graph.nodes:
        takes_values = not _TAKES_A_SHAPE.match(queries.op_name(node.target))
        if node.op == "placeholder" or (takes_values and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _writes_state(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "get_attr"


def _handed_on(trace: Trace, node: Node) -> Node | None:
    """The input that an op returns as it is, as a dropout or a full slice does. Lowering removes such an op."""
    moves = queries.is_view(node) or queries.is_reshape(node) or _COPIES.match(queries.op_name(node.target))
    if not (moves and isinstance(result := trace.floats[node], torch.Tensor)):
        return None
    tensors = [each for each in node.all_input_nodes if isinstance(trace.floats[each], torch.Tensor)]
    return next(
        (x for x in tensors if trace.floats[x].dtype == result.dtype and torch.equal(trace.floats[x], result)), None
    )


def _same_values(trace: Trace, node: Node) -> Iterator[Node]:
    """The node, and those that it only hands on or transposes."""
    yield node
    if source := node.all_input_nodes[0] if queries.is_transpose(node) else _handed_on(trace, node):
        yield from _same_values(trace, source)


def _since(last: Node, read: Collection[Node], varying: Collection[Node]) -> tuple[Node, ...]:
    found, pending = {last}, [last]
    while pending:
        for node in pending.pop().all_input_nodes:
            if node in varying and node not in read and node not in found and node.op != "placeholder":
                found.add(node)
                pending.append(node)
    return tuple(sorted(found))
