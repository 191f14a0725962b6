"""What all devices have in common: sharing them between processes, and carrying on when one drops."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.errors import DeviceError, ExecutionError, QnnError
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.link import Link, LinkLost
from pytest_qnn.toolchain.compile_pool import CompilePool, Lowering
from pytest_qnn.toolchain.compile_worker import Request
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import QuantConfig, quantize
from pytest_qnn.util.locks import locked

_THERMAL_STATES = ("none", "light", "moderate", "severe", "critical", "emergency", "shutdown")
READ_THERMAL = (
    "dumpsys thermalservice 2>/dev/null | grep 'Thermal Status'; "
    "for zone in $(grep -l '^nsp' /sys/class/thermal/thermal_zone*/type 2>/dev/null); "
    'do echo "NPU millidegrees: $(cat "${zone%type}temp")"; done'
)
# Not TMPDIR: jobs that share a device often have a temporary folder each.
_LOCKS = Path("/tmp")
_FAULTS_BEFORE_RETIRING = 3
_TIMEOUTS_TO_WAIT = 5
_SECONDS_TO_LOWER = 600


class Device(ABC):
    """A phone or a board. `serial`, `soc` and `shell` are public, through the `qnn_device` fixture."""

    def __init__(self, link: Link, soc: Soc | None, settings: Settings) -> None:
        """Without a `soc`, it is an emulator on another machine, which runs any SoC's programs."""
        self.serial = link.serial
        self.soc = soc
        self._link = link
        self._timeout = settings.seconds_allowed

    def __repr__(self) -> str:
        return f"<Device {self.serial} ({self.soc})>"

    def shell(self, command: str) -> tuple[int, str]:
        """Run a shell command, and return its exit status and output."""
        return self._link.shell(command, "running a command", self._timeout)

    def _reconnect(self) -> bool:
        return self._link.reconnect()

    @abstractmethod
    def _run(self, job: Job, settings: Settings) -> Execution:
        """Run the job. Raise LinkLost if the device stops answering, and DeviceError for its other faults."""


def thermal_state(log: str) -> str:
    """Word what READ_THERMAL has printed."""
    status = re.search(r"Thermal Status: ([0-6])", log)
    hottest = max(map(int, re.findall(r"NPU millidegrees: ([0-9]+)", log)), default=None)
    parts = [status and _THERMAL_STATES[int(status[1])], hottest and f"NPU {hottest / 1000:.0f} C"]
    return ", ".join(part for part in parts if part) or "unknown"


class Pool:
    """The devices of a run, which it shares with xdist's other workers and with other pytest processes."""

    def __init__(self, devices: Sequence[Device], settings: Settings) -> None:
        self._patience = _TIMEOUTS_TO_WAIT * max(settings.seconds_allowed, settings.adb_timeout)
        self._devices = devices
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
        fitting = [self._held] if self._held else [device for device in self._devices if device.soc in (soc, None)]
        usable = [device for device in fitting if device.serial not in self._lost]
        kind = f"{soc} device" if all(device.soc for device in fitting) else "remote emulator"
        if not usable:
            reasons = "".join(f"\n  {device.serial}: {self._lost[device.serial]}" for device in fitting)
            advice = dict.fromkeys(device._link.advice for device in fitting)
            raise DeviceError("\n".join([f"no {kind} is left:{reasons}", *advice]))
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
        raise DeviceError(f"another process held every {kind} for {self._patience:.0f} s. Let it finish, or end it.")

    def _lock_of(self, device: Device) -> Path:
        # A folder, since any user may open another's folder to lock it.
        name = hashlib.sha256(device._link.address.encode()).hexdigest()[:16]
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
    healthy = f"The {'device' if device.soc else 'remote emulator'} then ran a known-good program"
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
