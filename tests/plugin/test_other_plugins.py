"""One test has one outcome, in pytest's summary, ours, JUnit and results.json, beside the real plugins."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

HEAD = """
import pytest, torch
from pytest_qnn import OutputMismatch
X = torch.linspace(-1, 1, 12).view(3, 4)
def wrong(x): return 2.0**x
"""


@pytest.fixture
def run(project, run_pytest, monkeypatch):
    """It gives pytest's result, and the outcomes in results.json."""

    def run(source, *args, plugins=""):
        monkeypatch.setenv(
            "PYTEST_ADDOPTS", " ".join(f"-p no:{p}" for p in ("randomly", "rerunfailures") if p != plugins)
        )
        project.makepyfile(test_it=HEAD + source)
        result = run_pytest("--qnn-report=out", "--junitxml=junit.xml", "--qnn-no-diagnosis", *args)
        return result, [row["outcome"] for row in json.loads(Path("out/results.json").read_text())["results"]]

    return run


def junit(tag):
    return [each.attrib for each in ElementTree.parse("junit.xml").iter(tag)]


SUBTESTS = """
def test_it(export_and_verify, qnn_golden, subtests):
    for name, op in (("first", torch.relu), ("second", {})):
        with subtests.test(name):
            qnn_golden(export_and_verify(op, X), name)
"""


def test_a_failed_subtest_fails_its_test_and_keeps_its_golden(run):
    run(SUBTESTS.format("torch.sigmoid"), "--qnn-update-golden")
    golden = Path("golden/test_it.txt").read_text()
    result, rows = run(SUBTESTS.format("wrong"), "--qnn-update-golden")
    assert (Path("golden/test_it.txt").read_text(), "# second" in golden) == (golden, True)
    assert ("SM8750: 1 failed" in result.outlines, rows, bool(junit("failure"))) == (True, ["passed", "failed"], True)


def test_an_unsupported_precision_skips_its_subtest_and_a_known_fault_needs_only_one(run):
    source = """
def test_precisions(export_and_verify, subtests):
    for precision in ("8a8w", "fp16"):
        with subtests.test(precision):
            export_and_verify(torch.relu, X, precision=precision)

@pytest.mark.qnn_xfail(raises=OutputMismatch, reason="2 ** 1 is 0")
def test_with_a_fault(export_and_verify, subtests):
    for op in (torch.relu, wrong):
        with subtests.test():
            export_and_verify(op, X)
"""
    result, rows = run(source, "--soc=v68")
    assert (result.ret, rows) == (0, ["passed", "unsupported", "passed", "xfailed"])
    assert "SM8350: 1 passed, 1 xfailed" in result.outlines


def test_only_the_last_attempt_of_a_rerun_counts(run):
    source = """
ops = [torch.relu, wrong]
def test_it(export_and_verify): export_and_verify(ops.pop(), X)
"""
    result, rows = run(source, "--reruns=1", plugins="rerunfailures")
    assert (result.parseoutcomes(), rows) == ({"passed": 1, "rerun": 1}, ["passed"])
    assert "SM8750: 1 passed" in result.outlines
    assert {each["name"] for each in junit("property") if "soc" in each["name"]} == {"qnn.soc"}


def test_a_failure_under_hypothesis_is_no_known_fault(run):
    source = """
from hypothesis import HealthCheck, given, settings, strategies as st
@settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([torch.relu, wrong]))
def test_it(export_and_verify, op): export_and_verify(op, X)
"""
    result, rows = run(source)
    assert (set(rows), "SM8750: 1 failed" in result.outlines) == ({"passed", "failed"}, True)


def test_a_test_whose_worker_is_killed_or_whose_teardown_fails_is_failed_once(run):
    source = """
import os
@pytest.fixture
def broken(): yield; raise KeyError
def test_killed(qnn_soc): os.kill(os.getpid(), 9)
def test_teardown(qnn_soc, broken): pass
"""
    Path("conftest.py").write_text("import sys; sys.modules['torch'] = __import__('unittest.mock').mock.MagicMock()")
    result, rows = run(source, "-n1")
    assert (rows, "SM8750: 2 failed" in result.outlines) == (["failed", "failed"], True)


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_loading_the_toolchain_is_not_charged_to_a_time_limit(run, method):
    source = """
import time
from pytest_qnn.compat import speedups
from pytest_qnn.toolchain import loading
loading.load_toolchain = lambda *_: time.sleep(2.5)
def test_first(qnn_pipeline): pass
"""
    hang = "def test_hang(qnn_pipeline): time.sleep(60)\ndef test_last(qnn_pipeline): pass" * (method == "signal")
    _, rows = run(source + hang, "--timeout=2", f"--timeout-method={method}")
    assert rows == (["passed", "failed", "passed"] if hang else ["passed"])


@pytest.mark.parametrize("source", ["environment", "ini", "randomly"])
def test_the_rerun_command_draws_the_same_numbers(run, project, run_pytest, monkeypatch, source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_QNN_SEED", "5" * (source == "environment"))
        project.makeini("[pytest]" + "\nqnn_seed = 6" * (source == "ini"))
        test = "import random\ndef test_it(qnn_soc): pytest.fail(f'drew {torch.rand(1)} {random.random()}')"
        first = run(test, plugins=source)[0]
    project.makeini("[pytest]")
    again = run_pytest(*shlex.split(json.loads(Path("out/results.json").read_text())["results"][0]["rerun"])[1:])
    drawn = [[line for line in result.outlines if line.startswith("E ")] for result in (first, again)]
    assert drawn[0] == drawn[1] != []


def test_repeats_share_a_golden_and_draw_other_numbers(run):
    source = """
seen = set()
def test_it(qnn_golden): qnn_golden("a"); seen.add(torch.rand(1).item()); print("seen", len(seen))
"""
    run(source, "--qnn-update-golden")
    result, rows = run(source, "--count=3", "-s")
    assert (rows, "seen 3" in result.stdout.str()) == (["passed"] * 3, True)


def test_unittest_runs_on_one_soc_and_says_so_for_several(run):
    source = """
import unittest
class TestOps(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def qnn(self, export_and_verify): self.verify = export_and_verify
    def test_a(self): self.verify(torch.relu, X)
    def test_b(self): self.verify(wrong, X)
    def test_c(self): self.verify(torch.relu, X, precision="fp16")
"""
    result, rows = run(source, "--soc=v68")
    assert (result.parseoutcomes(), rows) == (
        {"failed": 1, "passed": 1, "skipped": 1},
        ["passed", "failed", "unsupported"],
    )
    run(source, "--soc=v68,v79")[0].stdout.fnmatch_lines(["*For a unittest.TestCase, pass one --qnn-soc to each run."])


def test_a_module_scoped_fixture_is_made_once_for_each_soc(run):
    source = """
@pytest.fixture(scope="module")
def made(qnn_soc): print("making", qnn_soc); return qnn_soc
@pytest.mark.parametrize("n", range(2))
def test_shared(made, qnn_soc, n): assert made == qnn_soc
@pytest.mark.parametrize("n", range(2))
def test_z(qnn_soc, n): print("plain", n, qnn_soc)
"""
    result, rows = run(source, "--soc=v68,v79", "-s")
    assert (rows, result.stdout.str().count("making")) == (["passed"] * 8, 2)
    result.stdout.fnmatch_lines(["*plain 0 SM8350", "*plain 0 SM8750", "*plain 1 SM8350"])


def test_the_backend_finds_the_sdk_when_a_test_file_imports_it(project, monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT")
    project.makepyfile(
        """
        import ctypes, os
        import executorch.backends.qualcomm
        assert os.environ["QNN_SDK_ROOT"] and ctypes.CDLL("libQnnHtp.so")
        def test_it(): pass
        """
    )
    project.runpytest_subprocess().assert_outcomes(passed=1)
