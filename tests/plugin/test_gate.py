"""A gate in pytest is green only if it compared everything that it was asked to."""

import json
from pathlib import Path

import pytest
import torch

from pytest_qnn import InputError, Pipeline

SOURCE = """
import os, pytest, torch
from torch import nn

def size(name):
    return int(os.environ.get(name, 8))

def test_whole(export_and_verify, qnn_soc):
    if os.environ.get("SKIP") in ("all", qnn_soc):
        pytest.skip("no weights here")
    export_and_verify(nn.Linear(64, 16 * size("WHOLE")), torch.randn(4, 64), precision="fp16", outputs_only=True)
    assert not os.environ.get("FAIL")

def test_methods(qnn_pipeline):
    sizes = {"small": size("SMALL"), "large": 64, "unverified": size("UNVERIFIED")}
    inputs = {name: torch.rand(1, 3, n, n) for name, n in sizes.items()}
    model = nn.Conv2d(3, 8, 3)
    program = qnn_pipeline.lower(dict.fromkeys(sizes, model), inputs, precision="fp16")
    for name in ("small", "large"):
        qnn_pipeline.verify(program, model, inputs[name], method=name, outputs_only=True)

def test_lowered(qnn_pipeline):
    for name in ("FIRST", "SECOND"):
        qnn_pipeline.lower(nn.Linear(64, 16 * size(name)), torch.randn(4, 64), precision="fp16")
"""
SAVE = ["--qnn-save-baseline=base.json", "--qnn-iterations=1", "--qnn-warmup=0", "--qnn-profile-level=1"]
GATE = ["--qnn-baseline=base.json", "--qnn-max-slowdown=traffic:5%"]
MARKED = """
import pytest
@pytest.mark.qnn_settings(max_slowdown="size:5%")
def test_marked(qnn_soc): pass
def test_plain(qnn_soc): pass
"""


def entries(group):
    return json.loads(Path("base.json").read_text())["entries"][group]


def test_each_method_is_gated_by_its_own_cost_whether_it_is_verified_or_not(project, run_pytest, monkeypatch):
    project.makepyfile(test_it=SOURCE)
    result = run_pytest(*SAVE)
    result.stdout.fnmatch_lines(["*qnn cost*", "*test_methods #2 (large) *", "*test_methods (small) *", "*6 saved*"])
    saved = entries("SM8750/emulator")
    small, large = (saved[f"test_it.py::test_methods{number}"]["cost"] for number in ("", " #2"))
    assert 5 * small["read_bytes"] < large["read_bytes"]
    profiles = json.loads(Path("qnn-artifacts/profile.json").read_text())["profiles"]
    assert [(each["method"], each["cost"]) for each in profiles[:2]] == [("small", small), ("large", large)]
    assert run_pytest(*GATE).ret == 0

    monkeypatch.setenv("UNVERIFIED", "48")
    monkeypatch.setenv("FIRST", "32")
    result = run_pytest(*GATE, "-n1", "--qnn-report=out")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*LatencyError: the method unverified costs more*", "*rerun: pytest 'test_it.py::*"])
    rows = json.loads(Path("out/results.json").read_text())["results"]
    assert [(row["method"], row["outcome"]) for row in rows[:5]] == [
        ("forward", "failed"),
        ("forward", "compiled"),
        ("small", "passed"),
        ("large", "passed"),
        ("unverified", "failed"),
    ]
    monkeypatch.setenv("SMALL", "48")
    run_pytest(*GATE, "-k", "methods").stdout.fnmatch_lines(["*LatencyError: the method small costs more*"])


def test_a_cost_baseline_needs_no_run_and_serves_every_target(project, run_pytest, monkeypatch):
    project.makepyfile(test_it=SOURCE)
    some = ["-k", "whole or lowered"]
    assert run_pytest(*some, "--qnn-compile-only", *SAVE).ret == 0
    assert {entry["p50_ms"] for entry in entries("SM8750/compile-only").values()} == {None}
    assert run_pytest(*some, *GATE).ret == 0
    run_pytest("--qnn-baseline=base.json").stderr.fnmatch_lines(["*none for SM8750/emulator*"])
    run_pytest("--qnn-compile-only", "--qnn-baseline=base.json").stderr.fnmatch_lines(["*times nothing*traffic:5%*"])

    assert run_pytest(*some, *SAVE).ret == 0
    timed = entries("SM8750/emulator")["test_it.py::test_whole"]["p50_ms"]
    monkeypatch.setenv("WHOLE", "32")
    monkeypatch.setenv("SECOND", "32")
    run_pytest(*some, "--qnn-compile-only", *GATE).assert_outcomes(failed=2, deselected=1)
    assert run_pytest(*some, "--qnn-compile-only", *SAVE).ret == 0
    assert run_pytest(*some, *GATE).ret == 0  # the emulator's entries have the new costs too
    assert entries("SM8750/emulator")["test_it.py::test_whole"]["p50_ms"] == timed


def test_a_failed_test_enters_no_baseline_and_one_that_the_baseline_lacks_is_red(project, run_pytest, monkeypatch):
    project.makepyfile(test_it=SOURCE)
    some = ["-k", "whole or lowered", "--qnn-compile-only"]
    monkeypatch.setenv("FAIL", "1")
    monkeypatch.setenv("PYTEST_QNN_MAX_SLOWDOWN", "traffic:5%")
    run_pytest(*some, *SAVE, "--qnn-report=out").stdout.fnmatch_lines(["baseline: 2 saved in *; 1 left out*"])
    assert "--qnn-max-slowdown" not in Path("out/results.json").read_text()  # a rerun would have no baseline
    assert "test_it.py::test_whole" not in entries("SM8750/compile-only")
    monkeypatch.delenv("FAIL")
    result = run_pytest(*some, *GATE)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*test_whole on SM8750: not compared*", "error: 1 of 3 programs could not be*"])


def test_skips_do_not_empty_a_gate(project, run_pytest, monkeypatch):
    project.makepyfile(test_it=SOURCE, test_other="def test_other(): pass")
    both = ["-k", "whole", "--soc=SM8750,SM8650", "--qnn-compile-only"]
    assert run_pytest(*both, *SAVE).ret == 0
    for skipped, error in (("SM8650", "nothing was compared on SM8650"), ("all", "nothing was compared with")):
        monkeypatch.setenv("SKIP", skipped)
        result = run_pytest(*both, *GATE)
        assert result.ret == 1
        result.stdout.fnmatch_lines(["warning: the run skipped * of the baseline*", f"error: *{error}*"])

    assert run_pytest("test_other.py", *GATE).ret == 1
    project.makeini("[pytest]\nqnn_baseline = base.json\nqnn_max_slowdown = traffic:5%")
    assert run_pytest("test_other.py").ret == 0
    monkeypatch.delenv("SKIP")
    assert run_pytest(*both, "-o", "qnn_baseline=", "--qnn-save-baseline=other.json").ret == 0
    project.makepyfile(test_it="import pytest\npytest.importorskip('nowhere')")
    assert run_pytest().ret == 1


@pytest.mark.parametrize(
    ("arguments", "environment", "source"),
    [
        (["--qnn-max-slowdown=p50:10%"], {}, "--qnn-max-slowdown sets"),
        (["--qnn-max-slowdown=p50:10%", *SAVE], {}, "--qnn-save-baseline only saves"),
        ([], {"MAX_SLOWDOWN": "traffic:5%", "BASELINE": ""}, "PYTEST_QNN_MAX_SLOWDOWN sets"),
        (["-o", "qnn_max_slowdown=traffic:5%"], {}, "the ini key qnn_max_slowdown sets"),
        ([], {}, "test_marked[SM8750]: its qnn_settings marker sets"),
        (["-n1"], {}, "test_marked[SM8750]: its qnn_settings marker sets"),
    ],
    ids=["flag", "saving", "environment", "ini", "marker", "marker-xdist"],
)
def test_a_threshold_without_a_baseline_is_a_usage_error(
    project, run_pytest, monkeypatch, arguments, environment, source
):
    project.makepyfile(MARKED)
    for name, value in environment.items():
        monkeypatch.setenv(f"PYTEST_QNN_{name}", value)
    result = run_pytest(*arguments)
    assert (result.ret, source in result.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)


def test_a_threshold_asks_nothing_of_tests_that_do_not_run(project, run_pytest):
    project.makepyfile(MARKED)
    assert run_pytest("-k", "plain").ret == 0
    assert run_pytest("--collect-only", "-o", "qnn_max_slowdown=size:1%").ret == 0


def test_a_threshold_of_a_call_or_a_script_needs_a_baseline_too(clean_environment):
    with pytest.raises(InputError, match="the argument max_slowdown sets the threshold size:5%"):
        Pipeline("SM8750").export_and_verify(torch.relu, torch.ones(4), max_slowdown="size:5%")
    with pytest.raises(InputError, match="need pytest"):
        Pipeline("SM8750", max_slowdown="size:5%")
