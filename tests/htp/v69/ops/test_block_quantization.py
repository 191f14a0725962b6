"""Weights quantized in blocks, which start with v69."""

from torch import nn

from pytest_qnn import LoweringError
from pytest_qnn.cases import cases, fault, given, randn


def blockwise(*inputs, **arguments):
    return given(*inputs, **arguments).at("16a4w_block")


@cases(
    main=blockwise(randn(1, 64, 4, 4), in_channels=64, out_channels=32, kernel_size=1),
    kernel3=blockwise(randn(1, 64, 4, 4), in_channels=64, out_channels=32, kernel_size=3),
)
@fault("kernel3", "block-weights-large-kernel")
def test_conv2d(case):
    case.verify(nn.Conv2d)


class NormalWeights(nn.Linear):
    """With the default, uniform weights, all blocks have nearly the same scale."""

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.normal_(self.weight, std=0.05)


@cases(
    main=blockwise(randn(4, 64), in_features=64, out_features=32),
    block64=blockwise(randn(4, 128), in_features=128, out_features=32, bias=False).using(block_size=64),
    wide=blockwise(randn(4, 64), in_features=64, out_features=256),
    wider=blockwise(randn(4, 128), in_features=128, out_features=384),
    large=blockwise(randn(4, 1536), in_features=1536, out_features=576).of(NormalWeights),
)
@fault("large", "block-weights-large-linear", htp=">=v73")
@fault("wide", "block-weights-wide-linear")
@fault("wider", "block-weights-wide-linear", raises=LoweringError)
def test_linear(case):
    case.verify(nn.Linear)
