"""The folder of saved programs changes only when a test has ended, and each record tells the truth."""

import json

import pytest
import torch

from pytest_qnn import OutputMismatch, Pipeline, Sqnr
from pytest_qnn.cli import main
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
HEAD = """
import os, pathlib, signal, time, pytest, torch
from pytest_qnn import OutputMismatch
torch.manual_seed(0)
MODEL, X = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4)), torch.randn(4, 8)
NOW = os.environ.get("NOW")
"""


@pytest.fixture
def save(project, run_pytest, monkeypatch):
    def run(now="", *arguments):
        monkeypatch.setenv("NOW", now)
        run.result = run_pytest("--qnn-save-programs=out", "--qnn-no-diagnosis", *arguments)
        records = {path.stem: json.loads(path.read_text()) for path in project.path.glob("out/*.json")}
        assert sorted(path.name for path in project.path.glob("out/**/*.pte")) == sorted(
            f"{name}.pte" for name in records
        )
        return sorted(records.values(), key=lambda record: record["name"])

    return run


ENDINGS = """
@pytest.fixture
def other(how):
    assert not (NOW and how == "setup")
    yield
    assert not (NOW and how == "teardown")

HOW = "setup before assert teardown subtest xfail skip late_skip same other flaky kill"

@pytest.mark.parametrize("how", HOW.split())
def test_model(qnn_pipeline, other, how, subtests, request):
    how = NOW and how
    assert how != "before"
    if how == "skip":
        pytest.skip()
    qnn_pipeline.export_and_verify(torch.relu if how in ("", "same") else torch.tanh, X)
    assert how != "assert"
    assert how != "flaky" or request.node.execution_count > 1
    with subtests.test():
        assert how != "subtest"
    if how == "xfail":
        pytest.xfail()
    if how == "late_skip":
        pytest.skip()
    if how == "kill":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
        os.kill(os.getpid(), signal.SIGINT if NOW == "interrupt" else signal.SIGKILL)
        time.sleep(30)
"""


def hashes(records):
    return {record["name"].partition("[")[2].removesuffix("]"): record["sha256"] for record in records}


def test_a_file_arrives_after_a_pass_and_leaves_after_a_failure_and_nothing_else_changes_it(project, save):
    project.makepyfile(test_it=HEAD + ENDINGS)
    before = save()
    (old,) = set(hashes(before).values())
    assert len(before) == 12
    assert save("dry", "--setup-plan") == save("dry", "--setup-only") == before
    assert save("interrupt", "-k", "kill") == before and save.result.ret == pytest.ExitCode.INTERRUPTED

    after = hashes(save("changed", "-k", "not kill and not flaky", "--qnn-report=report"))
    assert after.pop("other") != old
    assert after == dict.fromkeys(["skip", "late_skip", "same", "flaky", "kill"], old)
    moved = [line.split()[4].rstrip(",") for line in save.result.outlines if line.startswith("moved: ")]
    assert sorted(moved) == sorted(map(str, project.path.glob("qnn-artifacts/superseded/*.pte"))) and len(moved) == 7
    save.result.stdout.fnmatch_lines(["kept: *test_model-skip-* is from an earlier run. Its test was skipped."])
    rows = json.loads((project.path / "report/results.json").read_text())["results"]
    assert sorted(row["name"].partition("[")[2] for row in rows if row["saved"]) == ["other]", "same]"]


@pytest.mark.slow
def test_a_rerun_and_a_dead_worker_under_xdist(project, save, monkeypatch):
    project.makepyfile(test_it=HEAD + ENDINGS)
    before = hashes(save("", "-k", "flaky or kill"))
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly")
    options = ["-n1", "--max-worker-restart=0", "--reruns=1", "--only-rerun=AssertionError"]
    after = hashes(save("changed", "-k", "flaky or kill", *options))
    assert after["kill"] == before["kill"] and after["flaky"] != before["flaky"]
    save.result.stdout.fnmatch_lines(["saved: *flaky*", "moved: *flaky*, since its test has saved another program."])


def test_a_file_whose_test_is_gone_is_reported_and_one_that_cannot_be_saved_fails_its_test(project, save):
    test = "def test_{}(export_and_verify, qnn_precision): export_and_verify(torch.relu, X)\n".format
    project.makepyfile(test_it=HEAD + test("kept") + test("renamed"), test_moved=HEAD + test("moved"))
    before = save("", "--qnn-precision=16a8w")

    def stale(*arguments):
        after = save("", *arguments)
        assert all(record in after for record in before)
        return [line.split()[5].rstrip(",") for line in save.result.outlines if line.startswith("stale: ")]

    (project.path / "test_moved.py").unlink()
    project.makepyfile(test_it=HEAD + test("kept") + test("new"))
    assert stale("test_it.py::test_new") == ["test_moved.py::test_moved[16a8w]"]
    assert stale("-k", "new") == ["test_moved.py::test_moved[16a8w]", "test_it.py::test_renamed[16a8w]"]

    (theirs,) = project.path.glob("out/test_new-8a8w-*.json")
    theirs.write_text('{"name": "mine"}')
    save("", "-k", "new and 8a8w")
    save.result.stdout.fnmatch_lines(["InputError: *.json was not saved by pytest-qnn, and would*", "SM8750: 1 failed"])
    assert save.result.ret == 1 and theirs.read_text() == '{"name": "mine"}'


def test_a_record_has_the_real_precision_and_the_calibration_and_no_former_one_stays(project, save, capsys):
    project.makepyfile(
        test_it=HEAD
        + """
def test_model(qnn_pipeline):
    options = {"layer_precision": {"1": "16a8w"}, "calibration": [X, X]} if NOW else {}
    qnn_pipeline.verify(qnn_pipeline.export_and_verify(MODEL, X, **options).program, MODEL, X * 0.9)

def test_saved(qnn_pipeline):
    (path,) = pathlib.Path("out").glob("*.pte")
    assert qnn_pipeline.verify(path, MODEL, X).precision == "8a8w"
"""
    )
    (plain,) = save()
    assert (plain["precision"], plain["calibration"]["source"]) == ("8a8w", "the verified calls")
    assert [(each["calls"], each["new_calls"]) for each in (plain, *plain["also_verified"])] == [(1, 0), (1, 1)]
    (mixed,) = save("mixed")
    assert (mixed["precision"], mixed["base_precision"], mixed["ops_checked"]) == ("16a+8a8w", "8a8w", True)
    assert mixed["calibration"] == {"source": "calibration", "batches": 2, "observer": "MinMaxObserver"}


def test_a_program_of_several_methods_is_saved_once_and_only_if_each_has_passed(project, save):
    project.makepyfile(
        test_it=HEAD
        + """
@pytest.mark.parametrize("order", ["ab", "abw", "wab", "a"])
def test_methods(qnn_pipeline, order):
    modules = {"a": MODEL, "b": torch.nn.ReLU(), "w": torch.nn.Sigmoid()}
    program = qnn_pipeline.lower({name: modules[name] for name in "ab"}, X, precision="fp16")
    for name in order:
        try:
            qnn_pipeline.verify(program, modules[name], X, method=name.replace("w", "b"))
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
    save.result.stdout.fnmatch_lines(["not saved: *test_methods[[]a] for SM8750: Its method 'b' was not verified.*"])
    assert save.result.stdout.str().count("\nsaved: ") == 1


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


def test_a_saved_file_tells_its_check_and_the_order_of_its_inputs(toolchain, tmp_path, capsys):
    model, (x, *others) = torch.nn.Linear(16, 4), torch.randn(9, 8, 16)
    pipeline = Pipeline("SM8750", save_programs=tmp_path)
    pipeline.export_and_verify(model, x, calibration=others, check=Sqnr(20))
    (saved,) = tmp_path.glob("*.pte")
    with pytest.raises(OutputMismatch, match=r"passed its test with check=Sqnr\(20.*Pass it again"):
        pipeline.verify(saved, lambda x: model(x) * 1.2, x, no_diagnosis=True)
    pipeline.close()
    torch.save(x, tmp_path / "x.pt")
    (tmp_path / "inputs.txt").write_text("x.pt")
    main(["run", str(saved), f"--input-list={tmp_path / 'inputs.txt'}", f"--output={tmp_path / 'out'}"])
    assert "it takes, in this order: input float32[8, 16]" in capsys.readouterr().out
