"""Keeps QNN's compiler from reading past the scales of a linear with block weights.

The compiler takes the largest of `in_features` scales, and is given `out_features` of them. If those are fewer, it
reads past their end, and a huge stale value there spoils the program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
from torch.fx import Node

from pytest_qnn.compat import CHECKED, package_version

_BUILDS_ENCODING = "make_qnn_per_block_config"
_SCALES = "block_scale_offset"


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
    """Zeros follow the scales, so the program is the one that a stock export gives when it is lucky.

    `tell` is given each linear that needs them.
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
