"""Changing a prepared module before it is converted: its observers, and its weights by training."""

import copy

import pytest
import torch

from pytest_qnn.cases.marks import known
from tests.htp.common import Residual, backend, image


def input_scale(graph):
    (quantize,) = {user for node in graph.graph.find_nodes(op="placeholder") for user in node.users}
    return quantize.args[1]


@pytest.mark.parametrize(
    "bias",
    [
        pytest.param(False, id="no_bias"),
        pytest.param(
            True,
            id="before_a_bias",
            marks=pytest.mark.qnn_xfail(**known("rewritten-observer-before-bias")),
        ),
    ],
)
def test_rewrite_prepared_observer(qnn_pipeline, bias):
    from torchao.quantization.pt2e import FixedQParamsObserver

    model, inputs = Residual().eval(), image()
    model.first.bias = model.first.bias if bias else None
    prepared = qnn_pipeline.prepare(model, inputs)
    (observing,) = prepared.graph.find_nodes(op="placeholder")[0].users
    fixed = FixedQParamsObserver(scale=1 / 32, zero_point=128, dtype=torch.uint8, quant_min=0, quant_max=255)
    backend().rewrite_prepared_observer(prepared, {observing.target: fixed})

    graph = qnn_pipeline.quantize(prepared, [inputs])
    assert input_scale(graph) == 1 / 32
    qnn_pipeline.verify(qnn_pipeline.lower(graph, inputs), model, inputs, quantized=graph)


def test_quantization_aware_training(qnn_pipeline):
    from torchao.quantization.pt2e import FakeQuantizeBase

    model, inputs = Residual(), image()
    wanted = (inputs[0] * 3).sigmoid()
    prepared = qnn_pipeline.prepare(model, inputs, qat=True)
    fakes = [module for module in prepared.modules() if isinstance(module, FakeQuantizeBase)]
    # Two weights; the input, and each op's result but the sigmoid's, whose range is fixed.
    assert sorted((fake.quant_min, fake.quant_max) for fake in fakes) == [(-127, 127)] * 2 + [(0, 255)] * 5

    optimizer, losses = torch.optim.Adam(prepared.parameters(), lr=0.01), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((prepared(*inputs)[0] - wanted).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4

    trained = copy.deepcopy(model).eval()
    trained.load_state_dict({name.removeprefix("model."): weight for name, weight in prepared.named_parameters()})
    # The backend fixes each channel's range of weights at the first call, so what was trained is clipped to it.
    for layer, before in ((trained.first, model.first), (trained.second, model.second)):
        limit = before.weight.detach().abs().amax((1, 2, 3), keepdim=True)
        layer.weight.data.clamp_(-limit, limit)
    graph = qnn_pipeline.quantize(prepared)
    assert abs(input_scale(graph) * 255 - (inputs[0].max() - inputs[0].min())) < 1e-3
    result = qnn_pipeline.verify(qnn_pipeline.lower(graph, inputs), trained, inputs, quantized=graph)
    assert all((output - wanted).square().mean() < losses[0] / 4 for output in result.outputs)
