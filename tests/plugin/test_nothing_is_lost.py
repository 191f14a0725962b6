"""Runs that are cancelled, mistyped, concurrent or out of disk space."""

import contextlib
import json
import os
import warnings
from pathlib import Path

import pytest

from pytest_qnn import InputError, LoweringError, Pipeline
from pytest_qnn.cli import main
from pytest_qnn.plugin.options import read_settings
from tests.helpers import needs_qnn
from tests.rig import wait_for

RELU = "import torch\ndef test_relu(export_and_verify): export_and_verify(torch.relu, torch.linspace(-1, 1, 12))\n"


def read(path):
    return json.loads(Path(path).read_text())


@contextlib.contextmanager
def another_run(run_pytest, *arguments):
    """A run of test_it.py that has started, and goes on to its end only after the block."""
    Path("test_waiting.py").write_text(
        "import os, time\ndef test_it():\n    open('waiting', 'w').close()\n"
        "    while os.path.exists('waiting'): time.sleep(0.05)\n"
    )
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if pid == 0:
        try:
            run_pytest("test_it.py", "test_waiting.py", *arguments)
        finally:
            os._exit(0)
    try:
        wait_for(lambda: os.path.exists("waiting"), 300)
        yield
    finally:
        Path("waiting").unlink(missing_ok=True)
        os.waitpid(pid, 0)


def test_a_second_writer_of_a_report_is_refused_at_its_start(project, run_pytest):
    project.makepyfile(test_it="def test_it(qnn_soc): pass")
    run_pytest("--qnn-report=earlier")
    with another_run(run_pytest, "--soc=v73", "--qnn-report=out"):
        second = run_pytest("test_it.py", "--qnn-report=out")
        assert main(["report", "earlier", "-o", "out"]) == 2
    assert (second.ret, "another run is writing to" in second.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)
    first = read("out/results.json")
    assert ([row["soc"] for row in first["results"]], first["complete"]) == (["SM8550"], True)
    assert main(["report", "earlier", "-o", "out"]) == 0
    assert read("out/results.previous.json") == first


def test_two_runs_at_once_keep_the_profiles_baselines_and_goldens_of_both(project, run_pytest):
    project.makepyfile(test_it=RELU + "def test_lines(qnn_golden, qnn_soc): qnn_golden(str(qnn_soc))")
    flags = ["--qnn-update-golden", "--qnn-save-baseline=out/base.json", "--qnn-artifacts-dir=out"]

    def profiled():
        tracks = {event["tid"] for event in read("out/trace.json")["traceEvents"]}
        return [each["soc"] for each in read("out/profile.json")["profiles"]], len(tracks)

    with another_run(run_pytest, "--soc=v73", "--qnn-report=out", *flags):
        run_pytest("test_it.py", *flags)
    assert profiled() == (["SM8750", "SM8550"], 2)
    assert list(read("out/base.json")["entries"]) == ["SM8550/emulator", "SM8750/emulator"]
    assert "v73: SM8550\n  v79: SM8750" in Path("golden/test_it.txt").read_text()
    run_pytest("test_it.py", *flags)
    assert profiled() == (["SM8750"], 1)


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
