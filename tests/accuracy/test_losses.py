"""What the precision loses is named, at the op where it starts, even if the outputs clear their floor."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import Agreement, Metric, OutputMismatch, QuantizeError, Sqnr, Steps
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.input_sensitivity import _shows_through_the_noise
from pytest_qnn.accuracy.slices import label_parts, lost_slices
from pytest_qnn.graph.capture import capture
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.targets.emulator import Emulator
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
SCALES = torch.tensor([640.0] * 4 + [1.0] * 4)


def blamed(export_and_verify, text, *case, **options):
    with pytest.raises(OutputMismatch, match=text) as caught:
        export_and_verify(*case, **{"no_diagnosis": True} | options)
    assert caught.value.blame == "quantization"
    return caught.value


def head():
    model = nn.Linear(8, 8)
    model.weight.data *= SCALES[:, None]
    return model


@pytest.mark.parametrize(
    ("make", "op"),
    [
        pytest.param(lambda: lambda x: x.sigmoid() * SCALES, "mul", id="scaled"),
        pytest.param(lambda: lambda x: (x.sigmoid() * SCALES).relu().transpose(0, 1), "mul", id="scaled_and_moved"),
        pytest.param(lambda: lambda x: x.sigmoid() + 1000, "add", id="offset"),
        pytest.param(lambda: lambda x: torch.where(SCALES > 1, x * 640, x.sigmoid()), "where", id="where"),
        pytest.param(head, "linear", id="rows_of_a_linear"),
    ],
)
def test_a_channel_that_varies_in_float_must_vary_on_the_target(export_and_verify, make, op):
    module, x = make(), torch.randn(16, 8)
    assert blamed(export_and_verify, "is lost", module, x).culprit.op.split(".")[1] == op
    assert "is lost" in export_and_verify(module, x, allow_inexact=f"aten.{op}").notes[0]


@pytest.mark.parametrize("check", [Sqnr(30), Steps(2), Agreement(0.1), Metric(lambda *_: 1, 1)], ids=repr)
def test_no_check_excuses_a_lost_channel(export_and_verify, check):
    torch.manual_seed(0)
    blamed(export_and_verify, "index 4, 5, 6, 7 of dim 1 is lost", head(), torch.randn(16, 8), check=check)


def dead_channels():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
    model[0].weight.data[3], model[0].bias.data[3] = 0, 0
    model[0].weight.data[4] *= 1e-5
    model[0].bias.data[4:9] = torch.tensor([0, -50, -1.4, -1.2, -1])
    return model


def rare_classes(last):
    model = nn.Sequential(nn.Linear(8, 12), last)
    model[0].bias.data[3:] = -5.5
    return model


@pytest.mark.parametrize(
    "make",
    [
        dead_channels,
        pytest.param(lambda: rare_classes(nn.Softmax(-1)), id="softmax"),
        pytest.param(lambda: rare_classes(nn.Sigmoid()), id="sigmoid"),
        pytest.param(lambda: lambda x: F.pad(x * 2, (2, 2, 3, 0)), id="padding"),
    ],
)
def test_dead_channels_and_padding_are_no_loss(export_and_verify, make):
    torch.manual_seed(0)
    assert export_and_verify(make(), torch.randn(64, 8), allow_inexact=()).notes == ()


@pytest.mark.parametrize("seed", range(20))
def test_plain_rounding_loses_no_slice(seed):
    generator = torch.Generator().manual_seed(seed)
    shape = [(8, 50_000), (4, 1000), (1, 16, 8, 8), (12, 5), (1000,)][seed % 5]
    want = torch.randn(shape, generator=generator) * 10 ** (seed % 4 - 1)
    step = float(want.max() - want.min()) / 255
    got = (want / step + torch.randn(shape, generator=generator)).round() * step
    assert not list(lost_slices([got], [want], step, pre_activation=lambda: [want]))


def test_scores_that_are_lost_beside_coordinates(export_and_verify):
    def join(boxes, scores):
        return torch.cat([boxes.sigmoid() * 640, scores.sigmoid()], 1)

    inputs = (torch.randn(1, 4, 50), torch.randn(1, 80, 50))
    text = r"(?s)index 4, 5, 6, 7, \.\.\. \(80 in all\) of dim 1 is lost.*precision='16a8w'"
    assert blamed(export_and_verify, text, join, inputs, no_diagnosis=False).culprit.op == "aten.cat.default"
    export_and_verify(join, inputs, precision="16a8w")


@pytest.mark.parametrize(
    "join",
    [
        pytest.param(lambda boxes, scores: torch.stack([boxes, scores], -1).flatten(1), id="stack"),
        pytest.param(lambda boxes, scores: torch.cat([boxes, scores], 1).permute(0, 2, 1), id="permuted"),
        pytest.param(lambda boxes, scores: torch.cat([torch.cat([boxes, scores]), boxes]).flatten(), id="nested"),
        pytest.param(lambda boxes, scores: torch.cat([boxes, scores], 1).float()[:, 2:].relu(), id="sliced"),
        pytest.param(lambda boxes, scores: torch.cat([boxes.flatten(), scores[0, 0, :4]]) + 0.1, id="four_values"),
    ],
)
def test_a_lost_part_is_found_however_it_was_joined(export_and_verify, join):
    boxes, scores = torch.rand(2, 1, 4, 50)
    blamed(export_and_verify, "is lost", join, (boxes * 640, scores * 0.9))
    export_and_verify(join, (boxes, scores))


def test_parts_follow_a_dynamic_size():
    def join(boxes, scores):
        return torch.cat([boxes, scores], 1).view(boxes.shape[0], 2, 4)

    batch = {0: torch.export.Dim("batch", max=8)}
    inputs, fewer = ((torch.rand(n, 4) * 640, torch.rand(n, 4)) for n in (8, 3))
    graph = capture(join, Signature(inputs), (batch, batch))
    assert [labels[0].tolist() for labels in label_parts(graph, [inputs, fewer])] == [
        [[[1] * 4, [2] * 4]] * n for n in (8, 3)
    ]


def test_one_value_near_zero_is_no_lost_part_until_it_is_so_in_every_call(export_and_verify):
    def join(boxes, score):
        return torch.cat([boxes, score])

    def call(score):
        return torch.linspace(0, 640, 8), torch.tensor([score])

    export_and_verify(join, call(0.5))
    export_and_verify(join, call(0.5), more_inputs=[call(score) for score in (300.0, 0.1, 500.0)])
    blamed(export_and_verify, "is lost", join, call(0.5), more_inputs=[call(score) for score in (0.3, 0.9, 0.1)])


def test_a_part_needs_its_own_sqnr_and_a_nearly_constant_one_has_it(export_and_verify):
    def join(boxes, scores):
        return torch.cat([boxes, scores], 1) * 2

    boxes, scores = torch.rand(2, 1, 4, 50)
    blamed(export_and_verify, "is lost", join, (boxes * 160, scores))
    export_and_verify(join, (boxes * 160, scores * 1e-3 + 40))


def test_a_constant_part_can_be_lost_unless_it_is_tiny(export_and_verify):
    strides, token = torch.linspace(0.1, 0.9, 8), torch.randn(1, 16) * 1e-6
    blamed(export_and_verify, "is lost", lambda boxes: torch.cat([boxes, strides]), torch.rand(64) * 640)
    assert export_and_verify(lambda x: torch.cat([token, x]), torch.randn(8, 16)).accuracy.sqnr_db > 35


def test_a_dropped_write(export_and_verify):
    def scale_one_column(x):
        y = x * 2
        y[:, 3].mul_(0.9)
        return y

    error = blamed(export_and_verify, "drops this assignment", scale_one_column, torch.randn(8, 64), check=Sqnr(15))
    assert error.culprit.op == "aten.mul_.Tensor"


@pytest.mark.parametrize(("bias", "rows"), [(0.3, 4), (0.3, 1), (-0.3, 4)])
def test_a_bias_beyond_int32_fails_unless_its_channel_is_silent_anyway(export_and_verify, bias, rows):
    model, x = nn.Sequential(nn.Linear(16, 512), nn.ReLU()), torch.rand(rows, 16)
    model[0].weight.data[7] *= 1e-3
    model[0].bias.data[7] = bias
    if bias < 0:
        assert export_and_verify(model, x, precision="16a8w").notes == ()
    else:
        text = r"(?s)the bias of channel 7 overflows int32.*try: per_channel=False"
        with pytest.raises(QuantizeError, match=text):
            export_and_verify(model, x, precision="16a8w")


@pytest.mark.parametrize("weight", [0.1, 1e-3])
def test_a_channel_that_is_lost_inside_fails_if_it_costs_more_than_rounding(export_and_verify, weight, monkeypatch):
    """A bias that overflows is an easy way to lose a channel. It is let through here, and is otherwise refused."""
    monkeypatch.setattr("pytest_qnn.pipeline.stages.check_stored", lambda *_: None)
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4)), torch.rand(4, 16)
    model[0].weight.data[7] *= 1e-4
    model[0].bias.data[7] = 0.5
    model[1].weight.data[:, 7] = weight * 0.2
    if weight < 0.01:
        export_and_verify(model, x, precision="16a8w")
    else:
        assert blamed(export_and_verify, "most of the outputs", model, x, precision="16a8w").culprit.module == "0"


def test_an_input_that_no_longer_matters(export_and_verify):
    loud, faint = torch.rand(8, 16) + 20, torch.rand(8, 16) * 2
    blamed(export_and_verify, "input 1 is clipped", torch.add, (loud, faint), calibration=[(loud + 2, faint * 0)])


@pytest.mark.parametrize("share", [0.05, 0.001])
def test_a_target_that_ignores_an_input_fails_unless_that_has_next_to_no_effect(export_and_verify, monkeypatch, share):
    x, hint = torch.randn(2, 16, 16)
    run = Emulator.run

    def ignoring(self, job, settings):
        return run(self, dataclasses.replace(job, calls=[(call[0], hint * 0) for call in job.calls]), settings)

    monkeypatch.setattr(Emulator, "run", ignoring)
    options = {"precision": "fp16", "outputs_only": True, "check": Sqnr(20), "no_diagnosis": True}
    if share < 0.01:
        export_and_verify(lambda x, hint: x + hint * share, (x, hint), **options)
    else:
        with pytest.raises(OutputMismatch, match=r"the effect of inputs\[1\] is lost"):
            export_and_verify(lambda x, hint: x + hint * share, (x, hint), **options)


def test_a_position_whose_sine_is_noise(export_and_verify):
    rates = 100 ** -torch.linspace(0, 1, 8)

    def embed(x, position):
        return x + 0.1 * (position * rates).sin()

    x = torch.randn(4, 8)
    calls = [(x, torch.tensor([float(position)])) for position in range(2000, 0, -250)]
    blamed(export_and_verify, "sin", embed, calls[0], more_inputs=calls[1:])
    export_and_verify(embed, (x, torch.tensor([3.0])), more_inputs=[(x, torch.tensor([1.0]))])


def normalized(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-12)


@pytest.mark.parametrize(("size", "text"), [(900, "fp16 overflow"), (1e-4, "fp16 underflow")])
def test_one_row_beyond_fp16(export_and_verify, size, text):
    x = torch.randn(4, 64)
    x[1] *= size
    assert blamed(export_and_verify, text, normalized, x, precision="fp16").culprit.op == "aten.square.default"


def test_a_mask_that_takes_the_whole_range_even_where_the_outputs_dilute_it(export_and_verify):
    def attention(scores, keep, masked=-1e9):
        return 3 + (scores + (1 - keep) * masked).softmax(-1).cumsum(-1) * 0.1

    inputs = torch.randn(1, 8, 8), (torch.arange(8) < 5).float()
    assert (
        blamed(export_and_verify, "so one step is 1;", attention, inputs, precision="16a8w").culprit.op
        == "aten.add.Tensor"
    )
    assert export_and_verify(attention, (*inputs, -50), precision="16a8w").notes == ()


def test_a_few_scores_that_lie_near_zero_in_one_call_of_many_are_no_loss(export_and_verify, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).eval()
    first, *others = torch.randn(20, 1, 64) * 20
    monkeypatch.setattr("pytest_qnn.execution.collect._calls_to_read", lambda *_: (0, [0]))  # as if it were the worst
    model[2].bias.data -= model(first)[0].detach() + 0.002
    assert export_and_verify(model, first, more_inputs=others, precision="16a8w").accuracy.sqnr_db > 35


@pytest.mark.parametrize(("size", "share", "kept"), [(1000, 0.7, True), (1000, 0.3, False), (8, 1, False)])
def test_an_effect_under_noise_of_its_own_size_is_kept_if_half_of_it_shows_beyond_chance(size, share, kept):
    effect, noise = torch.randn(2, size, generator=torch.Generator().manual_seed(0))
    assert _shows_through_the_noise(Difference(share * effect + noise, effect)) == kept
