"""The default verdict against real emulator outputs that were spoiled on their way back."""

import dataclasses

import pytest
import torch
from torch import nn

from pytest_qnn import OutputMismatch
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.targets.emulator import Emulator
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator


def one_far_off(output):
    spoiled = output.clone()
    spoiled.view(-1)[17] += output.abs().max() / 2
    return spoiled


SABOTAGE = {
    "zeros": torch.zeros_like,
    "half": lambda output: output / 2,
    "1.1 times": lambda output: output * 1.1,
    "reversed": lambda output: output.flatten().flip(0).view_as(output),
    "rolled": lambda output: output.roll(1),
    "one far off": one_far_off,
    "transposed": lambda output: output.t().contiguous(),
    "half precision": torch.Tensor.half,
}


@pytest.mark.parametrize("qnn_precision", PRECISIONS)
def test_every_sabotage_is_rejected(export_and_verify, qnn_precision, monkeypatch):
    model, inputs = nn.Linear(64, 32), (torch.randn(256, 64),)
    healthy = export_and_verify(model, inputs)
    assert (healthy.precision, healthy.program.achieved_precision) == (
        qnn_precision,
        qnn_precision.removesuffix("_block"),
    )
    run = Emulator.run
    for spoil in SABOTAGE.values():

        def spoiled(self, job, settings, spoil=spoil):
            execution = run(self, job, settings)
            return dataclasses.replace(execution, outputs=[tuple(map(spoil, call)) for call in execution.outputs])

        monkeypatch.setattr(Emulator, "run", spoiled)
        with pytest.raises(OutputMismatch) as caught:
            export_and_verify(model, inputs, no_diagnosis=True)
        assert caught.value.blame == "backend"
