"""Compare the installed backend's ops and passes with those that the suite exercises, and fail if any is untested."""

from __future__ import annotations

import argparse
from pathlib import Path

from pytest_qnn.cli.flags import add_settings, given_settings
from pytest_qnn.errors import InputError
from pytest_qnn.reports.goldens import Golden, is_golden, ops_in, short_name
from pytest_qnn.settings import resolve_arguments
from pytest_qnn.util.files import read_text

_UNREACHABLE = "unreachable.list"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "golden_dir")


def main(options: argparse.Namespace) -> int:
    from pytest_qnn.toolchain.inventory import decomposed_ops, default_passes, registered_ops

    registered = registered_ops()
    decomposed = decomposed_ops()
    passes = default_passes()
    folder = resolve_arguments(given_settings(options)).golden_dir
    is_tested = _measure(folder, registered, decomposed, passes)
    excused = _read_reasons(folder / _UNREACHABLE)
    unreachable = [op for op in excused if is_tested.get(op) is False]
    untested = sorted(op for op in is_tested if not is_tested[op] and op not in excused)
    outdated = sorted(op for op in excused if is_tested.get(op, True))
    for op in unreachable:
        print(f"unreachable  {op}: {excused[op]}")
    for op in untested:
        print(f"UNTESTED     {op}")
    for op in outdated:
        print(f"OUTDATED     {op} is tested or gone, so remove it from {_UNREACHABLE}")
    print(
        f"{len(registered)} registered and {len(decomposed)} decomposed ops, and {len(passes)} passes: "
        f"{sum(is_tested.values())} tested, {len(unreachable)} unreachable, {len(untested)} untested"
    )
    return 1 if untested or outdated else 0


def _measure(folder: Path, registered: list[str], decomposed: list[str], passes: list[str]) -> dict[str, bool]:
    """Return for each op and pass whether a golden shows it. The tests keep the goldens true.

    A registered op counts once it is inside a delegate; a decomposed one, once a test starts from it.
    """
    goldens = [Golden.read(path) for path in sorted(folder.rglob("*.txt")) if is_golden(path)]
    if not goldens:
        raise InputError(f"{folder} holds no goldens. Run this in the suite's root, or pass --golden-dir.")
    lowerings = {
        line for golden in goldens for case in golden.cases.values() for lines in case.values() for line in lines
    }
    captured, delegated = ({op for line in lowerings for op in ops_in(line)[side]} for side in (0, 1))
    families = {_family(op) for op in captured | delegated}
    status = {op: _family(short_name(op)) in families for op in decomposed}
    status |= {op: short_name(op) in delegated for op in registered}
    return status | {name: f"pass {name}" in lowerings for name in passes}


def _family(op: str) -> str:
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
