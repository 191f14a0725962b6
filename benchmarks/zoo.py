"""Test each architecture with `workarounds=True`, and write docs/zoo.md: `python -m benchmarks.zoo [NAME ...]`.

Each result is kept in `qnn-artifacts/zoo`, so a run that was stopped goes on. Names are always run again, and
`--failed` runs again whatever did not pass as it came. A failure's `try:` line is pasted once.
"""

import argparse
import functools
import json
import multiprocessing
import re
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.architectures import CALIBRATION_CALLS, HELD_BACK, ZOO, make
from benchmarks.small_segments import limit_segments
from pytest_qnn import Pipeline, Program, QnnError
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.util.files import write_atomically
from tests.helpers import pasted

SOC = "SM8750"
PRECISIONS = ("16a8w", "fp16")
ADVISED = "8a8w"  # the page only counts how often the advice helps here
_ALL = (*PRECISIONS, ADVISED)
FOLDER = harness.ROOT / "qnn-artifacts" / "zoo"
_INTRODUCTION = """# Architectures that pass

Of {total} common architectures, {counts} pass on the emulator for {soc}, each as one partition.
At 16a8w, {pasted} more pass with the `try:` line that their failure prints.
They are shrunk to a block or two, and come unchanged from transformers, timm and torchvision. The few that these
libraries lack are written by hand. Their weights are seeded, with the large biases, outlier channels and uneven norms
that were [measured in three trained models](../benchmarks/architectures/weights.py). A trained model can have worse
outliers, so it can need other work-arounds or more bits.

Each is tested with `workarounds=True`, the default checks and no `allow_*`. It is calibrated on {batches} other inputs.
The figure is the SQNR of its worst output against float. The work-arounds are named by their
[known faults](known-faults.md). `python -m benchmarks.zoo` writes this page. Work-arounds were written for the faults
that these models met, so an architecture that is not listed is less likely to pass. Those marked † were held back from
that work, to estimate how likely: 11 of the 15 passed on their first run, one of them with a `try:` line.

Each saved file is also verified on four new inputs, with other padding if it takes a mask. {new_inputs}

{at_8_bits}"""


@functools.cache
def _pipeline() -> Pipeline:
    return Pipeline(SOC, save_programs=_saved_folder())


def _saved_folder() -> Path:
    return FOLDER / "programs"


def _tested(name: str, options: dict[str, Any]) -> dict[str, Any]:
    module, inputs, calibration = make(name)
    arguments = {"calibration": calibration, "workarounds": True} | options
    try:
        result = _pipeline().export_and_verify(module, inputs, **arguments)
    except QnnError as error:
        culprit = error.culprit and f"{error.culprit.op} in {error.culprit.module or 'the model'}"
        faults = [fault.id for fault in error.faults]
        found = {"error": type(error).__name__, "culprit": culprit, "faults": faults, "message": error.message}
        line = re.search(r"^try: (.*)", error.message, re.MULTILINE)
        if line and not options.get("no_diagnosis"):
            found |= {"try": line[1], "pasted": _tested(name, options | pasted(error) | {"no_diagnosis": True})}
        return found
    found = {"workarounds": sorted({fault.id for fault in result.workarounds}), "db": result.accuracy.sqnr_db}
    if list(options) == ["precision"] and options["precision"] in PRECISIONS:
        found["new_inputs"] = _on_new_inputs(name, module, result.program)
    return found | ({} if result.partitions == 1 else {"error": f"it has {result.partitions} partitions"})


def _on_new_inputs(name: str, module: torch.nn.Module, program: Program) -> str:
    """What `verify` of the saved file says of four new calls. A text has no padding, or more than any before."""
    torch.manual_seed(1)
    calls = [ZOO[name].call() for _ in range(4)]
    for call, length in zip(calls, (12, 5, 3, 2), strict=True):
        if isinstance(call, dict) and "attention_mask" in call:
            call["attention_mask"] = (torch.arange(12)[None] < length).long()
    saved = next(path for path in _saved_folder().glob("*.pte") if path.read_bytes() == program.pte)
    try:
        _pipeline().verify(saved, module, calls[0], more_inputs=calls[1:], no_diagnosis=True)
    except QnnError as error:
        return error.message
    return "passes"


def try_one(name: str, precision: str, segment_ops: int | None) -> None:
    torch.set_num_threads(1)
    if segment_ops:
        limit_segments(segment_ops)
    started = time.monotonic()
    try:
        found = _tested(name, {"precision": precision})
    except Exception as error:  # a bug that one model meets must not stop the others
        found = {"error": type(error).__name__, "message": traceback.format_exc()}
    if not segment_ops:
        write_atomically(_path(name, precision), json.dumps(found).encode())
    details = found.get("message") or found
    print(f"{name} at {precision} {outcome(found)}, {time.monotonic() - started:.0f} s: {details}", flush=True)


def _path(name: str, precision: str) -> Path:
    return FOLDER / f"{name}-{precision}.json"


def _kept() -> dict[tuple[str, str], dict[str, Any]]:
    paths = {(name, precision): _path(name, precision) for name in ZOO for precision in _ALL}
    return {case: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}


def outcome(result: dict[str, Any]) -> str:
    if "error" not in result:
        return "passes"
    return "passes with one paste" if "pasted" in result and "error" not in result["pasted"] else "fails"


def table(found: dict[tuple[str, str], dict[str, Any]]) -> str:
    """The page, with a column for each precision at which all were tested."""

    def cell(result: dict[str, Any]) -> str:
        if "error" not in result:
            new = "" if result["new_inputs"] == "passes" else "; **fails on the new inputs**"
            return f"passes, {result['db']:.0f} dB{new}"
        blame = re.search(r"blame: \w+", result.get("message", ""))
        parts = [blame[0] if blame else result["error"], result.get("culprit"), *result.get("faults", ())]
        cause = ", ".join(filter(None, parts))
        is_cured = outcome(result) != "fails"
        return f"**fails:** {cause}" + (f"; passes with `{result['try']}`" if is_cured else "")

    precisions = [each for each in PRECISIONS if all((name, each) in found for name in ZOO)]
    rows = [["Architecture", "Kind", *precisions, "Work-arounds"], ["---"] * (len(precisions) + 3)]
    for name, architecture in ZOO.items():
        results = {each: found[name, each] for each in precisions}
        applied = {each: result.get("workarounds", ()) for each, result in results.items()}
        used = {fault: [each for each in precisions if fault in applied[each]] for fault in CATALOGUE}
        listed = [fault + ("" if at == precisions else f" ({at[0]})") for fault, at in used.items() if at]
        title = name + " †" * (name in HELD_BACK)
        rows.append([title, architecture.kind, *map(cell, results.values()), ", ".join(listed)])
    counts = [f"{sum('error' not in found[name, each] for name in ZOO)} at {each}" for each in precisions]
    lines = ("| " + " | ".join(row) + " |\n" for row in rows)
    verified = [each["new_inputs"] for (_, at), each in found.items() if at in precisions and "new_inputs" in each]
    new_inputs = f"{verified.count('passes')} of the {len(verified)} files pass."
    figures = {"total": len(ZOO), "counts": " and ".join(counts), "batches": CALIBRATION_CALLS}
    figures["pasted"] = sum(outcome(found[name, PRECISIONS[0]]) == "passes with one paste" for name in ZOO)
    return _INTRODUCTION.format(soc=SOC, new_inputs=new_inputs, at_8_bits=_at_8_bits(found), **figures) + "".join(lines)


def _at_8_bits(found: dict[tuple[str, str], dict[str, Any]]) -> str:
    """A paragraph on the advice at 8a8w, if all were tested there."""
    if not all((name, ADVISED) in found for name in ZOO):
        return ""
    failures = [found[name, ADVISED] for name in ZOO if "error" in found[name, ADVISED]]
    again = [each["pasted"] for each in failures if "pasted" in each]
    return (
        f"At 8a8w, {len(ZOO) - len(failures)} pass as they are. Of the {len(failures)} that fail, {len(again)} get a "
        f"`try:` line, and {sum('error' not in each for each in again)} pass with it.\n\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--only", choices=("held-back", "others"), help="only those held back, or only the others")
    parser.add_argument("--failed", action="store_true", help="also run again those whose kept result is a failure")
    parser.add_argument("--precision", action="append", choices=_ALL)
    parser.add_argument("--workers", type=int, default=2, help="each imports once, and tests many architectures")
    parser.add_argument("--segment-ops", type=int, help="read the ops in segments of this many, and write no page")
    options = parser.parse_args()
    allowed = [name for name in ZOO if not options.only or (name in HELD_BACK) == (options.only == "held-back")]
    unknown = [name for name in options.names if name not in allowed]
    if unknown:
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(allowed)}")
    names, precisions = options.names or allowed, options.precision or _ALL
    done = {case for case, result in _kept().items() if not (options.failed and "error" in result)}
    cases = [(name, each) for each in precisions for name in names if options.names or (name, each) not in done]
    if options.workers == 1:
        for case in cases:
            try_one(*case, options.segment_ops)
    else:
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
            for future in [pool.submit(try_one, *case, options.segment_ops) for case in cases]:
                future.result()
    if options.segment_ops:
        return
    found = _kept()
    for precision in precisions:
        for each in ("passes", "passes with one paste", "fails"):
            alike = [name for name in names if outcome(found[name, precision]) == each]
            print(f"{precision}, {each}: {len(alike)} of {len(names)}", *(() if each == "passes" else alike))
    if all((name, PRECISIONS[0]) in found for name in ZOO):
        write_atomically(harness.ROOT / "docs" / "zoo.md", table(found))


if __name__ == "__main__":
    main()
