"""What a release wrote opens whole in every later one. The files in `version1/` must never change."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pytest_qnn.cli import main
from pytest_qnn.profiling.baseline import read_baseline
from pytest_qnn.reports.goldens import Golden
from pytest_qnn.reports.results import read_results

STORED = Path(__file__).with_name("version1")
RELU = """import torch
def test_relu(export_and_verify, qnn_golden):
    qnn_golden(export_and_verify(torch.relu, torch.linspace(-1, 1, 8)))
"""
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


def stored(name):
    return json.loads((STORED / name).read_text())


def saved_as(encoding, name, folder):
    """The file as an editor on Windows would save it."""
    (path := folder / name).write_bytes((STORED / name).read_text().replace("\n", "\r\n").encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_results(encoding, tmp_path):
    old_rows, new_rows = stored("results.json")["results"], read_results([saved_as(encoding, "results.json", tmp_path)])
    assert [row["outcome"] for row in old_rows] == ["passed", "xfailed"]
    assert all(old.items() <= new.items() for old, new in zip(old_rows, new_rows.rows, strict=True))


def test_results_merge_and_compare(tmp_path):
    assert main(["report", str(STORED), "--compare", str(STORED), "--output", str(tmp_path)]) == 0
    merged = json.loads((tmp_path / "results.json").read_text())["results"]
    assert all(any(old.items() <= new.items() for new in merged) for old in stored("results.json")["results"])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_baseline(encoding, tmp_path):
    old = stored("baseline.json")["entries"]["SM8750/emulator"]["test_relu.py::test_relu"]
    new = read_baseline(saved_as(encoding, "baseline.json", tmp_path))["SM8750/emulator"]["test_relu.py::test_relu"]
    assert old.items() <= new.items()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_golden(encoding, tmp_path):
    assert Golden.read(saved_as(encoding, "golden.txt", tmp_path)).format() == (STORED / "golden.txt").read_text()


def test_a_golden_still_passes_and_the_profile_files_keep_their_fields(project, run_pytest):
    project.makepyfile(test_stored=RELU)
    shutil.copy(STORED / "golden.txt", project.mkdir("golden") / "test_stored.txt")
    shutil.copy(STORED / "profile.json", project.path)  # ours, so it may be replaced
    run_pytest("--soc=SM8750", "--profile", "--qnn-profile-json=profile.json").assert_outcomes(passed=1)
    old, new = stored("profile.json"), json.loads((project.path / "profile.json").read_text())
    assert (old["format"], old.keys() <= new.keys()) == (new["format"], True)
    assert old["profiles"][0].keys() <= new["profiles"][0].keys()


def test_a_failure_folder_replays_with_its_verdict(clean_environment, tmp_path, capsys):
    shutil.copy(STORED / "performance.json", tmp_path)
    assert main(["run", str(STORED / "failure"), "--output", str(tmp_path), "--profile"]) == 1
    assert "is wrong. blame: quantization" in capsys.readouterr().err
    assert torch.equal(torch.load(tmp_path / "Result_0/output_0.pt"), torch.load(STORED / "failure/target_0_0.pt"))
    old, new = stored("performance.json"), json.loads((tmp_path / "performance.json").read_text())
    assert (old["format"], old.keys() <= new.keys()) == (new["format"], True)


def test_a_dump_gives_the_json_that_it_gave(capsys):
    assert main(["etdump", str(STORED / "etdump.etdp"), "--format=json"]) == 0
    old, new = stored("etdump.json"), json.loads(capsys.readouterr().out)
    assert (new["format"], new["warmup"]) == (old["format"], old["warmup"])
    for table in ("summary", "partitions", "ops", "events"):
        for before, now in zip(old[table], new[table], strict=True):
            assert {name: now[name] for name in before} == pytest.approx(before)
