"""`target_calls`: some calls run on the target, and the fake-quantized module stands in for the others."""

import dataclasses
import json

import pytest
import torch
from torch import nn

from pytest_qnn import Agreement, InputError, OutputMismatch
from pytest_qnn.cli import main
from pytest_qnn.targets.emulator import Emulator
from tests.htp.common import Counter


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


@pytest.fixture
def jobs(monkeypatch):
    run, seen = Emulator.run, []
    monkeypatch.setattr(Emulator, "run", lambda *args: seen.append(args[1]) or run(*args))
    return seen


def test_the_first_and_the_worst_run(export_and_verify, jobs):
    first, *more = torch.randn(20, 4, 16)
    more[12] = more[12] / 500  # the faintest call has the lowest SQNR
    faint = nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 8, bias=False)).eval()
    result = export_and_verify(faint, first, more_inputs=more, precision="16a8w", target_calls=2)
    assert [call[0].tolist() for call in jobs[0].calls] == [first.tolist(), more[12].tolist()]
    assert (result.simulated_calls, len(result.all_outputs)) == (18, 20)
    assert any(note.startswith("2 of 20 calls ran on the target") for note in result.notes)


def test_by_default_all_run(export_and_verify, jobs):
    first, *more = torch.randn(6, 4, 16)
    assert export_and_verify(model(), first, more_inputs=more).simulated_calls == 0
    assert len(jobs[0].calls) == 6


def test_a_simulated_call_can_fail_the_test(export_and_verify):
    first, *more = torch.randn(12, 4, 16)
    more[3], more[7] = more[3] * 30, more[7] * 30
    with pytest.raises(OutputMismatch, match="blame: quantization"):
        options = {"calibration": [first, *more[:3]], "precision": "16a8w", "no_diagnosis": True}
        export_and_verify(model(), first, more_inputs=more, target_calls=1, **options)


def test_it_stands_in_only_if_the_target_agreed(export_and_verify, monkeypatch):
    run = Emulator.run

    def noisy(*args):
        execution = run(*args)
        outputs = [tuple(x + 0.004 * torch.randn_like(x) for x in call) for call in execution.outputs]
        return dataclasses.replace(execution, outputs=outputs)

    monkeypatch.setattr(Emulator, "run", noisy)
    first, *more = torch.randn(10, 4, 16)
    options = {"precision": "16a8w", "check": Agreement(0.5), "outputs_only": True, "no_diagnosis": True}
    result = export_and_verify(model(), first, more_inputs=more, target_calls=2, **options)
    assert result.simulated_calls == 0
    assert any("in spite of target_calls" in note for note in result.notes)


def test_without_a_fake_quantized_module_all_run(export_and_verify):
    first, *more = torch.randn(5, 4, 16)
    result = export_and_verify(model(), first, more_inputs=more, precision="fp16", target_calls=2)
    assert result.simulated_calls == 0
    assert any("no fake-quantized module to stand in" in note for note in result.notes)


def test_a_module_with_state_runs_its_first_calls(export_and_verify, jobs):
    first, *more = torch.randn(8, 2, 4)
    result = export_and_verify(Counter(), first, more_inputs=more, precision="16a8w", target_calls=1)
    assert (len(jobs[0].calls), result.simulated_calls) == (3, 5)


def test_the_calls_that_read_state_back_still_run(export_and_verify, jobs):
    first, second = torch.randn(2, 2, 4)
    export_and_verify(Counter(), first, more_inputs=[second], precision="16a8w", target_calls=1)
    assert len(jobs[0].calls) == 3


def test_the_call_that_exercises_an_op_still_runs(export_and_verify):
    more = [torch.zeros(4), torch.tensor([-1.0, 0, 1, 2])]
    with pytest.raises(OutputMismatch, match="pow-scalar-base"):
        export_and_verify(lambda x: 2.0**x, torch.zeros(4), more_inputs=more, precision="16a8w", target_calls=1)


@pytest.mark.parametrize("count", [0, -1, 1.5, "all of them"])
def test_a_bad_count_is_refused(export_and_verify, count):
    with pytest.raises(InputError, match="target-calls"):
        export_and_verify(model(), torch.randn(4, 16), target_calls=count)


def test_the_summary_the_record_and_the_comparison_say_so(pytester, toolchain, capsys):
    pytester.makepyfile(
        """
        import torch

        def test_model(export_and_verify):
            first, *more = torch.randn(14, 4, 16)
            model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh())
            calibration = [2 * x for x in more[5:]]
            export_and_verify(model, first, more_inputs=more[:5], calibration=calibration, precision="16a8w")
        """
    )
    pytester.runpytest("--soc=SM8750", "--qnn-report=all").assert_outcomes(passed=1)
    some = pytester.runpytest("--soc=SM8750", "--qnn-report=some", "--qnn-target-calls=2", "--qnn-save-programs=saved")
    some.stdout.fnmatch_lines(["simulated: 4 of the 6 calls of 1 module*"])
    (record,) = pytester.path.glob("saved/*.json")
    assert json.loads(record.read_text())["simulated_calls"] == 4
    assert "2 of 6 calls ran on the target" in (pytester.path / "some/index.html").read_text()
    assert main(["report", "some", "--compare", "all", "-o", "compared"]) == 1
    assert "less checked" in capsys.readouterr().out
    assert main(["report", "all", "--compare", "some", "-o", "compared"]) == 0
