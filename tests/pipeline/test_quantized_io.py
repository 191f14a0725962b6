"""Tensors that cross a program's boundary as integers, and programs that ExecuTorch's pass has split."""

import pytest
import torch
from torch import nn

from pytest_qnn import InputError, OutputMismatch
from pytest_qnn.toolchain.encodings import IoEncodings
from pytest_qnn.toolchain.pte import read_method
from tests.helpers import conv_relu, image, on_sm8750_emulator

pytestmark = on_sm8750_emulator


def encodings_of(program):
    return IoEncodings.of(program.pte, read_method(program.pte, "forward"))


def test_a_frame_goes_in_as_floats_or_as_integers(qnn_pipeline):
    model, (frame,) = conv_relu(), image()
    result = qnn_pipeline.export_and_verify(model, frame, quantized_io=True, profile=True, iterations=2, warmup=0)
    inputs, outputs = encodings_of(result.program)
    integers = inputs[0].quantize(frame)
    assert (integers.dtype, result.outputs[0].dtype) == (torch.uint8, torch.float32)
    for given in (frame, integers):
        ((raw,),) = qnn_pipeline.run(result.program, given).outputs
        assert outputs[0].dequantize(raw).equal(result.outputs[0])
    assert qnn_pipeline.verify(result.program, model, integers, more_inputs=[frame]).outputs[0].equal(result.outputs[0])
    with pytest.raises(OutputMismatch):
        qnn_pipeline.verify(result.program.pte, conv_relu(), integers, no_diagnosis=True)


def test_state_that_is_fed_back_has_one_scale(export_and_verify):
    layer = nn.Linear(8, 8)
    step = lambda x, state: (layer(x) + state / 2).tanh()  # noqa: E731
    inputs = torch.randn(4, 8), torch.rand(4, 8) / 2
    feedback = lambda inputs, outputs: (inputs[0], *outputs)  # noqa: E731
    result = export_and_verify(step, inputs, feedback=feedback, steps=3, precision="16a8w", quantized_io={"state", 0})
    inputs, outputs = encodings_of(result.program)
    assert inputs == {1: outputs[0]}


def test_a_program_from_executorchs_own_pass_is_verified(qnn_pipeline):
    from executorch.backends.qualcomm._passes import TagQuantIO
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls

    def integers_out(node):
        return torch.uint8 if any(user.op == "output" for user in node.users) else None

    passes = get_qnn_pass_manager_cls().get_capture_program_passes()
    passes[TagQuantIO] = {"activate": True, "args_kwargs_defaults": {"get_quant_io_dtype_fn": integers_out}}
    model, inputs = conv_relu(), image()
    quantized = qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs), [inputs])
    program = qnn_pipeline.lower(quantized, inputs, lowering_options={"passes_job": passes})
    assert list(encodings_of(program).outputs) == [0]
    assert all(layer.checked for layer in qnn_pipeline.verify(program, model, inputs).layers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantized_io": {"frame"}}, r"'frame', which is no float input .* \['input'\]"),
        ({"quantized_io": {1}}, r"float outputs are \[0\]"),
        ({"quantized_io": 0.5}, "must be True, or input names"),
        ({"quantized_io": True, "precision": "fp16"}, "needs integer activations"),
    ],
)
def test_what_cannot_be_quantized_is_refused(export_and_verify, options, message):
    with pytest.raises(InputError, match=message):
        export_and_verify(conv_relu(), image(), **options)


def test_a_program_in_two_shards_has_each_op_checked(export_and_verify):
    from executorch.backends.qualcomm._passes import FoldQDQ
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
    from executorch.extension.llm.custom_ops.model_sharding import get_split_graph_pass

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))

        def forward(self, x):
            return self.layers(x)

    manager = get_qnn_pass_manager_cls()
    split, setting = get_split_graph_pass(4, shares=2)
    options = {
        "passes_job": manager.get_capture_program_passes() | {split: setting},
        "dep_table": manager.get_passes_dependency_for_capture_program() | {split: [FoldQDQ]},
        "skip_node_op_set": {"llama.fallback.default"},
    }
    allowed = {"allow_cpu": options["skip_node_op_set"], "precision": "16a8w"}
    result = export_and_verify(Stack(), torch.randn(4, 8), lowering_options=options, **allowed)
    assert result.partitions == 2 and all(layer.checked for layer in result.layers)
