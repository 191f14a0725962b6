"""The plugin's settings as flags of a subcommand, with or without `qnn-`."""

from __future__ import annotations

import argparse
from typing import Any

from pytest_qnn.settings import FIELDS, argparse_keywords, flag_of

TARGET_SETTINGS = (
    "soc",
    "device",
    "remote_python",
    "build_dir",
    "device_soc",
    "device_target",
    "device_dir",
    "adb_server",
    "adb_timeout",
    "shared_buffer",
    "performance_mode",
    "timeout",
)


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(flag_of(name).replace("qnn-", ""), flag_of(name), dest=name, **argparse_keywords(name))


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in FIELDS and value is not None}
