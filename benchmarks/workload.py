"""The varied ops that the benchmarks share: each entry makes a module and its inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Case = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Op(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def _image() -> torch.Tensor:
    return torch.randn(1, 4, 8, 8)


OPS: dict[str, Callable[[], Case]] = {
    "add": lambda: (Op(torch.add), (_image(), _image())),
    "amax": lambda: (Op(lambda x: x.amax(1)), (_image(),)),
    "atan": lambda: (Op(torch.atan), (_image(),)),
    "avg_pool2d": lambda: (nn.AvgPool2d(2), (_image(),)),
    "cat": lambda: (Op(lambda x, y: torch.cat([x, y], 1)), (_image(), _image())),
    "clamp": lambda: (Op(lambda x: x.clamp(-0.5, 1)), (_image(),)),
    "conv1d": lambda: (nn.Conv1d(4, 6, 3), (torch.randn(1, 4, 11),)),
    "conv2d_relu": lambda: (nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()), (_image(),)),
    "conv_transpose2d": lambda: (nn.ConvTranspose2d(4, 6, 3), (_image(),)),
    "div": lambda: (Op(torch.div), (_image(), torch.rand(1, 4, 8, 8) + 0.5)),
    "embedding": lambda: (nn.Embedding(20, 8), (torch.randint(20, (2, 7), dtype=torch.int32),)),
    "gelu": lambda: (nn.GELU(), (_image(),)),
    "glu": lambda: (nn.GLU(), (_image(),)),
    "group_norm": lambda: (nn.GroupNorm(2, 4), (_image(),)),
    "interpolate": lambda: (Op(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")), (_image(),)),
    "linear": lambda: (nn.Linear(32, 16), (torch.randn(4, 32),)),
    "max_pool2d": lambda: (nn.MaxPool2d(2), (_image(),)),
    "mean": lambda: (Op(lambda x: x.mean((2, 3), keepdim=True)), (_image(),)),
    "mul_scalar": lambda: (Op(lambda x: x * 0.3), (_image(),)),
    "permute": lambda: (Op(lambda x: x.permute(0, 2, 3, 1)), (_image(),)),
    "sigmoid": lambda: (nn.Sigmoid(), (_image(),)),
    "softmax": lambda: (nn.Softmax(-1), (_image(),)),
    "unbind": lambda: (Op(lambda x: x.unbind(1)), (_image(),)),
    "var": lambda: (Op(lambda x: x.var(-1)), (_image(),)),
}


# BatchNorm takes the stock path a minute, which would flatter any ratio.
FOR_EQUIVALENCE: dict[str, Callable[[], Case]] = {"batch_norm": lambda: (nn.BatchNorm2d(4), (_image(),))}
_ALL = OPS | FOR_EQUIVALENCE | {"warm_up": lambda: (nn.Conv2d(4, 2, 1), (_image(),))}


def make(name: str) -> Case:
    """The same numbers in every process."""
    torch.manual_seed(0)
    module, inputs = _ALL[name]()
    return module.eval(), inputs
