"""Random numbers. They have no reference, so their distribution is checked."""

import pytest
import torch

from pytest_qnn import NotDelegated


def drawn(pipeline, golden, precision, op):
    """What `op` adds to an input of zeros, whose calibration leaves room for it."""
    x = torch.zeros(64, 64)

    class Noise(torch.nn.Module):
        def forward(self, x):
            return x + op(x)

    module = Noise() if precision == "fp16" else pipeline.quantize(pipeline.prepare(Noise(), x), [x])
    golden(program := pipeline.lower(module, (x,)))
    return pipeline.run(program, x).outputs[0][0]


def refused(*arguments):
    with pytest.raises(NotDelegated, match="Unsupported input/output datatypes"):
        drawn(*arguments)


@pytest.mark.parametrize("op", [lambda x: torch.rand(x.shape), torch.rand_like], ids=["main", "like"])
def test_rand(qnn_pipeline, qnn_golden, qnn_precision, op):
    if qnn_precision != "8a8w":
        return refused(qnn_pipeline, qnn_golden, qnn_precision, op)
    values = drawn(qnn_pipeline, qnn_golden, qnn_precision, op)
    quantiles = torch.linspace(0, 1, 11)
    assert torch.allclose(values.quantile(quantiles), quantiles, atol=0.04)


@pytest.mark.parametrize("op", [lambda x: torch.randn(x.shape), torch.randn_like], ids=["main", "like"])
def test_randn(qnn_pipeline, qnn_golden, qnn_precision, op):
    if qnn_precision == "fp16":
        return refused(qnn_pipeline, qnn_golden, qnn_precision, op)
    values = drawn(qnn_pipeline, qnn_golden, qnn_precision, op)
    quantiles = torch.linspace(0.1, 0.9, 9)
    assert torch.allclose(values.quantile(quantiles), torch.distributions.Normal(0, 1).icdf(quantiles), atol=0.12)
