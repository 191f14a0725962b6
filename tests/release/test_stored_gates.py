"""A baseline, results and profiles of release 6ce3d47 still gate truthfully. `tests.py.txt` made them."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_qnn.cli import main

STORED = Path(__file__).with_name("6ce3d47") / "gates"


@pytest.fixture
def stored(project):
    for name in ("baseline.json", "profile.json"):
        shutil.copy(STORED / name, project.path)
    shutil.copy(STORED / "tests.py.txt", project.path / "test_gated.py")


def entries():
    return json.loads(Path("baseline.json").read_text())["entries"]["SM8750/emulator"]


def test_a_method_that_had_the_traffic_of_another_is_not_compared(stored, run_pytest, monkeypatch, capsys):
    """The release stored the large method's traffic for the small one, so its tenfold growth read as a saving."""
    monkeypatch.setenv("SMALL", "48")
    result = run_pytest("--qnn-baseline=baseline.json", "--qnn-max-slowdown=traffic:5%", "--qnn-report=new")
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "baseline: *test_lowered on SM8750: not compared: it is not in the baseline",
            "baseline: *test_methods (small) on SM8750: not compared: *did not count the method small by itself",
            "baseline: *test_model on SM8750: traffic * (+0%; allowed +5%)",
            "error: 3 of 4 programs could not be compared with the baseline. Save the baseline again*",
        ]
    )
    capsys.readouterr()
    assert main(["report", "new", "--compare", str(STORED), "--max-slowdown=traffic:5%"]) == 1
    assert "0 no longer run" in (printed := capsys.readouterr().out) and "2 not compared" in printed
    assert main(["report", "new", "--compare", str(STORED), "--max-slowdown=size:50%"]) == 0


def test_what_the_release_stored_rightly_still_gates_and_is_kept(stored, run_pytest, monkeypatch):
    before = entries()
    timed = ["--qnn-iterations=1", "--qnn-warmup=0", "--qnn-profile-level=1", "--qnn-profile-json=profile.json"]
    assert run_pytest("--qnn-baseline=baseline.json", "--qnn-max-slowdown=min:999999%", *timed).ret == 0
    old, new = (json.loads(path.read_text())["profiles"] for path in (STORED / "profile.json", Path("profile.json")))
    assert old[0].keys() <= new[0].keys() and [each["method"] for each in new] == ["small", "large", "forward"]

    assert run_pytest("-k", "lowered", "--qnn-save-baseline=baseline.json").ret == 0
    assert {name: entries()[name] for name in before} == {name: before[name] | {"method": None} for name in before}

    monkeypatch.setenv("WIDTH", "32")
    result = run_pytest("-k", "not methods", "--qnn-baseline=baseline.json", "--qnn-max-slowdown=traffic:5%")
    result.assert_outcomes(failed=2, deselected=1)
