"""From what an error knows of its op to that op in the user's graph."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import NotDelegated
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.records import CpuNode, Culprit


def users_op(suspect: object, users_graph: GraphModule, trace: Trace | None) -> Node | None:
    """The user's op behind a node of the quantized graph, or its name. A quantize stands for the op beside it."""
    if isinstance(suspect, str):
        suspect = next(
            (node for node in (trace.graph if trace else users_graph).graph.nodes if node.name == suspect), None
        )
    if not isinstance(suspect, Node):
        return None
    by_name: dict[str, Node] = {each.name: each for each in users_graph.graph.nodes if queries.is_op(each)}
    near = [suspect]
    seen = {suspect}
    for each in near:
        if found := by_name.get(each.meta.get(ORIGIN, "")) if queries.is_op(each) else None:
            return found
        if found := next((tensor.op for tensor in (trace.tensors if trace else ()) if each in tensor.parts), None):
            return found
        fresh = [other for other in (*each.users, *each.all_input_nodes) if other not in seen]
        near += fresh
        seen.update(fresh)
    return None


def cpu_culprits(error: NotDelegated, scene: Scene, trace: Trace | None) -> dict[Node, Culprit]:
    """The user's ops that stay on the CPU, wholly or in part, each with the compiler's reason."""
    parts: dict[Node, dict[str, str]] = {}
    for node in error.nodes:
        if found := users_op(node.source, scene.captured.graph, trace) or _likeliest(node, scene):
            parts.setdefault(found, {})[node.op] = error.ops[node.op]
    reasons = {op: "; ".join(f"{part}: {text}" for part, text in parts[op].items()) for op in sorted(parts)}
    return {op: culprit_at(op, scene.captured.model, reason) for op, reason in reasons.items()}


def _likeliest(node: CpuNode, scene: Scene) -> Node | None:
    """For an op that a pass made and left no trace of: one of its name, or its layer's op with the most operands."""
    name = node.op.split(".")[-2].strip("_").removesuffix("_copy")
    ops: list[Node] = [op for op in scene.captured.graph.graph.nodes if queries.is_op(op)]
    if named := [op for op in ops if name in str(op.target)]:
        return named[0]
    ops = [op for op in ops if op in scene.varying]
    inside = [op for op in ops if queries.module_path(op) == node.layer]
    return max(inside or ops, key=lambda op: len(op.all_input_nodes), default=None)
