"""The ops are read a segment at a time, and a cut changes no verdict."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import networks
from benchmarks.sabotage import sabotaged
from pytest_qnn import OutputMismatch, Sqnr
from pytest_qnn.accuracy import segments
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import capture
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.interpreter import evaluate, run_graph
from pytest_qnn.graph.segment import Cutter
from pytest_qnn.targets.emulator import Emulator
from tests.accuracy.test_ops import RESIZE, diluted
from tests.helpers import on_sm8750_emulator

pytestmark = [on_sm8750_emulator, pytest.mark.qnn_settings(no_diagnosis=True)]


@pytest.fixture
def runs(monkeypatch):
    """Segments of two ops. It gives the job of each run on the emulator."""
    monkeypatch.setattr(segments, "LIMIT", segments.LIMIT._replace(ops=2))
    run, jobs = Emulator.run, []
    monkeypatch.setattr(Emulator, "run", lambda *args: jobs.append(args[1]) or run(*args))
    torch.manual_seed(0)
    return jobs


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        skip = self.a(x).tanh()
        y = self.b(skip) * 2
        y += skip
        return self.c(F.relu_(y)) + 5


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(8, 8), nn.Buffer(torch.rand(2, 8))

    def forward(self, x):
        y = (self.layer(x) + self.last).tanh()
        self.last.copy_(y)
        return y * 2


def in_place(x):
    y = x.tanh() * 2
    row = y[:, 1:2]
    row.mul_(3)
    z = y.sigmoid()
    z += y
    return z.relu_() - row


@pytest.mark.parametrize("model", [Residual(), in_place], ids=["residual", "in_place"])
def test_a_segment_computes_what_the_graph_does_wherever_it_is_cut(model):
    x = torch.randn(4, 16)
    graph = capture(model, Signature(x))
    (values,) = evaluate(graph, [(x,)])
    cutter, ops = Cutter(graph), queries.varying_ops(graph)
    for count in range(len(ops)):
        segment = cutter.segment(queries.outputs(graph), list(filter(cutter.can_cut_at, ops[:count])))
        inputs = [x] * len(segment.graph_inputs) + [values[node] for node in segment.cut_at]
        assert torch.equal(run_graph(segment.as_graph(), [inputs])[0][0], run_graph(graph, [(x,)])[0][0])
    assert segment.cut_at and not any(name.startswith("model.a.") for name in segment.as_graph().state_dict())


@pytest.mark.parametrize("precision", ["8a8w", "fp16"])
def test_a_healthy_model_passes_with_each_op_checked(export_and_verify, runs, precision):
    result = export_and_verify(Residual().eval(), torch.randn(8, 16), precision=precision)
    assert all(layer.checked for layer in result.layers) and len(runs) > 3


def test_state_stays_within_the_segment_that_uses_it(export_and_verify, runs):
    first, *more = torch.randn(4, 2, 8)
    result = export_and_verify(
        nn.Sequential(Streaming(), Streaming()).eval(), first, more_inputs=more, precision="fp16"
    )
    assert all(layer.checked for layer in result.layers)
    assert sum(job.has_state for job in runs[1:]) == 2


@pytest.mark.parametrize("layer", ["a", "b", "c"])
def test_a_fault_that_is_planted_on_a_cut_is_named(export_and_verify, runs, layer):
    def enlarge(node, graph):
        queries.attribute(graph, node.args[1].args[1]).data.mul_(1.02)

    with sabotaged("linear", enlarge, layer), pytest.raises(OutputMismatch) as caught:
        export_and_verify(Residual().eval(), torch.randn(8, 16), precision="16a8w", no_cache=True)
    assert (caught.value.blame, caught.value.culprit.module) == ("backend", layer)


def test_a_real_fault_after_a_cut_is_named(export_and_verify, runs):
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(*diluted())
    assert [layer.op for layer in caught.value.result.layers if layer.error] == [RESIZE]


def test_a_fault_that_only_the_cut_brings_about_is_not_the_programs(export_and_verify, runs):
    def on_an_input(node, _):
        if node.args[0].op == "placeholder":
            node.target = torch.ops.aten.tanh.default

    with sabotaged("sigmoid", on_an_input):
        result = export_and_verify(
            lambda x: (x.abs() * -3).sigmoid() + 2, torch.randn(4, 8), precision="fp16", no_cache=True
        )
    assert all(layer.checked for layer in result.layers) and len(runs) == 5


def test_a_doubtful_pair_is_read_again_by_itself(export_and_verify, monkeypatch):
    run, jobs = Emulator.run, []
    monkeypatch.setattr(Emulator, "run", lambda *args: jobs.append(args[1]) or run(*args))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 512), nn.Softmax(-1)).eval()
    export_and_verify(model, torch.rand(4, 64), precision="fp16")
    assert [[spec.shape[-1] for spec in job.method.outputs] for job in jobs[2:]] == [[64, 64]]


def test_a_folded_norm_stays_fused_with_its_relu_however_noisy_it_is(export_and_verify):
    """The input's outlier leaves the convolution under 10 dB, where its value no longer tells that it is the norm's."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 1, bias=False), torch.nn.BatchNorm2d(8), torch.nn.ReLU()).eval()
    model[0].weight.data[:, 0] = 0
    model[1].running_var.fill_(0.1)
    x = torch.randn(1, 4, 8, 8)
    x[0, 0, 0, 0] = 700
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(model, x, check=Sqnr(7), no_diagnosis=True)
    layers = caught.value.result.layers
    assert len({layer.sqnr_db for layer in layers}) == 1 and not any(layer.error for layer in layers)


def test_a_cut_does_not_hide_a_fault_of_the_layout(export_and_verify, monkeypatch):
    monkeypatch.setattr(segments, "LIMIT", segments.LIMIT._replace(ops=3))
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(*networks.make("cumsum", "middle", "softmax", faulty=True), no_diagnosis=True)
    assert caught.value.culprit.op == "aten.cumsum.default"
    export_and_verify(*networks.make("cumsum", "middle", "softmax", faulty=False))
