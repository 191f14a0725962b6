import contextlib
import dataclasses
import json
import shlex
import threading

import pytest
import torch
from torch import nn

from pytest_qnn import Agreement, ExecutionError, OutputMismatch, QnnError
from pytest_qnn.cli import main
from pytest_qnn.pipeline.artifacts import Artifacts
from pytest_qnn.targets.emulator import Emulator
from pytest_qnn.util.failure_folder import failures_of, remove_failure
from tests.helpers import on_sm8750_emulator

SOURCE = """
import pytest, torch
from pytest_qnn import OutputMismatch

@pytest.mark.parametrize("name", ["a b; $(x) 'q'/../z"])
def test_wrong(export_and_verify, name):
    export_and_verify(torch.nn.ConstantPad2d(1, 4.5), (torch.rand(1, 2, 4, 4),))

def test_expected(export_and_verify):
    with pytest.raises(OutputMismatch):
        export_and_verify(torch.nn.ConstantPad2d(1, 4.5), (torch.rand(1, 2, 4, 4),))
"""


def test_a_failure_keeps_its_files_and_prints_a_command_that_reruns_it(project, run_pytest):
    project.makepyfile(SOURCE)
    result = run_pytest("--soc=v73")
    result.assert_outcomes(failed=1, passed=1)
    (folder,) = (project.path / "qnn-artifacts").iterdir()
    kept = {path.name for path in folder.iterdir()}
    assert kept >= {"model.pte", "input_0_0.pt", "target_0_0.pt", "float_0_0.pt", "quantized_0_0.pt", "log.txt"}
    result.stdout.fnmatch_lines([f"*files: {folder}"])
    assert "pytest_qnn/pipeline" not in result.stdout.str()

    command = next(line.partition("rerun: ")[2] for line in result.outlines if "rerun: " in line)
    again = run_pytest(*shlex.split(command)[1:])
    again.assert_outcomes(failed=1)
    assert [line for line in again.outlines if "measured:" in line] == [
        line for line in result.outlines if "measured:" in line
    ]

    (folder / "notes.txt").write_text("mine")
    project.makepyfile(SOURCE.replace("4.5", "0.0", 1))
    run_pytest("--soc=v73", "-k", "wrong").assert_outcomes(passed=1)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 8))

    def forward(self, x):
        return self.total.add_(x) * 2


@contextlib.contextmanager
def spoiling(call, *, crash=False):
    """The emulator gives a wrong answer to this input, or crashes on it."""
    real = Emulator.run

    def run(self, job, settings):
        hits = [each[0].equal(call) for each in job.calls]
        if crash and any(hits):
            job.on_calls(hits.index(True))
            raise ExecutionError("the emulator failed: the process crashed with SIGSEGV")
        execution = real(self, job, settings)
        outputs = [(-each[0], *each[1:]) if hit else each for each, hit in zip(execution.outputs, hits, strict=True)]
        return dataclasses.replace(execution, outputs=outputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Emulator, "run", run)
        yield


@on_sm8750_emulator
@pytest.mark.parametrize("kind", ["output", "task", "state", "crash"])
def test_a_folder_keeps_the_calls_that_show_the_failure(export_and_verify, kind, tmp_path, capsys):
    first, *others = calls = torch.rand(100, 4, 8).unbind()
    module = Sum() if kind == "state" else torch.relu
    options = {"precision": "fp16", "no_diagnosis": True, "check": Agreement(1) if kind == "task" else None}
    with spoiling(calls[57], crash=kind == "crash"):
        with pytest.raises(ExecutionError if kind == "crash" else OutputMismatch) as caught:
            export_and_verify(module, first, more_inputs=others, **options)
        folder = caught.value.artifacts
        replay = ["run", str(folder), "--output", str(tmp_path)]
        assert main(replay) == 1 and caught.value.message in capsys.readouterr().err

    kept = json.loads((folder / "case.json").read_text())["kept"]
    assert len(kept) == len(list(folder.glob("input_*.pt"))) == {"state": 58, "crash": 33}.get(kind, 8)
    assert torch.load(folder / "input_57_0.pt").equal(calls[57])
    assert main(replay) == 0
    printed = capsys.readouterr().out
    assert f"keeps {len(kept)} of the test's 100 calls" in printed
    assert ("not compared" if kind == "task" else "of these calls match") in printed


def test_a_pass_removes_only_a_failure_that_it_speaks_for(tmp_path):
    folder = tmp_path / "artifacts/test_it"

    def fail(target):
        Artifacts("SM8750", "8a8w", target).save(folder, QnnError("it failed"))
        return failures_of(folder)[folder]

    remove_failure(folder, fail("device"), "emulator")
    assert folder.exists()
    at_the_start = fail("emulator")
    remove_failure(folder, at_the_start, "compile-only")
    assert folder.exists()
    remove_failure(folder, (0, 0), "emulator")  # another run has failed since
    assert folder.exists()
    remove_failure(folder, at_the_start, "emulator")
    assert not list(tmp_path.iterdir())


def test_runs_that_fail_the_same_test_take_turns_in_its_folder(tmp_path):
    folder = tmp_path / "artifacts/test_it"
    problems = []

    def run(number):
        artifacts = Artifacts("SM8750", "8a8w", calls=[(torch.tensor(number),)] * 8)
        try:
            for _ in range(20):
                remove_failure(folder)
                artifacts.save(folder, QnnError(str(number)))
        except Exception as error:
            problems.append(error)

    runs = [threading.Thread(target=run, args=[number]) for number in range(3)]
    for each in runs:
        each.start()
    for each in runs:
        each.join()
    assert not problems
    assert [int(torch.load(path)) for path in folder.glob("input_*.pt")] == [
        int((folder / "error.txt").read_text())
    ] * 8
