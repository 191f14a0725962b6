import json

import pytest

SOURCE = """
def test_with(qnn_soc): pass
def test_without(): pass
"""


def collected(result):
    return [line.partition("::")[2] for line in result.outlines if "::" in line]


@pytest.mark.parametrize(
    ("args", "socs"),
    [
        ([], ["SM8750"]),
        (["--soc", "sm8650"], ["SM8650"]),
        (["--qnn-soc=V73"], ["SM8550"]),
        (["--soc", "all"], ["SM8350", "SM8450", "SM8550", "SM8650", "SM8750", "SM8850"]),
        (["--soc=SA8295,v79", "--soc", "SM8750", "--qnn-soc", "QCM6490"], ["SA8295", "SM8750", "QCM6490"]),
    ],
)
def test_parametrizes_only_the_tests_that_use_it(project, run_pytest, args, socs):
    project.makepyfile(SOURCE)
    assert collected(run_pytest("--collect-only", "-q", *args)) == [
        *(f"test_with[{soc}]" for soc in socs),
        "test_without",
    ]


def test_a_typo_gets_a_suggestion(run_pytest):
    result = run_pytest("--soc", "SM875O")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*unknown SoC 'SM875O'. Did you mean SM8750*"])


def test_flag_beats_environment_beats_ini(project, run_pytest, monkeypatch):
    project.makepyfile(SOURCE)
    project.makepyprojecttoml('[tool.pytest]\nqnn_soc = ["v68"]\nqnn_timeout = 5.0\nqnn_extended = true')
    assert collected(run_pytest("--co", "-q"))[0] == "test_with[SM8350]"
    monkeypatch.setenv("PYTEST_QNN_SOC", "v69")
    assert collected(run_pytest("--co", "-q"))[0] == "test_with[SM8450]"
    assert collected(run_pytest("--co", "-q", "--soc=v73"))[0] == "test_with[SM8550]"


def test_a_missing_precision_is_a_skip_with_its_reason(project, run_pytest):
    project.makepyfile(
        """
        import torch
        def test_by_fixture(export_and_verify, qnn_precision): export_and_verify(torch.relu, (torch.randn(4),))
        def test_by_argument(export_and_verify): export_and_verify(torch.relu, (torch.randn(4),), precision="fp16")
        """
    )
    result = run_pytest("--soc=v68,SM8635", "--qnn-precision=fp16", "-rs")
    result.assert_outcomes(skipped=4)
    result.stdout.fnmatch_lines(["*SM8350 (HTP v68) has no fp16*"])


def test_a_seed_follows_the_test_and_nothing_else(project, run_pytest):
    project.makepyfile(
        """
        import json, pytest, random, torch

        @pytest.fixture(scope="module")
        def shared(): return torch.rand(1).item()

        @pytest.fixture
        def own(): return torch.rand(1).item()

        @pytest.mark.parametrize("name", "ab")
        def test_draw(own, shared, qnn_soc, name):
            print("drew", json.dumps([name, own, shared, torch.rand(1).item(), random.random()]))
        """
    )

    def draws(*args):
        lines = run_pytest("-s", *args).outlines
        return [json.loads(line.partition("drew ")[2]) for line in lines if "drew " in line]

    a, b = draws()
    assert draws("--soc=v68,v81", "-k", "b-") == [b, b]
    assert all(a[index] != b[index] for index in (1, 3, 4))
    assert draws("--qnn-seed=1")[0] != a


def test_on_a_host_without_qnn(project, run_pytest, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    project.makepyfile("def test_op(export_and_verify): assert False\ndef test_plain(): pass")
    result = run_pytest("-rs")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["*need Linux on x86-64, and this is Linux on aarch64"])
    assert run_pytest("--soc=SM8750").ret == pytest.ExitCode.USAGE_ERROR


def test_a_broken_sdk_root_is_not_replaced_by_the_wheel(project, run_pytest, monkeypatch):
    monkeypatch.setenv("QNN_SDK_ROOT", str(project.path))
    result = run_pytest("--soc=SM8750")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*QNN_SDK_ROOT is*which has no lib/x86_64-linux-clang/libQnnHtp.so*"])


def test_a_test_that_kills_its_worker_in_a_matrix_fails_once(project, run_pytest):
    project.makepyfile(
        """
        import os, pytest
        @pytest.mark.parametrize("number", range(4))
        def test_it(qnn_soc, number):
            if (qnn_soc.htp, number) == (75, 1): os._exit(1)
        """
    )
    run_pytest("--soc=v75,v79", "-n2").assert_outcomes(passed=7, failed=1)


@pytest.mark.parametrize("precision", ["8a8w", "16a2w"])
def test_the_op_suite_is_collected_at_one_precision(run_pytest, pytestconfig, precision):
    result = run_pytest(pytestconfig.rootpath / "tests/htp", "--collect-only", "-qq", f"--qnn-precision={precision}")
    assert result.ret == 0
