"""Running a graph on the CPU, whole or in part, and leaving its state as it was."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg

from pytest_qnn.compat.internals import pytree, write_count
from pytest_qnn.graph import queries
from pytest_qnn.graph.inputs import output_leaves
from pytest_qnn.graph.reachable import Reachable
from pytest_qnn.graph.storage import DiskBackedCalls, NodeValues, TensorFile
from pytest_qnn.graph.tensors import Tensors, dense_copy

# Each hook is first given the call's position.
Compute = Callable[[int, Mapping[Node, Any]], Any]  # then the values so far; it returns a node's value
Replace = Callable[[int, Node, Any], Any]  # then a node and its value; it returns what later nodes see instead

_KEPT_VALUES_BYTES = 64 << 20


def _unchanged(position: int, node: Node, value: Any) -> Any:
    return value


class GraphInterpreter:
    """Runs one graph's nodes with hooks. Each value is dropped after its last use."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.overwritten = queries.overwritten(module)
        self._state = {node for node in queries.mutated_roots(module) if node.op == "get_attr"}
        self._inputs = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._changing = queries.input_dependent(module, state=True) | self.overwritten
        self._fx = Interpreter(module, garbage_collect_values=False)

    def run(
        self,
        calls: Iterable[Tensors],
        replace: Replace = _unchanged,
        *,
        nodes: Sequence[Node] | None = None,
        instead: Mapping[Node, Compute] | None = None,
        rescue: Callable[[Node], Any] | None = None,
    ) -> None:
        """Run each call in turn, with the state carried over.

        Args:
            replace: Sees each node's value, and may change it for the later nodes.
            nodes: The only nodes to run, in order. By default all.
            instead: How to get the value of these nodes, in place of running them.
            rescue: Gives the value of a node that raises.
        """
        nodes = list(self.module.graph.nodes) if nodes is None else nodes
        instead = instead or {}
        last_user = {source: node for node in nodes for source in node.all_input_nodes}
        # Dequantizing the weights can take most of a call's time, and gives the same each time.
        several = not isinstance(calls, Sequence) or len(calls) > 1
        reused = {node for node in nodes if several and queries.is_dequantize(node) and node not in self._changing}
        weights: dict[Node, Any] = {}
        state = [queries.attribute(self.module, node) for node in self._state.intersection(nodes)]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), restored(state):
            for position, call in enumerate(calls):
                values: dict[Node, Any] = {}
                for node in nodes:
                    try:
                        if node in instead:
                            value = instead[node](position, values)
                        else:
                            value = weights[node] if node in weights else self._compute(node, call, values)
                    except (RuntimeError, IndexError):
                        if rescue is None:
                            raise
                        value = rescue(node)
                    if node in reused:
                        weights[node] = value
                    values[node] = replace(position, node, value)
                    for source in node.all_input_nodes:
                        if last_user[source] is node:
                            values.pop(source, None)

    def _compute(self, node: Node, call: Tensors, values: Mapping[Node, Any]) -> Any:
        if node.op == "placeholder":
            return dense_copy(call[self._inputs[node]])
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        value = getattr(self._fx, node.op)(node.target, args, kwargs)
        return value.detach() if isinstance(value, torch.nn.Parameter) else value


def run_graph(
    module: GraphModule, calls: Iterable[Tensors], instead: Mapping[Node, Compute] | None = None
) -> DiskBackedCalls:
    """Return each call's outputs."""
    outputs = DiskBackedCalls()

    def collect(position: int, node: Node, value: Any) -> Any:
        if node.op == "output":
            outputs.append(list(map(dense_copy, output_leaves(value))))
        return value

    GraphInterpreter(module).run(calls, collect, instead=instead)
    return outputs


def evaluate(
    module: GraphModule,
    calls: Iterable[Tensors],
    replace: Replace = _unchanged,
    keep: Collection[Node] | None = None,
    rescue: Callable[[Node], Any] | None = None,
    after: Callable[[Any], None] | None = None,
) -> list[NodeValues]:
    """Return for each call the value of every node, or of those in `keep`, as it was before `replace`.

    If `after` is given, it gets each call's values instead, and they are then dropped.
    """
    interpreter = GraphInterpreter(module)
    file = TensorFile(_KEPT_VALUES_BYTES)
    found: list[NodeValues] = []
    values = NodeValues(file)

    def note(position: int, node: Node, value: Any) -> Any:
        nonlocal values
        if keep is None or node in keep:
            may_change = node in interpreter.overwritten or (interpreter.overwritten and node.op == "output")
            kept = pytree.tree_map_only(torch.Tensor, torch.clone, value) if may_change else value
            values[node] = tuple(kept) if node.op == "output" and isinstance(kept, list | tuple) else kept
        replaced = replace(position, node, value)
        if node.op == "output":
            (after or found.append)(values)
            values = NodeValues(TensorFile(_KEPT_VALUES_BYTES) if after else file)
        return replaced

    interpreter.run(calls, note, rescue=rescue)
    return found


def state_of(module: GraphModule) -> list[torch.Tensor]:
    """The tensors that a run of the graph may change."""
    return [queries.attribute(module, node) for node in queries.mutated_roots(module) if node.op == "get_attr"]


@contextlib.contextmanager
def restored(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    saved = [(tensor, write_count(tensor), tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, version, before in saved:
                if write_count(tensor) != version:
                    tensor.copy_(before)


@contextlib.contextmanager
def left_as_found(model: object) -> Iterator[Reachable]:
    """Undo whatever running `model` changes in the attributes, globals and tensors that it can reach."""
    reachable = Reachable.of(model)
    dense = [x for x in reachable.tensors if x.layout == torch.strided and x.device.type == "cpu"]
    changeable = [x for x in dense if not (isinstance(x, torch.nn.Parameter) or torch.nn.parameter.is_lazy(x))]
    try:
        with restored(changeable):
            yield reachable
    finally:
        reachable.restore()
