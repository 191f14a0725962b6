"""From what an error knows of its op to that op in the user's graph, and if it knows nothing, by bisection."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.taps import with_outputs
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN


def users_op(node: Node, users_graph: GraphModule, trace: Trace | None) -> Node | None:
    """The user's op behind a node of the quantized graph. A quantize stands for the op that it feeds or follows."""
    by_name: dict[str, Node] = {each.name: each for each in users_graph.graph.nodes if queries.is_op(each)}
    near, seen = [node], {node}
    for each in near:
        if found := by_name.get(each.meta.get(ORIGIN, "")) if queries.is_op(each) else None:
            return found
        if found := next((tap.op for tap in (trace.taps if trace else ()) if each in tap.parts), None):
            return found
        fresh = [other for other in (*each.users, *each.all_input_nodes) if other not in seen]
        near += fresh
        seen.update(fresh)
    return None


def by_bisection(trace: Trace, error: QnnError, attempt: Callable[[GraphModule], object]) -> Node | None:
    """The first op with which the graph up to it fails in the same way. `attempt` raises TimeoutError at the cap."""

    def fails_up_to(index: int) -> bool:
        taps = trace.taps[: index + 1]
        ends = [tap for tap in taps if _is_open(tap.origin, taps[-1].origin)]
        try:
            attempt(with_outputs(trace.graph, [tap.node for tap in ends], instead=True))
        except QnnError as other:
            return type(other) is type(error)
        return False

    # The whole graph is known to fail.
    index = bisect.bisect_left(range(len(trace.taps) - 1), True, key=fails_up_to)
    return trace.taps[index].op if trace.taps else None


def _is_open(node: Node, last: Node) -> bool:
    """Whether nothing up to `last` uses it, so that it would be dropped unless it is returned."""
    return all(last < user for user in node.users if queries.is_op(user) or user.users)
