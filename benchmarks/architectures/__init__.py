"""Widely used architectures, shrunk, with seeded weights that are like trained ones.

They come unchanged from transformers, timm and torchvision. Those that these lack are written here, and say so.
"""

import functools
from typing import Any

import torch
from torch import nn

from benchmarks.architectures import audio, classifiers, dense, diffusion, held_back, temporal, text
from benchmarks.architectures.weights import imitate_training

CALIBRATION_CALLS = 256

_FAMILIES = (text, classifiers, dense, temporal, audio, diffusion, held_back)
ZOO = {name: architecture for family in _FAMILIES for name, architecture in family.ARCHITECTURES.items()}
HELD_BACK = frozenset(held_back.ARCHITECTURES)


def build(name: str) -> nn.Module:
    """The module in eval mode, with the same weights each time."""
    torch.manual_seed(0)
    module = ZOO[name].build().eval()
    imitate_training(module, ZOO[name].call)
    return module


def make(name: str) -> tuple[nn.Module, Any, list[Any]]:
    """The module, its inputs, and other calls to calibrate on."""
    return build(name), ZOO[name].call(), [ZOO[name].call() for _ in range(CALIBRATION_CALLS)]


# The builders of the causal decoders, which are plain transformers models with 200 tokens and room for 40 positions.
DECODERS = {name: functools.partial(build, name) for name, each in ZOO.items() if each.kind.startswith("text decoder")}
