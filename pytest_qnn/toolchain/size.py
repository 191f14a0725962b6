"""How large a graph may be, and what its size does to the time and the memory of a lowering."""

from __future__ import annotations

import ctypes

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.nn import Module
from torch.nn.parameter import is_lazy

from pytest_qnn.errors import InputError
from pytest_qnn.graph import queries
from pytest_qnn.graph.reachable import Reachable

MOST_OPS = 10_000
MOST_WEIGHTS = 2_000_000_000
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


def refuse_too_many_weights(module: object) -> None:
    """Count the tensors that a module, a function or a dict of them can reach, before anything is copied."""
    if isinstance(module, ExportedProgram):
        module = [module.state_dict, module.constants]
    count = sum(tensor.numel() for tensor in Reachable.of(module).tensors if not is_lazy(tensor))
    if count > MOST_WEIGHTS:
        raise InputError(
            f"the module has {count:,} weights, and the limit is {MOST_WEIGHTS:,}, since lowering takes about 30 bytes "
            "of memory for each. Test its blocks one by one."
        )


def times_ordinary(module: object) -> float:
    """By how much the default timeout grows for this graph."""
    if not isinstance(module, GraphModule):
        return 1
    return max(1, _ops(module) / _ORDINARY_OPS, _weights(module) / _ORDINARY_WEIGHTS)


def is_heavy(module: object) -> bool:
    """Whether the graph must be lowered by itself.

    A lowering holds several copies of the weights, so two such at a time would take too much memory.
    """
    return isinstance(module, GraphModule) and _weights(module) >= _HEAVY_FROM


def _ops(graph: GraphModule) -> int:
    return sum(map(queries.is_op, graph.graph.nodes))


def _weights(module: Module) -> int:
    return sum(tensor.numel() for tensor in (*module.parameters(), *module.buffers()))


def return_freed_memory() -> None:
    """Hand freed memory back to the system.

    glibc keeps that of freed weights, and a lowering's peak would add to it.
    """
    ctypes.CDLL(None).malloc_trim(0)
