"""Ordinary inputs that the stack mishandles: each works, or is refused with its cause and fix."""

import dataclasses
import types
from collections import namedtuple

import pytest
import torch
from torch import nn

from pytest_qnn import ExportError, InputError, OutputMismatch
from pytest_qnn.graph.inputs import Signature
from tests.helpers import conv_relu, image, on_sm8750_emulator
from tests.htp.common import Counter

pytestmark = on_sm8750_emulator
Pair = namedtuple("Pair", "low high")
LAYOUTS = {
    "channels_last": lambda x: x.to(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(2, 3),
    "sliced": lambda x: x.repeat(1, 1, 2, 1)[:, :, ::2],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_and_weights_give_the_contiguous_result(export_and_verify, layout):
    model, x = conv_relu(), LAYOUTS[layout](*image())
    model[0].weight = nn.Parameter(LAYOUTS[layout](model[0].weight.detach()))
    strides = model[0].weight.stride()
    strided = export_and_verify(model, (x,), no_cache=True)
    assert (model[0].weight.stride(), "0.weight had to be made contiguous" in strided.notes[0]) == (strides, True)
    model[0].weight = nn.Parameter(model[0].weight.detach().contiguous())
    assert torch.equal(strided.outputs[0], export_and_verify(model, (x.contiguous(),)).outputs[0])


def test_strided_constant_of_a_function(export_and_verify):
    weight, x = torch.randn(6, 4).t(), torch.randn(2, 6)
    result = export_and_verify(lambda x: nn.functional.linear(x, weight), (x,), precision="fp16")
    torch.testing.assert_close(result.outputs[0], x @ weight.t(), atol=0.02, rtol=0.01)


@pytest.mark.parametrize(
    ("module", "x", "message"),
    [
        pytest.param(
            torch.relu, torch.ones(2, dtype=torch.float64), r"inputs\[0\] is float64.*\.float\(\)", id="f64_in"
        ),
        pytest.param(torch.Tensor.double, torch.ones(2), r"output 0 is float64.*\.float\(\)", id="f64_out"),
        pytest.param(torch.relu, torch.ones(0, 4), r"inputs\[0\] is empty", id="empty"),
        pytest.param(torch.neg, torch.tensor([2**31]), "beyond the int32 range", id="int64_in"),
        pytest.param(lambda x: x * 2**20, torch.tensor([2**20]), "output 0 holds int64", id="int64_out"),
        pytest.param(torch.relu, torch.tensor([1.0, torch.nan]), "NaN or inf", id="nan"),
        pytest.param(torch.log, torch.tensor([1.0, 0.0]), "aten.log.default gives NaN or inf", id="inf_inside"),
        pytest.param(nn.Sequential(nn.Dropout()), torch.ones(4), r"0 has dropout.*\.eval\(\)", id="dropout"),
        pytest.param(nn.BatchNorm1d(4), torch.ones(2, 4), r"BatchNorm in training.*\.eval\(\)", id="batch_norm"),
        pytest.param(nn.ReLU, torch.ones(4), "Pass an instance", id="class"),
        pytest.param(nn.Linear(3, 2), torch.ones(4), "fails on these inputs in plain PyTorch", id="wrong_shape"),
        pytest.param(lambda x: None, torch.ones(4), "returns no tensor", id="nothing"),
        pytest.param(lambda x: (x + 1, x.sum().item()), torch.ones(4), "Python number", id="item"),
    ],
)
def test_refused(export_and_verify, module, x, message):
    with pytest.raises(InputError, match=message):
        export_and_verify(module, (x,))


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        pytest.param([torch.ones(4), torch.full((4,), torch.inf)], "batch 1 holds NaN or inf", id="inf"),
        pytest.param([], "no calibration data", id="none"),
        pytest.param([torch.ones(3)], "drop_last", id="shape"),
        pytest.param([(torch.ones(4), torch.ones(1))], "Drop labels", id="labels"),
        pytest.param(torch.ones(4), r"pass \[batch\]", id="bare"),
    ],
)
def test_bad_calibration(export_and_verify, calibration, message):
    with pytest.raises(InputError, match=message):
        export_and_verify(torch.relu, (torch.randn(4),), calibration=calibration)


def test_a_later_call_beyond_the_dynamic_bound(export_and_verify):
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    with pytest.raises(InputError, match="Keep them within dynamic_shapes"):
        export_and_verify(torch.relu, torch.ones(8, 4), dynamic_shapes=shapes, more_inputs=[torch.ones(12, 4)])


def test_control_flow_on_values_is_an_export_error(export_and_verify):
    with pytest.raises(ExportError, match="control flow"):
        export_and_verify(lambda x: x + 1 if x.sum() > 0 else x - 1, (torch.ones(4),))


@pytest.mark.parametrize("value", [0.0, -1.0], ids=["inf", "nan"])
def test_non_finite_fp16_output_is_a_mismatch(export_and_verify, value):
    with pytest.raises(OutputMismatch, match=r"inf|nan"):
        export_and_verify(torch.rsqrt, (torch.tensor([1.0, 4.0, value]),), precision="fp16")


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


def test_nested_arguments_and_outputs(export_and_verify, qnn_precision):
    def module(pair, scale, *, shift, mode):
        assert mode == "plain"
        return {"pair": Pair(pair.low * scale, pair.high + shift["by"]), "rest": [None, 7, Boxed(pair.low.relu())]}

    low, high, shift = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    result = export_and_verify(module, (Pair(low, high), 2.5), {"shift": {"by": shift}, "mode": "plain"})
    scaled, shifted, nothing, seven, rectified = result.outputs
    assert (nothing, seven) == (None, 7)
    torch.testing.assert_close((scaled, shifted, rectified), (low * 2.5, high + shift, low.relu()), atol=0.1, rtol=0)


def test_mutated_buffer_starts_from_the_modules_state(export_and_verify, qnn_precision):
    model, x = Counter(), torch.rand(2, 4)
    result = export_and_verify(model, (x,), calibration=[x] * 4)
    torch.testing.assert_close(result.outputs[0], (5 + x) * 2, atol=0.1, rtol=0)
    assert torch.equal(model.total, torch.full((2, 4), 5.0))


def test_state_behind_a_function_is_left_alone(export_and_verify):
    model, x = Counter(), torch.rand(2, 4)
    result = export_and_verify(lambda x: model(x), (x,), precision="fp16")
    torch.testing.assert_close(result.outputs[0], (5 + x) * 2, atol=0.1, rtol=0)
    assert torch.equal(model.total, torch.full((2, 4), 5.0))


def test_a_counter_behind_another_object_is_left_alone_and_starts_right(export_and_verify):
    class Steps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(4))

        def forward(self, x):
            return x * self.count.add_(1)

    box, x = types.SimpleNamespace(model=Steps()), torch.rand(2, 4)
    result = export_and_verify(lambda x: box.model(x), x, precision="fp16")
    torch.testing.assert_close(result.outputs[0], 2 * x, atol=0.01, rtol=0)
    assert torch.equal(box.model.count, torch.ones(4))


def test_mutated_input_is_left_alone(export_and_verify, qnn_precision):
    x = torch.randn(2, 8)
    before = x.clone()
    with pytest.raises(InputError, match="writes to its input x, and a program cannot"):
        export_and_verify(lambda x: x.mul_(2).relu(), (x,))
    result = export_and_verify(lambda x: x.mul_(2).relu_(), (x,))
    assert torch.equal(x, before) and "only returns that as output 0" in result.notes[0]
    torch.testing.assert_close(result.outputs, ((before * 2).relu(),), atol=0.05, rtol=0)


class Slotted:
    __slots__ = ["value"]

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: types.SimpleNamespace(layers=[types.SimpleNamespace(keys=x)]),
        lambda x: Slotted({"a": Slotted(x)}),
        lambda x: types.SimpleNamespace(some={x}),
    ],
    ids=["attributes", "slots", "set"],
)
def test_a_tensor_deep_in_an_object_is_not_compiled_in(wrap):
    with pytest.raises(InputError, match=r"inputs\[1\] is a .* that holds tensors"):
        Signature((torch.ones(2), wrap(torch.ones(2))))
    assert Signature((torch.ones(2), wrap(3))).notes == []


def test_a_cache_that_the_module_fills_is_left_empty(export_and_verify):
    cache = pytest.importorskip("transformers", reason="could not import transformers").DynamicCache()

    def step(x, cache):
        return cache.update(x * 2, x, 0)[0] + 1

    x = torch.randn(1, 2, 3, 4)
    assert export_and_verify(step, (x, cache), precision="fp16").outputs[0].shape == x.shape
    assert cache.get_seq_length() == 0
    step(x, cache)
    with pytest.raises(InputError, match="DynamicCache that holds tensors"):
        export_and_verify(step, (x, cache), precision="fp16")
