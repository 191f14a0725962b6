"""Modules that come out wrong on SM8750, for testing that the plugin notices and explains it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.htp.common import CatConstant


class Fault(NamedTuple):
    module: Callable
    inputs: Callable
    precisions: tuple
    blame: str
    op: str
    id: str  # in the catalogue


def _logarithm(name):
    return Fault(
        lambda: getattr(torch, name),
        lambda: (torch.rand(4, 8) * 4 + 0.1,),
        ("16a8w",),
        "backend",
        name,
        "log-of-small-values",
    )


FAULTS = {
    "pow": Fault(
        lambda: lambda x: 2.0**x,
        lambda: (torch.tensor([-1.0, 0, 1, 2]),),
        ("8a8w", "16a8w"),
        "backend",
        "pow",
        "pow-scalar-base",
    ),
    "nearest": Fault(
        lambda: lambda x: F.interpolate(x, size=(1, 7), mode="nearest"),
        lambda: (torch.arange(5.0).view(1, 1, 1, 5),),
        ("fp16", "8a8w"),
        "backend",
        "upsample_nearest2d",
        "nearest-uneven",
    ),
    "ceil_mode": Fault(
        lambda: lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda: (torch.randn(1, 2, 8, 8),),
        ("fp16", "8a8w"),
        "backend",
        "avg_pool2d",
        "avg-pool-ceil-mode",
    ),
    "cat": Fault(
        CatConstant, lambda: (torch.randn(1, 2, 4, 4),), ("8a8w",), "backend", "cat", "cat-constant-after-convolution"
    ),
    "pad": Fault(
        lambda: nn.ConstantPad2d(1, 4.5),
        lambda: (torch.rand(1, 2, 4, 4),),
        ("8a8w",),
        "backend",
        "pad",
        "pad-value-outside-range",
    ),
    "scatter": Fault(
        lambda: lambda x, index: x.scatter(1, index, 0.5),
        lambda: (torch.randn(3, 4), torch.tensor([[0, 2], [1, 3], [2, 0]])),
        ("8a8w",),
        "backend",
        "scatter",
        "scatter-value-into-input",
    ),
    **{name: _logarithm(name) for name in ("log", "log2", "log10")},
    "slice_scatter": Fault(
        lambda: lambda x, source: x.slice_scatter(source, 0, 1, 3),
        lambda: (torch.rand(4, 4) * 0.1, torch.randn(2, 4)),
        ("8a8w",),
        "quantization",
        "slice_scatter",
        "join-clips-wider-operand",
    ),
}
