"""What is cached, allowed and patched means what it says, and the user's state is left alone."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_qnn import LoweringError, NotDelegated, QuantizeError
from tests.helpers import on_sm8750_emulator
from tests.pipeline.test_models import Step, named

pytestmark = [on_sm8750_emulator, pytest.mark.qnn_settings(no_diagnosis=True)]
ON_CPU = {"lowering_options": {"skip_node_op_set": {"aten.sigmoid.default"}}, "precision": "fp16"}


def test_whatever_a_result_or_a_message_shows_is_the_same_on_a_cache_hit(export_and_verify):
    def shown(model, **options):
        try:
            result = export_and_verify(model, torch.linspace(-1, 1, 8).view(2, 4), **ON_CPU, **options)
        except NotDelegated as error:
            return error.message, error.ops, dataclasses.replace(error.culprit, location="")
        program = {name: value for name, value in vars(result.program).items() if name not in ("pte", "log", "cached")}
        return program, result.accuracy, result.notes, [(each.op, each.module, each.sqnr_db) for each in result.layers]

    @settings(max_examples=4, phases=[Phase.generate])
    @given(st.permutations(["model", "head", "0", "act"]), st.booleans(), st.booleans())
    def holds(names, nested, allowed):
        torch.manual_seed(0)
        last = named(**{names[2]: nn.Sigmoid()}) if nested else nn.Sigmoid()
        model = named(**{names[0]: nn.Linear(4, 4), names[1]: last})
        options = {"allow_cpu": {names[allowed]}}
        for no_cache in (True, False):  # from the same line, which the message names
            found = shown(model, no_cache=no_cache, **options)
            fresh = found if no_cache else fresh  # noqa: F821
        assert found == fresh

    holds()


@pytest.mark.parametrize("how", ["whole", "staged"])
def test_a_layer_named_model_is_no_name_for_the_whole_module(qnn_pipeline, how):
    x = torch.randn(2, 4)
    call = qnn_pipeline.export_and_verify if how == "whole" else qnn_pipeline.lower
    with pytest.raises(NotDelegated):
        call(named(model=nn.Linear(4, 4), head=nn.Sigmoid()), x, allow_cpu="model", **ON_CPU)
    inside = named(head=nn.Linear(4, 4), model=named(head=nn.Sigmoid()))
    assert call(inside, x, allow_cpu="model.head", **ON_CPU).cpu_ops
    with pytest.raises(NotDelegated):
        call(inside, x, allow_cpu="head", **ON_CPU)


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        (nn.BatchNorm2d(4), {}, "folded or fused"),
        (nn.Sigmoid(), {"quantizer": lambda ours: ours.set_submodule_qconfig_list([])}, "left its result in 8 bits"),
        (
            nn.Conv2d(4, 4, 1),
            {"precision": "16a4w", "quantizer": lambda ours: ours.set_submodule_qconfig_list([])},
            "weight in 4",
        ),
    ],
)
def test_a_layers_precision_that_is_not_applied_fails_with_the_reason(export_and_verify, layer, options, reason):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), layer, nn.Conv2d(4, 4, 1)).eval()
    with pytest.raises(QuantizeError, match=f"layer_precision gives 16a8w to 1, but .*{reason}"):
        export_and_verify(model, torch.randn(1, 4, 6, 6), layer_precision={"1": "16a8w"}, **options)


def test_a_timeout_blames_no_op_and_names_no_fault(export_and_verify):
    with pytest.raises(LoweringError, match="raise --qnn-timeout") as caught:
        export_and_verify(
            nn.Upsample(size=(13, 13)), torch.randn(1, 2, 8, 8), timeout=0.01, no_cache=True, no_diagnosis=False
        )
    assert (caught.value.culprit, caught.value.faults) == (None, ())


@pytest.mark.parametrize(("features", "patched"), [(32, True), (64, False)])
def test_a_program_that_needs_the_plugins_patch_says_so(qnn_pipeline, features, patched):
    case = named(down=nn.Linear(64, features)), torch.randn(16, 64)
    expected = [("block-weights-dirty-heap", "down")] if patched else []
    for _ in range(2):  # the second time from the cache
        result = qnn_pipeline.export_and_verify(*case, precision="16a4w_block")
        assert [(fault.id, fault.module) for fault in result.workarounds] == expected
        assert any("in your own export" in note and "--qnn-save-programs" in note for note in result.notes) == patched
    assert [
        (fault.id, fault.module) for fault in qnn_pipeline.inspect(*case, precision="16a4w_block").faults
    ] == expected


def test_random_numbers_are_left_alone_and_feedback_draws_the_same_on_both_paths(qnn_pipeline):
    model, token, drawn = Step().eval(), torch.tensor([1]), []

    def sample(inputs, outputs):
        drawn.append((random.random(), np.random.rand(), float(torch.rand(()))))
        return outputs[0].softmax(-1).multinomial(1)[0]

    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    result = qnn_pipeline.export_and_verify(model, token, precision="fp16", steps=4, feedback=sample)
    qnn_pipeline.prepare(model, token, qat=True)
    assert result.diverged_at is None and drawn[:3] == drawn[3:] and len(set(drawn)) == 3
    assert before[0].equal(torch.get_rng_state()) and before[1:] == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
