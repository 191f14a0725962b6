"""State that torch.export cannot see is refused, and the test leaves it as it was. Nothing is compiled."""

import collections
import types

import pytest
import torch
from torch import nn

from pytest_qnn import ExportError, InputError
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
CALLS = 0
LAST = torch.zeros(2, 8)
HISTORY = collections.deque([torch.zeros(2, 8)], 2)
BOX = types.SimpleNamespace(scale=1.0)


def counts(x):
    global CALLS
    CALLS += 1
    return x * CALLS


def remembers(x):
    global LAST
    change, LAST = x - LAST, x
    return change


def averages(x):
    HISTORY.append(x)
    return sum(HISTORY)


def decays(x):
    BOX.scale *= 0.5
    return x * BOX.scale


class ThroughAHelper(nn.Module):
    def forward(self, x):
        return counts(x.tanh())


class InItsClass(nn.Module):
    steps = 0

    def forward(self, x):
        type(self).steps += 1
        return x + self.steps


class FirstFrame(nn.Module):
    first = None

    def forward(self, x):
        if self.first is None:
            self.first = x
        return x * 2 - self.first


class Counting(nn.Module):
    def __init__(self, period):
        super().__init__()
        self.period, self.steps = period, 0

    def forward(self, x):
        self.steps += 1
        return -x if self.period and self.steps % self.period == 0 else x.tanh()


def in_a_closure():
    steps = 0

    def step(x):
        nonlocal steps
        steps += 1
        return x * steps

    return step


@pytest.mark.parametrize(
    "module",
    [counts, remembers, averages, decays, ThroughAHelper(), InItsClass(), FirstFrame(), Counting(100), in_a_closure()],
    ids=["count", "tensor", "deque", "object", "helper", "class", "first_frame", "every_100th", "closure"],
)
def test_it_is_refused_after_one_call_and_left_alone(export_and_verify, module):
    last = LAST
    with pytest.raises(ExportError, match=r"state that torch\.export does not see"):
        export_and_verify(module, torch.randn(2, 8))
    assert (CALLS, len(HISTORY), BOX.scale, InItsClass.steps) == (0, 1, 1.0, 0) and LAST is last


def test_a_counter_that_nothing_reads_is_no_state(export_and_verify):
    module = Counting(0)
    export_and_verify(module, torch.randn(2, 8))
    assert module.steps == 0


def test_the_limit_on_weights_holds_for_a_function_and_for_lower(qnn_pipeline):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.zeros(1).expand(46000, 46000), requires_grad=False)
    models, x = {"main": layer}, torch.randn(1, 46000)
    for call in (
        lambda: qnn_pipeline.export_and_verify(lambda x: layer(x), x),
        lambda: qnn_pipeline.export_and_verify(lambda x: models["main"](x), x),
        lambda: qnn_pipeline.lower(layer, x, precision="fp16"),
        lambda: qnn_pipeline.lower(models, {"main": x}, precision="fp16"),
    ):
        with pytest.raises(InputError, match="2,116,000,000 weights"):
            call()


@pytest.mark.parametrize("name", ["class", 'a"b'])
def test_a_layer_whose_name_cannot_be_exported_is_named(export_and_verify, name):
    layers = nn.ModuleDict({name: nn.Linear(2, 2)})
    with pytest.raises(ExportError, match="Rename the layer"):
        export_and_verify(lambda x: layers[name](x), torch.randn(2, 2))
