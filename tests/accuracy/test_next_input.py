"""Green is a claim about the program, and not about the inputs that the test happened to have."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.sabotage import sabotaged
from pytest_qnn import Agreement, OutputMismatch
from pytest_qnn.accuracy.floors import Tolerances
from pytest_qnn.graph import queries
from tests.helpers import on_sm8750_emulator
from tests.htp.common import Counter

pytestmark = [on_sm8750_emulator, pytest.mark.qnn_settings(no_diagnosis=True)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(50, 16), nn.Linear(16, 16)

    def forward(self, ids, mask):
        x = self.embed(ids)
        return (self.project(x) @ x.transpose(1, 2) / 4 + (mask[:, None] - 1) * 30).softmax(-1) @ x


@pytest.mark.parametrize("check", [None, Agreement(0.9)], ids=repr)
def test_a_mask_that_no_batch_pads_fails_and_the_advised_batch_mends_it(export_and_verify, check):
    model, full = Attention().eval(), torch.ones(1, 12)
    first, *batches = [(torch.randint(50, (1, 12)), full) for _ in range(17)]
    with pytest.raises(OutputMismatch, match="The calibration lacks a batch in which mask has padding"):
        export_and_verify(model, first, calibration=batches, precision="16a8w", check=check)
    batches.append((batches[0][0], (torch.arange(12) < 5).float()[None]))
    export_and_verify(model, first, calibration=batches, precision="16a8w", check=check)


def test_state_is_read_back_after_a_test_of_one_call(export_and_verify):
    x = torch.rand(2, 4)
    assert "2 further calls" in export_and_verify(Counter(), x, precision="fp16").notes[0]
    with pytest.raises(OutputMismatch, match="The calibration lacks the state's later values"):
        export_and_verify(Counter(), x, precision="16a8w")


@pytest.mark.parametrize("offsets", [(1, 1), (64, 1), (1, 100)], ids=["common", "by_row", "by_channel"])
def test_an_offset_is_no_signal(export_and_verify, offsets):
    layer, offset = nn.Linear(32, 100), 150 + 100 * torch.rand(offsets)
    with pytest.raises(OutputMismatch, match=r"(?s)blame: quantization.*of what varies"):
        export_and_verify(lambda x: layer(x) - offset, torch.randn(64, 32), precision="8a8w")


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_a_large_channel_does_not_hide_a_faint_ones_error(export_and_verify, precision):
    first, last, gains = nn.Linear(16, 32, bias=False), nn.Linear(32, 8), torch.ones(32)
    first.weight.data[3] /= 100
    gains[3] = 100
    case = lambda x: last(first(x) * gains), torch.randn(16, 16)
    export_and_verify(*case, precision=precision)

    def enlarge(node, graph):
        weight = node.args[1]
        queries.attribute(graph, weight.args[1] if queries.is_dequantize(weight) else weight).data[3] *= 1.3

    with sabotaged("linear", enlarge, "first"), pytest.raises(OutputMismatch, match="index 3 of dim 1") as caught:
        export_and_verify(*case, precision=precision, no_cache=True)
    assert (caught.value.blame, caught.value.culprit.module) == ("backend", "first")


@pytest.mark.parametrize("as_a", ["row", "call"])
def test_a_distance_near_zero_is_judged_by_its_terms(export_and_verify, as_a):
    one = nn.Linear(16, 32)
    other, x, y = copy.deepcopy(one), torch.randn(8, 16), torch.randn(8, 16)
    y[0] = x[0] + 0.01 * torch.randn(16)
    first, *more = [(x, y)] if as_a == "row" else zip(x[:, None], y[:, None], strict=True)
    export_and_verify(lambda x, y: (one(x) - other(y)).abs(), first, more_inputs=more, precision="8a8w")


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_an_output_that_is_zero_by_construction_passes(export_and_verify, precision):
    layer = nn.Linear(16, 16)

    def centred(x):
        y = layer(x)
        y = y - y.mean(-1, keepdim=True)
        return y, y.mean(-1)

    export_and_verify(centred, torch.randn(8, 16), precision=precision)


@pytest.mark.parametrize("widths", [(8, 8), (16, 8), (16, 4), (None, None)])
def test_depth_lowers_no_floor_against_float(widths):
    assert Tolerances(*widths, 5000).output_floor_db == Tolerances(*widths, 1).output_floor_db


def test_a_deep_model_that_is_far_from_float_needs_a_task_check(export_and_verify):
    layers = [nn.Linear(32, 32, bias=False) for _ in range(40)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    with pytest.raises(OutputMismatch, match="needs a task check"):
        export_and_verify(nn.Sequential(*layers).eval(), torch.randn(16, 32), precision="16a4w")
