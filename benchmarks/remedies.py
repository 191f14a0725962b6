"""What the general search finds with the catalogue's rewrites off: `python -m benchmarks.remedies [ID ...]`.

Each known fault's example is tested on the emulator, and its `try:` line is sorted by what it changes. Results are kept
in `qnn-artifacts/remedies.json`, so a run that was stopped goes on.
"""

import dataclasses
import functools
import json
import re
import sys
from collections import Counter

import torch

from benchmarks import harness
from pytest_qnn import Pipeline, QnnError
from pytest_qnn.cases.values import build_example
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.entry import Entry
from pytest_qnn.util.files import write_atomically

RESULTS = harness.ROOT / "qnn-artifacts" / "remedies.json"
_pipeline = functools.cache(Pipeline)


def way_out(entry: Entry) -> str:
    soc, precision = entry.shown_on
    torch.manual_seed(0)
    try:
        _pipeline(soc.name).export_and_verify(*build_example(entry.example), precision=precision)
    except QnnError as error:
        line = re.search(r"^try: (.*)", error.message, re.MULTILINE)
        return line[1] if line else ""
    return "passes"


def kind(line: str) -> str:
    if line in ("", "passes"):
        return "did not fail" if line else "no way out"
    return "a general rewrite" if line.startswith("workarounds=") else "another setting"


def main() -> None:
    torch.set_num_threads(1)
    entries = [entry for entry in CATALOGUE.values() if entry.example]
    for entry in CATALOGUE.values():
        CATALOGUE[entry.id] = dataclasses.replace(entry, rewrite=None, no_rewrite="the rewrites are off")
    found = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for entry in entries:
        if entry.id in sys.argv[1:] or not (sys.argv[1:] or entry.id in found):
            found[entry.id] = way_out(entry)
            write_atomically(RESULTS, json.dumps(found, indent=1).encode())
            print(f"{entry.id}: {found[entry.id] or 'no way out'}", flush=True)
    counts = Counter(kind(found[entry.id]) for entry in entries if entry.id in found)
    print(f"of {counts.total()} faults:", *(f"  {count} {name}" for name, count in counts.most_common()), sep="\n")


if __name__ == "__main__":
    main()
