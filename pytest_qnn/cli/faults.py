"""List the known toolchain faults, or search them by op, precision or symptom."""

from __future__ import annotations

import argparse
import textwrap

from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.errors import InputError
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.util.names import choose, plural
from pytest_qnn.util.tables import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="such as max_pool2d, or 16a8w log")
    parser.add_argument("--script", metavar="ID", help="print a script that shows this fault with ExecuTorch alone")


def main(options: argparse.Namespace) -> int:
    from pytest_qnn.faults.catalogue import CATALOGUE, search
    from pytest_qnn.toolchain.sdk import versions

    if options.script:
        print(_script(options.script))
        return 0
    found = search(options.words)
    installed = versions()
    for entry in found:
        fault = entry.fault(installed)
        precisions = "any precision" if len(entry.precisions) == len(PRECISIONS) else ", ".join(entry.precisions)
        where = [entry.ops.replace(" ", ", "), precisions, "" if entry.htp == ">=v68" else f"HTP {entry.htp}"]
        print(f"{entry.id} ({fault.standing}): {'; '.join(filter(None, where))}")
        rewrite = f"no rewrite: {entry.no_rewrite}" if entry.no_rewrite else "workarounds=True rewrites it"
        details = [entry.symptom, entry.cause and f"cause: {entry.cause}", f"work-around: {entry.workaround}", rewrite]
        for line in filter(None, details if options.words else details[:1]):
            print(textwrap.fill(line, 120, initial_indent="  ", subsequent_indent="    "))
    limits = sum(entry.limit for entry in CATALOGUE.values())
    total = f"The catalogue has {plural(len(CATALOGUE) - limits, 'fault')} and {plural(limits, 'limit')}."
    searched = f"The search for {printable(' '.join(options.words))!r} found {len(found)}."
    print(total, searched if options.words else "Name one to see its work-around.")
    return 0


@mkldnn_off_on_amd()
def _script(typed: str) -> str:
    from pytest_qnn.faults.catalogue import CATALOGUE
    from pytest_qnn.faults.entry import SEEN_IN
    from pytest_qnn.toolchain.sdk import describe_versions

    entry = CATALOGUE[choose("fault", typed, CATALOGUE, "`pytest-qnn faults` lists them")]
    from pytest_qnn.cases.values import build_example
    from pytest_qnn.generate.sources import as_script
    from pytest_qnn.graph.capture import Captured
    from pytest_qnn.graph.inputs import Signature
    from pytest_qnn.toolchain.quantize import QuantConfig

    if not entry.example or entry.ops == "cond":
        raise InputError(
            f"{entry.id} is not a fault of a flat graph of ops, so it has no script. The suite has its test."
        )
    module, args, kwargs = build_example(entry.example)
    soc, precision = entry.shown_on
    config = QuantConfig(soc, PRECISIONS[precision])
    title = f"{entry.ops.split()[0]} at {precision} on {soc}: {entry.symptom}. Seen with {describe_versions(SEEN_IN)}."
    return as_script(Captured.unrun(module, Signature(args, kwargs)), config, title)
