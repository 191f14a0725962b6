"""16-bit weights, and products of two 16-bit activations, which start with v73."""

import torch
from torch import nn

from pytest_qnn.cases import cases, given, randn
from tests.htp.shared import IMAGE


def both_granularities(case):
    return {"main": case.at("16a16w"), "per_tensor": case.using(per_channel=False).at("16a16w")}


@cases(**both_granularities(given(randn(1, 4, 11), in_channels=4, out_channels=6, kernel_size=3)))
def test_conv1d(case):
    case.verify(nn.Conv1d)


@cases(**both_granularities(given(IMAGE, in_channels=4, out_channels=6, kernel_size=3)))
def test_conv2d(case):
    case.verify(nn.Conv2d)


@cases(**both_granularities(given(IMAGE, in_channels=4, out_channels=6, kernel_size=3)))
def test_conv_transpose2d(case):
    case.verify(nn.ConvTranspose2d)


@cases(**both_granularities(given(randn(4, 32), in_features=32, out_features=16)))
def test_linear(case):
    case.verify(nn.Linear)


@cases(main=given(randn(2, 16, 64), randn(2, 64, 16)).at("16a8w", "16a16w"))
def test_matmul(case):
    case.verify(torch.matmul)
