"""List the known toolchain faults, or search them by op, precision or symptom."""

from __future__ import annotations

import argparse
import textwrap

from pytest_qnn.precision import PRECISIONS
from pytest_qnn.util.names import plural
from pytest_qnn.util.tables import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="such as max_pool2d, or 16a8w log")


def main(options: argparse.Namespace) -> int:
    from pytest_qnn.faults.catalogue import CATALOGUE, search
    from pytest_qnn.toolchain.sdk import versions

    found, installed = search(options.words), versions()
    for entry in found:
        fault = entry.fault(installed)
        precisions = "any precision" if len(entry.precisions) == len(PRECISIONS) else ", ".join(entry.precisions)
        where = [entry.ops.replace(" ", ", "), precisions, f"HTP {entry.htp}" * (entry.htp != ">=v68")]
        print(f"{entry.id} ({fault.standing}): {'; '.join(filter(None, where))}")
        rewrite = f"no rewrite: {entry.no_rewrite}" if entry.no_rewrite else "workarounds=True rewrites it"
        details = [entry.symptom, entry.cause and f"cause: {entry.cause}", f"work-around: {entry.workaround}", rewrite]
        for line in filter(None, details if options.words else details[:1]):
            print(textwrap.fill(line, 120, initial_indent="  ", subsequent_indent="    "))
    searched = (
        f" match {printable(' '.join(options.words))!r}" if options.words else "; name one to see its work-around"
    )
    print(f"{len(found)} of {plural(len(CATALOGUE), 'fault')}{searched}")
    return 0
