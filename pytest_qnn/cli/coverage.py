"""Compare the installed backend's ops and passes with those that the suite exercises, and fail if any is untested."""

from __future__ import annotations

import argparse

from pytest_qnn.cli.flags import add_settings, given_settings
from pytest_qnn.settings import resolve_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "golden_dir")


def main(options: argparse.Namespace) -> int:
    from pytest_qnn.reports.coverage import UNREACHABLE, measure
    from pytest_qnn.toolchain.inventory import decomposed_ops, default_passes, registered_ops

    registered = registered_ops()
    decomposed = decomposed_ops()
    passes = default_passes()
    found = measure(resolve_arguments(given_settings(options)).golden_dir, registered, decomposed, passes)
    for op, reason in found.unreachable.items():
        print(f"unreachable  {op}: {reason}")
    for op in found.untested:
        print(f"UNTESTED     {op}")
    for op in found.outdated:
        print(f"OUTDATED     {op} is tested or gone, so remove it from {UNREACHABLE}")
    print(
        f"{len(registered)} registered and {len(decomposed)} decomposed ops, and {len(passes)} passes: "
        f"{len(found.tested)} tested, {len(found.unreachable)} unreachable, {len(found.untested)} untested"
    )
    return 1 if found.untested or found.outdated else 0
