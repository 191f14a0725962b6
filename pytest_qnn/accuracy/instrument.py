"""Which ops' results are read from the target, and in what form. `UNREADABLE` is the table of those that are not."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.trace import OpTensor, Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind, short_name

_HIGHEST_RANK = 5
_MISREAD_FROM = 8192  # elements


@dataclass(frozen=True, eq=False)
class FusedGroup:
    """A result that is read, with all that is computed since the results that were read before it."""

    tensor: OpTensor
    ops: tuple[Node, ...]  # in the user's graph, in order
    nodes: tuple[Node, ...]  # in the graph that is lowered

    @property
    def computing(self) -> list[Node]:
        """The user's ops, less reshapes and transposes if there are others, and less a folded BatchNorm."""
        ops = [op for op in self.ops if not (queries.is_reshape(op) or queries.is_folded_norm(op))]
        return [op for op in ops if op not in Kind.TRANSPOSE] or ops or [self.tensor.op]

    @property
    def op(self) -> Node:
        return self.computing[-1]


class Unreadable(NamedTuple):
    """A kind of result that is not made an output. Its op is checked together with the next op that is read."""

    ops: str
    precisions: str
    measured: str
    fault: str  # its id in the catalogue, if it is a fault of the toolchain
    applies: Callable[[Trace, OpTensor], bool]
    can_be_forced: bool = False  # it is read all the same if the ops of a wrong group must be told apart


def _is_fused_with_the_next(trace: Trace, tensor: OpTensor) -> bool:
    node = tensor.origin
    while len(users := [user for user in node.users if queries.is_op(user) or user.op == "output"]) == 1:
        node = users[0]
        if node in Kind.CLAMP:
            return tensor.op in Kind.PRODUCT or short_name(tensor.op.target) == "add"
        if not queries.is_reshape(node):
            return node in Kind.CURVE and tensor.op in Kind.PRODUCT and not queries.is_dequantize(tensor.node)
    return False


def _computes_nothing(trace: Trace, tensor: OpTensor) -> bool:
    return queries.is_reshape(tensor.origin) or _handed_on(trace, tensor.origin) is not None


def _rescales_a_tanh(trace: Trace, tensor: OpTensor) -> bool:
    names = [short_name(node.target) for node in (tensor.op, *tensor.op.all_input_nodes)]
    rescales = names in (["add", "tanh"], ["mul", "tanh"])
    return rescales and queries.is_dequantize(tensor.node) and queries.quantized_bits(tensor.node) > 8


def _selects_the_only_value(trace: Trace, tensor: OpTensor) -> bool:
    return short_name(tensor.op.target) == "select" and trace.floats.like(tensor.op.all_input_nodes[0]).numel() == 1


def _has_no_form_on_htp(trace: Trace, tensor: OpTensor) -> bool:
    result = trace.values.like(tensor.node)
    return bool(result.dim() > _HIGHEST_RANK or result.numel() == 0 or result.is_complex())


UNREADABLE = (
    Unreadable(
        "a product or an add before a clamp; a product before a curve",
        "any; fp16 for a curve",
        "an output between the two undoes their fusion",
        "",
        _is_fused_with_the_next,
        can_be_forced=True,
    ),
    Unreadable(
        "a transpose",
        "any",
        "as outputs, two in a row come back wrong",
        "transposes-as-outputs",
        lambda _, tensor: tensor.op in Kind.TRANSPOSE,
        can_be_forced=True,
    ),
    Unreadable("a reshape, a dropout or a full slice", "any", "lowering removes it", "", _computes_nothing),
    Unreadable(
        "`tanh(y) + c` or `tanh(y) * c`", "16 bits", "as an output it has 2 dB", "tanh-rescaled", _rescales_a_tanh
    ),
    Unreadable(
        "a select of the only value",
        "any",
        "as an output it stays on the CPU",
        "result-without-dims",
        _selects_the_only_value,
    ),
    Unreadable(
        "an empty or complex result, or one of over five dims", "any", "HTP has no such tensor", "", _has_no_form_on_htp
    ),
)
_readable: weakref.WeakKeyDictionary[Trace, dict[OpTensor, bool]] = weakref.WeakKeyDictionary()


def plan(trace: Trace, unfused: Collection[Node] = (), unread: Collection[Node] = ()) -> list[FusedGroup]:
    """Return the groups to read, in order. Each op in `unfused` is read by itself, and no result in `unread` is."""
    if trace not in _readable:
        _readable[trace] = _find_readable(trace)
    read = [
        tensor
        for tensor, always in _readable[trace].items()
        if tensor.node not in unread and (always or tensor.op in unfused)
    ]
    origins = {tensor.origin for tensor in read}
    nodes = {twin for tensor in read for twin in queries.twins(tensor.node)}
    graphs = (trace.captured.graph, trace.graph)
    varying = {node for graph in graphs for node in queries.input_dependent(graph, state=True)}
    return [
        FusedGroup(
            tensor,
            tuple(filter(queries.is_op, _since(tensor.origin, origins, varying))),
            _since(tensor.node, nodes, varying),
        )
        for tensor in read
    ]


def _find_readable(trace: Trace) -> dict[OpTensor, bool]:
    """The results that can be outputs, each with whether it is one unless that is forced."""
    outputs = set(queries.outputs(trace.captured.graph))
    overwritten = queries.overwritten(trace.graph)
    # QNN can return neither one tensor twice, nor a constant.
    returned = {source for node in outputs for source in _same_values(trace, node)}
    candidates = set() if trace.is_one_op else _computed_from_values(trace.captured.graph) - returned
    found = {}
    for tensor in trace.tensors:
        if tensor.node in overwritten and queries.is_view(tensor.node):  # a copy in its place would not pass a write on
            continue
        if tensor.origin in outputs:
            found[tensor] = True
        elif tensor.origin in candidates:
            reasons = [row for row in UNREADABLE if row.applies(trace, tensor)]
            if all(row.can_be_forced for row in reasons):
                found[tensor] = not reasons
    return found


def make_returnable(module: GraphModule) -> dict[int, Callable[[torch.Tensor], torch.Tensor]]:
    """Change the form of each output that cannot be returned in its own, and return what undoes that, by output.

    A large 8-bit tensor that other ops use would meet the fault `large-8-bit-output`, and a sort's indices would meet
    `sort-indices` unless they are cast. A tensor that becomes state is returned already.
    """
    graph = module.graph
    outputs = queries.outputs(module)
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
                flat = graph.call_function(torch.ops.aten.reshape.default, (node, [-1] if len(shape) > 1 else [1, -1]))
                for step in (node.all_input_nodes[0], node) if queries.is_dequantize(node) else ():
                    flat = graph.create_node("call_function", step.target, (flat, *step.args[1:]), step.kwargs)
                outputs[position] = flat
                undo[position] = functools.partial(torch.reshape, shape=shape)
    graph.output_node().args = (tuple(outputs),)
    module.recompile()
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
    used = any(user.op != "output" for twin in queries.twins(node) for user in twin.users)
    return used and len(shape) > 1 and math.prod(shape) >= _MISREAD_FROM


def _computed_from_values(module: GraphModule) -> set[Node]:
    """`zeros_like(x)` takes only a shape, so lowering makes it a constant, which QNN cannot return."""
    sources = [*module.graph.find_nodes(op="placeholder"), *queries.mutated_roots(module)]
    return queries.reached(sources, lambda node: filter(_takes_values, node.users))


def _takes_values(node: Node) -> bool:
    fills_with_a_number = short_name(node.target) == "fill" and not isinstance(node.args[1], Node)
    return not (node in Kind.TAKES_A_SHAPE or fills_with_a_number)


def _writes_state(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "get_attr"


def _handed_on(trace: Trace, node: Node) -> Node | None:
    """The input that an op returns as it is, as a dropout or a full slice does. Lowering removes such an op."""
    moves = queries.is_view(node) or queries.is_reshape(node) or node in Kind.COPY
    if not (moves and isinstance(result := trace.floats.like(node), torch.Tensor)):
        return None
    for source in node.all_input_nodes:
        like = trace.floats.like(source)
        same_form = isinstance(like, torch.Tensor) and (like.dtype, like.shape) == (result.dtype, result.shape)
        if same_form and torch.equal(trace.floats[source], trace.floats[node]):
            return source
    return None


def _same_values(trace: Trace, node: Node) -> list[Node]:
    """The node, and those that it only hands on or transposes."""
    source = node.all_input_nodes[0] if node in Kind.TRANSPOSE else _handed_on(trace, node)
    return [node, *_same_values(trace, source)] if source else [node]


def _since(last: Node, read: Collection[Node], varying: Collection[Node]) -> tuple[Node, ...]:
    """The nodes that lead to `last` from the results that were read before it."""

    def unread_sources(node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if x in varying and x not in read and x.op != "placeholder"]

    return tuple(sorted(queries.reached([last], unread_sources)))
