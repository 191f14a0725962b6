"""Looking at the partitioner's decisions before anything is compiled. Use it only in a child process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch.fx import Node

from pytest_qnn.compat.probes import Speedup, is_on


@contextlib.contextmanager
def after_partitioning(
    look: Callable[[list[Node], int], None], on_raise: Callable[[Node, Exception], None] | None
) -> Iterator[None]:
    """`look` is given the nodes that stay on the CPU and the number of partitions, and may raise to stop there.

    With `on_raise`, an op whose builder raises is told to it, and stays on the CPU.
    """
    if not is_on(Speedup.EARLY_STOP):
        yield
        return
    from executorch.backends.qualcomm.partition.qnn_partitioner import QnnOperatorSupport, QnnPartitioner

    partition = QnnPartitioner.partition
    is_supported = QnnOperatorSupport.is_node_supported

    def watched(partitioner: Any, program: Any) -> Any:
        result = partition(partitioner, program)
        left = [node for node in result.tagged_exported_program.graph.nodes if "delegation_tag" not in node.meta]
        look(left, len(result.partition_tags))
        return result

    def tolerant(support: Any, modules: Any, node: Node) -> Any:
        try:
            return is_supported(support, modules, node)
        except Exception as error:
            if on_raise is None:
                raise
            on_raise(node, error)
            support.nodes_to_wrappers.clear()
            return False

    with (
        mock.patch.object(QnnPartitioner, "partition", watched),
        mock.patch.object(QnnOperatorSupport, "is_node_supported", tolerant),
    ):
        yield


class _Refused(BaseException):
    """Its argument is the ops that would stay on the CPU."""


@contextlib.contextmanager
def without_refused_parts(
    is_op: Callable[[Node], bool], dropped: Callable[[Node, Node], None], on_raise: Callable[[Node, Exception], None]
) -> Iterator[None]:
    """For a graph of unconnected parts: a part with an op on the CPU returns one of its inputs, and computes nothing.

    `dropped` is told each such op, and that input. The passes before the partitioner are not run again.
    """
    from executorch.exir import EdgeProgramManager

    to_backend = EdgeProgramManager.to_backend

    def look(left: list[Node], _: int) -> None:
        if ops := {node.name for node in left if is_op(node)}:
            raise _Refused(ops)

    def pruned(edge: Any, partitioners: dict[str, Any]) -> Any:
        try:
            with after_partitioning(look, on_raise):
                return to_backend(edge, partitioners)
        except _Refused as refused:
            _drop(edge.exported_program(), refused.args[0], dropped)
        partitioners["forward"].partition_tags.clear()
        return to_backend(edge, partitioners)

    with mock.patch.object(EdgeProgramManager, "to_backend", pruned):
        yield


def _drop(program: Any, names: set[str], dropped: Callable[[Node, Node], None]) -> None:
    graph = program.graph
    signature = program.graph_signature
    results = list(graph.output_node().args[0])
    for op in (node for node in graph.nodes if node.name in names):
        part = [op]
        for node in part:
            part += [near for near in (*node.all_input_nodes, *node.users) if near not in part and near.op != "output"]
        given = next(node for node in part if node.name in signature.user_inputs)
        dropped(op, given)
        results = [given if result in part else result for result in results]
    graph.output_node().args = (type(graph.output_node().args[0])(results),)
    for spec, result in zip(signature.output_specs, results, strict=True):
        spec.arg = type(spec.arg)(result.name)
    graph.eliminate_dead_code()
    program.graph_module.recompile()
