"""The SoCs that ExecuTorch's QNN backend knows, and their HTP versions."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable

from pytest_qnn.errors import InputError
from pytest_qnn.records import Soc
from pytest_qnn.util.names import choose

# Repeated from the backend's table so that options parse without importing it; a test keeps the two equal.
# fp16 is what the compiler answers for each SoC, except on v68: there it accepts a float graph for most
# SoCs, and the emulator runs it in float32, although the hardware has no fp16.
SOCS = {
    soc.name: soc
    for soc in (
        Soc("QCM6490", 68, 2, False, 93),
        Soc("SA8295", 68, 8, False, 39),
        Soc("SA8540", 68, 8, False, 62),
        Soc("SM8350", 68, 4, False, 30),
        Soc("SM8450", 69, 8, True, 36),
        Soc("SM8475", 69, 8, True, 42),
        Soc("SXR2230P", 69, 8, True, 53),
        Soc("QCS9100", 73, 8, True, 77),
        Soc("SA8255", 73, 8, True, 52),
        Soc("SC8380XP", 73, 8, True, 60),
        Soc("SM7675", 73, 4, False, 70),
        Soc("SM8550", 73, 8, True, 43),
        Soc("SM8635", 73, 4, False, 68),
        Soc("SSG2115P", 73, 2, False, 46),
        Soc("SSG2125P", 73, 2, False, 58),
        Soc("SXR1230P", 73, 2, False, 45),
        Soc("SM8650", 75, 8, True, 57),
        Soc("SM8750", 79, 8, True, 69),
        Soc("SXR2330P", 79, 8, True, 75),
        Soc("SA8797", 81, 16, True, 72),
        Soc("SAR2230P", 81, 4, False, 95),
        Soc("SC8480XP", 81, 8, True, 88),
        Soc("SM8845", 81, 8, True, 97),
        Soc("SM8850", 81, 8, True, 87),
        Soc("SW6100", 81, 4, False, 96),
    )
}
FLAGSHIPS = {f"v{SOCS[name].htp}": SOCS[name] for name in ("SM8350", "SM8450", "SM8550", "SM8650", "SM8750", "SM8850")}
OTHER_NAMES = {
    # The same chips, as they are sold for boards and laptops.
    "QCS6490": SOCS["QCM6490"],
    "QCS8550": SOCS["SM8550"],
    "QCS9075": SOCS["QCS9100"],
    "X1E80100": SOCS["SC8380XP"],
    "CQ8750S": SOCS["SM8750"],
    # The backend lacks these two, and has only one SoC with their HTP version.
    "QCS8275": SOCS["SM8650"],
    "QCS8300": SOCS["SM8650"],
}
HTP_VERSIONS = tuple(soc.htp for soc in FLAGSHIPS.values())
DEFAULT_SOC = SOCS["SM8750"]

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}


def find_soc(name: str) -> Soc:
    """The SoC with this name, or the flagship of this HTP version."""
    known = SOCS | FLAGSHIPS | OTHER_NAMES
    return known[choose("SoC", name, known, "`pytest-qnn socs` lists them")]


def parse_socs(names: Iterable[str]) -> tuple[Soc, ...]:
    """The SoCs named, in order and without repeats; `all` is one SoC per HTP version."""
    groups = (FLAGSHIPS.values() if name.lower() == "all" else [find_soc(name)] for name in names)
    return tuple(dict.fromkeys(soc for group in groups for soc in group))


def htp_versions(spec: str) -> frozenset[int]:
    """The HTP versions that `spec` admits: "v73", ">=v73", a range ">=v69,<v79", or a list "v68,v69"."""
    named: set[int] = set()
    admitted = set(HTP_VERSIONS)
    for term in str(spec).split(","):
        match = re.fullmatch(r"\s*([<>=!]=|[<>])?\s*[vV]?([0-9]{2})\s*", term)
        if not match or int(match[2]) not in HTP_VERSIONS:
            raise InputError(
                f"cannot read the HTP version {spec!r}. Write, for example, 'v73', '>=v73' or '>=v69,<v79'; "
                f"the versions are {', '.join(FLAGSHIPS)}."
            )
        if match[1]:
            admitted = {version for version in admitted if _COMPARISONS[match[1]](version, int(match[2]))}
        else:
            named.add(int(match[2]))
    return frozenset(admitted & named if named else admitted)
