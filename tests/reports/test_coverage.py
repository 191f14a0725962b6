"""`pytest-qnn coverage`, on this suite's goldens."""

import shutil
from pathlib import Path

import pytest

from pytest_qnn.cli import main


@pytest.fixture
def golden(toolchain, tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "golden", tmp_path / "golden")


def test_the_suite_covers_the_backend(golden, capsys):
    assert main(["coverage", f"--golden-dir={golden}"]) == 0
    assert capsys.readouterr().out.endswith(" 0 untested\n")


def test_a_registered_and_a_decomposed_op_without_a_test_are_listed(golden, capsys):
    (golden / "htp/v68/ops/test_unary.txt").unlink()
    assert main(["coverage", f"--golden-dir={golden}"]) == 1
    assert {"UNTESTED     aten.ceil.default", "UNTESTED     aten.expm1"} <= set(capsys.readouterr().out.splitlines())


def test_a_tested_op_cannot_be_called_unreachable(golden, capsys):
    (golden / "unreachable.list").write_text("aten.relu.default: too hard")
    assert main(["coverage", f"--golden-dir={golden}"]) == 1
    assert "OUTDATED     aten.relu.default" in capsys.readouterr().out
