"""Runs that are cancelled, mistyped or out of disk space."""

import json
import os
from pathlib import Path

import pytest

from pytest_qnn import InputError, LoweringError, Pipeline
from pytest_qnn.plugin.options import read_settings
from tests.helpers import needs_qnn
from tests.rig import wait_for

RELU = "import torch\ndef test_relu(export_and_verify): export_and_verify(torch.relu, torch.linspace(-1, 1, 12))\n"


def read(path):
    return json.loads(Path(path).read_text())


def test_sigterm_keeps_the_results_the_goldens_and_the_baseline(project, run_pytest):
    project.makepyfile(
        test_it=RELU
        + """
import os, pytest, signal, time
@pytest.mark.parametrize("n", range(40))
def test_many(qnn_golden, n): qnn_golden(str(n))
def test_cancelled(qnn_soc): os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)
"""
    )
    result = run_pytest("--qnn-report=out", "--qnn-update-golden", "--qnn-save-baseline=base.json")
    assert (result.ret, "ended with SIGTERM" in result.stdout.str()) == (pytest.ExitCode.INTERRUPTED, True)
    assert (len(read("out/results.json")["results"]), read("out/results.json")["complete"]) == (41, False)
    assert Path("golden/test_it.txt").read_text().count("test_many") == 40
    assert list(read("base.json")["entries"]["SM8750/emulator"]) == ["test_it.py::test_relu"]


def test_a_disk_that_fills_up_is_named_and_is_no_known_fault(project, run_pytest):
    project.makepyfile(
        test_it="""
        import os, pytest, resource, torch
        from pytest_qnn import QnnError
        from pytest_qnn.toolchain.lower import _plain_specs
        @pytest.mark.qnn_xfail(raises=QnnError, reason="anything")
        def test_it(export_and_verify):
            _plain_specs.cache_clear()  # making them writes the large file, and this fork may have inherited them
            os.unlink("out/results.json"); os.symlink("/dev/full", "out/results.json")
            resource.setrlimit(resource.RLIMIT_FSIZE, (9000, resource.RLIM_INFINITY))
            export_and_verify(torch.relu, torch.randn(4), no_cache=True)
        """
    )
    result = run_pytest("--qnn-report=out")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        ["E *SetupError: cannot write to /*TMPDIR*", "SetupError: *out/results.json: No space*"]
    )


def test_an_artifacts_folder_that_cannot_be_written_costs_no_baseline(project, run_pytest):
    project.makepyfile(test_it=RELU)
    result = run_pytest("--qnn-save-baseline=base.json", "--qnn-artifacts-dir=test_it.py/folder")
    result.stdout.fnmatch_lines(["warning: cannot write the profiles to *test_it.py/folder/profile.json*"])
    assert (result.ret, len(read("base.json")["entries"])) == (0, 1)


def test_a_mistyped_path_keeps_the_earlier_results(project, run_pytest):
    project.makepyfile(test_it="def test_it(qnn_soc): pass")
    run_pytest("--qnn-report=out")
    earlier = read("out/results.json")
    for _ in range(2):
        run_pytest("test_ti.py", "--qnn-report=out")
        assert (read("out/results.previous.json"), read("out/results.json")["complete"]) == (earlier, False)


@needs_qnn
def test_a_recipes_own_process_ends_with_its_timeout(clean_environment, tmp_path):
    def recipe(specs):
        os.system(f"echo $$ > {tmp_path}/pid; exec sleep 600")

    pipeline = Pipeline("SM8750", timeout=2)
    with pytest.raises(LoweringError, match="still busy"):
        pipeline.lower_with(recipe)
    wait_for(lambda: not os.path.exists(f"/proc/{int((tmp_path / 'pid').read_text())}/exe"), 10)


@pytest.mark.parametrize("table", ["pytest.ini_options", "pytest"])
@pytest.mark.parametrize("value", ['["a", 1]', "{a = 1}", "true", '"\\u0000\'"'])
def test_a_bad_ini_value_names_its_key(project, table, value):
    refused = []
    for name in ("soc", "timeout", "seed", "extended", "report", "device_dir", "max_slowdown"):
        project.makepyprojecttoml(f"[tool.{table}]\nqnn_{name} = {value}")
        try:
            read_settings(project.parseconfig("-p", "no:xdist", "-p", "no:html"))
        except InputError as error:
            refused.append(name)
            assert f"qnn_{name}" in str(error) or value == "true"
    assert {"soc", "timeout"} <= set(refused)
