"""Whether a test's `qnn_xfail` marks excuse an error. A mark excuses its own fault, and nothing else."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_qnn.errors import DeviceError, QnnError, SetupError


def excuses(marks: Sequence[Mapping[str, Any]], error: BaseException) -> bool:
    """Whether the marks excuse the error.

    Each fault in the error needs a mark of its own, or else its own text in one mark's pattern.
    """
    if isinstance(error, SetupError | DeviceError) or (isinstance(error, QnnError) and error.timed_out):
        return False
    faults = [error, *error.others] if isinstance(error, QnnError) else [error]
    return _one_each([_excuses_for(marks, fault) for fault in faults])


def _excuses_for(marks: Sequence[Mapping[str, Any]], error: BaseException) -> set[tuple[int, str]]:
    found = set()
    for number, mark in enumerate(marks):
        kinds = tuple(mark["raises"]) if isinstance(mark["raises"], list | set | frozenset) else mark["raises"]
        if isinstance(error, kinds) and (match := re.search(mark.get("match") or "", str(error))):
            found.add((number, match[0] if "|" in match.re.pattern else ""))
    return found


def _one_each(choices: Sequence[set[tuple[int, str]]]) -> bool:
    return not choices or any(_one_each([other - {choice} for other in choices[1:]]) for choice in choices[0])
