"""Programs with several methods, with state, and with dynamic shapes."""

import pytest
import torch
from torch import nn

from pytest_qnn import NotDelegated
from pytest_qnn.cases.marks import known
from tests.htp.common import Counter, Residual, delegates, image, quantized, read_program


def lower_and_verify_methods(pipeline, models, inputs, **options):
    graphs = {name: quantized(pipeline, models[name], inputs[name]) for name in models}
    program = pipeline.lower(graphs, inputs, **options)
    for name in models:
        pipeline.verify(program, models[name], inputs[name], quantized=graphs[name], method=name)
    return program


def test_multi_graph(qnn_pipeline):
    models = {"encode": Residual().eval(), "head": nn.Linear(8, 3)}
    program = lower_and_verify_methods(qnn_pipeline, models, {"encode": image(), "head": (torch.randn(5, 8),)})
    (_, one), (_, other) = delegates(program.pte)
    assert one == other and b"encode" in one and b"head" in one  # both graphs are in one context


def one_layer_at_two_sizes():
    layer = nn.Conv2d(512, 512, 1, bias=False)
    return {"small": layer, "large": layer}, {"small": image(512, 2), "large": image(512, 4)}


def test_weight_sharing_stores_a_weight_once(qnn_pipeline):
    models, inputs = one_layer_at_two_sizes()
    graphs = {name: quantized(qnn_pipeline, models[name], inputs[name]) for name in models}
    shared = qnn_pipeline.lower(graphs, inputs, compiler_options={"use_weight_sharing": True})
    unfused = lower_and_verify_methods(qnn_pipeline, models, inputs)
    assert len(unfused.pte) - len(shared.pte) > 0.9 * models["small"].weight.numel()  # a byte per weight


@pytest.mark.qnn_xfail(**known("weight-sharing", match="SIGSEGV"))
def test_weight_sharing_runs(qnn_pipeline):
    options = {"use_weight_sharing": True}
    assert lower_and_verify_methods(qnn_pipeline, *one_layer_at_two_sizes(), compiler_options=options).partitions == 2


@pytest.mark.parametrize(
    "on_the_cpu",
    [
        pytest.param(True, id="on_the_cpu"),
        pytest.param(
            False,
            id="in_the_delegate",
            marks=pytest.mark.qnn_xfail(**known("state-in-the-delegate")),
        ),
    ],
)
def test_state_carries_over_calls(export_and_verify, qnn_precision, on_the_cpu):
    calls = [torch.rand(2, 4) + 1 for _ in range(3)]
    state = {"skip_mutable_buffer": on_the_cpu}
    # Calibration starts from the same state and makes the same calls, so the range covers the growing total.
    result = export_and_verify(Counter(), calls[0], more_inputs=calls[1:], lowering_options=state)
    assert (result.partitions, "aten.add.Tensor" in result.program.delegated_ops) == (1, True)


def add_with_a_dynamic_height(export_and_verify, precision, *heights):
    first, *later = [(torch.randn(1, 2, height, 8), torch.randn(1, 2, height, 8)) for height in (6, *heights)]
    dims = {2: torch.export.Dim("height", min=2, max=6)}
    return export_and_verify(torch.add, first, precision=precision, dynamic_shapes=(dims, dims), more_inputs=later)


def test_dynamic_shapes_at_the_upper_bound(export_and_verify):
    (plan,) = read_program(add_with_a_dynamic_height(export_and_verify, "16a8w").program.pte).execution_plan
    assert [plan.values[index].val.shape_dynamism.name for index in plan.inputs] == ["DYNAMIC_BOUND"] * 2


@pytest.mark.qnn_xfail(**known("dynamic-shape-below-bound", match="6004"))
def test_dynamic_shapes_below_the_upper_bound(export_and_verify):
    assert add_with_a_dynamic_height(export_and_verify, "16a8w", 3).partitions == 1


@pytest.mark.parametrize("precision", ["8a8w", "fp16"])
def test_dynamic_shapes_need_16_bits(export_and_verify, precision):
    with pytest.raises(NotDelegated, match="only have static dimensions"):
        add_with_a_dynamic_height(export_and_verify, precision)
