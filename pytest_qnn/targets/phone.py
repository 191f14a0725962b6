"""Running a job over adb, with ExecuTorch's runner."""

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
from pytest_qnn.targets.adb import AdbLink
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.bundle import Bundle
from pytest_qnn.targets.device import READ_THERMAL, Device, thermal_state
from pytest_qnn.targets.executor_runner import DEBUG_BUFFER, ETDUMP, STUB_FAILED, Invocation, diagnose
from pytest_qnn.targets.link import LinkLost
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.sdk import find_sdk

_KILLED = (124, 137)
_CRASHED = (132, 135, 136, 139)  # not SIGABRT, with which the runner also gives up on its files
# A byte each second tells a slow command from a frozen device. Android's shell would put off a milder signal than
# KILL until the sleep is over.
_HEARTBEAT = """while sleep 1 >/dev/null 2>&1; do printf '\\001'; done & trap "kill -9 $!" EXIT"""
_PID = "pytest-qnn: the runner's pid is "
_WARNINGS_TOO = "--log_level=2"
# A smaller program is packed with its inputs, which is quicker than asking whether the device has it.
_KEPT_FROM_BYTES = 256 << 10


class Phone(Device):
    """A device that adb reaches."""

    _link: AdbLink

    def __init__(self, link: AdbLink, soc: Soc, settings: Settings) -> None:
        super().__init__(link, soc, settings)
        self._bundle = Bundle(settings, find_sdk(), soc.htp)
        self._installed = False
        self._leftovers: list[str] = []

    def shell(self, command: str) -> tuple[int, str]:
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
        kept = None
        if len(job.pte) >= _KEPT_FROM_BYTES:
            kept = self._link.keep_program(job.pte, settings.adb_dir, ".pte")
        outputs = DiskBackedCalls()
        logs = ""
        for invocation in invocations:
            invocation.program_path = kept
            try:
                archive, log = self._invoke(invocation, settings, thermal=bool(job.profile_level))
            except DeviceError as error:
                if diagnose(error.log) is not STUB_FAILED:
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
        return Execution(outputs, logs, "device", etdump, files.get(DEBUG_BUFFER), self.serial, thermal_state(logs))

    def _invoke(self, invocation: Invocation, settings: Settings, *flags: str, thermal: bool) -> tuple[bytes, str]:
        folder = f"{settings.adb_dir}/qnn-run/{os.urandom(8).hex()}"
        seconds = math.ceil(settings.seconds_allowed)
        command = shlex.join([self._bundle.runner, *invocation.arguments(settings), *flags])
        started = shlex.quote(f'echo "{_PID}$$"; exec env {self._bundle.environment} {command}')
        script = [
            f"cd {shlex.quote(folder)} || exit 125",
            "tar -xof in.tar && rm in.tar && mkdir -p out || exit 125",
            f"timeout -s KILL {seconds} sh -c {started} 2>&1 || exit",
            *([READ_THERMAL] if thermal else []),
            "tar -cf out.tar out || exit 125",
        ]
        reachable = True
        try:
            with tempfile.TemporaryDirectory() as here:
                archive = Path(here, "in.tar")
                invocation.write_archive(archive)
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
        """Make the error for a runner that has failed.

        Only a failure in the middle of an inference, with no sign of a device fault, is the program's.
        """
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
            cause = diagnose(both)
            failure.unless_healthy = ExecutionError if cause is None or cause.can_be_the_programs else DeviceError
        return failure

    def _logcat(self, log: str) -> str:
        """The runner's own lines. Those of other apps are none of a test's business, and may be private."""
        if not (pid := re.search(rf"{_PID}([0-9]+)", log)):
            return ""
        status, lines = self._link.shell(f"logcat -d --pid={pid[1]} 2>/dev/null | tail -n 200", "reading logcat")
        return lines if status == 0 else ""

    def _failure(self, kind: type[QnnError], what: str, log: str, logcat: str) -> QnnError:
        cause = diagnose(f"{log}\n{logcat}")
        kind = DeviceError if cause else kind
        log = re.sub(rf"{_PID}[0-9]+\n", "", log)
        sections = {
            "diagnosis: ": cause and cause.meaning,
            "runner log tail:": nativelog.tail(log),
            "logcat tail:": nativelog.tail(logcat, 6),
        }
        details = "".join(f"\n{title}{text}" for title, text in sections.items() if text)
        return kind(f"on {self.serial}, {what}.{details}", log=f"{log}\n--- logcat ---\n{logcat}")
