"""What a failed runner's log means. The texts come from public bug reports and from QNN's libraries."""

from __future__ import annotations

import re
from typing import NamedTuple


class Signature(NamedTuple):
    pattern: str
    meaning: str
    can_be_the_programs: bool = False  # a healthy device says this too, of a program that it cannot take


# At the default log level, this is all that either cause prints.
STUB_FAILED = Signature(
    r"loadRemoteSymbols failed",
    "the stub library is missing or from another SDK, or it cannot load libcdsprpc.so. Check the device's SoC, use a "
    "single SDK, and keep --qnn-device-dir under /data/local/tmp",
)
# Causes come before the errors that they lead to.
_SIGNATURES = [
    Signature(
        r"Stub lib id mismatch|Unable to load Remote symbols",
        "SDK mismatch: the stub and libQnnHtp.so come from different SDKs. Take every library from one SDK",
    ),
    Signature(
        r"Skel lib id mismatch",
        "SDK mismatch: the skel and libQnnHtp.so come from different SDKs. Take every library from one SDK",
    ),
    Signature(
        r"libcdsprpc\.so(\W* not found|: cannot open)|Failed in loading stub: libcdsprpc\.so",
        "the runner cannot load libcdsprpc.so, the device's own link to the DSP. On Android, keep --qnn-device-dir "
        "under /data/local/tmp; on a board, install its FastRPC package",
    ),
    Signature(
        r"app lacks NPU usage permission",
        "the device does not let the shell use its NPU. Use a device or a build that does",
    ),
    Signature(
        r"Using newer context binary on old SDK",
        "SDK mismatch: the device's libraries are older than the compiler. Compile and run with one QNN_SDK_ROOT",
    ),
    Signature(
        r"Failed in loading stub|Stub\.so\W* not found",
        "the stub library for the device's HTP version is missing. Check that --soc and --qnn-device-soc are right",
    ),
    STUB_FAILED,
    Signature(
        r"Unsupported HTP arch|Request feature arch with value \d+ unsupported",
        "wrong arch: the program was compiled for a newer HTP than the device has. Compile for the device's SoC",
    ),
    Signature(
        r"Request feature vtcm size",
        "the program was compiled for more VTCM than the device has. Compile for the device's exact SoC",
    ),
    Signature(r"No Snapdragon SOC detected|Unsupported SoC model", "the SDK does not know this chip. Use a newer SDK"),
    Signature(
        r"createUnsignedPD", "the device refuses unsigned DSP sessions. Use a device or a build that allows them"
    ),
    Signature(
        r"Failed to load skel|Unable to load Skel|qnn_open failed|Transport layer setup failed|outside ELF segment",
        "the skel library could not be loaded on the DSP. Check the SoC's HTP version and the SDK's hexagon-vNN folder",
    ),
    Signature(
        r"Failed to map weights buffer|Failed to find available PD|fastrpc memory map for fd(?!.*succeeded)",
        "the weights could not be mapped to the DSP. Free the device's memory, or split the model",
        can_be_the_programs=True,
    ),
    Signature(
        r"Failed to interpret QNN context binary",
        "the runtime cannot read the program. Build the runner with the SDK that compiled the program",
        can_be_the_programs=True,
    ),
    Signature(r"SSR (detected|triggered)", "the DSP restarted. Run the test again; if it recurs, reboot the device"),
    Signature(
        r"Unable to load shared buffer|Failed to allocate custom memory",
        "shared buffers are not available here. Drop --qnn-shared-buffer",
    ),
    Signature(
        r"CANNOT LINK EXECUTABLE|error while loading shared libraries|Exec format error|not executable",
        "the runner was built for another platform. Check --qnn-build-dir and --qnn-device-target",
    ),
    Signature(r"No space left on device", "the device's disk is full. Free some space, or set --qnn-device-dir"),
]


def diagnose(log: str) -> Signature | None:
    return next((each for each in _SIGNATURES if re.search(each.pattern, log, re.IGNORECASE)), None)
