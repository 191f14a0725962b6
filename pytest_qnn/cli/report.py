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
from pytest_qnn.reports.changes import ALWAYS_COUNTED, KINDS, REGRESSIONS, compares_a_cost, find_changes
from pytest_qnn.reports.results import FILE, check_folder, keep_previous, read_results, write_results
from pytest_qnn.settings import COUNTS, parse_threshold, resolve_arguments
from pytest_qnn.util.files import refuse_foreign, write_atomically
from pytest_qnn.util.locks import sole_writer
from pytest_qnn.util.tables import printable

_TOLD_EVERY = 5000  # results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="what --qnn-report wrote")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="where the merged report goes")
    parser.add_argument(
        "--compare", nargs="+", type=Path, metavar="DIR", help="an earlier run; a regression exits with 1"
    )
    parser.add_argument("--max-sqnr-drop", type=float, default=3.0, metavar="DB", help="default: 3")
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
    if not 0 <= options.max_sqnr_drop < math.inf:
        raise InputError("--max-sqnr-drop must be a number of at least 0.")
    gc.disable()  # the rows hold no cycles, and looking for some takes a third of the time
    try:
        return _report(options)
    finally:
        gc.enable()


def _report(options: argparse.Namespace) -> int:
    output = options.output
    counter = itertools.count(1)

    def on_row() -> None:
        if (count := next(counter)) % _TOLD_EVERY == 0:
            print(f"qnn: {count:,} results read", file=sys.stderr, flush=True)

    def writing(name: str) -> Path:
        if len(results.rows) >= _TOLD_EVERY:
            print(f"qnn: writing {name}", file=sys.stderr, flush=True)
        return Path(output, name)

    results = read_results(options.folders, on_row)
    changes = None
    idle = False
    earlier = []
    for source in results.incomplete:
        print(f"warning: {source} is from a run that did not reach its end")
    if options.compare:
        earlier = read_results(options.compare, on_row).rows
        if not {(r.soc, r.target) for r in earlier} & {(r.soc, r.target) for r in results.rows}:
            raise InputError("the two runs share no SoC and target, so nothing can be compared. Check the folders.")
        threshold = resolve_arguments(given_settings(options)).max_slowdown
        changes = find_changes(earlier, results.rows, options.max_sqnr_drop, threshold)
        for change in changes:
            print(printable(f"{change.kind}: {change.name} ({change.soc}, {change.target}): {change.detail}"))
        counts = Counter(change.kind for change in changes)
        print(", ".join(f"{counts[kind]} {kind}" for kind in KINDS if counts[kind] or kind in ALWAYS_COUNTED))
        statistic, _ = parse_threshold(threshold)
        if idle := statistic in COUNTS and not compares_a_cost(earlier, results.rows, threshold):
            print(
                f"error: no test has its {statistic} in both runs, so nothing was compared. Make the earlier run again."
            )
    if output:
        with sole_writer(output):
            keep_previous(output)
            write_results(writing(FILE).parent, results.rows, complete=not results.incomplete)
            write_atomically(writing("index.html"), page.render(results, changes, earlier))
            write_atomically(output / "summary.md", summary.markdown(results, changes))
            write_atomically(writing("results.csv"), summary.csv(results.rows))
        print(f"{len(results.rows)} results in {output / 'index.html'}, with summary.md, results.csv and {FILE}")
    regressed = any(change.kind in REGRESSIONS for change in changes or ())
    return 1 if regressed or idle or (options.compare and results.incomplete) else 0
