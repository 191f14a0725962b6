"""Running a job on one device."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import tempfile
from pathlib import Path

from pytest_qnn.errors import DeviceError, ExecutionError, QnnError
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.targets import signatures
from pytest_qnn.targets.adb import Link, LinkLost
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.bundle import Bundle
from pytest_qnn.targets.runner import DEBUG_BUFFER, ETDUMP, Invocation
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.sdk import find_sdk

_KILLED = (124, 137)
_CRASHED = (132, 135, 136, 139)  # not SIGABRT, with which the runner also gives up on its files
_THERMAL_STATES = ("none", "light", "moderate", "severe", "critical", "emergency", "shutdown")
# A byte each second tells a slow command from a frozen device. Android's shell would put off a milder signal than
# KILL until the sleep is over.
_HEARTBEAT = """while sleep 1 >/dev/null 2>&1; do printf '\\001'; done & trap "kill -9 $!" EXIT"""
_PID = "pytest-qnn: the runner's pid is "
_WARNINGS_TOO = "--log_level=2"
_READ_THERMAL = (
    "dumpsys thermalservice 2>/dev/null | grep 'Thermal Status'; "
    "for zone in $(grep -l '^nsp' /sys/class/thermal/thermal_zone*/type 2>/dev/null); "
    'do echo "NPU millidegrees: $(cat "${zone%type}temp")"; done'
)


class Device:
    """A phone or a board. `serial`, `soc` and `shell` are public, through the `qnn_device` fixture."""

    def __init__(self, link: Link, soc: Soc, settings: Settings) -> None:
        self.serial = link.serial
        self.soc = soc
        self._link = link
        self._timeout = settings.seconds_allowed
        self._bundle = Bundle(settings, find_sdk(), soc.htp)
        self._installed = False
        self._leftovers: list[str] = []

    def __repr__(self) -> str:
        return f"<Device {self.serial} ({self.soc})>"

    def shell(self, command: str) -> tuple[int, str]:
        """Run a shell command, and return its exit status and output."""
        return self._long_shell(f"sh -c {shlex.quote(command)}", "running a command", self._timeout)

    def _long_shell(self, script: str, doing: str, seconds: float) -> tuple[int, str]:
        status, output = self._link.shell(f"{_HEARTBEAT}\n{script}", doing, seconds)
        return status, output.replace("\x01", "")

    def _reconnect(self) -> bool:
        self._installed = False  # it may have been wiped meanwhile
        return self._link.reconnect()

    def _run(self, job: Job, settings: Settings) -> Execution:
        invocations = Invocation.all_for(job)
        if not self._installed:
            self._bundle.install(self._link)
            self._installed = True
        outputs = DiskBackedCalls()
        logs = ""
        for invocation in invocations:
            try:
                archive, log = self._invoke(invocation, settings, thermal=bool(job.profile_level))
            except DeviceError as error:
                if signatures.diagnose(error.log) is not signatures.STUB_FAILED:
                    raise
                archive, log = self._invoke(invocation, settings, _WARNINGS_TOO, thermal=bool(job.profile_level))
            try:
                some, files = invocation.read(archive)
            except DeviceError as error:
                raise self._failure(DeviceError, error.message, log, self._logcat(log)) from None
            outputs.extend(some)
            logs = logs + log
            job.on_calls(len(some))
        etdump = files.get(ETDUMP) if job.traced else None
        return Execution(outputs, logs, "device", etdump, files.get(DEBUG_BUFFER), self.serial, _thermal(logs))

    def _invoke(self, invocation: Invocation, settings: Settings, *flags: str, thermal: bool) -> tuple[bytes, str]:
        folder = f"{settings.device_dir}/qnn-run/{os.urandom(8).hex()}"
        seconds = math.ceil(settings.seconds_allowed)
        command = shlex.join([self._bundle.runner, *invocation.arguments(settings), *flags])
        started = shlex.quote(f'echo "{_PID}$$"; exec env {self._bundle.environment} {command}')
        script = [
            f"cd {shlex.quote(folder)} || exit 125",
            "tar -xof in.tar && rm in.tar && mkdir -p out || exit 125",
            f"timeout -s KILL {seconds} sh -c {started} 2>&1 || exit",
            *([_READ_THERMAL] if thermal else []),
            "tar -cf out.tar out || exit 125",
        ]
        reachable = True
        try:
            with tempfile.TemporaryDirectory() as here:
                invocation.write_archive(archive := Path(here, "in.tar"))
                self._link.push(archive, f"{folder}/in.tar")
            status, log = self._long_shell("\n".join(script), "running the program", seconds)
            if status:
                raise self._runner_failure(status, log, seconds)
            return self._link.pull(f"{folder}/out.tar", invocation.result_size), log
        except LinkLost:
            reachable = False
            raise
        finally:
            self._leftovers.append(folder)
            if reachable:
                with contextlib.suppress(LinkLost):
                    self._link.shell(shlex.join(["rm", "-rf", *self._leftovers]), "cleaning up")
                    self._leftovers.clear()

    def _runner_failure(self, status: int, log: str, seconds: int) -> QnnError:
        """Only a failure in the middle of an inference, with no sign of a device fault, is the program's."""
        if status in _KILLED:
            what = f"the runner was killed: it was still busy after {seconds} s (--qnn-timeout), or ran out of memory"
        else:
            what = "the files could not be packed or unpacked" if status == 125 else f"the runner exited with {status}"
        logcat = self._logcat(log)
        both = f"{log}\n{logcat}"  # a runner that is built with the Android preset logs only to logcat
        begun = re.search(r"Start inference|warming up", both)
        inferring = "Execution of method" in both or (begun and status in (*_KILLED, *_CRASHED))
        failure = self._failure(ExecutionError if inferring else DeviceError, what, log, logcat)
        failure.timed_out = status in _KILLED
        if isinstance(failure, DeviceError) and status != 125:
            cause = signatures.diagnose(both)
            failure.unless_healthy = ExecutionError if cause is None or cause.can_be_the_programs else DeviceError
        return failure

    def _logcat(self, log: str) -> str:
        """The runner's own lines. Those of other apps are none of a test's business, and may be private."""
        if not (pid := re.search(rf"{_PID}([0-9]+)", log)):
            return ""
        status, lines = self._link.shell(f"logcat -d --pid={pid[1]} 2>/dev/null | tail -n 200", "reading logcat")
        return lines if status == 0 else ""

    def _failure(self, kind: type[QnnError], what: str, log: str, logcat: str) -> QnnError:
        cause = signatures.diagnose(f"{log}\n{logcat}")
        kind = DeviceError if cause else kind
        log = re.sub(rf"{_PID}[0-9]+\n", "", log)
        sections = {
            "diagnosis: ": cause and cause.meaning,
            "runner log tail:": nativelog.tail(log),
            "logcat tail:": nativelog.tail(logcat, 6),
        }
        details = "".join(f"\n{title}{text}" for title, text in sections.items() if text)
        return kind(f"on {self.serial}, {what}.{details}", log=f"{log}\n--- logcat ---\n{logcat}")


def _thermal(log: str) -> str:
    status = re.search(r"Thermal Status: ([0-6])", log)
    hottest = max(map(int, re.findall(r"NPU millidegrees: ([0-9]+)", log)), default=None)
    parts = [status and _THERMAL_STATES[int(status[1])], hottest and f"NPU {hottest / 1000:.0f} C"]
    return ", ".join(part for part in parts if part) or "unknown"
