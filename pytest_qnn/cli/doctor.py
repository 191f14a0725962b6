"""Check the host, the toolchain and the devices, and run one op on each."""

from __future__ import annotations

import argparse
import contextlib
import platform
import sys
from collections.abc import Callable
from typing import Any

from pytest_qnn.cli.flags import TARGET_SETTINGS, add_settings, given_settings
from pytest_qnn.compat.digests import describe_speedups
from pytest_qnn.errors import QnnError, SetupError
from pytest_qnn.settings import resolve_arguments
from pytest_qnn.socs import DEFAULT_SOC
from pytest_qnn.targets.target import Target, choose_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, *TARGET_SETTINGS)


def main(options: argparse.Namespace) -> int:
    given = given_settings(options)
    settings = resolve_arguments(given)
    given.pop("soc", None)
    if not (_step("host", _host) and _step("toolchain", _toolchain, not settings.no_speedups)):
        return 1
    on_emulator = given | {"device": (), "shared_buffer": False}
    socs = settings.soc or (DEFAULT_SOC,)
    passed = [_step(f"emulator, {soc}", _one_op, soc, on_emulator) for soc in socs]
    target = choose_target(settings)
    if not target.is_device:
        print("skip  devices: none was asked for; pass --device all, a serial, or ssh:HOST")
        return 0 if all(passed) else 1

    passed.append(_step("ssh" if settings.over_ssh else "devices", _preflight, target))
    for warning in target.warnings():
        print(f"warn  {warning}")
    for serial, own_soc in target.devices.items():
        name = f"device {serial}" if own_soc else f"emulator of {serial}"
        for soc in [own_soc] if own_soc else socs:
            passed.append(_step(f"{name}, {soc}", _one_op, soc, given | {"device": serial}))
    return 0 if all(passed) else 1


def _step(name: str, check: Callable[..., str], *arguments: Any) -> bool:
    try:
        print(f"ok    {name}: {check(*arguments)}", flush=True)
    except QnnError as error:
        print(f"FAIL  {name}: {error}".replace("\n", "\n      "), flush=True)
        return False
    return True


def _host() -> str:
    from pytest_qnn.toolchain.sdk import unsupported_host

    if reason := unsupported_host():
        raise SetupError(reason)
    return f"Linux {platform.machine()}, {' '.join(platform.libc_ver())}, Python {sys.version.split()[0]}"


def _toolchain(speed_up: bool) -> str:
    from pytest_qnn.toolchain import loading, sdk

    loading.refuse_a_shadow([".", *sys.path])  # pytest often puts the project's root first
    source = sdk.find_sdk().root or "the onnxruntime-qnn wheel"
    loading.load_toolchain(speed_up)
    return "; ".join(
        [
            sdk.describe_versions(sdk.versions()),
            f"QNN from {source}",
            *sdk.toolchain_remarks(),
            describe_speedups(speed_up),
        ]
    )


def _preflight(target: Target) -> str:
    if passed_over := target.preflight():
        raise SetupError("\n".join(passed_over))
    return ", ".join(target.devices)


def _one_op(soc: str, settings: dict[str, Any]) -> str:
    import torch

    from pytest_qnn.api import Pipeline

    with contextlib.closing(Pipeline(soc, **settings)) as pipeline:
        result = pipeline.export_and_verify(torch.sigmoid, (torch.linspace(-4, 4, 64),), no_cache=True)
    if not result.accuracy:
        return "compiled only"
    return "; ".join([f"sigmoid at 8a8w is right ({result.accuracy.sqnr_db:.0f} dB)", *result.notes])
