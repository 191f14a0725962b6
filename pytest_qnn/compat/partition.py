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
