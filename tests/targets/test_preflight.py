"""What is checked before the first test. Each problem is a usage error, and no test runs."""

import re
import shutil
import sys

import pytest

from pytest_qnn.cli import main
from pytest_qnn.targets.preflight import identify


@pytest.fixture
def refused(project, run_pytest):
    project.makepyfile("def test_it(qnn_soc): pass")

    def run(*args):
        result = run_pytest(*args)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        assert "passed" not in result.stdout.str()
        return result.stderr

    return run


def test_everything_that_is_wrong_is_reported_at_once(rig, refused):
    offline, locked, other = rig.add(), rig.add(faults=["unauthorized"]), rig.add("SM8650")
    offline.stop()
    (rig.sdk / "lib/hexagon-v79/unsigned/libQnnHtpV79Skel.so").unlink()
    (rig.sdk / "lib/aarch64-android/libQnnHtpV79Stub.so").write_text("v2.37.0.250724175447")
    shutil.rmtree(rig.build / "build-android/examples")
    serials = ",".join(["nosuch", offline.serial, locked.serial, other.serial])
    refused("--soc", "SM8750", "--device", serials).fnmatch_lines(
        [
            "*7 things to fix:",
            "*nosuch: adb knows no such device (attached: *",
            f"*{offline.serial}: it is offline. Plug it in again*",
            f"*{locked.serial}: it is unauthorized. Accept the USB debugging prompt*",
            f"*{other.serial}: it is SM8650, not SM8750. Pass --soc SM8650*",
            "*qnn_executor_runner is missing. ExecuTorch's guide*",
            "*libQnnHtpV79Stub.so is from QNN 2.37.0.250724175447, but the compiler is 2.51*",
            "*libQnnHtpV79Skel.so is missing*",
        ]
    )


def test_the_wheel_alone_cannot_serve_a_device(rig, refused, monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT")
    monkeypatch.delenv("PYTEST_QNN_BUILD_DIR")
    refused("--device", rig.add().serial).fnmatch_lines(["*--qnn-build-dir*", "*wheel has no device libraries*"])


def test_a_runner_built_against_another_sdk(rig, refused, run_pytest, tmp_path):
    library = tmp_path / "lib/x86_64-linux-clang/libQnnHtp.so"
    library.parent.mkdir(parents=True)
    (rig.build / "build-android/CMakeCache.txt").write_text(f"QNN_SDK_ROOT:UNINITIALIZED={tmp_path}\n")
    library.write_text("v3.1.0.270724175447")
    refused("--device", serial := rig.add().serial).fnmatch_lines(["*runner was built against QNN 3.1*Rebuild it*"])
    library.write_text("v2.37.0.250724175447")
    run_pytest("--device", serial).stdout.fnmatch_lines(
        ["warning: the runner was built against QNN 2.37*", "*1 passed*"]
    )


def test_all_needs_a_device_for_each_soc(rig, refused):
    refused("--device", "all").fnmatch_lines(["*no usable device is attached*"])
    rig.add()
    refused("--device", "all", "--soc", "v79,v81").fnmatch_lines(["*no device is SM8850*"])


def test_a_server_that_is_down_is_not_replaced_by_a_local_one(rig, refused, monkeypatch, tmp_path):
    rig.close()
    (tmp_path / "adb").write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    (tmp_path / "adb").chmod(0o755)
    monkeypatch.setenv("ADBUTILS_ADB_PATH", str(tmp_path / "adb"))
    refused("--device", "all").fnmatch_lines([f"*adb server at 127.0.0.1:{rig.port} does not answer*"])
    assert not (tmp_path / "started").exists()


def test_an_unknown_soc_needs_the_override(rig, refused, run_pytest):
    device = rig.add("SM8550", reports="SM8735")
    refused("--device", device.serial).fnmatch_lines(["*reports 'SM8735'*--qnn-device-soc*"])
    run_pytest("--device", device.serial, "--qnn-device-soc=SM8550", "-v").stdout.fnmatch_lines(["*SM8550] PASSED*"])


@pytest.mark.parametrize(
    "variables", [{"ADB_SERVER_SOCKET": "tcp:127.0.0.1:{}"}, {"ANDROID_ADB_SERVER_PORT": "{}"}], ids=min
)
def test_adbs_own_variables_find_the_server(rig, project, run_pytest, monkeypatch, variables):
    monkeypatch.delenv("PYTEST_QNN_ADB_SERVER")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(rig.port))
    project.makepyfile(f"def test_it(qnn_device): assert qnn_device.serial == {rig.add().serial!r}")
    run_pytest("--device=all").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("reported", "soc"),
    [
        ("SM8750", "SM8750"),
        ("sm8650p", "SM8650"),
        ("SM8550-AB", "SM8550"),
        ("SSG2115P", "SSG2115P"),
        ("618", "SM8750"),
        ("639", "SM8750"),
        ("498", "QCM6490"),
        ("603", "SM8550"),
        ("705", "SM8750"),
        ("555", "SC8380XP"),
        ("676", "QCS9100"),
        ("675", "SM8650"),
        ("674", "SM8650"),
        ("QCS6490", "QCM6490"),
        ("SM8735", None),
        ("69", None),
    ],
)
def test_reported_names(reported, soc):
    assert identify(reported) == soc


def test_doctor_gives_the_facts_for_a_build_and_no_command(rig, monkeypatch, capsys):
    from executorch.version import git_version

    monkeypatch.delenv("PYTEST_QNN_BUILD_DIR")
    assert main(["doctor", "--device", rig.add().serial]) == 1
    printed = capsys.readouterr().out
    facts = (git_version, "QNN SDK 2.51.0.2", "executor_runner/qnn_executor_runner", "libqnn_executorch_backend.so")
    assert all(fact in printed for fact in facts) and "git " not in printed and "build.sh" not in printed


def test_a_clone_that_shadows_executorch_is_recognised(project, capsys):
    project.makepyfile(**{"executorch/exir/__init__": "", "test_it": "def test_it(qnn_pipeline): pass"})
    said = f"the folder {project.path / 'executorch'} shadows the installed executorch"
    assert main(["doctor"]) == 1 and said in capsys.readouterr().out
    result = project.run(sys.executable, "-m", "pytest", "test_it.py")
    assert result.ret and said in result.stdout.str() + result.stderr.str()


@pytest.mark.parametrize(
    ("state", "advice"),
    [("authorizing", "Try again in a moment"), ("recovery", "Boot it normally"), ("detached", "state as 'detached'")],
)
def test_adbs_states_and_a_serial_with_a_space(rig, refused, monkeypatch, state, advice):
    monkeypatch.setattr("adbutils.AdbConnection.read_string_block", lambda _: f"my phone\t{state}\n")
    refused("--device", "my phone").fnmatch_lines([f"*- my phone: *{advice}*"])


def test_a_hint_names_an_adb_that_exists(rig, refused):
    hint = re.search(r"`(\S+) devices`.*Auto Blocker", refused("--device", "all").str())
    assert shutil.which(hint[1])


def test_the_header_tells_of_a_risky_folder_and_of_the_stricter_validator(rig, project, run_pytest):
    project.makepyfile("def test_it(qnn_soc): pass")
    device = rig.add()
    run_pytest("--device", device.serial).stdout.no_re_match_line(".*(warning:|validator is)")
    (rig.sdk / "lib/python/qti/aisw/converters/common").mkdir(parents=True)
    (rig.sdk / "lib/python/qti/aisw/converters/common/backend_opinfo.py").touch()
    run_pytest("--device", device.serial, f"--qnn-device-dir={device.root}/home").stdout.fnmatch_lines(
        ["qnn: the full SDK's validator is in use*", "qnn: warning: *Outside /data/local/tmp*", "collected*"]
    )
