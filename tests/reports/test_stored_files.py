"""What a release wrote opens whole in every later one. The files in `version1/` must never change."""

import json
from pathlib import Path

from pytest_qnn.profiling.baseline import read_baseline
from pytest_qnn.reports.results import read_results

STORED = Path(__file__).with_name("version1")


def test_results():
    stored = json.loads((STORED / "results.json").read_text())["results"]
    assert [row["outcome"] for row in stored] == ["passed", "xfailed"]
    assert all(old.items() <= new.items() for old, new in zip(stored, read_results([STORED]).rows, strict=True))


def test_a_baseline():
    stored = json.loads((STORED / "baseline.json").read_text())["entries"]["SM8750/emulator"]["test_relu.py::test_relu"]
    assert (
        stored.items() <= read_baseline(STORED / "baseline.json")["SM8750/emulator"]["test_relu.py::test_relu"].items()
    )
