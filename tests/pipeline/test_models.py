"""What a whole model needs: task checks, precision by layer, decoding, cycles by layer and saved programs."""

import json
from collections import OrderedDict

import pytest
import torch
from torch import nn

from pytest_qnn import Agreement, InputError, Metric, OutputMismatch
from pytest_qnn.cli import main
from pytest_qnn.compat.internals import pytree
from pytest_qnn.graph import queries, storage
from pytest_qnn.graph.interpreter import run_graph
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator


def named(**layers):
    return nn.Sequential(OrderedDict(layers)).eval()


def classifier():
    return named(hidden=nn.Linear(16, 32), act=nn.ReLU(), head=nn.Linear(32, 10))


def test_agreement_counts_positions_and_takes_no_flat_output_for_a_pick():
    want = [(torch.tensor([[3.0, 2, 1], [3, 2, 1]]),), (torch.tensor([[1.0, 2, 3], [3, 2, 1]]),)]
    got = [(torch.tensor([[3.0, 2, 1], [2, 3, 1]]),), (torch.tensor([[1.0, 2, torch.nan], [0, 0, 0]]),)]
    assert [Agreement(1, top).measure(got, want) for top in (1, 2)] == [0.25, 0.5]
    for bad in (lambda: Agreement(98), lambda: Agreement(1, top=3).measure(got, want), lambda: Metric(3, 1)):
        with pytest.raises(InputError):
            bad()


def test_a_task_check_replaces_the_floors_and_every_call_is_kept(export_and_verify, monkeypatch):
    monkeypatch.setattr(storage.TensorFile.__init__, "__defaults__", (1000,))
    model, batches = classifier(), torch.randn(30, 4, 16)
    options = {"more_inputs": iter(batches[1:]), "precision": "16a2w", "no_diagnosis": True}
    result = export_and_verify(model, batches[0], check=Metric(lambda got, want: len(got), 30), **options)
    picks = torch.stack([outputs[0] for outputs in result.all_outputs]).argmax(-1)
    share = (picks == model(batches).argmax(-1)).double().mean().item()
    assert result.accuracy.top1_agreement == pytest.approx(share) and 0.2 < share < 0.99
    with pytest.raises(OutputMismatch, match=r"module reaches [\d.]+%, and needs 99.0%.*blame: quantization"):
        export_and_verify(model, batches[0], check=Agreement(0.99), **options | {"more_inputs": list(batches[1:])})


@pytest.mark.parametrize("module", [lambda x: 2.0**x, lambda x: (2.0**x).tanh()], ids=["one_op", "two"])
def test_a_wrong_op_fails_whatever_the_task_says(export_and_verify, module):
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(module, torch.linspace(-1, 2, 32), check=Metric(lambda *_: 1, 1), no_diagnosis=True)
    assert (caught.value.blame, caught.value.culprit.op) == ("backend", "aten.pow.Scalar")


@pytest.mark.parametrize(("op", "blame"), [(torch.exp, "quantization"), (lambda x: 2.0**x, "backend")])
def test_a_task_that_rounding_fails_too_does_not_excuse_the_backend(export_and_verify, op, blame):
    options = {"check": Metric(lambda *_: 0, 1), "outputs_only": True, "no_diagnosis": True}
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(lambda x: op(x).tanh(), torch.linspace(-1, 2, 32), **options)
    assert caught.value.blame == blame


@pytest.mark.parametrize(("finer", "achieved"), [("16a8w", "16a+8a8w"), ("8a4w", "8a4w+8w")])
def test_a_layer_gets_its_own_precision(export_and_verify, finer, achieved):
    result = export_and_verify(classifier(), torch.randn(8, 16), layer_precision={"head": finer})
    assert result.program.achieved_precision == achieved and all(layer.checked for layer in result.layers)


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x + mask).tanh()


class Blocks(nn.ModuleList):
    def forward(self, x, mask):
        for block in self:
            x = block(x, mask)
        return x


@pytest.mark.parametrize("raised", "012")
def test_layers_of_two_precisions_share_an_input(export_and_verify, raised):
    model = Blocks([Masked(), Masked(), Masked()])
    result = export_and_verify(model, tuple(torch.randn(2, 8, 16)), layer_precision={raised: "16a8w"})
    assert all(layer.checked for layer in result.layers)


def test_a_path_that_matches_nothing_lists_near_ones(export_and_verify):
    with pytest.raises(InputError, match=r"'haed', which is no layer.*Near ones: head"):
        export_and_verify(classifier(), torch.randn(8, 16), layer_precision={"haed": "16a8w"})
    with pytest.raises(InputError, match="Give the module a precision with integer activations"):
        export_and_verify(classifier(), torch.randn(8, 16), precision="fp16", layer_precision={"head": "8a8w"})


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)
        self.register_buffer("memory", torch.zeros(1, 16))

    def forward(self, token, cache=None):
        state = self.embed(token) + 0.5 * (self.memory if cache is None else cache)
        if cache is None:
            self.memory.copy_(state)
            return self.head(state)
        return self.head(state), state


@pytest.mark.parametrize("cache", [(torch.zeros(1, 16),), ()], ids=["as_inputs", "as_buffers"])
@pytest.mark.parametrize("precision", ["16a8w", "16a2w"])
def test_the_target_follows_its_own_outputs(export_and_verify, cache, precision):
    torch.manual_seed(0)
    model, inputs = Step().eval(), (torch.tensor([1]), *cache)
    seen = []

    def feedback(inputs, outputs):
        seen.append(int(outputs[0].argmax()))
        return outputs[0].argmax(-1), *outputs[1:]

    anything = Metric(lambda *_: 1, 1)
    result = export_and_verify(model, inputs, precision=precision, steps=8, feedback=feedback, check=anything)
    in_float, on_target = seen[:7], seen[7:]
    assert on_target == [int(outputs[0].argmax()) for outputs in result.all_outputs[:7]]
    differing = [step for step in range(7) if in_float[step] != on_target[step]]
    assert result.diverged_at == min(differing, default=None) and bool(differing) == (precision == "16a2w")
    assert any("float's" in note for note in result.notes) and not model.memory.any()
    assert "check=Metric(<lambda>, 1) is met, with 1" in result.notes


@pytest.mark.parametrize("qnn_precision", ["8a8w", "16a8w"], indirect=True)
def test_weights_that_are_dequantized_once_give_the_modules_own_outputs(qnn_pipeline, qnn_precision):
    calls = [(torch.tensor([token]),) for token in (1, 7, 30)]
    graph = qnn_pipeline.quantize(qnn_pipeline.prepare(Step().eval(), calls[0]), calls)
    assert any(map(queries.is_dequantize, graph.graph.nodes))
    got = run_graph(graph, calls)
    torch.testing.assert_close(got, [tuple(pytree.tree_leaves(graph(*call))) for call in calls], rtol=0, atol=0)


def test_a_fused_convolution_has_its_cycles(export_and_verify):
    model = named(stem=nn.Conv2d(8, 32, 3), act=nn.ReLU(), pool=nn.MaxPool2d(2))
    profile = export_and_verify(model, torch.randn(1, 8, 32, 32), profile=True, iterations=2).profile
    assert profile.op_cycles["aten_convolution_default"] == 0 and "act" not in profile.layer_cycles
    assert profile.layer_cycles["stem"] == profile.op_cycles["aten_relu_default"] > 0
    assert sum(profile.layer_cycles.values()) == pytest.approx(sum(profile.op_cycles.values()))


SHIPPED = """
import pathlib, torch
torch.manual_seed(0)
MODEL = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Sigmoid(), torch.nn.Linear(32, 10))
X = torch.randn(120, 1, 16)
OPTIONS = {"precision": "16a8w", "calibration": list(X[1:])}
def test_save(export_and_verify): export_and_verify(MODEL, X[0], more_inputs=list(X[1:]), **OPTIONS)
def test_wrong(export_and_verify): export_and_verify(lambda x: 2.0**x, X[0], no_diagnosis=True)
def test_saved(qnn_pipeline):
    (path,) = pathlib.Path("out").glob("*.pte")
    assert qnn_pipeline.verify(path, MODEL, X[0]).precision == "16a8w"
"""


def test_a_saved_program_keeps_its_precision_and_its_identity(project, run_pytest, capsys):
    project.makepyfile(test_it=SHIPPED)
    result = run_pytest("--qnn-save-programs=out", "--profile", "-k", "not test_saved")
    result.stdout.fnmatch_lines(
        [
            "saved: *test_save-* (against float: SQNR * dB, largest error *)",
        ]
    )
    assert "120/120" in result.stderr.str() and "slowest layers of test_it.py::test_save" in result.stdout.str()
    assert "2" in [
        each["name"] for each in json.loads((project.path / "qnn-artifacts/trace.json").read_text())["traceEvents"]
    ]
    (result := run_pytest("-k", "test_saved")).assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("cache: *")
    (pte,) = project.path.glob("out/*.pte")
    record = json.loads(pte.with_suffix(".json").read_text())
    assert (record["inputs"], record["outputs"]) == ([["input", "float32[1, 16]"]], ["float32[1, 10]"])
    torch.save(torch.ones(1, 16), "x.pt")
    project.makefile(".txt", inputs="x.pt")
    assert main(["run", str(pte), "-i", "inputs.txt"]) == 0 and "verified at 16a8w" in capsys.readouterr().out
    pte.write_bytes(pte.read_bytes() + b"\0")
    assert main(["run", str(pte), "-i", "inputs.txt"]) == 2 and "SHA-256 differs" in capsys.readouterr().err
