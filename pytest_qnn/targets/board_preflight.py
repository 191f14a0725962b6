"""Checking the boards before the first test, and reporting all that is wrong at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from shlex import quote

from pytest_qnn.compat import package_version
from pytest_qnn.errors import DeviceError
from pytest_qnn.settings import Settings
from pytest_qnn.targets.link import LinkLost
from pytest_qnn.targets.preflight import choose_soc, refuse
from pytest_qnn.targets.ssh import SshLink
from pytest_qnn.toolchain.sdk import find_sdk, versions
from pytest_qnn.util.tables import printable

_BOARD = "Linux on aarch64"
_EMULATOR = "Linux on x86_64"


def check_boards(settings: Settings) -> tuple[dict[str, str], list[str]]:
    """Return each machine's SoC by name, which is empty for an emulator, and warnings. Raise if anything is wrong."""
    found: dict[str, str] = {}
    problems = []
    warnings = []
    for serial in settings.device:
        with contextlib.closing(SshLink(serial, settings)) as link:
            try:
                found[serial], own = _check(link, settings)
            except DeviceError as error:
                needs_advice = isinstance(error, LinkLost) and "--qnn-remote-python" not in error.message
                own = [f"{error.message} {link.advice}" if needs_advice else error.message]
            problems += [f"{serial}: {problem}" for problem in own]
            if not own and link.facts["qnn"] != versions()["qnn"]:
                warnings.append(f"{serial} has QNN {link.facts['qnn']}, and the compiler is {versions()['qnn']}.")
    if not problems and any(found.values()):
        if emulators := [serial for serial, soc in found.items() if not soc]:
            problems.append(f"{emulators[0]} is an emulator, so it cannot stand in for a board. Give it its own run.")
        elif unserved := [soc for soc in settings.soc if soc not in found.values()]:
            problems.append(f"no board is {' or '.join(unserved)}. Add one, or leave that SoC out.")
    refuse("over ssh", problems)
    return found, warnings


def _check(link: SshLink, settings: Settings) -> tuple[str, list[str]]:
    """Return one machine's SoC, and what is wrong with it."""
    facts = link.facts
    if facts["platform"] not in (_BOARD, _EMULATOR):
        return "", [f"it is {printable(facts['platform'])}, and QNN needs {_BOARD}, or {_EMULATOR} for its emulator."]
    problems = list(_runtime_problems(link, settings))
    folder = quote(f"{link.folder}/qnn-programs")
    if link.shell(f"mkdir -p {folder} && [ -w {folder} ]", "making its folder")[0]:
        problems.append(f"{link.folder} is not writable on it. Set --qnn-device-dir.")
    if facts["platform"] == _EMULATOR:
        return "", problems
    if not facts["fastrpc"]:
        problems.append(
            "it cannot load libcdsprpc.so, its link to the DSP. Install its FastRPC package, and that package's "
            "development files if there is only a libcdsprpc.so.1."
        )
    soc, problem = choose_soc(list(filter(None, facts["socs"])), settings)
    if problem:
        problems.append(problem)
    if soc and "libraries" in facts and f"libQnnHtpV{soc.htp}Skel.so" not in facts["libraries"]:
        problems.append(f"its onnxruntime-qnn has no library for HTP v{soc.htp}. {_how_to_install(settings)}")
    return soc.name if soc else "", problems


def _runtime_problems(link: SshLink, settings: Settings) -> Iterator[str]:
    facts = link.facts
    if "import_error" in facts:
        yield (
            f"its Python {facts['python']} cannot load onnxruntime-qnn ({printable(facts['import_error'])}). "
            f"{_how_to_install(settings)} To use another Python, pass --qnn-remote-python."
        )
        return
    compiler = versions()["qnn"]
    theirs, ours = (
        [int(part) for part in text.split(".")[:2] if part.isdecimal()] for text in (facts["qnn"], compiler)
    )
    if theirs < ours or theirs[:1] != ours[:1]:
        fix = _how_to_install(settings)
        yield f"it has QNN {facts['qnn']}, which cannot load the programs of QNN {compiler}. {fix}"


def _how_to_install(settings: Settings) -> str:
    if find_sdk().root:
        return (
            f"Install an onnxruntime-qnn there that has QNN {versions()['qnn']} or later, or unset QNN_SDK_ROOT here."
        )
    return (
        f"Run there: `{settings.remote_python} -m pip install onnxruntime-qnn=={package_version('onnxruntime-qnn')}`."
    )
