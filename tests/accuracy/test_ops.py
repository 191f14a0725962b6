"""Each op is checked in place, so the outputs cannot hide a wrong one."""

import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks import Op
from pytest_qnn import LoweringError, Metric, NotDelegated, OutputMismatch, QnnError, QuantizeError
from pytest_qnn.cli import main
from pytest_qnn.execution.session import Session
from pytest_qnn.graph import queries
from pytest_qnn.targets.emulator import Emulator
from tests.helpers import on_sm8750_emulator
from tests.htp.common import Counter

pytestmark = on_sm8750_emulator
RESIZE = "aten.upsample_nearest2d.vec"


def diluted(*, faulty=True):
    """The same network in every test, so that it is lowered once. Its resize is wrong, and its output is at 50 dB."""
    torch.manual_seed(0)
    resize = Op(lambda x: F.interpolate(x, size=(13, 13) if faulty else (16, 16)))
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), resize, nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 6, 1))
    nn.init.constant_(model[-1].bias, -4.6)
    return model.eval(), torch.randn(1, 3, 8, 8)


def spoil_runs(monkeypatch, change):
    """`change` is given each call's outputs, and those of the program that returns each op's result too."""
    run = Emulator.run

    def spoiled(self, job, settings):
        execution = run(self, job, settings)
        return dataclasses.replace(execution, outputs=[change(call) for call in execution.outputs])

    monkeypatch.setattr(Emulator, "run", spoiled)


def test_a_wrong_op_fails_though_the_outputs_pass(export_and_verify):
    with pytest.raises(OutputMismatch, match="although the outputs pass their check") as caught:
        export_and_verify(*diluted())
    assert f"pass allow_inexact={{{RESIZE!r}}}" in caught.value.message
    assert (caught.value.culprit.op, caught.value.culprit.module) == (RESIZE, "2")
    assert [layer.op for layer in caught.value.result.layers if layer.error] == [RESIZE]
    assert export_and_verify(*diluted(), outputs_only=True).notes == (
        "only the outputs were checked, and not each op: outputs_only is set",
    )


def test_a_large_8_bit_result_is_read_exactly(export_and_verify):
    """Read in its own shape, the norm's result is a step off in a quarter of its values, and the linear gets 33 dB."""
    layers = nn.Sequential(nn.Embedding(50, 512), nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU(), nn.Dropout())
    result = export_and_verify(layers.eval(), torch.randint(50, (1, 16)))
    assert all(layer.checked for layer in result.layers) and result.layers[2].sqnr_db > 38
    assert result.accuracy.max_steps <= 8  # a dropout at the end does not hide that the output is quantized


def test_a_large_result_that_is_not_contiguous_is_read(export_and_verify):
    result = export_and_verify(lambda x: x.transpose(0, 1).sigmoid().tanh(), torch.randn(128, 64))
    assert not result.notes and all(layer.checked for layer in result.layers)


def test_an_outlier_excuses_the_sums_low_bits_and_no_more(export_and_verify, monkeypatch):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), torch.randn(32, 16) * 0.3
    model[0].weight.data[:, 0], x[:, 0] = 0, 400
    assert 35 < export_and_verify(model, x, precision="16a8w").layers[0].sqnr_db < 50
    spoil_runs(monkeypatch, lambda call: ((call[1] + 0.02).tanh(), call[1] + 0.02) if call[1:] else call)
    with pytest.raises(OutputMismatch, match=r"linear.default in 0 .* is wrong"):
        export_and_verify(model, x, precision="16a8w", no_diagnosis=True, check=Metric(lambda *_: 1, 1))


def test_the_table_has_a_row_for_each_op(export_and_verify):
    result = export_and_verify(*diluted(faulty=False))
    assert (result.notes, [layer.module for layer in result.layers]) == ((), ["0", "1", "2", "3", "4"])
    assert all(layer.checked and layer.sqnr_db > 35 and layer.sqnr_so_far_db > 25 for layer in result.layers)
    assert "networks.py:" in result.layers[2].location


@pytest.mark.parametrize(
    "way_out",
    [
        {"allow_inexact": RESIZE},
        {"allow_inexact": {"aten.upsample_nearest2d"}},
        {"allow_inexact": ["2"]},
    ],
    ids=["op", "packet", "layer"],
)
def test_each_way_out_still_reports_the_error(export_and_verify, way_out):
    (note,) = export_and_verify(*diluted(), **way_out).notes
    assert f"{RESIZE} in 2 at" in note and "its SQNR against PyTorch is" in note


def test_allow_inexact_covers_only_what_it_names(export_and_verify):
    with pytest.raises(OutputMismatch, match="'20' is no op or layer"):
        export_and_verify(*diluted(), allow_inexact={"0", "20", "aten.relu"})


@pytest.mark.parametrize("allow_inexact", [(), "2"])
def test_the_outputs_get_only_the_error_that_the_ops_explain(export_and_verify, monkeypatch, allow_inexact):
    """At 33 dB, this error lies within what five ops might add up to."""
    spoil_runs(monkeypatch, lambda call: call if call[1:] else (call[0] + torch.tensor([0.1, -0.1] * 3).view(6, 1, 1),))
    case = diluted(faulty=bool(allow_inexact))
    with pytest.raises(OutputMismatch, match="output 0"):
        export_and_verify(*case, allow_inexact=allow_inexact, no_diagnosis=True)


def test_an_inexact_op_is_allowed_for_in_the_outputs(export_and_verify):
    result = export_and_verify(
        lambda x: F.interpolate(x * 2, size=(11, 11)), torch.rand(1, 2, 8, 8), allow_inexact=RESIZE
    )
    assert result.accuracy.sqnr_db < 15


@pytest.mark.qnn_extended
def test_a_result_that_reading_would_spoil_is_checked_with_the_next_op(export_and_verify):
    """GPT-2's GELU is right, but its tanh goes wrong once the sum after it is an output."""
    options = {"inputs": torch.randn(1, 16, 3072), "precision": "16a8w"}

    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3)))

    assert all(layer.checked for layer in export_and_verify(gelu, **options).layers)
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(lambda x: (gelu(x), 2.0 ** x[0, 0]), no_diagnosis=True, **options)
    assert caught.value.culprit.op == "aten.pow.Scalar"


def refuse_readers(monkeypatch, most_outputs, **how):
    """As if no program that reads more results than these could be built. It gives a list of the refusals."""
    lowering, refused = Session.start_lowering, []

    def fail():
        refused.append(None)
        raise LoweringError("it is too large", **how)

    def refusing(self, source, request, *rest):
        if request.allow_cpu is None and len(queries.outputs(source.module)) > most_outputs:
            return types.SimpleNamespace(result=fail, close=lambda: None)
        return lowering(self, source, request, *rest)

    monkeypatch.setattr(Session, "start_lowering", refusing)
    return refused


@pytest.mark.parametrize("most_outputs", [2, 1])
def test_ops_that_cannot_be_read_at_once_are_read_in_pieces(export_and_verify, monkeypatch, most_outputs):
    refuse_readers(monkeypatch, most_outputs)
    result = export_and_verify(*diluted(faulty=False))
    assert not result.notes and all(layer.checked for layer in result.layers)
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(*diluted(), no_diagnosis=True)
    assert caught.value.culprit.op == RESIZE


def test_a_module_with_state_is_read_in_pieces_too(export_and_verify, monkeypatch):
    refuse_readers(monkeypatch, 2)
    counter, calls = Counter(), list(torch.rand(3, 2, 4))
    result = export_and_verify(lambda x: counter(x).sqrt().tanh(), calls[0], more_inputs=calls[1:], precision="fp16")
    assert not result.notes and all(layer.checked for layer in result.layers)


@pytest.mark.parametrize("timed_out", [False, True])
def test_ops_that_cannot_be_read_at_all_fail_the_test(export_and_verify, monkeypatch, timed_out):
    refused = refuse_readers(monkeypatch, 0, timed_out=timed_out)
    with pytest.raises(QnnError, match=r"(?s)could not be checked.*it is too large.*outputs_only=True") as caught:
        export_and_verify(*diluted(faulty=False))
    assert (type(caught.value), caught.value.culprit, len(refused)) == (QnnError, None, 3)
    export_and_verify(*diluted(faulty=False), outputs_only=True)


def test_an_op_that_cannot_be_redone_is_not_shown_as_checked(export_and_verify, monkeypatch):
    def network(x, index):
        return x.index_select(0, index + 1).tanh()

    def wild_indices(call):
        return tuple(x if x.is_floating_point() else x + 99 for x in call)

    spoil_runs(monkeypatch, wild_indices)
    monkeypatch.setattr("pytest_qnn.accuracy.ops._users_disagree", lambda *_: False)
    inputs = torch.randn(6, 8), torch.tensor([0, 3, 1], dtype=torch.int32)
    with pytest.raises(QnnError, match="cannot redo index_select"):
        export_and_verify(network, inputs, precision="fp16", allow_inexact="aten.add")
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(network, inputs, precision="fp16", no_diagnosis=True)
    assert [layer.checked for layer in caught.value.result.layers] == [True, False, True]


def test_a_result_that_only_reading_spoils_is_no_fault(export_and_verify, monkeypatch):
    spoil_runs(monkeypatch, lambda call: (call[0], call[1].flip(-1), *call[2:]) if call[1:] else call)
    assert export_and_verify(*diluted(faulty=False)).accuracy.sqnr_db > 40


def test_a_fused_pair_is_judged_fused(export_and_verify):
    """By itself the tanh is right."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8), nn.Softmax(-1)).eval()
    with pytest.raises(OutputMismatch, match=r"fused with aten\.linear") as caught:
        export_and_verify(model, torch.randn(4, 64) * 0.1, precision="fp16")
    assert caught.value.culprit.op == "aten.tanh.default"
    model[1] = nn.GELU()
    assert 40 < export_and_verify(model, torch.rand(4, 64), precision="fp16").layers[1].sqnr_db < 50


def test_of_a_fused_pair_the_op_that_is_wrong_by_itself_is_named(export_and_verify):
    model = nn.Sequential(nn.Conv2d(2048, 6, 3, dilation=24, padding=24), nn.ReLU()).eval()
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(model, torch.randn(1, 2048, 2, 2), precision="fp16", allow_inexact="aten.relu")
    assert caught.value.culprit.op == "aten.conv2d.default"


def test_one_op_is_lowered_once_and_many_calls_are_read_on_a_few(export_and_verify, monkeypatch):
    lowering, run, programs, calls = Session.start_lowering, Emulator.run, [], []
    monkeypatch.setattr(Session, "start_lowering", lambda *args: programs.append(args) or lowering(*args))
    monkeypatch.setattr(Emulator, "run", lambda *args: calls.append(len(args[1].calls)) or run(*args))
    export_and_verify(lambda x: x.view(2, 4).sigmoid().flatten(), torch.randn(8))
    assert (len(programs), calls) == (1, [1])
    model, x = diluted(faulty=False)
    export_and_verify(model, x, more_inputs=list(torch.randn(29, 1, 3, 8, 8)))
    assert (len(programs), calls) == (3, [1, 30, 2])


def test_writes_in_place_and_state_are_followed(export_and_verify):
    counter = Counter()

    def network(x):
        hidden = counter(x).sqrt()
        hidden += x
        hidden[:, 1:2] = hidden[:, 1:2].sigmoid()
        return hidden

    result = export_and_verify(network, torch.rand(2, 4), more_inputs=list(torch.rand(4, 2, 4)), precision="fp16")
    assert result.notes == ()


def test_an_op_that_only_feeds_state_is_checked(export_and_verify):
    class Delay(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.size, self.last = size, nn.Buffer(torch.rand(1, 2, size, size))

        def forward(self, x):
            before = self.last.mean((2, 3)) + 9
            self.last.copy_(F.interpolate(x, size=(self.size, self.size)))
            return before

    x = torch.rand(1, 2, 8, 8)
    assert all(layer.checked for layer in export_and_verify(Delay(16).eval(), x, precision="fp16").layers)
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(Delay(13).eval(), x, precision="fp16", no_diagnosis=True)
    assert caught.value.culprit.op == RESIZE


def test_transposes_and_identities_do_not_upset_the_reading(export_and_verify):
    conv = nn.Conv2d(4, 4, 1)

    def network(x):
        return F.dropout(conv(x.tanh().mT.mT + torch.ones_like(x) * 2).permute(0, 2, 3, 1), training=False).contiguous()

    assert export_and_verify(network, torch.randn(1, 4, 4, 4), precision="fp16").notes == ()


def test_the_staged_methods_check_each_op_or_say_that_they_do_not(qnn_pipeline):
    model, x = diluted()
    quantized = qnn_pipeline.quantize(qnn_pipeline.prepare(model, x), [x])
    program = qnn_pipeline.lower(quantized, x)
    with pytest.raises(OutputMismatch, match=RESIZE):
        qnn_pipeline.verify(program, model, x, quantized=quantized)
    assert "only the outputs" in qnn_pipeline.verify(program.pte, model, x, quantized=quantized).notes[0]
    other = qnn_pipeline.quantize(qnn_pipeline.prepare(model, x), [x])
    assert "only the outputs" in qnn_pipeline.verify(program, model, x, quantized=other).notes[0]


def test_allow_float_takes_layer_paths(export_and_verify):
    model, x = nn.Sequential(nn.Sequential(Op(F.relu6)), nn.Identity()), torch.randn(2, 8) * 3
    with pytest.raises(QuantizeError, match="relu6"):
        export_and_verify(model, x, allow_float="1")
    assert export_and_verify(model, x, allow_float="0").program.achieved_precision == "fp16"


def test_allow_cpu_takes_layer_paths(export_and_verify):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Sequential(Op(lambda x: x.softmax(0)))), torch.randn(2, 3, 8)
    with pytest.raises(NotDelegated, match="softmax"):
        export_and_verify(model, x, allow_cpu="0", no_diagnosis=True)
    assert export_and_verify(model, x, allow_cpu="1").cpu_ops == ("aten._softmax.default",)


def test_the_summary_and_a_replay_tell_what_was_checked(project, run_pytest, capsys):
    project.makepyfile(
        "from tests.accuracy.test_ops import diluted\ndef test_it(export_and_verify): export_and_verify(*diluted())"
    )
    run_pytest("--qnn-outputs-only").stdout.fnmatch_lines(
        ["warning: for 1 module that passed, only the outputs were checked", "note: *test_it: only the outputs*"]
    )
    run_pytest().assert_outcomes(failed=1)
    assert main(["run", *map(str, project.path.glob("qnn-artifacts/*"))]) == 1
    assert f"{RESIZE} in 2" in capsys.readouterr().err


def test_an_empty_result_is_not_read(export_and_verify):
    result = export_and_verify(lambda x: torch.cat([x[:, :8].sigmoid(), x[:, 8:]], -1) * 2, torch.randn(4, 8))
    assert result.layers and all(layer.checked for layer in result.layers)


def test_an_attention_is_not_taken_for_its_values_when_they_share_an_offset(export_and_verify):
    query, key, value = torch.randn(3, 1, 2, 6, 8)
    inputs = query, key, value + torch.linspace(-8, 8, 8)
    result = export_and_verify(lambda *x: F.scaled_dot_product_attention(*x) + 1, inputs, precision="16a8w")
    assert result.layers[0].sqnr_db > 50
