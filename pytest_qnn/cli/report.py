"""Merge the results of several jobs into one page, a Markdown summary and CSV; or compare them with an earlier run."""

from __future__ import annotations

import argparse
import gc
import itertools
import math
import sys
from collections import Counter
from pathlib import Path

from pytest_qnn.cli.flags import add_settings, given_settings
from pytest_qnn.errors import InputError
from pytest_qnn.reports import page, summary
from pytest_qnn.reports.changes import ALWAYS_COUNTED, DEFAULT_SQNR_DROP_DB, FAILING, KINDS, Change, find_changes
from pytest_qnn.reports.results import (
    FILE,
    Results,
    check_folder,
    file_of,
    keep_previous,
    read_results,
    write_results,
)
from pytest_qnn.settings import resolve_arguments, variable_of
from pytest_qnn.util.files import refuse_foreign, write_atomically
from pytest_qnn.util.locks import sole_writer
from pytest_qnn.util.tables import printable

_TOLD_EVERY = 5000  # results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="what --qnn-report wrote")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="where the merged report goes")
    parser.add_argument(
        "--compare", nargs="+", type=Path, metavar="DIR", help="an earlier run; a regression, or a gap, exits with 1"
    )
    parser.add_argument("--max-sqnr-drop", type=float, metavar="DB", help=f"default: {DEFAULT_SQNR_DROP_DB:g}")
    add_settings(parser, "max_slowdown")


def main(options: argparse.Namespace) -> int:
    output = options.output
    inputs = [*options.folders, *(options.compare or ())]
    if not (output or options.compare):
        raise InputError("pass --output DIR to write a report, or --compare DIR to list what changed.")
    if output and any(path.resolve() in (output.resolve(), output.resolve() / FILE) for path in inputs):
        raise InputError(
            f"{output} is one of the inputs, and its results would be overwritten. Choose another --output."
        )
    if output:
        check_folder(output)
        refuse_foreign(output / "summary.md", "## QNN results")
        refuse_foreign(output / "results.csv", "name,op,soc,precision,")
    max_slowdown = resolve_arguments(given_settings(options)).max_slowdown
    _check_comparison(options, max_slowdown)
    gc.disable()  # the rows hold no cycles, and looking for some takes a third of the time
    try:
        return _report(options, max_slowdown)
    finally:
        gc.enable()


def _check_comparison(options: argparse.Namespace, max_slowdown: str | None) -> None:
    if options.max_sqnr_drop is not None and not 0 <= options.max_sqnr_drop < math.inf:
        raise InputError("--max-sqnr-drop must be a number of at least 0.")
    thresholds = {
        "--max-sqnr-drop": options.max_sqnr_drop,
        "--max-slowdown" if options.max_slowdown else variable_of("max_slowdown"): max_slowdown,
    }
    for source, threshold in thresholds.items():
        if threshold is not None and not options.compare:
            raise InputError(f"{source} sets a threshold, but there is no run to compare with. Add --compare DIR.")
    new = {file_of(source).resolve() for source in options.folders}
    for source in options.compare or ():
        if file_of(source).resolve() in new:
            raise InputError(
                f"{source} is both the earlier run and among the new ones, so it would be compared with itself. "
                "Leave it out of the new ones; if a pattern such as reports/* names them, move it elsewhere."
            )


def _report(options: argparse.Namespace, max_slowdown: str | None) -> int:
    counter = itertools.count(1)

    def on_row() -> None:
        if (count := next(counter)) % _TOLD_EVERY == 0:
            print(f"qnn: {count:,} results read", file=sys.stderr, flush=True)

    results = read_results(options.folders, on_row)
    earlier = read_results(options.compare or (), on_row)
    changes = find_changes(earlier, results, options.max_sqnr_drop, max_slowdown) if options.compare else None
    if options.output:
        _write(options.output, results, changes, earlier)
    if changes is None:
        for source in results.incomplete:
            print(printable(f"warning: {source} is from a run that did not reach its end"))
    else:
        _print_changes(changes)
    if options.output:
        page_path = options.output / "index.html"
        print(f"{len(results.rows)} results in {page_path}, with summary.md, results.csv and {FILE}")
    return 1 if any(change.kind in FAILING for change in changes or ()) else 0


def _write(output: Path, results: Results, changes: list[Change] | None, earlier: Results) -> None:
    def writing(name: str) -> Path:
        if len(results.rows) >= _TOLD_EVERY:
            print(f"qnn: writing {name}", file=sys.stderr, flush=True)
        return output / name

    with sole_writer(output):
        keep_previous(output)
        write_results(writing(FILE).parent, results.rows, complete=not results.incomplete)
        write_atomically(writing("index.html"), page.render(results, changes, earlier.rows))
        write_atomically(output / "summary.md", summary.markdown(results, changes))
        write_atomically(writing("results.csv"), summary.csv(results.rows))


def _print_changes(changes: list[Change]) -> None:
    of_tests = [change for change in changes if change.name]
    for change in of_tests:
        print(printable(f"{change.kind}: {change.name} ({change.soc}, {change.target}): {change.detail}"))
    counts = Counter(change.kind for change in of_tests)
    print(", ".join(f"{counts[kind]} {kind}" for kind in KINDS if counts[kind] or kind in ALWAYS_COUNTED))
    for change in changes:
        if not change.name:
            print(printable(f"error: {change.detail}"))
