"""A program is saved only on evidence, and its masks are held to 0 and 1. These tests use it as a script does."""

import contextlib
import copy
import json
import re

import pytest
import torch
from torch import nn

from pytest_qnn import InputError, OutputMismatch, Pipeline, apply_workarounds
from pytest_qnn.cli import main
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
with torch.random.fork_rng():
    torch.manual_seed(0)
    MODEL = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval()
    X = torch.randn(4, 8)
NEW = X * 0.9


@pytest.fixture
def pipeline(clean_environment, tmp_path):
    folders = {"save_programs": tmp_path / "out", "artifacts_dir": tmp_path}
    with contextlib.closing(Pipeline("SM8750", no_diagnosis=True, **folders)) as pipeline:
        yield pipeline


@pytest.fixture
def saved(tmp_path):
    return lambda: sorted(tmp_path.glob("out/*.pte"))


def test_a_quantized_graph_needs_a_new_input_which_a_later_call_may_bring(pipeline, saved, tmp_path, capsys):
    program = pipeline.export_and_verify(MODEL, X, more_inputs=[X / 2]).program
    pipeline.verify(program, MODEL, X / 2)
    assert not saved() and capsys.readouterr().err.count("only on inputs that also calibrated it. Pass other") == 2
    pipeline.verify(program, MODEL, NEW)
    (path,) = saved()
    assert path.read_bytes() == program.pte and "not saved" not in capsys.readouterr().err

    with pytest.raises(InputError):
        pipeline.verify(program, MODEL, NEW[:2])
    assert saved() == [path]
    with pytest.raises(OutputMismatch):
        pipeline.verify(program, lambda x: -MODEL(x), NEW)
    (aside,) = tmp_path.glob("superseded/*.pte")
    assert not saved() and aside.read_bytes() == program.pte and str(aside) in capsys.readouterr().err


def test_a_call_that_the_plugin_added_is_no_evidence(pipeline, saved):
    result = pipeline.export_and_verify(MODEL, torch.ones(4, 8), calibration=[torch.ones(4, 8), X * 3])
    assert any("also checked on" in note for note in result.notes) and not saved()


@pytest.mark.parametrize(("module", "precision"), [(torch.tanh, "8a8w"), (MODEL, "fp16"), (MODEL, "fp16a8w")])
def test_one_op_and_a_graph_without_calibration_need_no_new_input(pipeline, saved, module, precision):
    pipeline.export_and_verify(module, X, precision=precision)
    assert len(saved()) == 1


@pytest.mark.parametrize("qat", [False, True])
def test_calling_a_prepared_module_calibrates_it(pipeline, saved, qat):
    prepared = pipeline.prepare(MODEL, X, qat=qat)
    prepared(torch.cat([X / 2, X]))
    quantized = pipeline.quantize(prepared)
    assert not quantized._forward_pre_hooks
    quantized(NEW)
    program = pipeline.lower(quantized, X)
    pipeline.verify(program, MODEL, X)
    assert not saved()
    pipeline.verify(program, MODEL, NEW)
    assert len(saved()) == 1


@pytest.mark.parametrize("how", ["forward", "copy", "checkpoint"])
def test_no_input_is_new_if_the_calibration_was_not_seen(pipeline, saved, how, capsys):
    prepared = pipeline.prepare(MODEL, X)
    if how == "checkpoint":
        other = pipeline.prepare(MODEL, X)
        other(X)
        prepared.load_state_dict(other.state_dict())
    else:
        prepared = copy.deepcopy(prepared) if how == "copy" else prepared
        prepared.forward(X)
    pipeline.verify(pipeline.lower(pipeline.quantize(prepared, [X / 2]), X), MODEL, X)
    assert not saved() and "data that the plugin did not see" in capsys.readouterr().err


def test_a_program_whose_ops_were_not_checked_needs_outputs_only(pipeline, saved, capsys):
    pte = pipeline.lower(MODEL[0], X, precision="fp16").pte
    pipeline.verify(pte, MODEL[0], X)
    assert not saved() and "pass outputs_only=True" in capsys.readouterr().err
    pipeline.verify(pte, MODEL[0], X, outputs_only=True)
    assert len(saved()) == 1


def positions(attention_mask):
    return attention_mask.cumsum(1) * attention_mask


def test_other_values_in_a_mask_are_refused_by_every_way_in(pipeline, saved, tmp_path, capsys):
    mask = torch.tensor([[1, 1, 1, 1, 1, 0, 0, 0]])
    program = pipeline.export_and_verify(positions, mask, workarounds=True, precision="fp16").program
    (path,) = saved()
    assert json.loads(path.with_suffix(".json").read_text())["masks"] == [[0, "attention_mask"]]
    lowered = pipeline.lower(apply_workarounds(positions, mask, soc="SM8750", precision="fp16"), mask, precision="fp16")
    quantized = pipeline.quantize(pipeline.prepare(positions, mask, workarounds=True), [mask])
    staged = pipeline.lower(quantized, mask)
    refusal = "input 0 (attention_mask) holds 2 in call"
    for call in (
        lambda: pipeline.verify(program, positions, mask, more_inputs=[mask * 2]),
        lambda: pipeline.verify(program, positions, mask, feedback=lambda inputs, outputs: mask * 2, steps=2),
        lambda: pipeline.verify(path, positions, mask * 2),
        lambda: pipeline.verify(staged, positions, mask * 2),
        lambda: pipeline.verify(staged.pte, positions, mask * 2, quantized=quantized),
        lambda: pipeline.run(program, mask * 2),
        lambda: pipeline.run(lowered, mask * 2),
    ):
        with pytest.raises(InputError, match=re.escape(refusal)):
            call()
    assert pipeline.verify(path, positions, mask.flip(1)).outputs[0].equal(positions(mask.flip(1)))

    torch.save(mask * 2, tmp_path / "mask.pt")
    (tmp_path / "inputs.txt").write_text("mask.pt\n")
    assert main(["run", str(path), "-i", str(tmp_path / "inputs.txt"), "-o", str(tmp_path / "outputs")]) == 2
    assert refusal in capsys.readouterr().err and saved() == [path]
