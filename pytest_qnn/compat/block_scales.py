"""Keeps QNN's compiler from reading past the scales of a linear with block weights.

The compiler takes the largest of `in_features` scales, and is given `out_features` of them. If those are fewer, it
reads past their end, and a huge stale value there spoils the program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from torch.fx import Node

_BUILDS_ENCODING = "make_qnn_per_block_config"


def padded_block_scales(tell: Callable[[Node], None]) -> contextlib.AbstractContextManager[object]:
    """Zeros follow the scales, so the program is the one that a stock export gives when it is lucky.

    `tell` is given each linear that needs them.
    """
    from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor

    build = getattr(NodeVisitor, _BUILDS_ENCODING, None)
    if build is None:  # a source checkout may have renamed it, and most programs have no block weights
        return contextlib.nullcontext()

    def padded(visitor: Any, weight: Node, *rest: Any) -> tuple[Any, dict[str, Any]]:
        encoding, config = build(visitor, weight, *rest)
        scales = config["block_scale_offset"]
        shape = weight.meta["val"].shape
        if len(shape) == 2 and shape[0] < shape[1]:
            tell(next(iter(weight.users), weight))
        zeros = np.zeros(max(shape), scales.dtype)
        return encoding, config | {"block_scale_offset": np.concatenate([scales, zeros])}

    return mock.patch.object(NodeVisitor, _BUILDS_ENCODING, padded)
