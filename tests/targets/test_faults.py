"""A device fault never ends in a pass, an xfail or a hang."""

import contextlib
import os
import threading

import pytest
import torch

from pytest_qnn import DeviceError, ExecutionError, Pipeline, export_and_verify
from pytest_qnn.targets.executor_runner import diagnose
from tests.rig import wait_for

X = (torch.linspace(-1, 1, 12).view(3, 4),)
# The marker would accept any error that is about the module.
SOURCE = """
import os, pytest, signal, torch
from pytest_qnn import QnnError

@pytest.mark.parametrize("number", range(5))
@pytest.mark.qnn_xfail(raises=QnnError, reason="anything")
def test_op(export_and_verify, number):
    {before}
    export_and_verify(torch.relu, (torch.linspace(-1, 1, 12).view(3, 4),))
"""


@pytest.fixture
def run_on(project, run_pytest):
    def run(device, *args, before="pass"):
        project.makepyfile(SOURCE.format(before=before))
        result = run_pytest("--device", device.serial, "--qnn-adb-timeout=3", *args)
        assert result.ret != 0
        assert set(result.parseoutcomes()) == {"failed"}
        assert "XPASS" not in result.stdout.str()
        return result

    return run


@pytest.mark.parametrize("moment", ["push", "run", "pull"])
def test_a_device_that_dies_stops_the_run(rig, run_on, moment):
    device = rig.add()
    device.inject("die-on", moment)
    result = run_on(device)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*DeviceError: no SM8750 device is left:", "*! no QNN device is left !*"])


def test_a_frozen_device(rig, run_on):
    device = rig.add()
    result = run_on(device, before=f"os.kill({device.process.pid}, signal.SIGSTOP)")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*DeviceError: no SM8750 device is left:"])


@pytest.mark.parametrize(
    ("fault", "value", "lines"),
    [
        ("disk-full", "", ["*DeviceError*its disk is full*"]),
        ("runner-fault", "abort", ["*DeviceError*exited with 134*", "*Aborted on request", "*logcat tail:"]),
        ("runner-fault", "silent", ["*DeviceError*exited with 0, but out/output_0_0.raw is missing*"]),
        ("runner-fault", "short", ["*DeviceError*has 24 bytes, not 48*"]),
        ("runner-fault", "skel", ["*DeviceError*", "*diagnosis: the skel library could not be loaded*"]),
    ],
    ids=["disk_full", "abort", "no_output", "short_output", "skel"],
)
def test_a_device_that_keeps_failing_is_retired(rig, run_on, fault, value, lines):
    device = rig.add()
    device.inject(fault, value)
    result = run_on(device)
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(lines)


def test_a_hung_runner_is_killed_on_the_device(rig):
    device = rig.add()
    export_and_verify(torch.relu, X, soc="SM8750")  # compiled, so that the short timeout meets only the run
    device.inject("runner-fault", "hang")
    with pytest.raises(ExecutionError, match="still busy after 5 s"):
        export_and_verify(torch.relu, X, soc="SM8750", device=device.serial, timeout=5, adb_timeout=3)
    pid = device.lines("runner-commands")[0].split()[0]
    wait_for(lambda: not os.path.exists(f"/proc/{pid}/exe"), 5)


def test_a_failed_inference_is_the_programs_fault(rig):
    device = rig.add()
    device.inject("runner-fault", "execute")
    with pytest.raises(ExecutionError, match="Execution of method forward failed"):
        export_and_verify(torch.relu, X, soc="SM8750", device=device.serial)
    device.inject("runner-fault", "segfault")
    with pytest.raises(ExecutionError, match="exited with 139"):
        export_and_verify(torch.relu, X, soc="SM8750", device=device.serial)


def test_a_device_that_comes_back_is_reconnected_and_its_cut_push_is_not_trusted(rig):
    device = rig.add()
    device.inject("die-on", "push")
    reboot = threading.Thread(target=lambda: (device.process.wait(), device.start()), daemon=True)
    reboot.start()
    assert export_and_verify(torch.relu, X, soc="SM8750", device=device.serial).device == device.serial
    assert sum(name.startswith("qnn_executor_runner") for name in device.lines("pushed")) == 2


def test_the_test_moves_to_another_device(rig):
    dying, healthy = rig.add(), rig.add()
    dying.inject("die-on", "run")
    result = export_and_verify(torch.relu, X, soc="SM8750", device=[dying.serial, healthy.serial], adb_timeout=3)
    assert result.device == healthy.serial


@pytest.mark.parametrize(
    ("log", "meaning"),
    [
        ("Stub lib id mismatch: expected (a), detected (b)\nFailed to load skel, error: 1008", "SDK mismatch"),
        ('dlopen failed: library "libQnnHtpV79Stub.so" not found\nFailed to load skel', "the stub library"),
        ("loadRemoteSymbols failed with err 4000\nFailed to load skel, error: 4000", "the stub library"),
        ("Skel lib id mismatch: expected (a), detected (b)\nFailed to load skel", "the skel and libQnnHtp.so"),
        ("Unsupported SoC model (SnapdragonModel): 87", "does not know this chip"),
        ("app lacks NPU usage permission\nFailed to load skel", "does not let the shell use its NPU"),
        ("SSR Triggered", "the DSP restarted"),
        ("fastrpc memory map for fd: 12 with length: 4096 failed with error: 0x1", "could not be mapped"),
        ("Unsupported HTP Arch 79", "wrong arch"),
        ("SSR detected on the DSP", "the DSP restarted"),
        ("Request feature arch with value 75 unsupported", "wrong arch"),
        ("Request feature vtcm size with value 8388608 unsupported", "more VTCM"),
    ],
)
def test_the_cause_wins_over_what_follows_from_it(log, meaning):
    assert meaning in diagnose(log).meaning


def test_a_healthy_log_has_no_diagnosis(rig):
    with contextlib.closing(Pipeline("SM8750", device=rig.add().serial, profile=True, iterations=1)) as pipeline:
        log = pipeline.run(pipeline.export_and_verify(torch.relu, X).program, X).log
    assert "libcdsprpc.so" in log and "Start inference" in log
    assert diagnose(log) is None


def test_programs_that_fail_to_load_do_not_retire_a_healthy_device(rig):
    device = rig.add()
    device.inject("runner-fault", "refuse aten_tanh")
    with contextlib.closing(Pipeline("SM8750", device=device.serial, no_diagnosis=True)) as pipeline:
        for _ in range(3):
            with pytest.raises(ExecutionError, match=r"(?s)Loading of method.*known-good.*the program is at fault"):
                pipeline.export_and_verify(torch.tanh, X)
        assert pipeline.export_and_verify(torch.relu, X).device == device.serial


@pytest.mark.parametrize(("fault", "said"), [("no-cdsprpc", "cannot load libcdsprpc"), ("no-stub", "stub library for")])
def test_a_missing_libcdsprpc_is_told_from_a_missing_stub(rig, fault, said):
    device = rig.add()
    device.inject("runner-fault", fault)
    with pytest.raises(DeviceError, match=f"diagnosis: [^.]*{said}"):
        export_and_verify(torch.relu, X, soc="SM8750", device=device.serial)


def test_only_the_runners_lines_are_taken_from_logcat_and_they_count(rig, tmp_path):
    device = rig.add(faults=["android-preset"])
    device.inject("runner-fault", "segfault")
    options = {"device": device.serial, "artifacts_dir": tmp_path, "no_diagnosis": True}
    with pytest.raises(ExecutionError, match="exited with 139") as caught:
        export_and_verify(torch.relu, X, soc="SM8750", **options)
    log = (caught.value.artifacts / "log.txt").read_text()
    assert "Start inference" in log and "secret" not in log and "known-good" not in caught.value.message
