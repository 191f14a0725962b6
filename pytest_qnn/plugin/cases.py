"""How a collected test relates to a SoC and a precision."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Any

import pytest

from pytest_qnn.plugin.state import STATE
from pytest_qnn.records import Soc
from pytest_qnn.settings import FIELDS, flag_of, from_environment
from pytest_qnn.socs import SOCS, find_soc
from pytest_qnn.util.files import INSTALLED_SUITE

_NAMES = "|".join(SOCS)


def parameter(item: pytest.Item, name: str) -> Any:
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def soc_of(item: pytest.Item) -> Soc | None:
    """Return the test's SoC.

    None for a test that uses none of the plugin's fixtures. A unittest method has no parameters.
    """
    if (name := parameter(item, "qnn_soc")) is not None:
        return find_soc(name)
    return item.config.stash[STATE].socs[0] if "qnn_soc" in getattr(item, "fixturenames", ()) else None


def case_of(item: pytest.Item) -> str:
    """The test's id without its SoC and without pytest-repeat's count. It keys goldens, baselines and results."""
    case = without_soc(item.nodeid)
    step = parameter(item, "__pytest_repeat_step_number")
    return case if step is None else re.sub(rf"\[{step + 1}-[0-9]+\]$|-{step + 1}-[0-9]+(?=\]$)", "", case)


def without_soc(nodeid: str) -> str:
    """The id that a case has on every SoC."""
    bare = re.sub(r"(?<=\])@[^\]]*$", "", nodeid)  # xdist's loadgroup suffix
    return re.sub(rf"\[(?:{_NAMES})\]$|-(?:{_NAMES})(?=\]$)", "", bare)


def rerun_command(item: pytest.Item, *extra: str, from_the_root: bool = False) -> str:
    """The command that runs this test again: from where pytest was started, or else from the project's root."""
    state = item.config.stash[STATE]
    settings = state.settings
    start = item.config.rootpath if from_the_root else item.config.invocation_params.dir
    path = os.path.relpath(item.path, start)
    words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", f"--qnn-soc={soc_of(item)}"]
    if item.config.rootpath == INSTALLED_SUITE:
        words[:2] = ["pytest-qnn", "suite", item.nodeid]
    precision = parameter(item, "qnn_precision")
    if precision and settings.precision != FIELDS["precision"].default:
        words.append(f"--qnn-precision={precision}")
    words += [f"--qnn-device={serial}" for serial, soc in state.devices.items() if soc in ("", soc_of(item))]
    of_the_run = (
        "soc",
        "precision",
        "device",
        "report",
        "save_baseline",
        "save_programs",
        "profile_json",
        "update_golden",
        *([] if settings.baseline else ["max_slowdown"]),  # only a run that saves a baseline may have it alone
    )
    from_the_environment = from_environment()
    for name in FIELDS:
        given = item.config.getoption(f"qnn_{name}")
        value = getattr(settings, name)
        # The next shell may lack this one's variables, and another seed would be another test.
        if given is None and (name in from_the_environment or (name == "seed" and value)):
            given = ",".join(value) if isinstance(value, tuple) else value
        if given is not None and isinstance(value, Path) and not os.path.isabs(given):
            given = os.path.relpath(value, start)
        if given is not None and given is not False and name not in of_the_run:
            words.append(flag_of(name) if given is True else f"{flag_of(name)}={given}")
    if (seed := item.config.getoption("randomly_seed", None)) is not None:
        words.append(f"--randomly-seed={seed}")
    if parameter(item, "__pytest_repeat_step_number") is not None and not item.get_closest_marker("repeat"):
        words.append(f"--count={item.config.getoption('count')}")
    return shlex.join([*words, *extra])
