"""Sharing devices between workers and between pytest processes, and carrying on when one drops."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_qnn.errors import DeviceError, ExecutionError, QnnError
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.socs import find_soc
from pytest_qnn.targets.adb import Link, LinkLost, Server, adb_program
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.canary import known_good
from pytest_qnn.targets.device import Device
from pytest_qnn.util.locks import locked

# Not TMPDIR: jobs that share a device often have a temporary folder each.
_LOCKS = Path("/tmp")
_FAULTS_BEFORE_RETIRING = 3
_TIMEOUTS_TO_WAIT = 5


class Pool:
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
        """Whichever device with this SoC is free first. Within a hold, every run uses the device held."""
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
