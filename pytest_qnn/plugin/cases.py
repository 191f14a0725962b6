"""How a collected test relates to a SoC and a precision."""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

import pytest

from pytest_qnn.plugin.state import STATE
from pytest_qnn.settings import FIELDS, flag_of
from pytest_qnn.socs import SOCS, Soc, find_soc

_NAMES = "|".join(SOCS)


def parameter(item: pytest.Item, name: str) -> Any:
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def soc_of(item: pytest.Item) -> Soc | None:
    """None for a test that uses none of the plugin's fixtures."""
    name = parameter(item, "qnn_soc")
    return None if name is None else find_soc(name)


def without_soc(nodeid: str) -> str:
    """The id that a case has on every SoC. It keys seeds, goldens and baselines."""
    bare = re.sub(r"(?<=\])@[^\]]*$", "", nodeid)  # xdist's loadgroup suffix
    return re.sub(rf"\[(?:{_NAMES})\]$|-(?:{_NAMES})(?=\]$)", "", bare)


def rerun_command(item: pytest.Item, *extra: str) -> str:
    """The command that runs this test again, from where pytest was started."""
    state = item.config.stash[STATE]
    settings = state.settings
    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", f"--qnn-soc={soc_of(item)}"]
    precision = parameter(item, "qnn_precision")
    if precision and settings.precision != FIELDS["precision"].default:
        words.append(f"--qnn-precision={precision}")
    words += [f"--qnn-device={serial}" for serial, soc in state.devices.items() if soc == soc_of(item)]
    of_the_run = ("soc", "precision", "device", "report", "save_baseline", "profile_json", "update_golden")
    for name in FIELDS:
        typed = item.config.getoption(f"qnn_{name}")
        if typed is not None and name not in of_the_run:
            words.append(flag_of(name) if typed is True else f"{flag_of(name)}={typed}")
    return shlex.join([*words, *extra])
