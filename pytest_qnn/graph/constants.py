"""The part of a graph that depends on no input's values, and replacing it with its results."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg

from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.copies import copy_graph, stored
from pytest_qnn.graph.interpreter import restored, state_of
from pytest_qnn.graph.kinds import Kind, short_name
from pytest_qnn.graph.tensors import dense_copy


def constant_nodes(module: GraphModule, *, static: bool) -> set[Node]:
    """With `static` shapes, `zeros_like(x)` is one too. A tensor into which an input is written is none."""
    varying = queries.mutated_roots(module)
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output") or torch.Tag.nondeterministic_seeded in _tags(node):
            varying.add(node)
    size = 0
    while size < (size := len(varying)):
        for node in module.graph.nodes:
            if not varying.isdisjoint(_read_by(node) if static else node.all_input_nodes):
                varying |= {node, queries.root(node)} if queries.writes_to(node) else {node}
    return set(module.graph.nodes) - varying


def folded(captured: Captured) -> GraphModule:
    """Each constant is stored as its user sees it, since a later op may write to it."""
    module = copy_graph(captured.graph)
    constants = constant_nodes(module, static=captured.dims is None)
    computed = {node for node in constants if node.op != "get_attr"}
    seen: dict[tuple[Node, Node], Any] = {}

    class Noting(Interpreter):
        def run_node(self, user: Node) -> Any:
            for node in computed.intersection(user.all_input_nodes) if user not in constants else ():
                seen[user, node] = dense_copy(self.env[node]) if queries.values(node) else self.env[node]
            return super().run_node(user)

    with torch.no_grad(), restored(state_of(module)):
        Noting(module).run(*map(dense_copy, captured.signature.example), enable_io_processing=False)
    for (user, node), value in seen.items():
        # A number, such as a size from `item()`, goes into the op's arguments.
        known: Any = stored(module, value, before=user) if queries.values(node) else value
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: known if x is node else x)  # noqa: B023
    for node in sorted(computed, reverse=True):
        module.graph.erase_node(node)
    return module


def _tags(node: Node) -> Any:
    """Attention and dropout carry the tag of randomness, and a module in training mode has been refused."""
    return () if node in Kind.RESHAPE or node in Kind.ATTENTION else getattr(node.target, "tags", ())


def _read_by(node: Node) -> list[Node]:
    """The inputs whose values count, and not just their shape or type."""
    sizes = [size for source in node.all_input_nodes for x in queries.values(source) for size in x.shape]
    if not all(isinstance(size, int) for size in sizes):  # the values decide the shape, as in `x[x > 0]`
        return node.all_input_nodes
    if node in Kind.TAKES_A_SHAPE:
        return node.all_input_nodes[1:]
    takes_a_form = node.op == "call_function" and short_name(node.target).endswith("_as")
    return node.all_input_nodes[:1] if takes_a_form else node.all_input_nodes
