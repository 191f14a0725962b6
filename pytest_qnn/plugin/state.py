"""What one pytest process knows about its QNN run. Under xdist, the controller decides and the workers are told."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_qnn.errors import InputError, QnnError
from pytest_qnn.plugin.options import read_settings
from pytest_qnn.profiling.baseline import baseline_for
from pytest_qnn.records import Soc
from pytest_qnn.settings import check_threshold, resolve
from pytest_qnn.socs import DEFAULT_SOC, parse_socs
from pytest_qnn.util.files import refuse_foreign

if TYPE_CHECKING:
    from pytest_qnn.execution.session import Session
    from pytest_qnn.targets.target import Target

STATE = pytest.StashKey["PluginState"]()
_RUN_NOTHING = (
    "help",
    "collectonly",
    "markers",
    "showfixtures",
    "show_fixtures_per_test",
    "setuponly",
    "setupplan",
    "cacheshow",
)


class Clock:
    """Stops pytest-timeout's clock while the toolchain is loaded. That is no test's time, and must not be cut short."""

    def __init__(self) -> None:
        self._running: tuple[pytest.Item, Any, float] | None = None

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> Generator[None, Any, Any]:
        self._running = item, settings, time.monotonic()
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, Any]:
        self._running = None
        return (yield)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        if self._running is None:
            yield
            return
        item, settings, since = self._running
        left = max(round(settings.timeout - (time.monotonic() - since), 2), 0.01)
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings._replace(timeout=left))


class PluginState:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.clock = Clock()
        told = getattr(config, "workerinput", {}).get("qnn")
        self.is_worker = told is not None
        self.runs_tests = not any(config.getoption(name, None) for name in _RUN_NOTHING)
        self.devices: dict[str, str] = {}  # SoCs by serial; a remote emulator's is empty
        self.passed_over: list[str] = []
        self.baseline: dict[str, Any] = {}
        self.sources: dict[str, str] = {}  # where each setting was given; only the controller knows
        try:
            if told:
                self.baseline = told["baseline"]
                self.settings = resolve((told["settings"], config.rootpath))
                self.devices = told["devices"]
                self.settings = self.target.settings
                self.configured = True
            else:
                self.settings, self.sources = read_settings(config)
                self.configured = bool(self.sources)
                self._check_threshold()
                self._check_setup()
                self.baseline = baseline_for(self.settings, self.socs)
                if self.settings.profile_json:
                    refuse_foreign(self.settings.profile_json, "pytest-qnn profiles")
        except QnnError as error:
            raise pytest.UsageError(str(error)) from None
        self.terminal = os.dup(2)  # capturing is suspended while plugins are configured

    @property
    def socs(self) -> tuple[Soc, ...]:
        return self.settings.soc or parse_socs(filter(None, self.devices.values())) or (DEFAULT_SOC,)

    @functools.cached_property
    def target(self) -> Target:
        """The target, to be asked about. Jobs go to the session's, which only a process that runs QNN tests has."""
        from pytest_qnn.targets.target import choose_target

        return choose_target(self.settings, self.devices)

    @functools.cached_property
    def session(self) -> Session:
        from pytest_qnn.toolchain.loading import load_toolchain

        with self.clock.stopped():
            load_toolchain(not self.settings.no_speedups)  # before the next imports, which would bring in torch noisily
            importlib.import_module("pytest_qnn.api")
            from pytest_qnn.execution.session import Session
            from pytest_qnn.toolchain.compile_pool import share_the_cores

            if self.is_worker:
                share_the_cores()
            return Session(self.settings, self.devices, self.clock.stopped)

    def say(self, line: str) -> None:
        """Write to the terminal now, past pytest's capturing. A worker's stderr is the controller's."""
        end = "\n" if self.config.getoption("capture") == "no" else ""  # the test's own output may come next
        os.write(self.terminal, f"\n{line}{end}".encode(errors="replace"))

    def close(self) -> None:
        os.close(self.terminal)
        if "session" in vars(self):
            self.session.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Pause the garbage collector while test files import torch, which it would walk again and again."""
        pause = self.configured and not self.settings.no_speedups and gc.isenabled()
        if pause:
            gc.disable()
        try:
            return (yield)
        finally:
            if pause:
                gc.freeze()
                gc.enable()

    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if "session" in vars(self) and self.session.target.exhausted:
            item.session.shouldfail = f"no QNN {'device' if self.target.is_device else 'emulator'} is left"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["qnn"] = {
            "settings": self.settings.to_plain(self.config.rootpath),
            "devices": self.devices,
            "baseline": self.baseline,
        }

    def _check_threshold(self) -> None:
        if not (self.runs_tests and self.settings.max_slowdown):
            return
        check_threshold(self.settings, self.sources["max_slowdown"])
        if self.config.getoption("qnn_max_slowdown") and not self.settings.baseline:
            raise InputError(
                "--qnn-save-baseline only saves, so --qnn-max-slowdown would compare nothing. "
                "Add --qnn-baseline=FILE, or drop the threshold."
            )

    def _check_setup(self) -> None:
        """Refuse a SoC or a device where QNN cannot run, and run the preflight. Merely having QNN tests is no error."""
        if not self.configured:
            return
        asked = self.config.getoption("qnn_soc") or self.target.is_device
        remote = any(not spec.endswith("popen") for spec in self.config.getoption("tx", None) or ())
        if asked and not remote:
            from pytest_qnn.compat import refuse_an_old_executorch
            from pytest_qnn.toolchain.sdk import find_sdk

            find_sdk()
            refuse_an_old_executorch()
        only_listing = self.config.getoption("help") or (self.config.getoption("collectonly") and self.settings.soc)
        if not only_listing:
            self.passed_over = self.target.preflight()
            self.devices = self.target.devices
            self.settings = self.target.settings
