"""The folder of saved programs holds only what the latest run verified, and each record tells the truth."""

import json

import pytest
import torch

from pytest_qnn.cli import main
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
HEAD = """
import os, pathlib, pytest, torch
from pytest_qnn import OutputMismatch
torch.manual_seed(0)
MODEL, X = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4)), torch.randn(4, 8)
NOW = os.environ.get("NOW")
"""


@pytest.fixture
def save(project, run_pytest, monkeypatch):
    def run(now="", *arguments):
        monkeypatch.setenv("NOW", now)
        run_pytest("--qnn-save-programs=out", "--qnn-no-diagnosis", *arguments)
        records = {path.stem: json.loads(path.read_text()) for path in project.path.glob("out/*.json")}
        assert sorted(path.name for path in project.path.glob("out/**/*.pte")) == sorted(
            f"{name}.pte" for name in records
        )
        return sorted(records.values(), key=lambda record: record["name"])

    return run


@pytest.mark.parametrize("now", ["assert", "before", "teardown", "skip"])
def test_a_test_that_does_not_pass_has_no_file_and_its_earlier_one_is_kept_aside(project, save, now):
    project.makepyfile(
        test_it=HEAD
        + """
@pytest.fixture
def other():
    yield
    assert NOW != "teardown"

@pytest.mark.skipif(NOW == "skip", reason="")
def test_model(export_and_verify, other):
    assert NOW != "before"
    export_and_verify(MODEL, X)
    assert NOW != "assert"

def test_model_too(export_and_verify):
    export_and_verify(MODEL, X)
"""
    )
    first, second = save()
    assert save(now, "-k", "not too") == [second]
    (kept,) = project.path.glob("qnn-artifacts/superseded/*.json")
    assert json.loads(kept.read_text()) == first and kept.with_suffix(".pte").exists()


def test_a_record_has_the_real_precision_and_the_calibration_and_no_former_one_stays(project, save, capsys):
    project.makepyfile(
        test_it=HEAD
        + """
def test_model(export_and_verify):
    export_and_verify(MODEL, X, **({"layer_precision": {"1": "16a8w"}, "calibration": [X, X]} if NOW else {}))

def test_saved(qnn_pipeline):
    (path,) = pathlib.Path("out").glob("*.pte")
    assert qnn_pipeline.verify(path, MODEL, X).precision == "8a8w"
"""
    )
    (plain,) = save()
    assert (plain["precision"], plain["calibration"]["source"]) == ("8a8w", "the verified calls")
    (mixed,) = save("mixed")
    assert (mixed["precision"], mixed["base_precision"], mixed["ops_checked"]) == ("16a+8a8w", "8a8w", True)
    assert mixed["calibration"] == {"source": "calibration", "batches": 2, "observer": "MinMaxObserver"}


def test_a_program_of_several_methods_is_saved_once_and_only_if_each_has_passed(project, save):
    project.makepyfile(
        test_it=HEAD
        + """
@pytest.mark.parametrize("order", ["ab", "aw", "wa"])
def test_methods(qnn_pipeline, order):
    modules = {"a": MODEL, "b": torch.nn.Tanh(), "w": torch.nn.Sigmoid()}
    program = qnn_pipeline.lower(modules, X, precision="fp16")
    for name in order:
        try:
            qnn_pipeline.verify(program, modules[name.replace("w", "b")], X, method=name)
        except OutputMismatch:
            pass
"""
    )
    (record,) = save()
    assert (record["name"][-4:], record["method"], [each["method"] for each in record["also_verified"]]) == (
        "[ab]",
        "a",
        ["b"],
    )


def test_foreign_files_in_a_failures_folder_and_among_a_runs_outputs_stay(project, run_pytest, capsys):
    project.makepyfile(test_it=HEAD + "def test_wrong(export_and_verify): export_and_verify(lambda x: 2.0**x, X)")
    run_pytest("--qnn-no-diagnosis")
    (folder,) = project.path.glob("qnn-artifacts/*")
    (folder / "notes.txt").write_text("mine")
    run_pytest("--qnn-no-diagnosis").assert_outcomes(failed=1)
    assert (folder / "notes.txt").read_text() == "mine"

    theirs = [project.mkdir("out") / "Result_7", project.path / "out/Result_0"]
    theirs[0].mkdir()
    torch.save(torch.ones(1), theirs[0] / "output_0.pt")
    assert [main(["run", str(folder), "-o", "out"]) for _ in range(2)] == [1, 1]
    torch.save(torch.ones(1), theirs[1] / "output_0.pt")
    assert main(["run", str(folder), "-o", "out"]) == 2 and "would be overwritten" in capsys.readouterr().err
    assert all(torch.load(each / "output_0.pt").tolist() == [1] for each in theirs)
