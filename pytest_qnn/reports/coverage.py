"""Which of the backend's ops and passes a suite exercises, going by its goldens: the tests keep those true."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.reports.goldens import Golden, is_golden, ops_in, short_name
from pytest_qnn.util.files import read_text

UNREACHABLE = "unreachable.list"


class Coverage(NamedTuple):
    tested: list[str]
    untested: list[str]
    unreachable: dict[str, str]
    outdated: list[str]  # said to be unreachable, yet tested or unknown to the backend


def measure(
    folder: Path, registered: Collection[str], decomposed: Collection[str], passes: Collection[str] = ()
) -> Coverage:
    """Sort the ops and passes by whether a golden shows them.

    A registered op counts once it is inside a delegate; a decomposed one, once a test starts from it.
    """
    goldens = [Golden.read(path) for path in sorted(folder.rglob("*.txt")) if is_golden(path)]
    if not goldens:
        raise InputError(f"{folder} holds no goldens. Run this in the suite's root, or pass --golden-dir.")
    lowerings = {
        line for golden in goldens for case in golden.cases.values() for lines in case.values() for line in lines
    }
    captured, delegated = ({op for line in lowerings for op in ops_in(line)[side]} for side in (0, 1))
    families = {family(op) for op in captured | delegated}
    status = {op: family(short_name(op)) in families for op in decomposed}
    status |= {op: short_name(op) in delegated for op in registered}
    status |= {name: f"pass {name}" in lowerings for name in passes}
    excused = _read_reasons(folder / UNREACHABLE)
    return Coverage(
        tested=sorted(op for op, tested in status.items() if tested),
        untested=sorted(op for op, tested in status.items() if not tested and op not in excused),
        unreachable={op: reason for op, reason in excused.items() if status.get(op) is False},
        outdated=sorted(op for op in excused if status.get(op, True)),
    )


def family(op: str) -> str:
    """ "add" for add.Tensor and add_.Scalar, "view" for view_copy."""
    name = op.partition(".")[0].rstrip("_")
    return name if name in ("_to_copy", "index_copy") else name.removesuffix("_copy")


def _read_reasons(path: Path) -> dict[str, str]:
    reasons = {}
    for number, line in enumerate(read_text(path, "list").split("\n") if path.exists() else (), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            op, _, reason = (part.strip() for part in line.partition(":"))
            if not reason:
                raise InputError(f"{path}, line {number}: write 'op: why no test can reach it'.")
            reasons[op] = reason
    return reasons
