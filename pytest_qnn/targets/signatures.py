"""What a failed runner's log means. The texts come from public bug reports; their error numbers are ambiguous."""

from __future__ import annotations

import re

# Causes come before the errors that they lead to.
_SIGNATURES = {
    r"Stub lib id mismatch|Unable to load Remote symbols": (
        "SDK mismatch: the stub and libQnnHtp.so come from different SDKs. Take every library from one SDK"
    ),
    r"Using newer context binary on old SDK": (
        "SDK mismatch: the device's libraries are older than the compiler. Compile and run with one QNN_SDK_ROOT"
    ),
    r"Failed in loading stub|Stub\.so\W* not found": (
        "the stub library for the device's HTP version is missing. Check that --soc and --qnn-device-soc are right"
    ),
    r"Unsupported HTP arch|Request feature arch with value \d+ unsupported": (
        "wrong arch: the program was compiled for a newer HTP than the device has. Compile for the device's SoC"
    ),
    r"Request feature vtcm size": (
        "the program was compiled for more VTCM than the device has. Compile for the device's exact SoC"
    ),
    r"No Snapdragon SOC detected": "the SDK is older than this chip. Use a newer SDK",
    r"createUnsignedPD": "the device refuses unsigned DSP sessions. Use a device or a build that allows them",
    r"Failed to load skel|Unable to load Skel|qnn_open failed|Transport layer setup failed|outside ELF segment": (
        "the skel library could not be loaded on the DSP. Check the SoC's HTP version and the SDK's hexagon-vNN folder"
    ),
    r"Failed to interpret QNN context binary": "the runtime cannot read the program. Rebuild the runner with this SDK",
    r"Failed to map weights buffer|Failed to find available PD|fastrpc memory map for fd": (
        "the weights could not be mapped to the DSP. Free the device's memory, or split the model"
    ),
    r"SSR Detected": "the DSP restarted. Run the test again; if it recurs, reboot the device",
    r"libcdsprpc|Failed to allocate custom memory": "shared buffers are not available here. Drop --qnn-shared-buffer",
    r"CANNOT LINK EXECUTABLE|error while loading shared libraries|Exec format error|not executable": (
        "the runner was built for another platform. Check --qnn-build-dir and --qnn-device-target"
    ),
    r"No space left on device": "the device's disk is full. Free some space, or set --qnn-device-dir",
}


def diagnose(log: str) -> str | None:
    return next((meaning for pattern, meaning in _SIGNATURES.items() if re.search(pattern, log)), None)
