"""The stages, called one at a time, with users' mistakes."""

import pytest
import torch

from pytest_qnn import InputError, QuantizeError
from tests.helpers import conv_relu, image, on_sm8750_emulator

pytestmark = on_sm8750_emulator


def test_a_float_module_is_not_reported_as_quantized(qnn_pipeline):
    model, (x,) = conv_relu(), image()
    with pytest.raises(QuantizeError, match="nothing in the program is quantized, so it is not 8a8w"):
        qnn_pipeline.lower(model, x)
    assert qnn_pipeline.verify(qnn_pipeline.lower(model, x, precision="fp16").pte, model, x).precision == "fp16"


def test_a_quantized_module_is_not_reported_at_another_precision(qnn_pipeline):
    model, inputs = conv_relu(), image()
    graph = qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs, precision="16a4w"), [inputs])
    program = qnn_pipeline.lower(graph, inputs, precision="16a4w")
    mistakes = {
        "8a8w": lambda: qnn_pipeline.lower(graph, inputs),
        "16a2w": lambda: qnn_pipeline.verify(program, model, inputs, precision="16a2w"),
        "16a8w": lambda: qnn_pipeline.verify(program.pte, model, inputs, quantized=graph, precision="16a8w"),
        "fp16": lambda: qnn_pipeline.export_and_verify(graph, inputs, precision="fp16"),
    }
    for precision, mistake in mistakes.items():
        with pytest.raises(QuantizeError, match=f"quantized to 16a4w, not {precision}"):
            mistake()
    assert qnn_pipeline.verify(program, model, inputs, quantized=graph).precision == "16a4w"


def test_fp16_activations_are_not_reported_as_quantized(qnn_pipeline):
    model, inputs = torch.nn.Linear(8, 4), (torch.randn(2, 8),)
    graph = qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs, precision="fp16a8w"), [inputs])
    with pytest.raises(QuantizeError, match="quantized to fp16a8w, not 8a8w"):
        qnn_pipeline.verify(qnn_pipeline.lower(graph, inputs, precision="fp16a8w"), model, inputs, precision="8a8w")


def test_each_method_has_its_own_precision(qnn_pipeline):
    model, inputs = conv_relu(), image()
    graph = qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs), [inputs])
    program = qnn_pipeline.lower({"quantized": graph, "float": model}, inputs, compiler_options={"use_fp16": True})
    assert qnn_pipeline.verify(program, model, inputs, method="quantized", quantized=graph).precision == "8a8w"
    assert qnn_pipeline.verify(program, model, inputs, method="float", precision="fp16").accuracy.sqnr_db > 50
    with pytest.raises(QuantizeError, match="so it is not 8a8w"):
        qnn_pipeline.verify(program, model, inputs, method="float")


def test_the_wrong_kind_of_argument_is_named(qnn_pipeline):
    model, inputs = conv_relu(), image()
    program = qnn_pipeline.lower(model, inputs, precision="fp16")
    mistakes = {
        r"Pass what prepare\(\) returned": lambda: qnn_pipeline.quantize(model, [inputs]),
        "Wrap it in an nn.Module": lambda: qnn_pipeline.lower(torch.relu, inputs),
        "is empty": lambda: qnn_pipeline.lower(torch.nn.ReLU(), torch.ones(0, 4)),
        "run takes a Program, not bytes": lambda: qnn_pipeline.run(program.pte, inputs),
        r"what quantize\(\) returned": lambda: qnn_pipeline.verify(program, model, inputs, quantized=model),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()
