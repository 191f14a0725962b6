"""A device rig: adbutils' real adb server on a private loopback port, with stand-in devices behind it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import adbutils

from pytest_qnn.socs import find_soc
from pytest_qnn.toolchain.sdk import find_sdk
from tests.rig.files import make_build, make_sdk

ADB = Path(adbutils.__file__).parent / "binaries" / "adb"
ANDROIDS_TOOLS = shutil.which("mksh") and shutil.which("toybox")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the rig waited in vain"
        time.sleep(0.02)


class StandIn:
    def __init__(self, root, soc, reports, faults):
        self.root, self.port, self.soc = root, 0, find_soc(soc)
        self.storage = root / "data/local/tmp"
        self.storage.mkdir(parents=True)
        (root / "bin").mkdir()
        programs = {
            "getprop": f'[ "$1" = ro.soc.model ] && echo {soc if reports is None else reports}',
            "dumpsys": "echo 'Thermal Status: 1'",
            "logcat": 'for x; do case $x in --pid=*) p=${x#*=};; esac; done; grep "^${p:-.*} " "$RIG_ROOT/logcat"',
        }
        for name, script in programs.items():
            (root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (root / "bin" / name).chmod(0o755)
        if ANDROIDS_TOOLS:
            (root / "bin/sh").symlink_to(shutil.which("mksh"))
            for name in subprocess.check_output(["toybox"], text=True).split():
                (root / "bin" / name).symlink_to(shutil.which("toybox"))
        self.inject("logcat", "1 I messages: another app's secret\n1 E adsprpc: SSR detected, long ago\n")
        for name in faults:
            self.inject(name)
        self.start()
        self.serial = f"127.0.0.1:{self.port}"

    def start(self):
        environment = {
            "PATH": f"{self.root}/bin" if ANDROIDS_TOOLS else f"{self.root}/bin:{os.defpath}",
            "RIG_ROOT": str(self.root),
            "RIG_HTP": str(self.soc.htp),
            "RIG_EMULATOR": str(find_sdk().libraries.resolve()),
        }
        if not (self.root / "phone").exists():  # a board may have this, and FastRPC prefers it to ADSP_LIBRARY_PATH
            environment["DSP_LIBRARY_PATH"] = "/usr/lib/dsp"
        command = [sys.executable, "-S", Path(__file__).with_name("adbd.py"), self.root, str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        with self.process.stdout as output:
            self.port = int(output.readline())

    def inject(self, fault, value=""):
        (self.root / fault).write_text(value)

    def lines(self, name):
        """Of the device's logs: "pushed", "runner-commands", and "flash" with each file that the runner wrote."""
        return (self.root / name).read_text().splitlines() if (self.root / name).exists() else []

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def stop(self):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.wait()


class Rig:
    def __init__(self, root):
        self.root, self.devices = root, []
        self.sdk, self.build = root / "sdk", root / "build"
        make_sdk(self.sdk)
        make_build(self.build)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        # No USB, no emulators, no discovery: this server sees only what the rig connects to it.
        isolated = {
            "HOME": str(root),
            **dict.fromkeys(("ADB_MDNS", "ADB_MDNS_AUTO_CONNECT", "ADB_EMU", "ADB_USB"), "0"),
        }
        command = [ADB, "-L", f"tcp:{self.port}", "server", "nodaemon"]
        self.server = subprocess.Popen(command, env=isolated, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_for(self._listening)
        self.client = adbutils.AdbClient("127.0.0.1", self.port, socket_timeout=20)

    @property
    def environment(self):
        """What a user with such devices would export."""
        return {
            "PYTEST_QNN_ADB_SERVER": f"127.0.0.1:{self.port}",
            "PYTEST_QNN_BUILD_DIR": str(self.build),
            "QNN_SDK_ROOT": str(self.sdk),
        }

    def add(self, soc="SM8750", *, reports=None, faults=()):
        device = StandIn(self.root / f"device{len(self.devices)}", soc, reports, faults)
        self.devices.append(device)
        connecting = self.client.make_connection()  # the server answers an unauthorized device only after 10 s
        connecting.send_command(f"host:connect:{device.serial}")
        wait_for(lambda: self.state(device) in ("device", "unauthorized"))
        connecting.close()
        return device

    def state(self, device):
        return next((info.state for info in self.client.list() if info.serial == device.serial), None)

    def close(self):
        for device in self.devices:
            device.stop()
        self.server.kill()
        self.server.wait()

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
