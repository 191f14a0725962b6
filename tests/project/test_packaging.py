"""The wheel, the sdist and a git URL, each in an environment of its own, outside the checkout."""

import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import needs_qnn

ROOT = Path(__file__).parents[2]
USERS_TEST = """import torch
def test_block(export_and_verify):
    export_and_verify(torch.nn.Conv2d(3, 4, 3), (torch.randn(1, 3, 8, 8),))
"""


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def test_a_plain_install_takes_no_executorch_that_would_be_refused_and_keeps_a_source_build():
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (executorch,) = [each for each in required if each.name == "executorch"]
    versions = ["1.5.1", "1.6.0a0+1a2b3c", "1.6.0", "1.7.0a0+1a2b3c"]
    assert list(executorch.specifier.filter(versions)) == versions[1:]


@needs_qnn
@pytest.mark.qnn_extended
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_runs_a_users_test(form, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if form != "git":
        run(sys.executable, "-m", "build", "--no-isolation", f"--{form}", "--outdir", tmp_path / "dist", ROOT)
        (source,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python, (packages,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # gigabytes, so they are borrowed
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source)

    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    assert run(python, "-c", "import pytest_qnn as q; print(q.__file__)", cwd=tmp_path).startswith(str(packages))
    arguments = ["test_mine.py", "--soc", "SM8750", "--qnn-no-cache", "--qnn-report=report"]
    assert "SM8750: 1 passed" in run(python, "-m", "pytest", *arguments, cwd=tmp_path)
    suite = [tmp_path / "env/bin/pytest-qnn", "suite", "-q"]
    assert "test_relu[main-8a8w-SM8750]" in run(*suite, "--collect-only", cwd=tmp_path)
    if form == "wheel":
        assert "3 passed" in run(*suite, "tests/htp/v68/ops/test_activations.py", "-k", "test_silu", cwd=tmp_path)
    assert "1 results" in run(tmp_path / "env/bin/pytest-qnn", "report", "report", "-o", "merged", cwd=tmp_path)
