"""The one way to cut a part out of a graph: for reading ops, for bisection and for reproducers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from pytest_qnn.graph import queries


@dataclass(frozen=True)
class Segment:
    """The nodes that compute `results` from the graph's inputs and from the tensors at which it was cut."""

    module: GraphModule  # the whole graph, to which all these nodes belong
    results: tuple[Node, ...]
    cut_at: tuple[Node, ...]
    nodes: tuple[Node, ...]
    own_outputs: tuple[Node, ...] = ()  # of the whole graph, which it returns before its results

    @property
    def graph_inputs(self) -> list[int]:
        """The positions of the whole graph's inputs that it takes. Without a cut it takes all, as the graph does."""
        placeholders = self.module.graph.find_nodes(op="placeholder")
        return [at for at, node in enumerate(placeholders) if node in self.nodes or not self.cut_at]

    def as_graph(self) -> GraphModule:
        """A graph of its own, with only its own weights. It takes `graph_inputs`, and then the tensors of `cut_at`."""
        graph = Graph()
        placeholders = self.module.graph.find_nodes(op="placeholder")
        copies = {placeholders[at]: graph.node_copy(placeholders[at]) for at in self.graph_inputs}
        cuts = {node: graph.placeholder(f"cut_{node.name}") for node in self.cut_at}
        written = {queries.writes_to(node) for node in self.nodes}
        for node, placeholder in cuts.items():
            if queries.is_dequantize(node):  # it is quantized again, with the same scale
                quantize = graph.node_copy(node.all_input_nodes[0], lambda _, source=placeholder: source)  # type: ignore[misc]
                for twin in (twin for twin in queries.twins(node) if not twin.users.keys().isdisjoint(self.nodes)):
                    copies[twin] = graph.node_copy(twin, lambda _, source=quantize: source)  # type: ignore[misc]
            else:
                copies[node] = _cloned(graph, placeholder) if node in written else placeholder
        overwritten = queries.overwritten(self.module)
        returned = {}
        for node in self.nodes:
            if node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in overwritten and node in self.results:  # it is returned as it was made
                is_quantized = queries.is_dequantize(node)
                returned[node] = (
                    graph.node_copy(node, copies.__getitem__) if is_quantized else _cloned(graph, copies[node])
                )
        own = [copies[node] for node in self.own_outputs]
        graph.output((*own, *(returned.get(node, copies[node]) for node in self.results)))
        module = GraphModule(self.module, graph)
        graph.eliminate_dead_code()
        module.recompile()
        return module


class Cutter:
    """Cuts segments out of one graph. A write in place or to state goes wherever its effect is read."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._writes: dict[Node, list[Node]] = defaultdict(list)  # by the tensor whose memory they change
        for node in module.graph.nodes:
            if queries.writes_to(node):
                self._writes[queries.root(node)].append(node)
        self._roots = {node: queries.root(node) for node in module.graph.nodes} if self._writes else {}
        # Where a tensor is read through an older name after a write, that name's value does not tell what is read.
        self._aliased = {
            root
            for node, root in self._roots.items()
            for write in self._writes.get(root, ())
            if root.op == "get_attr" or (node < write and any(write < user for user in node.users))
        }

    def can_cut_at(self, node: Node) -> bool:
        """Whether the node's value, as it was made, is all that its users need to know of it."""
        return all(self._roots.get(twin) not in self._aliased for twin in queries.twins(node))

    def segment(self, results: Sequence[Node], known: Collection[Node] = ()) -> Segment:
        """Cut at each tensor in `known` that the results need, unless it is one of them."""
        own = {twin for node in results for twin in queries.twins(node)}
        cut_at = set()
        nodes = set()
        pending = list(results)
        while pending:
            node = pending.pop()
            cut = None if node in own else next((twin for twin in queries.twins(node) if twin in known), None)
            if cut:
                cut_at.add(cut)
            elif node not in nodes:
                nodes.add(node)
                pending += node.all_input_nodes
                for source in node.all_input_nodes:
                    pending += () if source in known else self._writes_before(node, source)
        return Segment(self._module, tuple(results), tuple(sorted(cut_at)), tuple(sorted(nodes)))

    def whole(self, results: Sequence[Node]) -> Segment:
        """The graph uncut, with these results as further outputs."""
        nodes = tuple(node for node in self._module.graph.nodes if node.op != "output")
        return Segment(self._module, tuple(results), (), nodes, tuple(queries.outputs(self._module)))

    def _writes_before(self, user: Node, source: Node) -> list[Node]:
        """The writes that `user` sees in `source`. For state, those of the call before count too."""
        root = self._roots.get(source)
        if root not in self._aliased:
            return []
        return [write for write in self._writes[root] if write < user or root.op == "get_attr"]


def _cloned(graph: Graph, node: Node) -> Node:
    return graph.call_function(torch.ops.aten.clone.default, (node,))
