"""One call, the staged calls and a replay are one pipeline, and say the same."""

import argparse
import contextlib
import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pytest_qnn
from benchmarks.networks import Op
from pytest_qnn import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QnnError, apply_workarounds
from pytest_qnn.cli import run
from pytest_qnn.targets.emulator import Emulator
from pytest_qnn.toolchain.pte import read_method
from tests.accuracy.test_ops import RESIZE, diluted, spoil_runs
from tests.helpers import on_sm8750_emulator
from tests.pipeline.test_models import Step, classifier

pytestmark = on_sm8750_emulator
SCALES = torch.tensor([640.0] * 4 + [1.0] * 4)


def around(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), Op(function), nn.Tanh()).eval(), torch.randn(1, 3, 8, 8)


FAILURES = {
    "hidden_op": (diluted, OutputMismatch, "upsample_nearest2d", ["nearest-uneven"]),
    "wrong_output": (
        lambda: around(lambda x: F.interpolate(x, size=(5, 5))),
        OutputMismatch,
        "upsample_nearest2d",
        ["nearest-uneven"],
    ),
    "loss": (lambda: (Op(lambda x: x.sigmoid() * SCALES), torch.randn(16, 8)), OutputMismatch, "mul", []),
    "lowering": (lambda: around(lambda x: F.max_pool2d(x, 2)), LoweringError, "max_pool2d", ["pool-without-stride"]),
    "cpu": (lambda: around(lambda x: x.softmax(0) * x), NotDelegated, "softmax", []),
    "crash": (lambda: around(torch.exp), ExecutionError, "exp", []),
}


def staged(pipeline, module, x, **options):
    graph = pipeline.quantize(pipeline.prepare(module, x, **options), [x])
    return pipeline.verify(pipeline.lower(graph, x), module, x)


def replay(folder):
    parser = argparse.ArgumentParser()
    run.add_arguments(parser)
    return run.main(parser.parse_args([str(folder), "--output", str(folder / "out")]))


def told_by(call, *arguments):
    with pytest.raises(QnnError) as caught:
        call(*arguments)
    error = caught.value
    culprit = error.culprit.op, error.culprit.module, error.culprit.shapes
    return error, (type(error), getattr(error, "blame", None), culprit, [fault.id for fault in error.faults])


@pytest.mark.parametrize("kind", FAILURES)
def test_each_way_gives_the_same_verdict_culprit_and_faults(qnn_pipeline, monkeypatch, kind):
    make, error_class, op, faults = FAILURES[kind]
    real = Emulator.run

    def crashes_with_an_exp(self, job, settings):
        if kind == "crash" and b"aten_exp" in job.pte:
            raise ExecutionError("the emulator failed: the process crashed with SIGSEGV")
        return real(self, job, settings)

    monkeypatch.setattr(Emulator, "run", crashes_with_an_exp)
    case = make()
    error, told = told_by(qnn_pipeline.export_and_verify, *case)
    assert (told[0], told[2][0].split(".")[1], told[3]) == (error_class, op, faults)
    assert told_by(staged, qnn_pipeline, *case)[1] == told
    assert told_by(replay, error.artifacts)[1] == told


def test_a_replay_of_ops_on_the_cpu_fails_though_the_cache_had_the_program(export_and_verify):
    case = FAILURES["cpu"][0]()
    export_and_verify(*case, allow_cpu={"aten._softmax.default"})
    error, told = told_by(export_and_verify, *case)
    assert (error.artifacts / "model.pte").exists() and told_by(replay, error.artifacts)[1] == told


def test_each_way_passes_a_healthy_module(qnn_pipeline, monkeypatch, capsys):
    case = diluted(faulty=False)
    whole, in_stages = qnn_pipeline.export_and_verify(*case), staged(qnn_pipeline, *case)
    assert torch.equal(whole.outputs[0], in_stages.outputs[0]) and whole.accuracy == in_stages.accuracy
    assert [(each.op, each.sqnr_db, each.checked) for each in whole.layers] == [
        (each.op, each.sqnr_db, True) for each in in_stages.layers
    ]
    with monkeypatch.context() as once, pytest.raises(OutputMismatch) as caught:  # only a failure leaves a folder
        spoil_runs(once, lambda call: (call[0] * 2, *call[1:]))
        qnn_pipeline.export_and_verify(*case, no_diagnosis=True)
    assert replay(caught.value.artifacts) == 0 and "the outputs match" in capsys.readouterr().out


def test_a_results_program_is_verified_again_with_its_graph_its_work_arounds_and_its_allowances(qnn_pipeline):
    model, x = diluted()
    rewritten = qnn_pipeline.export_and_verify(model, x, workarounds=True)
    excused = qnn_pipeline.export_and_verify(model, x, allow_inexact={RESIZE})
    unchecked = qnn_pipeline.export_and_verify(model, x, outputs_only=True)
    with contextlib.closing(pytest_qnn.Pipeline("SM8750")) as other:
        again = other.verify(rewritten.program, model, x.flip(-1))
        assert again.workarounds == rewritten.workarounds and all(layer.checked for layer in again.layers)
        assert again.accuracy.backend_sqnr_db > 30
        assert any("allow_inexact accepts it" in note for note in other.verify(excused.program, model, x).notes)
        with pytest.raises(OutputMismatch, match="nearest-uneven"):
            other.verify(unchecked.program, model, x, no_diagnosis=True)
        with pytest.raises(pytest_qnn.InputError, match="and the program takes float32"):
            other.verify(rewritten.program, model, x[..., :3])

    program = rewritten.program
    assert copy.deepcopy(program).origins == program.origins
    assert not dataclasses.replace(program, pte=excused.program.pte).origins
    stored = pickle.loads(pickle.dumps(program))
    assert stored == program and "only the outputs" in qnn_pipeline.verify(stored, model, x).notes[0]


def test_prepare_takes_workarounds_and_layer_precision(qnn_pipeline):
    result = staged(qnn_pipeline, *diluted(), workarounds=True, layer_precision={"4": "16a8w"})
    assert [(fault.id, fault.op) for fault in result.workarounds] == [("nearest-uneven", RESIZE)]
    assert result.program.achieved_precision == "16a+8a8w" and all(layer.checked for layer in result.layers)
    with pytest.raises(pytest_qnn.QuantizeError, match="no result of that layer has it"):
        staged(
            qnn_pipeline,
            nn.Sequential(nn.Linear(8, 8), nn.Flatten(0)),
            torch.randn(2, 8),
            layer_precision={"1": "16a8w"},
        )


def test_prepare_takes_dynamic_shapes(qnn_pipeline):
    model, inputs = Op(lambda x: x + x + x), torch.randn(1, 2, 8, 4)
    shapes = ({2: torch.export.Dim("rows", min=2, max=8)},)
    prepared = qnn_pipeline.prepare(model, inputs, dynamic_shapes=shapes, precision="16a8w")
    program = qnn_pipeline.lower(qnn_pipeline.quantize(prepared, [inputs, inputs[:, :, :5]]), inputs)
    assert read_method(program.pte, "forward").inputs[0].dynamic
    assert all(each.checked for each in qnn_pipeline.verify(program, model, inputs).layers)


def test_verify_decodes(qnn_pipeline):
    torch.manual_seed(0)
    model, token = Step().eval(), torch.tensor([1])
    decoding = {"steps": 4, "feedback": lambda inputs, outputs: outputs[0].argmax(-1)}
    graph = qnn_pipeline.quantize(
        qnn_pipeline.prepare(model, token, precision="16a8w"), list(torch.randperm(40)[:, None])
    )
    program = qnn_pipeline.lower({"decode": graph}, token, precision="16a8w")
    result = qnn_pipeline.verify(program, model, token, method="decode", **decoding)
    assert (len(result.all_outputs), result.diverged_at) == (4, None) and all(each.checked for each in result.layers)


def test_each_method_has_its_ops_checked_and_the_one_that_cannot_be_lowered_is_named(qnn_pipeline):
    cases = {"right": diluted(faulty=False), "wrong": diluted(), "broken": around(lambda x: F.max_pool2d(x, 2))}
    graphs = {name: qnn_pipeline.quantize(qnn_pipeline.prepare(*case), [case[1]]) for name, case in cases.items()}
    inputs = {name: x for name, (_, x) in cases.items()}
    assert told_by(qnn_pipeline.lower, graphs, inputs)[1][3] == ["pool-without-stride"]
    del graphs["broken"]
    program = qnn_pipeline.lower(graphs, inputs)
    assert all(layer.checked for layer in qnn_pipeline.verify(program, *cases["right"], method="right").layers)
    assert told_by(lambda: qnn_pipeline.verify(program, *cases["wrong"], method="wrong"))[1][3] == ["nearest-uneven"]


@pytest.mark.parametrize("calibrated", [False, True])
def test_apply_workarounds_gives_the_module_that_is_tested(export_and_verify, calibrated):
    """This fault depends on the observer, which `calibration` changes."""
    module, inputs = Op(lambda x: F.pad(x, (1, 1), value=4.5)), torch.rand(1, 2, 4, 4)
    options = {"calibration": [inputs] if calibrated else None, "precision": "8a8w"}
    result = export_and_verify(module, inputs, workarounds=True, **options)
    rewritten = apply_workarounds(module, inputs, soc="SM8750", **options)
    again = export_and_verify(rewritten, inputs, **options)
    assert result.workarounds and again.program.delegated_ops == result.program.delegated_ops
    assert torch.equal(again.outputs[0], result.outputs[0])


def test_the_results_types_are_exported(qnn_pipeline):
    model, x = classifier(), torch.randn(4, 16)
    result = qnn_pipeline.export_and_verify(model, x, profile=True, iterations=1)
    values = [
        result.accuracy,
        result.layers[0],
        result.profile,
        qnn_pipeline.run(result.program, x),
        qnn_pipeline.inspect(model, x),
    ]
    assert [type(value) for value in values] == [getattr(pytest_qnn, type(value).__name__) for value in values]
