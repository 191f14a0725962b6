"""Choosing the target that the settings ask for. There is no falling back from one to the other."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Target
from pytest_qnn.targets.emulator import Emulator


def open_target(settings: Settings, devices: Mapping[str, str] | None = None) -> Target:
    """`devices` is the preflight's answer, if it has been run already."""
    if not settings.device:
        return Emulator()
    from pytest_qnn.targets.pool import Pool
    from pytest_qnn.targets.preflight import check_devices

    return Pool(settings, devices or check_devices(settings)[0])
