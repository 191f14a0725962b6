"""The forms in which users' modules come."""

import dataclasses
import functools
import gc
import sys

import pytest
import torch
from torch import nn

from pytest_qnn import ExportError, InputError, NotDelegated
from tests.helpers import conv_relu, image, on_sm8750_emulator

pytestmark = on_sm8750_emulator


class WithoutGrad(nn.Linear):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class LooseState(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(2, 8)

    def forward(self, x):
        self.total = self.total + x
        return self.total.tanh()


def conv_norm():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()


def test_a_no_grad_region_is_quantized(export_and_verify):
    assert export_and_verify(WithoutGrad(8, 4), torch.randn(2, 8)).program.achieved_precision == "8a8w"


def test_under_inference_mode(export_and_verify):
    with torch.inference_mode():
        assert export_and_verify(conv_norm(), image(), no_cache=True).partitions == 1


@pytest.mark.parametrize("wrap", [lambda model: lambda x: model(x), functools.partial], ids=["lambda", "partial"])
def test_a_function_around_a_module(export_and_verify, wrap):
    assert export_and_verify(wrap(conv_norm()), image()).program.delegated_ops == ("aten.convolution.default",)
    state = (model := LooseState()).total
    with pytest.raises(ExportError, match=r"state that torch\.export does not see"):
        export_and_verify(wrap(model), torch.randn(2, 8))
    assert model.total is state and not state.any()


def test_a_module_that_a_function_reaches_indirectly(export_and_verify):
    models = {"main": conv_norm()}
    before = models["main"][0].weight.clone()
    result = export_and_verify(lambda x: models["main"](x), image())
    assert result.program.delegated_ops == ("aten.convolution.default",)
    assert torch.equal(models["main"][0].weight, before)


def test_state_that_export_drops_is_not_blamed_on_the_backend(export_and_verify):
    with pytest.raises(ExportError, match="Keep state in a registered buffer"):
        export_and_verify(LooseState(), torch.randn(2, 8), more_inputs=[torch.randn(2, 8)])


def test_a_batchs_keys_may_come_in_another_order(export_and_verify):
    small, large = torch.rand(2, 8), torch.rand(2, 8) * 100
    inputs, batch = ({"a": small, "b": large},), ({"b": large, "a": small},)
    result = export_and_verify(lambda given: (given["a"].sin(), given["b"] * 2), inputs, calibration=[batch])
    assert result.accuracy.sqnr_db > 35


def test_tensors_in_an_unknown_container_are_not_compiled_in(export_and_verify):
    batch = dataclasses.make_dataclass("Batch", ["mask"])(torch.rand(8))
    with pytest.raises(InputError, match=r"inputs\[1\] is a Batch that holds tensors"):
        export_and_verify(lambda x, batch: x * batch.mask, (torch.rand(8), batch))


@pytest.mark.parametrize("precision", ["8a8w", "fp16"])
def test_no_copy_of_the_weights_outlives_the_call(export_and_verify, precision):
    export_and_verify(conv_relu(), image(), no_cache=True)  # the first lowering freezes whatever exists by then
    model = nn.Linear(37, 41)
    export_and_verify(model, torch.randn(2, 37), precision=precision)
    while gc.collect():
        pass
    tensors = [held for held in gc.get_objects() if type(held) in (torch.Tensor, nn.Parameter)]
    assert [id(tensor) for tensor in tensors if tensor.shape == (41, 37)] == [id(model.weight)]


def test_a_patched_builder_is_never_answered_from_the_cache(export_and_verify, monkeypatch):
    inputs = image()
    export_and_verify(torch.tanh, inputs)
    builders = sys.modules["executorch.backends.qualcomm.builders.node_visitor_manager"]._node_visitor_dict
    monkeypatch.setattr(builders["aten.tanh.default"], "define_node", lambda *_: None)
    with pytest.raises(NotDelegated):
        export_and_verify(torch.tanh, inputs)
