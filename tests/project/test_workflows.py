"""The workflows, this repository's and the manual's, do what the manual says of them."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
TEXTS = [path.read_text() for path in (*ROOT.glob(".github/workflows/*.yml"), *ROOT.glob("docs/*.md"))]
STEPS = sorted(step for text in TEXTS for step in re.findall(r"(?m)^ +- run: (.*\bpytest .*)", text))
SCRIPT = (ROOT / ".ci/run").read_text()


def parts(kind):
    return re.search(rf"(?m)^{kind}=\((.*?)\)", SCRIPT)[1].split()


@pytest.mark.parametrize("kind", ["checks", "scheduled"])
def test_a_workflow_has_a_job_for_each_of_its_parts_of_the_script(kind):
    workflow = (ROOT / f".github/workflows/{kind}.yml").read_text()
    assert re.search(r"part: \[(.*)\]", workflow)[1].split(", ") == parts(kind)
    assert "- run: .ci/run ${{ matrix.part }}\n" in workflow


def test_no_part_of_the_script_is_left_out():
    assert re.findall(r"(?m)^part_(\w+)\(\)", SCRIPT) == [*parts("checks"), *parts("scheduled")]


def test_a_part_that_does_not_exist_is_refused_before_any_other_runs():
    ended = subprocess.run([ROOT / ".ci/run", "lint", "tset"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert "no part 'tset'. The parts are: lint suite" in ended.stderr


@pytest.mark.parametrize(
    ("row", "status"),
    [("passes, 41 dB | **fails:** why", 0), ("passes | passes", 0), ("**fails:** why | passes", 1)],
    ids=["as-listed", "better", "worse"],
)
def test_a_benchmark_is_red_for_a_failure_that_the_manual_does_not_list(tmp_path, row, status):
    (tmp_path / "listed").write_text("| BERT | passes, 40 dB | **fails:** why |\n")
    (tmp_path / "found").write_text(f"| BERT | {row} |\n")
    function = re.search(r"(?ms)^fails_no_more\(\).*?^}", SCRIPT)[0]
    assert subprocess.run(["bash", "-c", f"{function}; fails_no_more listed found"], cwd=tmp_path).returncode == status


def test_every_step_that_runs_pytest_replaces_its_shell():
    assert len(STEPS) >= 3
    assert [step for step in STEPS if not step.startswith("exec ")] == []


def test_the_manuals_job_saves_its_results_when_only_its_shell_is_signalled(project):
    (step,) = [step for step in STEPS if "${{ matrix.htp }}" in step]
    Path("step.sh").write_text("export SHELL_PID=$$\n" + step.replace("${{ matrix.htp }}", "v79") + "\n")
    project.makepyfile(
        """
        import os, pytest, signal, time
        def test_done(qnn_soc): pass
        def test_cancelled(qnn_soc): os.kill(int(os.environ["SHELL_PID"]), signal.SIGTERM); time.sleep(5)
        """
    )
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTEST_XDIST_AUTO_NUM_WORKERS": "0"}
    ended = subprocess.run(["bash", "-e", "step.sh"], env=environment, capture_output=True)
    saved = json.loads(Path("reports/v79/results.json").read_text())
    assert ended.returncode == pytest.ExitCode.INTERRUPTED
    assert ([row["op"] for row in saved["results"]], saved["complete"]) == (["done"], False)


def test_merging_needs_only_what_its_job_installs(tmp_path):
    installed = re.search(r"pip install ([a-z ]+)#", (ROOT / ".github/workflows/matrix.yml").read_text())[1].split()
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = {Requirement(each).name for each in required} - set(installed)
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import pytest_qnn.__main__"
    command = [sys.executable, "-c", script, "report", ROOT / "tests/release/version1", "-o", tmp_path]
    for _ in range(2):  # the second finds files in its way
        subprocess.run(command, check=True)
    assert (tmp_path / "summary.md").exists()
