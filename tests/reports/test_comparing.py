"""`report --compare` is green only if it compared everything that it was asked to. The runs are edits of a real one."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_qnn.profiling.baseline import compare, entry_of

STORED = json.loads((Path(__file__).parents[1] / "release/6ce3d47/gates/results.json").read_text())
(MODEL,) = (row for row in STORED["results"] if row["op"] == "model")
UNRUN = {"target": "compile-only", "outcome": "compiled", "accuracy": None, "ops_checked": None}
SKIPPED = {"outcome": "skipped", "accuracy": None, "cost": None, "partitions": None, "ops_checked": None}
GROWN = {"cost": MODEL["cost"] | {"read_bytes": 3 * MODEL["cost"]["read_bytes"]}}
TIMED = {"profile": MODEL["profile"]}
TRAFFIC = "--max-slowdown=traffic:5%"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_QNN_MAX_SLOWDOWN", raising=False)


def row(name="a", soc="SM8750", **changes):
    return MODEL | {"name": name, "test": name, "soc": soc, "profile": None, "method": "forward"} | changes


def run(folder, *rows, complete=True):
    Path(folder).mkdir()
    Path(folder, "results.json").write_text(json.dumps(STORED | {"complete": complete, "results": rows}))
    return folder


@pytest.mark.parametrize(
    ("old", "new", "flags", "said"),
    [
        ([row(), row(soc="SM8550")], [row()], [], "error: no test that passed on SM8550 (emulator)"),
        ([row(), row(target="device")], [row()], [], "error: no test that passed on SM8750 (device)"),
        ([row()], [row(**SKIPPED)], [], "error: no test that passed on SM8750"),
        ([row()], [row("renamed")], [], "error: no test that passed on SM8750"),
        ([row(**SKIPPED)], [row()], [], "error: no test ran in both runs"),
        ([row()], [row(**UNRUN)], [], "less checked: a (SM8750, emulator)"),
        ([row(), row(soc="SM8550")], [row(), row(soc="SM8550", **UNRUN)], [], "less checked: a (SM8550"),
        ([row(), row("b", outcome="xfailed")], [row(), row("b", **UNRUN)], [], "less checked: b"),
        ([row()], [row(accuracy=None, ops_checked=None)], [], "less checked: a"),
        ([row(**UNRUN)], [row(**GROWN)], [TRAFFIC], "costlier: a"),
        ([row(), row("b", cost=None)], [row(), row("b")], [TRAFFIC], "not compared: b"),
        ([row(), row("b", method="decode")], [row(), row("b", method="fill")], [TRAFFIC], "the method decode"),
        ([row(**TIMED), row("b", **TIMED)], [row(**TIMED), row("b")], ["--max-slowdown=p50:9%"], "not compared: b"),
        ([row(**TIMED), row("b")], [row(**TIMED), row("b")], ["--max-slowdown=p50:9%"], "not compared: b"),
        (
            [row(), row("b", method=None, outcome="compiled")],
            [row(), *(row(name, test="b", outcome="compiled", only_lowered=True) for name in ("b", "b #2"))],
            [TRAFFIC],
            "kept only a test's last lowering",
        ),
        ([row(**UNRUN)], [row(**UNRUN)], ["--max-sqnr-drop=1"], "error: no test has its SQNR in both runs"),
    ],
    ids=[
        *("missing-soc", "missing-device", "all-skipped", "all-renamed", "earlier-all-skipped", "all-compile-only"),
        *("one-job-compile-only", "fault-not-run", "nothing-judged", "against-compile-only", "no-earlier-cost"),
        *("another-method", "no-longer-timed", "never-timed", "last-lowering", "no-sqnr"),
    ],
)
def test_what_was_not_compared_is_red(report, old, new, flags, said):
    status, printed = report(run("new", *new), "--compare", run("old", *old), *flags, "-o", "out")
    assert (status, said in printed) == (1, True), printed
    assert "Nothing changed" not in Path("out/summary.md").read_text()


def test_single_tests_may_come_and_go(report):
    old = run("old", row(), row("gone"), row("skipped"))
    new = run("new", row(), row("added"), row("skipped", **SKIPPED))
    status, printed = report(new, "--compare", old, TRAFFIC, "-o", "out")
    assert status == 0
    listed = [line.partition(" (")[0] for line in printed.splitlines()[:3]]
    assert listed == ["new: added", "no longer run: gone", "no longer run: skipped"]
    assert "Since the earlier run: new (1)" in Path("out/summary.md").read_text()


@pytest.mark.parametrize("earlier", [[], [row("b", **SKIPPED)]], ids=["absent", "skipped"])
def test_a_new_test_that_fails_is_red_but_did_not_break(report, earlier):
    new = run("new", row(), row("b", outcome="failed", message="OSError: cannot read:\n  weights.pt"))
    status, printed = report(new, "--compare", run("old", row(), *earlier))
    assert (status, "0 broke" in printed) == (1, True)
    assert printed.startswith("new and failing: b (SM8750, emulator): OSError: cannot read: weights.pt\n")


def test_tests_that_all_broke_are_not_taken_for_a_missing_job(report):
    status, printed = report(run("new", row(outcome="failed")), "--compare", run("old", row()))
    assert (status, printed.startswith("broke: a"), "error:" in printed) == (1, True, False)


def test_more_checking_is_no_regression(report):
    old = run("old", row(**UNRUN), row("b", **UNRUN), row(target="device", **TIMED))
    new = run("new", row(), row("b", outcome="xfailed"), row(target="device", **TIMED))
    assert [report(new, "--compare", old, flag)[0] for flag in (TRAFFIC, "--max-slowdown=p50:1%")] == [0, 0]


def test_an_earlier_run_that_was_cut_short_is_red_in_every_output(report):
    new = run("new", row(), row("b", **GROWN))
    status, printed = report(new, "--compare", run("old", row(), complete=False), "-o", "out")
    assert status == 1 and "new: b" in printed
    for text in (printed, Path("out/summary.md").read_text(), Path("out/index.html").read_text()):
        assert "the earlier run did not reach its end" in text


def test_the_order_of_the_folders_hides_nothing(report):
    folders = [run("same", row()), run("grown", row(**GROWN))]
    old = run("old", row())
    assert [report(*order, "--compare", old, TRAFFIC)[0] for order in (folders, folders[::-1])] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (f"new {TRAFFIC}", "--max-slowdown sets a threshold"),
        ("new --max-sqnr-drop=3", "--max-sqnr-drop sets a threshold"),
        ("new --compare old --max-slowdown=p50:10%", "neither run was profiled"),
        ("new --compare new", "compared with itself"),
        ("old new --compare old/results.json", "compared with itself"),
        ("link new --compare old", "compared with itself"),
    ],
)
def test_a_comparison_with_nothing_is_a_usage_error(report, arguments, said):
    run("old", row())
    run("new", row())
    Path("link").symlink_to("old")
    status, printed = report(*arguments.split(), "-o", "out")
    assert (status, said in printed, Path("out").exists()) == (2, True, False)


def test_a_threshold_from_the_environment_counts(report, monkeypatch):
    monkeypatch.setenv("PYTEST_QNN_MAX_SLOWDOWN", "traffic:5%")
    status, printed = report(run("new", row(**GROWN)), "-o", "out")
    assert (status, "PYTEST_QNN_MAX_SLOWDOWN sets a threshold" in printed) == (2, True)
    assert report("new", "--compare", run("old", row()))[0] == 1


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(("change", "status"), [(GROWN, 1), ({}, 0)], ids=["regression", "none"])
def test_a_closed_pipe_changes_neither_the_status_nor_the_report(change, status, unbuffered):
    old = run("old", *(row(str(number)) for number in range(200)))
    new = run("new", *(row(str(number), **change) for number in range(200)))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "pytest_qnn", "report", new, "--compare", old, TRAFFIC, "-o", "out"]
    with open(writer, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=pipe, env=os.environ | {"PYTHONUNBUFFERED": unbuffered})
    assert (ended.returncode, Path("out/results.csv").exists()) == (status, True)


def test_control_characters_reach_neither_the_csv_nor_the_markdown(report):
    report(run("new", row("a\x1b[2J", outcome="failed", message="nul \0 and \u202eevil\n\tnext")), "-o", "out")
    for name in ("summary.md", "results.csv"):
        assert not set("\0\x1b\u202e") & set(Path("out", name).read_text())
    with open("out/results.csv", newline="") as file:
        assert next(csv.DictReader(file))["message"] == "nul \\x00 and \\u202eevil\n\tnext"


def test_a_small_threshold_is_shown_as_it_was_given():
    now, before = (entry_of(None, {}, {"size_bytes": size}, "forward") for size in (100_450, 100_000))
    assert compare(now, before, "size:0.4%")[:2] == (True, "size 100.0 kB -> 100.5 kB (+0.45%; allowed +0.4%)")
