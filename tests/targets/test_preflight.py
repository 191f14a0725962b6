"""What is checked before the first test. Each problem is a usage error, and no test runs."""

import shutil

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
            "*qnn_executor_runner is missing. Build it*",
            "*libQnnHtpV79Stub.so is from QNN 2.37.0.250724175447, but the compiler is 2.51*",
            "*libQnnHtpV79Skel.so is missing*",
        ]
    )


def test_the_wheel_alone_cannot_serve_a_device(rig, refused, monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT")
    monkeypatch.delenv("PYTEST_QNN_BUILD_DIR")
    refused("--device", rig.add().serial).fnmatch_lines(["*--qnn-build-dir*", "*wheel has no device libraries*"])


def test_a_runner_built_against_another_sdk(rig, refused, tmp_path):
    (tmp_path / "lib/x86_64-linux-clang").mkdir(parents=True)
    (tmp_path / "lib/x86_64-linux-clang/libQnnHtp.so").write_text("v2.37.0.250724175447")
    (rig.build / "build-android/CMakeCache.txt").write_text(f"QNN_SDK_ROOT:UNINITIALIZED={tmp_path}\n")
    refused("--device", rig.add().serial).fnmatch_lines(["*runner was built against QNN 2.37*Rebuild it*"])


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
    device = rig.add("SM8550", reports="QCS8550")
    refused("--device", device.serial).fnmatch_lines(["*reports 'QCS8550'*--qnn-device-soc*"])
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
        ("QCS6490", "QCM6490"),
        ("SM8735", None),
        ("69", None),
    ],
)
def test_reported_names(reported, soc):
    assert identify(reported) == soc


@pytest.mark.parametrize(
    ("target", "flags", "folder"),
    [
        ("aarch64-android", "", "build-android"),
        ("aarch64-oe-linux-gcc11.2", " --enable_linux_embedded", "build-oe-linux"),
    ],
)
def test_doctor_gives_the_commands_that_build_the_runner(rig, monkeypatch, capsys, target, flags, folder):
    monkeypatch.delenv("PYTEST_QNN_BUILD_DIR")
    assert main(["doctor", "--device", rig.add().serial, "--device-target", target]) == 1
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "* git checkout v1.6.0 *",
            f"* export QNN_SDK_ROOT={rig.sdk}",
            f"* backends/qualcomm/scripts/build.sh --skip_x86_64 --release{flags}",
            f'* export PYTEST_QNN_BUILD_DIR="$PWD/{folder}"',
        ]
    )


def test_the_header_tells_of_a_risky_folder_and_of_the_stricter_validator(rig, project, run_pytest):
    project.makepyfile("def test_it(qnn_soc): pass")
    device = rig.add()
    run_pytest("--device", device.serial).stdout.no_re_match_line(".*(warning:|validator is)")
    (rig.sdk / "lib/python/qti/aisw/converters/common").mkdir(parents=True)
    (rig.sdk / "lib/python/qti/aisw/converters/common/backend_opinfo.py").touch()
    run_pytest("--device", device.serial, f"--qnn-device-dir={device.root}/home").stdout.fnmatch_lines(
        ["qnn: the full SDK's validator is in use*", "qnn: warning: *Outside /data/local/tmp*", "collected*"]
    )
