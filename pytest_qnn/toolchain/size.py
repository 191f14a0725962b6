"""How large a graph may be, and what its size does to the time and the memory of a lowering."""

from __future__ import annotations

from torch.fx import GraphModule

from pytest_qnn.errors import InputError
from pytest_qnn.graph import queries
from pytest_qnn.settings import FIELDS

MOST_OPS = 10_000
# On two slow cores, 1,000 ops take about 100 s to lower, and 35 M weights 25 s.
_ORDINARY_OPS = 1000
_ORDINARY_WEIGHTS = 100_000_000
_HEAVY_FROM = 20_000_000  # weights


def refuse_too_many_ops(graph: GraphModule) -> None:
    if (count := _ops(graph)) > MOST_OPS:
        raise InputError(
            f"the module has {count:,} ops, and the limit is {MOST_OPS:,}. Test its parts one by one. If it loops over "
            "time steps, export unrolls the loop: test one step, with its state as an input."
        )


def seconds_to_lower(module: object, timeout: float) -> float:
    """The default timeout grows with the graph. Any other is the user's word."""
    if timeout != FIELDS["timeout"].default or not isinstance(module, GraphModule):
        return timeout
    return timeout * max(1, _ops(module) / _ORDINARY_OPS, _weights(module) / _ORDINARY_WEIGHTS)


def is_heavy(module: object) -> bool:
    """A lowering holds several copies of the weights, so two such at a time would take too much memory."""
    return isinstance(module, GraphModule) and _weights(module) >= _HEAVY_FROM


def _ops(graph: GraphModule) -> int:
    return sum(map(queries.is_op, graph.graph.nodes))


def _weights(graph: GraphModule) -> int:
    return sum(tensor.numel() for tensor in (*graph.parameters(), *graph.buffers()))
