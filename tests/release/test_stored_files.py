"""What a release wrote opens whole in every later one, through public commands. The stored files must never change.

`version1/` was written by commit 74f8238. Each other folder is named after a later commit, and has the formats that
it added or extended.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_qnn.cli import main
from tests.helpers import on_sm8750_emulator

FIRST = Path(__file__).with_name("version1")
SECOND = Path(__file__).with_name("57ea096")
THIRD = Path(__file__).with_name("6ce3d47")
SAVED = [SECOND / "saved.pte", *THIRD.glob("verified/*.pte")]
RELU = """import torch
def test_relu(export_and_verify, qnn_golden):
    qnn_golden(export_and_verify(torch.relu, torch.linspace(-1, 1, 8)))
"""
# The module and the input of each saved program.
MODEL = nn.Sequential(nn.Tanh(), nn.Softmax(-1))
X = torch.linspace(-1, 1, 8).view(2, 4)

each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda folder: folder.name)
each_saved_program = pytest.mark.parametrize("saved", SAVED, ids=["version1", "version2"])
each_encoding = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])


def read(path):
    return json.loads(Path(path).read_text())


def save_as(encoding, source, path):
    """The file as an editor on Windows would save it."""
    path.write_bytes(source.read_text().replace("\n", "\r\n").encode(encoding))
    return path


def holds(new, old):
    """Whether all of `old` is in `new`, which may have further fields at any depth."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@each_release
@each_encoding
def test_results_merge_and_compare(release, encoding, tmp_path):
    saved = save_as(encoding, release / "results.json", tmp_path / "saved.json")
    assert main(["report", str(saved), "--compare", str(release), "--output", str(tmp_path)]) == 0
    assert holds(read(tmp_path / "results.json")["results"], read(release / "results.json")["results"])


@pytest.mark.parametrize(
    ("release", "test", "encoding"),
    [(FIRST, "relu", "utf-8"), (FIRST, "relu", "utf-16"), (SECOND, "saved", "utf-8-sig")],
    ids=["version1", "version1-utf-16", "57ea096"],
)
def test_a_golden_a_baseline_and_the_profiles(project, run_pytest, release, test, encoding):
    old_entries = read(release / "baseline.json")["entries"]
    (name,) = old_entries["SM8750/emulator"]
    module = name.partition(".py")[0]
    project.makepyfile(**{module: RELU.replace("test_relu", f"test_{test}")})
    (golden := project.mkdir("golden") / f"{module}.txt").write_text(
        (FIRST / "golden.txt").read_text().replace("test_relu", f"test_{test}")
    )
    save_as(encoding, golden, golden)
    for file in ("baseline.json", "profile.json"):
        save_as(encoding, release / file, project.path / file)

    gate = ["--qnn-baseline=baseline.json", "--qnn-max-slowdown=min:999999%"]
    result = run_pytest(f"{module}.py", "--soc=SM8750", *gate, "--qnn-profile-json=profile.json", "--qnn-report=out")
    assert result.ret == 0
    assert read("out/results.json")["results"][0]["baseline_p50_ms"] == old_entries["SM8750/emulator"][name]["p50_ms"]
    old = read(release / "profile.json")
    new = read("profile.json")
    assert old["format"] == new["format"] and old.keys() <= new.keys()
    assert old["profiles"][0].keys() <= new["profiles"][0].keys()

    saving = ["--qnn-save-baseline=baseline.json", "--qnn-update-golden"]
    assert run_pytest(f"{module}.py", "--soc=SM8650", *saving).ret == 0
    assert holds(read("baseline.json")["entries"], old_entries)
    assert "v75-v79: relu -> relu; 1 partition; 8a" in golden.read_text()


def test_a_failure_folder_replays_with_its_verdict(clean_environment, tmp_path, capsys):
    shutil.copy(FIRST / "performance.json", tmp_path)
    assert main(["run", str(FIRST / "failure"), "--output", str(tmp_path), "--profile"]) == 1
    assert "blame: quantization" in capsys.readouterr().err
    assert torch.equal(torch.load(tmp_path / "Result_0/output_0.pt"), torch.load(FIRST / "failure/target_0_0.pt"))
    old = read(FIRST / "performance.json")
    new = read(tmp_path / "performance.json")
    assert old["format"] == new["format"] and old.keys() <= new.keys()


def test_a_failure_that_its_outputs_hide_replays_with_its_stored_blame(clean_environment, tmp_path, capsys):
    assert main(["run", str(SECOND / "failure"), "--output", str(tmp_path)]) == 1
    printed = capsys.readouterr().err
    assert "blame: backend" in printed and "aten.upsample_nearest2d.vec" in printed
    assert torch.equal(torch.load(tmp_path / "Result_0/output_0.pt"), torch.load(SECOND / "failure/target_0_0.pt"))


def test_a_failure_of_several_calls_replays_with_its_culprit_and_its_fault(clean_environment, tmp_path, capsys):
    assert main(["run", str(THIRD / "failure"), "--output", str(tmp_path)]) == 1
    assert (THIRD / "failure/error.txt").read_text().strip() in capsys.readouterr().err
    assert torch.equal(torch.load(tmp_path / "Result_1/output_0.pt"), torch.load(THIRD / "failure/target_1_0.pt"))


@each_saved_program
def test_a_saved_program_runs_with_its_record_and_replaces_earlier_outputs(clean_environment, saved, tmp_path, capsys):
    shutil.copytree(THIRD / "outputs", tmp_path, dirs_exist_ok=True)
    torch.save(X, tmp_path / "x.pt")
    (tmp_path / "inputs.txt").write_text("x.pt\n")
    arguments = ["--input-list", str(tmp_path / "inputs.txt"), "--output", str(tmp_path), "--profile"]
    assert main(["run", str(saved), *arguments]) == 0
    assert "16a8w" in capsys.readouterr().out
    torch.testing.assert_close(torch.load(tmp_path / "Result_0/output_0.pt"), MODEL(X), rtol=0, atol=1e-3)
    assert {"0", "1"} <= read(tmp_path / "performance.json")["layer_cycles"].keys()


@on_sm8750_emulator
@each_saved_program
def test_a_saved_program_brings_its_precision(qnn_pipeline, saved):
    assert qnn_pipeline.verify(saved, MODEL, X).precision == "16a8w"


@each_encoding
def test_a_search_resumes_from_its_journal(clean_environment, encoding, tmp_path, capsys):
    command = ["fuzz", "--minutes", "0", "--no-catalogue", "--output", str(tmp_path)]
    journal = tmp_path / "journal.jsonl"
    assert main(command) == 0
    old = [json.loads(line) for line in (SECOND / "journal.jsonl").read_text().splitlines()]
    old[0]["search"]["toolchain"] = read(journal)["search"]["toolchain"]  # a search never mixes toolchains
    journal.write_text("".join(f"{json.dumps(line)}\n" for line in old))
    save_as(encoding, journal, journal)

    assert main(command) == 1
    printed = capsys.readouterr().out
    assert "12 cases" in printed and "bilinear-fractional-scale" in printed
    assert holds([json.loads(line) for line in journal.read_text().splitlines()], old)
    (found,) = tmp_path.glob("found_*.py")
    assert found.read_text().endswith(old[-1]["source"])


def test_a_dump_gives_the_json_that_it_gave(capsys):
    assert main(["etdump", str(FIRST / "etdump.etdp"), "--format=json"]) == 0
    old = read(FIRST / "etdump.json")
    new = json.loads(capsys.readouterr().out)
    assert (new["format"], new["warmup"]) == (old["format"], old["warmup"])
    for table in ("summary", "partitions", "ops", "events"):
        for before, now in zip(old[table], new[table], strict=True):
            assert {name: now[name] for name in before} == pytest.approx(before)
