"""Random numbers. They have no reference, so their distribution is checked."""

import pytest
import torch
from torch import nn

from pytest_qnn.cases import refusal
from pytest_qnn.cases.marks import expecting, refusal_of
from tests.htp.shared import NO_SUCH_TYPES


class Noise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x + self.draw(x)


@pytest.fixture
def check(request, qnn_pipeline, qnn_golden, qnn_soc, qnn_precision):
    def compare_deciles(draw, distribution, within):
        module, x, shares = Noise(draw), torch.zeros(64, 64), torch.linspace(0.1, 0.9, 9)
        if qnn_precision != "fp16":
            module = qnn_pipeline.quantize(qnn_pipeline.prepare(module, x), [x])
        with expecting(refusal_of(request.node, qnn_soc, qnn_precision)):
            qnn_golden(program := qnn_pipeline.lower(module, (x,)))
            (values,) = qnn_pipeline.run(program, x).outputs[0]
            assert torch.allclose(values.quantile(shares), distribution.icdf(shares), atol=within)

    return compare_deciles


# A decile of 4096 draws has a standard error of up to 0.008, or 0.027 for the normal distribution: these allow five.
@pytest.mark.parametrize("draw", [lambda x: torch.rand(x.shape), torch.rand_like], ids=["main", "like"])
@refusal("main like", NO_SUCH_TYPES, precision=("16a8w", "fp16"))
def test_rand(check, draw):
    check(draw, torch.distributions.Uniform(0, 1), within=0.04)


@pytest.mark.parametrize("draw", [lambda x: torch.randn(x.shape), torch.randn_like], ids=["main", "like"])
@refusal("main like", NO_SUCH_TYPES, precision="fp16")
def test_randn(check, draw):
    check(draw, torch.distributions.Normal(0, 1), within=0.135)
