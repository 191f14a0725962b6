"""What one pytest process knows about its QNN run. Under xdist, the controller decides and the workers are told."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import pytest

from pytest_qnn.errors import QnnError
from pytest_qnn.plugin.options import read_settings
from pytest_qnn.settings import resolve
from pytest_qnn.socs import DEFAULT_SOC, Soc

if TYPE_CHECKING:
    from pytest_qnn.session import Session

STATE = pytest.StashKey["State"]()


class State:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        told = getattr(config, "workerinput", {}).get("qnn")
        self.is_worker = told is not None
        try:
            if told:
                self.settings, self.configured = resolve((told["settings"], config.rootpath)), True
            else:
                self.settings, self.configured = read_settings(config)
                self._check_host()
        except QnnError as error:
            raise pytest.UsageError(str(error)) from None

    @property
    def socs(self) -> tuple[Soc, ...]:
        return self.settings.soc or (DEFAULT_SOC,)

    @functools.cached_property
    def session(self) -> Session:
        from pytest_qnn.toolchain.loading import load_toolchain

        load_toolchain(not self.settings.no_speedups)  # before the next import, which would bring in torch noisily
        from pytest_qnn.session import Session

        return Session(self.settings)

    def close(self) -> None:
        if "session" in vars(self):
            self.session.close()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["qnn"] = {"settings": self.settings.to_plain(self.config.rootpath)}

    def _check_host(self) -> None:
        """Asking for a SoC or a device where QNN cannot run is an error; merely having QNN tests is not."""
        asked = self.config.getoption("qnn_soc") or self.settings.device
        remote = any(not spec.endswith("popen") for spec in self.config.getoption("tx", None) or ())
        if asked and not remote:
            from pytest_qnn.toolchain.sdk import find_sdk

            find_sdk()
