"""No argument, input or accident weakens the verdict, except one whose name says so."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.sabotage import sabotaged
from pytest_qnn import Agreement, Close, InputError, Metric, OutputMismatch, Sqnr
from tests.accuracy.test_ops import RESIZE, diluted, spoil_runs
from tests.helpers import on_sm8750_emulator

pytestmark = [on_sm8750_emulator, pytest.mark.qnn_settings(no_diagnosis=True)]
ANYTHING = Metric(lambda *_: 1, 1)


def culprit_of(export_and_verify, *case, **options):
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(*case, **options)
    return caught.value.culprit.op


@pytest.mark.parametrize("check", [Sqnr(30), Close(atol=1), [Sqnr(30), ANYTHING], Agreement(0.5, dim=1)], ids=repr)
def test_a_check_leaves_each_op_checked(export_and_verify, check):
    assert culprit_of(export_and_verify, *diluted(), check=check) == RESIZE


def test_in_a_graph_of_one_op_an_explicit_check_is_that_ops_check(export_and_verify):
    case = nn.Upsample(size=(13, 13)), torch.rand(1, 2, 8, 8) + 3
    assert export_and_verify(*case, check=Sqnr(15)).accuracy.sqnr_db < 35
    assert culprit_of(export_and_verify, *case, check=ANYTHING) == RESIZE


@pytest.mark.parametrize(
    ("check", "passes"), [(Agreement(0.5), False), (Agreement(0.01, output=1), True), (ANYTHING, True)]
)
def test_a_task_check_lifts_only_the_floors_of_the_outputs_that_it_reads(export_and_verify, monkeypatch, check, passes):
    spoil_runs(monkeypatch, lambda call: (call[0], call[1] * 1.2))
    torch.manual_seed(0)
    case = lambda x: (x.tanh(), x.sigmoid()), torch.randn(16, 8)
    if passes:
        export_and_verify(*case, check=check, outputs_only=True)
    else:
        with pytest.raises(OutputMismatch, match="output 1"):
            export_and_verify(*case, check=check, outputs_only=True)


def resize(size=13):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 1), nn.Upsample(size=(size, size))).eval()


KIND = {"ones": torch.ones(1, 2, 8, 8), "a_colour": torch.tensor([0.2, 0.9]).view(1, 2, 1, 1).expand(1, 2, 8, 8)}


def test_a_varied_input_that_the_program_clips_fails_the_test(export_and_verify):
    with pytest.raises(OutputMismatch, match="The calibration lacks a batch in which input varies"):
        export_and_verify(resize(16), KIND["a_colour"], precision="8a8w")


@pytest.mark.parametrize(("kind", "precision"), [("ones", "8a8w"), ("ones", "fp16"), ("a_colour", "fp16")])
def test_a_kind_input_is_varied(export_and_verify, kind, precision):
    assert culprit_of(export_and_verify, resize(), KIND[kind], precision=precision) == RESIZE
    result = export_and_verify(resize(16), KIND[kind], precision=precision)
    assert len(result.all_outputs) == 1 and "varied inputs" in result.notes[0]


@pytest.mark.parametrize("options", [{}, {"outputs_only": True}, {"precision": "fp16"}], ids=str)
def test_zeros_are_followed_by_a_calibration_batch_even_one_after_much_silence(export_and_verify, options):
    silence = torch.zeros(1, 2, 8, 8)
    batches = iter([silence] * (2 if options.get("precision") else 20) + [torch.randn(1, 2, 8, 8)])
    with pytest.raises(OutputMismatch, match="blame: backend"):
        export_and_verify(resize(), silence, calibration=batches, **options)


def test_a_call_that_exercises_the_ops_is_read_however_late_it_comes(export_and_verify):
    model, signal = diluted()
    silence = torch.zeros_like(signal)
    assert culprit_of(export_and_verify, model, silence, more_inputs=[silence] * 40 + [signal, silence]) == RESIZE


def test_a_module_with_state_is_read_after_its_silence(export_and_verify):
    model, signal = diluted()
    model.register_buffer("last", torch.zeros_like(signal))

    def delayed(x):
        result = model(model.last)
        model.last.copy_(x)
        return result

    silence = torch.zeros_like(signal)
    assert culprit_of(export_and_verify, delayed, silence, more_inputs=[silence] * 35 + [signal, silence]) == RESIZE


@pytest.mark.parametrize(
    ("module", "inputs", "precision"),
    [
        pytest.param(torch.tanh, torch.zeros(4, 8), "fp16", id="zeros"),
        pytest.param(nn.Embedding(9, 4), torch.zeros(1, 6, dtype=torch.long), "8a8w", id="one_token"),
        pytest.param(lambda x, state: (x + state).tanh(), (torch.randn(4, 8), torch.zeros(4, 8)), "8a8w", id="state"),
        pytest.param(nn.Sequential(nn.LayerNorm(8), nn.Tanh()), torch.ones(4, 8), "8a8w", id="zeros_inside"),
    ],
)
def test_inputs_that_cannot_be_varied_safely_are_refused(export_and_verify, module, inputs, precision):
    with pytest.raises(InputError, match=r"a wrong op after it could pass.*give calibration"):
        export_and_verify(module, inputs, precision=precision)


def test_a_full_mask_and_token_types_of_zero_are_not_refused(export_and_verify):
    words, kinds = nn.Embedding(20, 8), nn.Embedding(2, 8)
    ids = torch.randint(20, (1, 6))
    export_and_verify(
        lambda ids, types, keep: (words(ids) + kinds(types)).masked_fill(keep[..., None] == 0, 0.5),
        (ids, ids * 0, ids * 0 + 1),
        precision="fp16",
    )


@pytest.mark.parametrize("value", [float("-inf"), -1e9])
@pytest.mark.parametrize("after", [lambda y: y, lambda y: 5 + 0.01 * y.softmax(-1).mean(0)], ids=["output", "inside"])
def test_a_mask_works_when_the_target_heeds_it_and_only_then(export_and_verify, value, after):
    mask = torch.ones(8, 8).triu(1).bool()
    case = lambda x: after((x * 2).masked_fill(mask, value)), torch.randn(8, 8)
    export_and_verify(*case, precision="fp16")
    with sabotaged("masked_fill", lambda node, _: node.update_arg(2, 0.0)), pytest.raises(OutputMismatch) as caught:
        export_and_verify(*case, precision="fp16", no_cache=True)
    assert (caught.value.blame, caught.value.culprit.op) == ("backend", "aten.masked_fill.Scalar")


def test_what_the_target_has_for_a_nan_matters_only_if_it_is_used(export_and_verify):
    x = torch.randn(4, 16)
    export_and_verify(lambda x: torch.where(x > 0, x.sqrt(), x), x, precision="fp16")
    zero = x.abs().index_fill(1, torch.tensor([0]), 0)
    assert (
        culprit_of(export_and_verify, lambda x: (x.log() * 0.1).exp() + 9, zero, precision="fp16") == "aten.log.default"
    )


class Modes(nn.Module):
    def __init__(self, in_training):
        super().__init__()
        self.in_training = in_training

    def forward(self, x):
        return self.in_training(x) if self.training else x.relu()


@pytest.mark.parametrize("reach", ["directly", "through_an_object", "behind_kind_inputs"])
def test_a_module_that_differs_in_eval_mode_is_refused(export_and_verify, reach):
    module, x = nn.Sequential(Modes(lambda x: x.relu().clamp(min=0.9))), torch.randn(4, 8)
    holder = types.SimpleNamespace(module=module)
    case = {
        "directly": (module, x),
        "through_an_object": (lambda x: holder.module(x), x),
        "behind_kind_inputs": (module, torch.ones(4, 8)),
    }
    with pytest.raises(InputError, match=r"Call \.eval\(\)"):
        export_and_verify(*case[reach])
    assert module[0].training
    export_and_verify(Modes(F.relu), x)


def test_a_program_that_was_lowered_elsewhere_never_has_its_ops_checked(qnn_pipeline, request):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    program = qnn_pipeline.lower(model, x, precision="fp16")
    assert qnn_pipeline.verify(program, model, x).layers[0].checked
    result = qnn_pipeline.verify(program.pte, model, x)
    assert not result.layers[0].checked and "only the outputs were checked" in result.notes[0]


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
def test_a_cache_that_outgrows_its_calibration_is_not_the_backends_fault(export_and_verify, precision):
    torch.manual_seed(0)
    project = nn.Linear(8, 8)

    def step(cache, x):
        return torch.cat([cache, project(x)], 1)

    calibration = [(torch.randn(1, 6, 8), torch.randn(1, 2, 8)) for _ in range(3)]
    for scale in (1.5, 4):
        try:
            export_and_verify(
                step,
                (calibration[0][0] * scale, calibration[0][1] * scale),
                calibration=calibration,
                precision=precision,
            )
        except OutputMismatch as error:
            assert error.blame == "quantization"
        else:
            assert scale < 4
