"""A graph without its repeated layers, for questions whose answer is the same for equal layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.graph import queries
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.tensors import describe

_FEWEST_OPS = 3


def without_repeats(module: GraphModule) -> tuple[GraphModule, dict[str, str]]:
    """A copy that skips each numbered layer that equals the one before it, such as `layers.2` after `layers.1`.

    It also returns, by name, the node that stands in for each one that was left out.
    """
    module = copy_graph(module)
    stand_ins = dict[Node, Node]()
    if queries.mutated_roots(module):
        return module, {}
    varying = queries.input_dependent(module)
    layers = _numbered_layers(module)
    for (parent, number), nodes in layers.items():
        before = layers.get((parent, number - 1), [])
        equal = len(nodes) >= _FEWEST_OPS and _outline(nodes, varying) == _outline(before, varying)
        if equal and before[-1] < nodes[0] and _can_stand_in(before, nodes):
            stand_ins |= {node: twin for node, twin in zip(nodes, before, strict=True) if node not in stand_ins}

    def kept(node: Node) -> Node:
        return kept(stand_ins[node]) if node in stand_ins else node

    names = {node.name: kept(node).name for node in stand_ins}
    for node in sorted(stand_ins, reverse=True):
        node.replace_all_uses_with(kept(node))
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.delete_all_unused_submodules()
    module.recompile()
    return module, names


def _numbered_layers(module: GraphModule) -> dict[tuple[str, int], list[Node]]:
    layers = defaultdict(list)
    for node in module.graph.nodes:
        words = queries.module_path(node).split(".") if node.op == "call_function" else []
        for depth, word in enumerate(words):
            if word.isdecimal():
                layers[".".join(words[:depth]), int(word)].append(node)
    return layers


def _can_stand_in(before: Sequence[Node], nodes: Sequence[Node]) -> bool:
    """Whether all that the first layer hands on is still in use without the second."""
    inside = {*before, *nodes}
    used = [any(user not in inside for user in node.users) for node in nodes]
    return all(kept or set(node.users) <= set(before) for node, kept in zip(before, used, strict=True))


def _outline(nodes: Sequence[Node], varying: set[Node]) -> list[Hashable]:
    places = {node: place for place, node in enumerate(nodes)}

    def operand(node: Node) -> str:
        return f"{places.get(node)} {node in varying} {[describe(value) for value in queries.values(node)]}"

    return [(node.target, repr(map_arg((node.args, node.kwargs), operand))) for node in nodes]
