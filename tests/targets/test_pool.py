"""Several devices, several workers, several pytest processes."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from pytest_qnn import DeviceError, export_and_verify

ROOT = Path(__file__).parents[2]
X = (torch.linspace(-1, 1, 12).view(3, 4),)


def properties(path):
    cases = ElementTree.parse(path).iter("testcase")
    return {case.get("name"): {p.get("name"): p.get("value") for p in case.iter("property")} for case in cases}


def test_devices_with_different_socs_make_a_matrix(rig, project, run_pytest):
    serials = {soc: rig.add(soc).serial for soc in ("SM8750", "SM8550")}
    project.makepyfile(
        """
        import torch
        def test_op(export_and_verify, qnn_device, qnn_soc):
            assert qnn_device.shell("getprop ro.soc.model; exit 3") == (3, qnn_soc + "\\n")
            assert export_and_verify(torch.relu, (torch.linspace(-1, 1, 12).view(3, 4),)).device == qnn_device.serial
        """
    )
    run_pytest("--device", "all", "--junitxml=junit.xml").assert_outcomes(passed=2)
    ran = {found["qnn.soc"]: found["qnn.device"] for found in properties("junit.xml").values()}
    assert ran == serials


@pytest.mark.slow
def test_ops_on_two_devices_and_two_workers_equal_the_emulators(rig, project, run_pytest):
    serials = {rig.add().serial, rig.add().serial}
    ops = [ROOT / "tests/htp/v68/ops/test_activations.py", "-k", "sigmoid"]
    run_pytest(*ops, "--junitxml=emulator.xml", "-p", "no:cacheprovider")
    result = run_pytest(
        *ops,
        "--device=all",
        "-n2",
        "--profile",
        "--qnn-iterations=3",
        "--qnn-profile-json=p.json",
        "--junitxml=rig.xml",
    )
    assert result.ret == 0
    emulator, devices = properties("emulator.xml"), properties("rig.xml")
    assert len(devices) >= 6
    assert {found["qnn.device"] for found in devices.values()} <= serials
    assert all(found["qnn.sqnr_db"] == emulator[name]["qnn.sqnr_db"] for name, found in devices.items())
    assert all(float(found["qnn.latency_p50_ms"]) > 0 for found in devices.values())


def test_the_lock_holds_between_processes_and_dies_with_its_holder(rig):
    device = rig.add()
    export_and_verify(torch.relu, X, soc="SM8750")
    script = f"""
import sys
from pytest_qnn.settings import resolve_arguments
from pytest_qnn.targets.target import AdbTarget
with AdbTarget(resolve_arguments({{}}), {{{device.serial!r}: "SM8750"}}).hold("SM8750"):
    print("held", flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(DeviceError, match="another process held every SM8750 device"):
            export_and_verify(torch.relu, X, soc="SM8750", device=device.serial, timeout=0.1, adb_timeout=1)
        assert device.lines("pushed") == []
        holder.kill()
    assert export_and_verify(torch.relu, X, soc="SM8750", device=device.serial).target == "device"


@pytest.mark.slow
def test_a_worker_killed_while_it_holds_the_device_fails_only_its_test(rig, project, run_pytest):
    project.makepyfile(
        """
        import os, signal
        def test_killed(qnn_device): os.kill(os.getpid(), signal.SIGKILL)
        def test_next(qnn_device): assert qnn_device.shell("echo free") == (0, "free\\n")
        """
    )
    result = run_pytest("--device", rig.add().serial, "-n1")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*crashed while running*test_killed*"])
