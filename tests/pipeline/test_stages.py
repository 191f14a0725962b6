"""The stages, called one at a time, with users' mistakes."""

import contextlib
import dataclasses
import inspect
import typing

import pytest
import torch

from pytest_qnn import InputError, OutputMismatch, Pipeline, QuantizeError
from pytest_qnn.pipeline import options
from pytest_qnn.precision import PRECISIONS, PrecisionName
from pytest_qnn.settings import FIELDS, PER_TEST
from pytest_qnn.targets.emulator import Emulator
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
    program = qnn_pipeline.lower(graph, inputs)
    mistakes = {
        "8a8w": lambda: qnn_pipeline.lower(graph, inputs, precision="8a8w"),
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


def test_keywords_in_another_order_than_the_programs_are_refused(qnn_pipeline):
    module, inputs = lambda a, b: a - b, {"a": torch.randn(8), "b": torch.randn(8)}
    program = qnn_pipeline.export_and_verify(module, inputs, precision="fp16").program
    with pytest.raises(InputError, match="Give them in that order"):
        qnn_pipeline.verify(program, module, dict(reversed(inputs.items())))


def test_an_op_left_in_float_fails_in_stages_as_in_one_call_unless_it_is_allowed(qnn_pipeline):
    model, inputs = lambda x: torch.nn.functional.relu6(x), (torch.randn(4, 8),)
    with pytest.raises(QuantizeError, match=r"aten\.relu6\.default stayed in float") as whole:
        qnn_pipeline.export_and_verify(model, inputs, precision="16a8w", no_diagnosis=True)
    with pytest.raises(QuantizeError) as in_stages:
        qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs, precision="16a8w"), [inputs])
    assert in_stages.value.message == whole.value.message
    graph = qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs), [inputs], allow_float="aten.relu6")
    assert torch.equal(graph(*inputs)[0], model(*inputs))


def test_a_failure_in_quantize_names_the_prepared_precision(qnn_pipeline):
    with pytest.raises(InputError, match="no calibration data") as caught:
        qnn_pipeline.quantize(qnn_pipeline.prepare(conv_relu(), image(), precision="16a4w"))
    assert caught.value.precision == "16a4w"


def test_no_speedups_reaches_every_stage(monkeypatch):
    monkeypatch.setattr("pytest_qnn.graph.capture.lowers_like_strict_export", lambda _: pytest.fail("a speed-up ran"))
    model, inputs = conv_relu(), image()
    with contextlib.closing(Pipeline("SM8750", device=(), no_speedups=True)) as pipeline:
        assert pipeline.verify(pipeline.lower(model, inputs, precision="fp16"), model, inputs).accuracy.sqnr_db > 50


def test_a_mismatch_that_does_not_repeat_says_so_and_names_the_cpu(export_and_verify, monkeypatch):
    with pytest.raises(OutputMismatch) as steady:
        export_and_verify(torch.nn.ConstantPad2d(1, 4.5), torch.rand(1, 2, 4, 4))
    run = Emulator.run

    def spoiled_when_shared(self, job, settings):
        execution = run(self, job, settings)
        return execution if job.fresh_process else dataclasses.replace(execution, outputs=[(-execution.outputs[0][0],)])

    monkeypatch.setattr(Emulator, "run", spoiled_when_shared)
    with pytest.raises(OutputMismatch, match="This output does not repeat"):
        export_and_verify(torch.relu, torch.randn(8))
    assert "does not repeat" not in steady.value.message
    assert steady.value.where.endswith(f"emulator on {torch.cpu.get_capabilities()['cpu_name']}")


def test_the_typed_keywords_are_the_real_ones():
    parameters = inspect.signature(Pipeline.export_and_verify).parameters
    keywords = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert set(options.CallSettings.__annotations__) == set(PER_TEST)
    assert set(options.Options.__annotations__) == keywords | set(PER_TEST)
    assert set(options.PipelineSettings.__annotations__) <= set(FIELDS)
    assert set(typing.get_args(PrecisionName)) == set(PRECISIONS)


@pytest.mark.parametrize("name", [name for name in vars(Pipeline) if not name.startswith("_")])
def test_each_argument_is_typed_and_documented(name):
    method = getattr(Pipeline, name)
    for parameter in list(inspect.signature(method).parameters.values())[1:]:
        assert parameter.annotation not in ("Any", parameter.empty)
        assert parameter.name in method.__doc__.partition("Args:")[2]
