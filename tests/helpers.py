"""Small modules and marks that the plugin's own tests share."""

import re

import pytest
import torch
from torch import nn

from pytest_qnn.toolchain.sdk import unsupported_host

needs_qnn = pytest.mark.skipif(bool(unsupported_host()), reason=unsupported_host() or "")
# For tests of the plugin itself that rest on how one SoC's emulator behaves.
on_sm8750_emulator = pytest.mark.qnn_requires(htp="v79", device=False, reason="measured on the SM8750 emulator")


def conv_relu(channels=4):
    return nn.Sequential(nn.Conv2d(3, channels, 3), nn.ReLU()).eval()


def image():
    return (torch.randn(1, 3, 8, 8),)


def pasted(error):
    """The arguments on a failure's `try:` line."""
    from torchao.quantization import pt2e

    line = re.search(r"^try: (.*)", error.message, re.MULTILINE)[1]
    return eval(f"dict({line})", {"MinMaxObserver": pt2e.MinMaxObserver})
