"""Write docs/ops.md and docs/known-faults.md: `python -m tests.htp.tables [--check]`.

Nothing is run. Faults are strict and refusals are asserted, so a green suite keeps the marks true.
"""

import sys
from collections import defaultdict
from pathlib import Path

import pytest

from pytest_qnn.cases.marks import refusal_of
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.entry import SEEN_IN
from pytest_qnn.plugin.cases import parameter, soc_of
from pytest_qnn.plugin.markers import UNSUPPORTED, applies
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.reports.goldens import format_versions
from pytest_qnn.socs import FLAGSHIPS, htp_versions
from pytest_qnn.toolchain.sdk import describe_versions

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
OPS = """# Ops by precision and HTP version

`make tables` writes this page from the op suite. Each cell covers all of an op's variants at that precision, on the
emulator, for each version that has the precision: fp16, fp16a8w and 16a4w_block start with v69, and 16a16w with v73.

| Sign | Meaning |
|---|---|
| ✓ | every variant passes, or is refused by design |
| ◐ | some variants pass, and some have a [known fault](known-faults.md) |
| ✗ | no variant passes, and some have a known fault |
| ⊘ | every variant is refused by design |
| empty | not tested at this precision |

"""
FAULTS = """# Known toolchain faults

`make tables` writes this page from the catalogue in `pytest_qnn/faults/`, which `pytest-qnn faults` searches. Each
fault was seen with {toolchain}, and a wrong output or a failed run only on the emulator.
Each has a test. "May" means that an op that matches can still be right. "Limit" marks a limit of the precision or
of HTP, which is no fault of the toolchain.
The last column says whether [`workarounds=True`](debugging.md#known-faults-and-work-arounds) rewrites the op.

"""
_STANDING = {(False, False): "", (False, True): "May: ", (True, False): "Limit: ", (True, True): "Limit, may: "}


def markdown(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def sign(outcomes):
    if "fault" in outcomes:
        return "◐" if "pass" in outcomes else "✗"
    return "✓" if "pass" in outcomes else "⊘"


def cell(by_version, precision):
    signs = {version: sign(outcomes) for version, outcomes in sorted(by_version.items())}
    groups = {one: [version for version in signs if signs[version] == one] for one in signs.values()}
    capable = [soc.htp for soc in FLAGSHIPS.values() if not PRECISIONS[precision].missing_on(soc)]
    return ", ".join(one if some == capable else f"{one} {format_versions(some)}" for one, some in groups.items())


class Tables:
    def __init__(self):
        self.ops = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))

    def pytest_collection_finish(self, session):
        for item in session.items:
            if soc_of(item) and not item.stash[UNSUPPORTED] and "workarounds" not in item.name:
                self.add(item, soc_of(item), parameter(item, "qnn_precision"))

    def add(self, item, soc, precision):
        name = item.originalname.removeprefix("test_")
        marks = [mark.kwargs for mark in item.iter_markers("qnn_xfail")]
        faults = [fault for fault in marks if applies(fault, soc, precision, "emulator")]
        if item.path.parent.name == "ops" and precision:
            outcome = "fault" if faults else "refused" if refusal_of(item, soc, precision) else "pass"
            self.ops[name][precision][soc.htp].add(outcome)

    def pages(self):
        ops = [[name, *(cell(self.ops[name][p], p) for p in PRECISIONS)] for name in sorted(self.ops)]
        faults = [
            [
                entry.id,
                entry.ops.replace(" ", ", "),
                "any" if entry.precisions == tuple(PRECISIONS) else ", ".join(entry.precisions),
                format_versions(htp_versions(entry.htp)),
                _STANDING[entry.limit, entry.may] + entry.symptom + (f" (cause: {entry.cause})" if entry.cause else ""),
                entry.workaround,
                f"no: {entry.no_rewrite}" if entry.no_rewrite else "yes",
            ]
            for entry in CATALOGUE.values()
        ]
        header = ["id", "ops", "precision", "HTP", "symptom", "work-around", "rewrite"]
        return {
            DOCS / "ops.md": OPS + markdown(["op", *PRECISIONS], ops),
            DOCS / "known-faults.md": FAULTS.format(toolchain=describe_versions(SEEN_IN)) + markdown(header, faults),
        }


def main():
    tables, quiet = Tables(), ["-p", "no:terminal", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    if status := pytest.main([str(HERE), "--collect-only", "--soc=all", "--qnn-extended", *quiet], plugins=[tables]):
        sys.exit(f"collecting the suite failed with status {status}. Run pytest --collect-only --qnn-extended.")
    for path, text in tables.pages().items():
        if sys.argv[1:] != ["--check"]:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path} is out of date. Run `make tables`.")


if __name__ == "__main__":
    main()
