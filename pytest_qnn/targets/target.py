"""The targets: one class for each kind of place where programs run, and the choice between them.

The plugin asks a target about itself before any test runs, so torch, adbutils and execnet are imported late.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.socs import find_soc

if TYPE_CHECKING:
    from pytest_qnn.graph.tensors import Tensors
    from pytest_qnn.targets.base import Execution, Job
    from pytest_qnn.targets.device import Device, Pool
    from pytest_qnn.targets.emulator import Emulator


def choose_target(settings: Settings, devices: Mapping[str, str] | None = None) -> Target:
    """Return the target that the settings ask for. There is no falling back from one to another."""
    if settings.over_ssh:
        return SshTarget(settings, devices)
    if settings.device:
        return AdbTarget(settings, devices)
    return EmulatorTarget(settings)


def open_target(settings: Settings, devices: Mapping[str, str] | None = None) -> Target:
    """Choose the target and make it ready to run: its preflight is run, unless `devices` is the answer of one."""
    target = choose_target(settings, devices)
    if not devices:
        target.preflight()
    return target


class Target(ABC):
    """Runs jobs, and answers whatever depends on where they run. Making one starts nothing."""

    # Whether it is real hardware: only there does a latency budget apply, and `qnn_requires(device=True)` hold.
    is_device: bool
    warmup: int  # the default counts of a timed run
    iterations: int
    cooling_seconds: float = 0  # before a slow measurement is repeated

    def __init__(self, settings: Settings, devices: Mapping[str, str] | None = None) -> None:
        """`devices` gives each device's SoC by serial, if another process has run the preflight already."""
        self.settings = settings  # with what the preflight has found
        self.devices = dict(devices or {})

    @abstractmethod
    def describe(self) -> str:
        """Say where the tests run, for pytest's header."""

    @abstractmethod
    def run(self, job: Job, settings: Settings) -> Execution:
        """Run the job with one test's settings."""

    @contextlib.contextmanager
    def stepping(self, job: Job, settings: Settings) -> Iterator[Callable[[Tensors], Execution]]:
        """Yield a function that makes the job's next call, whose outputs are the last of those that it returns.

        A device's runner cannot wait for an input, so by default each step is a run, which repeats those with state.
        """
        calls: list[Tensors] = []

        def step(call: Tensors) -> Execution:
            calls[:] = [*calls, call] if job.has_state else [call]
            return self.run(dataclasses.replace(job, calls=list(calls)), settings)

        yield step

    def warnings(self) -> list[str]:
        """List what may be wrong with the set-up, but does not stop a run."""
        return []

    def preflight(self) -> list[str]:
        """Check the set-up and fill in `devices`, or raise a SetupError. Return why any device was passed over."""
        return []

    def hold(self, soc: Soc) -> contextlib.AbstractContextManager[Device | None]:
        """Keep a device with this SoC for one test, if the target has devices."""
        return contextlib.nullcontext()

    @property
    def exhausted(self) -> bool:
        """Whether all its devices are lost, so that no further test can run."""
        return False

    def close(self) -> None:  # noqa: B027
        """End whatever stays open between runs."""


class EmulatorTarget(Target):
    """Qualcomm's HTP emulator, on this host."""

    is_device = False
    warmup = 5
    iterations = 10

    @functools.cached_property
    def _emulator(self) -> Emulator:
        from pytest_qnn.targets.emulator import Emulator

        return Emulator()

    def describe(self) -> str:
        return "on the HTP emulator"

    def run(self, job: Job, settings: Settings) -> Execution:
        return self._emulator.run(job, settings)

    def stepping(self, job: Job, settings: Settings) -> Any:
        return self._emulator.stepping(job, settings)

    def close(self) -> None:
        self._emulator.close()


class PoolTarget(Target):
    """Machines that take one job at a time, and can be lost."""

    is_device = True
    warmup = 10
    iterations = 100
    cooling_seconds = 2.0

    @abstractmethod
    def _make_devices(self) -> list[Device]: ...

    @functools.cached_property
    def pool(self) -> Pool:
        from pytest_qnn.targets.device import Pool

        return Pool(self._make_devices(), self.settings)

    def describe(self) -> str:
        return "on " + ", ".join(f"device {serial}" for serial in self.devices or self.settings.device)

    def run(self, job: Job, settings: Settings) -> Execution:
        return self.pool.run(job, settings)

    def hold(self, soc: Soc) -> contextlib.AbstractContextManager[Device]:
        return self.pool.hold(soc)

    @property
    def exhausted(self) -> bool:
        return self.pool.exhausted


class AdbTarget(PoolTarget):
    """Phones and boards that are reached through adb."""

    def _make_devices(self) -> list[Device]:
        from pytest_qnn.targets.adb import AdbLink, Server
        from pytest_qnn.targets.phone import Phone

        server = Server(self.settings)
        return [Phone(AdbLink(server, serial), find_soc(soc), self.settings) for serial, soc in self.devices.items()]

    def warnings(self) -> list[str]:
        from pytest_qnn.targets.bundle import Bundle
        from pytest_qnn.toolchain.sdk import find_sdk

        return [*self.settings.warnings, *Bundle(self.settings, find_sdk(), None).warnings()]

    def preflight(self) -> list[str]:
        from pytest_qnn.targets.preflight import check_devices

        self.devices, passed_over = check_devices(self.settings)
        return passed_over


class SshTarget(PoolTarget):
    """Linux boards that are reached through ssh, or else x86-64 machines, which are emulators and have no SoC."""

    def __init__(self, settings: Settings, devices: Mapping[str, str] | None = None) -> None:
        super().__init__(settings, devices)
        self._warnings: list[str] = []
        self._links = contextlib.ExitStack()
        self._settle_the_kind()

    def _settle_the_kind(self) -> None:
        if self.devices and not any(self.devices.values()):
            self.settings = dataclasses.replace(self.settings, remote_emulator=True)
            self.is_device = False
            self.warmup = EmulatorTarget.warmup
            self.iterations = EmulatorTarget.iterations
            self.cooling_seconds = EmulatorTarget.cooling_seconds

    def _make_devices(self) -> list[Device]:
        from pytest_qnn.targets.board import Board
        from pytest_qnn.targets.ssh import SshLink

        boards: list[Device] = []
        for serial, soc in self.devices.items():
            link = SshLink(serial, self.settings)
            self._links.callback(link.close)
            boards.append(Board(link, find_soc(soc) if soc else None, self.settings))
        return boards

    def describe(self) -> str:
        names = ", ".join(self.settings.device)
        if not self.devices:
            return f"on {names}"
        where = super().describe() if self.is_device else f"on the HTP emulator of {names}"
        return f"{where}, through ONNX Runtime and not ExecuTorch's runtime"

    def warnings(self) -> list[str]:
        return self._warnings

    def preflight(self) -> list[str]:
        from pytest_qnn.targets.board_preflight import check_boards

        self.devices, self._warnings = check_boards(self.settings)
        self._settle_the_kind()
        return []

    def close(self) -> None:
        self._links.close()
