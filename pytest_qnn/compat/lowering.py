"""Patches that are in force around one lowering. Use them only in a child process."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
from torch.fx import Node

from pytest_qnn.compat import CHECKED, package_version
from pytest_qnn.compat.digests import Speedup, is_on
from pytest_qnn.util.flatbuffer import Buffer

_BUILDS_ENCODING = "make_qnn_per_block_config"
_SCALES = "block_scale_offset"
# Fields of QnnExecuTorchOptions.
_LOG_LEVEL = 3
_DUMPS = 5  # the backend crashes as it logs that this one is set

_ERROR = 1
_INFO = 3


@contextlib.contextmanager
def after_partitioning(
    look: Callable[[list[Node], int], None], on_raise: Callable[[Node, Exception], None] | None
) -> Iterator[None]:
    """Call `look` with the nodes that stay on the CPU and the number of partitions. It may raise to stop there.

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


@dataclass
class Padding:
    """What became of the patch in one lowering. Most programs have no block weights, and do without it."""

    applied: bool = False
    problem: str = f"the lowering never called NodeVisitor.{_BUILDS_ENCODING}"

    def complaint(self) -> str:
        return (
            "the program has block weights, and the patch that keeps QNN's compiler from reading past their scales "
            f"could not be applied to executorch {package_version('executorch')}: {self.problem}. Without it, the "
            f"program can be wrong at random. Install executorch {CHECKED['executorch']}, upgrade pytest-qnn, or use "
            "a precision without blocks, such as 16a4w."
        )


@contextlib.contextmanager
def padded_block_scales(tell: Callable[[Node], None]) -> Iterator[Padding]:
    """Keep QNN's compiler from reading past the scales of a linear with block weights.

    The compiler takes the largest of `in_features` scales, and is given `out_features` of them. If those are fewer, it
    reads past their end, and a huge stale value there spoils the program. Here zeros follow the scales, so the program
    is the one that a stock export gives when it is lucky. `tell` is given each linear that needs them.
    """
    from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor

    padding = Padding()
    build = getattr(NodeVisitor, _BUILDS_ENCODING, None)
    if build is None:
        padding.problem = f"it lacks NodeVisitor.{_BUILDS_ENCODING}"
        yield padding
        return

    def padded(visitor: Any, weight: Node, *rest: Any, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        encoding, config = build(visitor, weight, *rest, **keywords)
        if _SCALES not in config:
            padding.problem = f"NodeVisitor.{_BUILDS_ENCODING} gives no {_SCALES}"
            return encoding, config
        padding.applied = True
        scales = config[_SCALES]
        shape = weight.meta["val"].shape
        if len(shape) == 2 and shape[0] < shape[1]:
            tell(next(iter(weight.users), weight))
        zeros = np.zeros(max(shape), scales.dtype)
        return encoding, config | {_SCALES: np.concatenate([scales, zeros])}

    with mock.patch.object(NodeVisitor, _BUILDS_ENCODING, padded):
        yield padding
        if getattr(NodeVisitor, _BUILDS_ENCODING) is not padded:  # a recipe has chosen its own builder
            padding.applied = True


def compiling_verbosely() -> contextlib.AbstractContextManager[object]:
    """Make QNN's compiler log at INFO level, where it counts a graph's DDR traffic.

    The option `debug` would do that too, but it is stored in the program, whose runs it makes verbose. Here only the
    compiler's own copy of the options changes. On a release that is laid out otherwise, nothing does.
    """
    from executorch.backends.qualcomm.utils import qnn_manager_lifecycle

    registry = getattr(qnn_manager_lifecycle, "QnnManagerRegistry", None)
    create = getattr(registry, "get_or_create_qnn_manager", None)
    if create is None:
        return contextlib.nullcontext()

    def verbosely(*args: Any, **kwargs: Any) -> Any:
        return create(*(_at_info_level(each) if isinstance(each, bytes) else each for each in args), **kwargs)

    return mock.patch.object(registry, "get_or_create_qnn_manager", verbosely)


def _at_info_level(options: bytes) -> bytes:
    table = Buffer(options).root()
    if table.number(_LOG_LEVEL, "i") != _ERROR or table.number(_DUMPS, "?"):
        return options
    changed = bytearray(options)
    struct.pack_into("<i", changed, table.locate(_LOG_LEVEL), _INFO)
    return bytes(changed)
