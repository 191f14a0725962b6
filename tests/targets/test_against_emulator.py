"""--qnn-against-emulator, with one constant of the program changed on one side, so that one op is wrong there."""

import json

import pytest

# In fp16, the bytes "AA" are 2.627 and "BB" are 3.129.
SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor([2.626953125] * 4 + [1, 2, 3, 4]).repeat(4, 8))
    def forward(self, x):
        return (x.sigmoid() + self.shift).square()

def test_net(export_and_verify):
    export_and_verify(Net(), torch.randn(4, 64), precision="fp16")

def test_relu(export_and_verify):
    export_and_verify(torch.relu, torch.randn(4, 8))
"""
# The device gets another program, which picks the pixels that PyTorch picks.
ONLY_THE_EMULATOR_IS_WRONG = """
import dataclasses, pytest, torch, torch.nn.functional as F
from pytest_qnn import OutputMismatch
from pytest_qnn.targets.device import Pool

X = torch.arange(5.0).view(1, 1, 1, 5)

@pytest.mark.qnn_xfail(raises=OutputMismatch, reason="other pixels")
def test_resize(qnn_pipeline, monkeypatch):
    picks = torch.arange(7) * 5 // 7
    right = qnn_pipeline.lower_with(recipe_of(lambda x: x.index_select(-1, picks)), precision="fp16").pte
    run = Pool.run
    monkeypatch.setattr(Pool, "run", lambda pool, job, *more: run(pool, dataclasses.replace(job, pte=right), *more))
    qnn_pipeline.export_and_verify(lambda x: F.interpolate(x, size=(1, 7)), X, precision="fp16")

def recipe_of(function):
    from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn as lower
    return lambda specs: lower(type("M", (torch.nn.Module,), {"forward": lambda _, x: function(x)})(), (X,), specs)
"""


def test_an_op_that_only_the_device_gets_wrong_is_named(rig, project, run_pytest):
    project.makepyfile(test_it=SOURCE)
    device = rig.add()
    options = ("--device", device.serial, "--qnn-against-emulator", "--qnn-no-diagnosis", "--qnn-report=report")
    run_pytest(*options).stdout.fnmatch_lines(["against the emulator: 0 of 2 modules differ*", "*2 passed*"])
    device.inject("runner-fault", "swap AAAAAAAA BBBBBBBB")
    result = run_pytest(*options)
    result.assert_outcomes(passed=1, failed=1)
    line = "aten.add.Tensor at test_it.py:8 is wrong on the device and right on the emulator*"
    result.stdout.fnmatch_lines(
        [f"E*against the emulator: {line}", "against the emulator: 1 of 2*", f"*test_net*{line}"]
    )
    rows = json.loads((project.path / "report/results.json").read_text())["results"]
    assert [len(row["emulator_differences"]) for row in rows] == [1, 0]


def test_a_known_fault_that_the_device_lacks_is_listed_and_no_failure(rig, project, run_pytest):
    project.makepyfile(test_it=ONLY_THE_EMULATOR_IS_WRONG)
    result = run_pytest("--device", rig.add().serial, "--qnn-against-emulator")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*upsample_nearest2d*the device does not have the known fault nearest-uneven"])


def test_a_fault_whose_symptom_the_emulator_does_not_show_is_not_named(rig, project, run_pytest):
    """The op still matches the entry, which now describes a crash."""
    other_symptom = """
from pytest_qnn import ExecutionError
from pytest_qnn.faults.catalogue import CATALOGUE
CATALOGUE["nearest-uneven"] = dataclasses.replace(CATALOGUE["nearest-uneven"], errors=(ExecutionError,))
"""
    project.makepyfile(test_it=ONLY_THE_EMULATOR_IS_WRONG + other_symptom)
    result = run_pytest("--device", rig.add().serial, "--qnn-against-emulator")
    result.stdout.fnmatch_lines(["*upsample_nearest2d*is right on the device and wrong on the emulator*"])
    result.stdout.no_fnmatch_line("*does not have the known fault*")


def test_it_needs_a_device(run_pytest):
    result = run_pytest("--qnn-against-emulator")
    assert (result.ret, "Add --qnn-device" in result.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)
