"""Running a job on a device, sharing devices between processes, and carrying on when one drops."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import re
import shlex
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.errors import DeviceError, ExecutionError, QnnError
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.socs import find_soc
from pytest_qnn.targets.adb import Link, LinkLost, Server, adb_program
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.bundle import Bundle
from pytest_qnn.targets.executor_runner import DEBUG_BUFFER, ETDUMP, STUB_FAILED, Invocation, diagnose
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.compile_pool import CompilePool, Lowering
from pytest_qnn.toolchain.compile_worker import Request
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import QuantConfig, quantize
from pytest_qnn.toolchain.sdk import find_sdk
from pytest_qnn.util.locks import locked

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
# Not TMPDIR: jobs that share a device often have a temporary folder each.
_LOCKS = Path("/tmp")
_FAULTS_BEFORE_RETIRING = 3
_TIMEOUTS_TO_WAIT = 5
_SECONDS_TO_LOWER = 600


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


def _thermal(log: str) -> str:
    status = re.search(r"Thermal Status: ([0-6])", log)
    hottest = max(map(int, re.findall(r"NPU millidegrees: ([0-9]+)", log)), default=None)
    parts = [status and _THERMAL_STATES[int(status[1])], hottest and f"NPU {hottest / 1000:.0f} C"]
    return ", ".join(part for part in parts if part) or "unknown"


class Pool:
    """The devices of a run, which it shares with xdist's other workers and with other pytest processes."""

    def __init__(self, settings: Settings, socs: Mapping[str, str]) -> None:
        """`socs` gives each device's SoC by serial, as the preflight found it."""
        self.server = Server(settings)
        self._patience = _TIMEOUTS_TO_WAIT * max(settings.seconds_allowed, settings.adb_timeout)
        self._devices = [Device(Link(self.server, serial), find_soc(soc), settings) for serial, soc in socs.items()]
        self._lost: dict[str, str] = {}
        self._faults: Counter[str] = Counter()
        self._held: Device | None = None

    @property
    def exhausted(self) -> bool:
        return len(self._lost) == len(self._devices)

    def run(self, job: Job, settings: Settings) -> Execution:
        reconnected = set()
        while True:
            with self.hold(job.soc) as device:
                try:
                    execution = device._run(job, settings)
                except LinkLost as error:
                    if device.serial in reconnected or not device._reconnect():
                        self._lost[device.serial] = error.message
                    reconnected.add(device.serial)
                except DeviceError as error:
                    if error.unless_healthy and _runs(device, known_good(job.soc, not settings.no_speedups), settings):
                        self._faults[device.serial] = 0
                        raise _on_a_healthy_device(error, device, job, settings) from None
                    self._faults[device.serial] += 1
                    if self._faults[device.serial] >= _FAULTS_BEFORE_RETIRING:
                        self._lost[device.serial] = f"it failed again and again: {error.message.splitlines()[0]}"
                    raise
                else:
                    self._faults[device.serial] = 0
                    return execution

    @contextlib.contextmanager
    def hold(self, soc: Soc) -> Iterator[Device]:
        """Lock whichever device with this SoC is free first. Within a hold, every run uses the device held."""
        fitting = [self._held] if self._held else [device for device in self._devices if device.soc == soc]
        usable = [device for device in fitting if device.serial not in self._lost]
        if not usable:
            reasons = "".join(f"\n  {device.serial}: {self._lost[device.serial]}" for device in fitting)
            raise DeviceError(f"no {soc} device is left:{reasons}\nCheck the cable and `{adb_program()} devices`.")
        if self._held:
            yield self._held
            return
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            for device in usable:
                with locked(self._lock_of(device), wait=False) as held:
                    if held:
                        self._held = device
                        try:
                            yield device
                        finally:
                            self._held = None
                        return
            time.sleep(0.02)
        raise DeviceError(
            f"another process held every {soc} device for {self._patience:.0f} s. Let it finish, or end it."
        )

    def _lock_of(self, device: Device) -> Path:
        # A folder, since any user may open another's folder to lock it.
        name = hashlib.sha256(f"{self.server.address} {device.serial}".encode()).hexdigest()[:16]
        path = _LOCKS / f"pytest-qnn-{name}.lock"
        path.mkdir(exist_ok=True)
        return path


def _runs(device: Device, job: Job, settings: Settings) -> bool:
    try:
        device._run(job, dataclasses.replace(settings, shared_buffer=job.method.shared_buffer))
    except QnnError:
        return False
    return True


def _on_a_healthy_device(error: DeviceError, device: Device, job: Job, settings: Settings) -> QnnError:
    healthy = "The device then ran a known-good program"
    if error.unless_healthy is DeviceError:
        return DeviceError(f"{error.message}\n{healthy}, so it stays in use.", log=error.log)
    if _runs(device, job, settings):
        return DeviceError(f"{error.message}\n{healthy}, and this one too. Run the test again.", log=error.log)
    return ExecutionError(
        f"{error.message}\n{healthy} and failed on this one again, so the program is at fault.",
        log=error.log,
        timed_out=error.timed_out,
    )


@functools.cache
@mkldnn_off_on_amd()
def known_good(soc: Soc, speed_up: bool) -> Job:
    """Make a job that every healthy device runs. It tells a fault of the device from a fault of a test's program."""
    load_toolchain(speed_up)
    captured = Captured.unrun(torch.sigmoid, Signature(torch.linspace(-4, 4, 64)))
    precision = PRECISIONS["8a8w"]
    source = LoweringInput(quantize(captured, QuantConfig(soc, precision, speed_up=speed_up)).graph, captured.calls[0])
    pool = CompilePool(speed_up=speed_up, several_socs=False)
    lowering = Lowering(pool, source, Request(CompilerConfig(soc, precision)), None, _SECONDS_TO_LOWER)
    pool.submit(lowering)
    pte = lowering.result().pte
    return Job(pte, read_method(pte, "forward"), captured.calls, soc)
