"""Checking the devices and the files they need before the first test, and reporting all that is wrong at once."""

from __future__ import annotations

import re
from shlex import quote

from pytest_qnn.errors import DeviceError, SetupError
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.socs import OTHER_NAMES, SOCS
from pytest_qnn.targets.adb import AdbLink, Server, adb_program
from pytest_qnn.targets.bundle import Bundle
from pytest_qnn.toolchain.sdk import find_sdk
from pytest_qnn.util.names import plural
from pytest_qnn.util.tables import printable

# /sys/devices/soc0/soc_id, for boards and for phones before Android 12. These are the kernel's numbers, not QNN's.
_SOC_IDS = {
    **dict.fromkeys(("457", "482", "552"), "SM8450"),
    **dict.fromkeys(("530", "531", "540"), "SM8475"),
    **dict.fromkeys(("497", "498"), "QCM6490"),
    **dict.fromkeys(("557", "696"), "SM8650"),
    **dict.fromkeys(("618", "639", "705"), "SM8750"),
    **dict.fromkeys(("519", "603"), "SM8550"),
    **dict.fromkeys(("667", "676"), "QCS9100"),
    "415": "SM8350",
    "614": "SM8635",
    "643": "SM7675",
    "685": "SM8845",
    "660": "SM8850",
    "555": "X1E80100",
    "674": "QCS8300",
    "675": "QCS8275",
}
_STATES = {
    "offline": "it is offline. Plug it in again, or run `{adb} reconnect offline`.",
    "unauthorized": "it is unauthorized. Accept the USB debugging prompt on its screen.",
    "no": "this user may not open it. Add a udev rule for it.",  # adb says "no permissions"
    **dict.fromkeys(("authorizing", "connecting"), "it is still {state}. Try again in a moment."),
    **dict.fromkeys(("bootloader", "recovery", "rescue", "sideload"), "it is in {state} mode. Boot it normally."),
}
_UNKNOWN_STATE = "adb gives its state as {state!r}. See `{adb} devices -l`."
_AUTO_BLOCKER = "On a Samsung phone, turn off Auto Blocker, which blocks USB commands."
_LIBRARY_DAYS = 30


def check_devices(settings: Settings) -> tuple[dict[str, str], list[str]]:
    """Each usable device's SoC by serial, and why `all` passed over the others. Raises if anything is wrong."""
    problems: list[str] = []
    passed_over: list[str] = []
    found: dict[str, Soc] = {}
    server = Server(settings)
    try:
        states = server.states()
    except DeviceError as error:
        states = None
        problems.append(f"the adb server at {server.address} does not answer: {error}. Start it, or fix its address.")
    asked = [serial for each in settings.device for serial in ([each] if each in (states or ()) else each.split())]
    named = [serial for serial in asked if serial != "all"]
    for serial in dict.fromkeys([*named, *(states or () if "all" in asked else ())]):
        try:
            if states is not None:
                found[serial] = _check_device(AdbLink(server, serial), states, settings)
        except DeviceError as error:
            (problems if serial in named else passed_over).append(f"{printable(serial)}: {error}")
    unserved = [soc for soc in settings.soc if soc not in found.values()]
    if not problems and (unserved or not found):
        lacking = f"no device is {' or '.join(unserved)}" if unserved else "no usable device is attached"
        problems += [f"{lacking}. Attach one, and check `{adb_program()} devices`. {_AUTO_BLOCKER}", *passed_over]
    sdk = find_sdk()
    versions: list[int | None] = [*sorted({soc.htp for soc in (*found.values(), *settings.soc)})]
    problems += dict.fromkeys(text for htp in versions or [None] for text in Bundle(settings, sdk, htp).problems())
    refuse("on a device", problems)
    return {serial: soc.name for serial, soc in found.items()}, passed_over


def refuse(where: str, problems: list[str]) -> None:
    """Raise a SetupError that lists the problems, if there are any."""
    if problems:
        listed = "".join("\n  - " + problem.replace("\n", "\n      ") for problem in problems)
        raise SetupError(f"cannot run {where}; {plural(len(problems), 'thing')} to fix:{listed}")


def choose_soc(reported: list[str], settings: Settings) -> tuple[Soc | None, str]:
    """Return the SoC of a device that reports these names, and why it will not do, if it will not."""
    soc = settings.device_soc[0] if settings.device_soc else next(filter(None, map(identify, reported)), None)
    if soc is None:
        said = f"reports {printable(reported[0])!r}, which the backend does not know" if reported else "names no SoC"
        return None, f"it {said}. If it is compatible with a known one, pass --qnn-device-soc."
    if settings.soc and soc not in settings.soc:
        asked = ", ".join(settings.soc)
        return soc, f"it is {soc}, not {asked}. Pass --soc {soc}, or override the device with --qnn-device-soc."
    return soc, ""


def identify(reported: str) -> Soc | None:
    """The SoC behind a name that a device reports. "SM8650P" and "SM8650-AB" are variants of SM8650."""
    name = _SOC_IDS.get(reported.strip(), reported.strip().upper())
    return (SOCS | OTHER_NAMES).get(name) or SOCS.get(re.sub(r"^(SM[0-9]{4})P?(-[A-Z0-9-]+)?$", r"\1", name))


def _check_device(link: AdbLink, states: dict[str, str], settings: Settings) -> Soc:
    state = states.get(link.serial)
    if state is None:
        attached = ", ".join(map(printable, states)) or "none"
        hint = f"Check the serial, or run `{adb_program()} connect` for it. {_AUTO_BLOCKER}"
        raise DeviceError(f"adb knows no such device (attached: {attached}). {hint}")
    if state != "device":
        raise DeviceError(_STATES.get(state.partition(" ")[0], _UNKNOWN_STATE).format(state=state, adb=adb_program()))
    runs = quote(f"{settings.adb_dir}/qnn-run")
    libraries = quote(f"{settings.adb_dir}/qnn-lib")
    script = [
        *(f'echo "soc=$(getprop {name} 2>/dev/null)"' for name in ("ro.soc.model", "ro.vendor.qti.soc_model")),
        *(f'echo "soc=$(cat /sys/devices/soc0/{name} 2>/dev/null)"' for name in ("soc_id", "machine")),
        "for tool in tar timeout env wc; do command -v $tool >/dev/null || echo lacks=$tool; done",
        f"mkdir -p {runs} 2>/dev/null && [ -w {runs} ] || echo unwritable=1",
        # What a killed run left behind. A day's grace protects runs from other hosts.
        f"find {runs} -mindepth 1 -maxdepth 1 -mtime +0 -exec rm -rf {{}} + 2>/dev/null",
        f"find {libraries} -name '*.partial' -mtime +0 -exec rm -f {{}} + 2>/dev/null",
        f"find {libraries} -mindepth 1 -maxdepth 1 -name '{'[0-9a-f]' * 20}' -mtime +{_LIBRARY_DAYS} "
        "-exec rm -rf {} + 2>/dev/null",
    ]
    answer = link.shell("\n".join(script), "asking what it is")[1]
    soc, wrong_soc = choose_soc(re.findall(r"(?m)^soc=(.+)$", answer), settings)
    problems = [f"it has no `{tool}` command. Install busybox." for tool in re.findall(r"(?m)^lacks=(.+)$", answer)]
    if "unwritable=1" in answer:
        problems.append(f"{settings.adb_dir} is not writable on it. Set --qnn-device-dir.")
    if wrong_soc:
        problems.append(wrong_soc)
    if problems or soc is None:
        raise DeviceError(" Also, ".join(problems))
    return soc
