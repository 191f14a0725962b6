"""One real run with every outcome, as six jobs."""

import json

import pytest

from pytest_qnn.cli import main
from pytest_qnn.socs import FLAGSHIPS

HOSTILE = "=1+1 </script><img src=x onerror=alert(1)> | [a](b) @all"
SOURCE = f"""
import pytest, torch
from pytest_qnn import OutputMismatch

def test_relu(export_and_verify, qnn_precision):
    export_and_verify(torch.relu, torch.linspace(-1, 1, 12).view(3, 4))

def test_pad(export_and_verify):
    export_and_verify(torch.nn.ConstantPad2d(1, 4.5), torch.rand(1, 2, 4, 4))

@pytest.mark.qnn_xfail(raises=OutputMismatch, reason="2 ** 1 comes out as 0")
def test_pow(export_and_verify):
    export_and_verify(lambda x: 2.0**x, torch.arange(-1.0, 3))

@pytest.mark.parametrize("text", [{HOSTILE!r}])
def test_text(qnn_soc, text):
    pytest.skip(text)
"""


@pytest.fixture(scope="session")
def made():
    return {}


@pytest.fixture
def jobs(project, run_pytest, made):
    """The jobs' folders. They are run once, and each test gets a copy."""
    if not made:
        project.makepyfile(test_it=SOURCE)
        for version in FLAGSHIPS:
            run_pytest(f"--soc={version}", "--qnn-precision=8a8w,fp16", "--profile", f"--qnn-report={version}")
            made[version] = (project.path / version / "results.json").read_text()
    for version, text in made.items():
        (project.path / version).mkdir(exist_ok=True)
        (project.path / version / "results.json").write_text(text)
    return list(made)


@pytest.fixture
def edited(jobs, project):
    """A copy of the v79 job under another name, with its records changed."""

    def edit(name, change):
        document = json.loads((project.path / "v79/results.json").read_text())
        document["results"] = change(document["results"])
        (project.path / name).mkdir()
        (project.path / name / "results.json").write_text(json.dumps(document))
        return name

    return edit


@pytest.fixture
def report(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["report", *arguments])
        return status, "".join(capsys.readouterr())

    return run
