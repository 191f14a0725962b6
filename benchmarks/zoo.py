"""Test each architecture with `workarounds=True`, and write docs/zoo.md: `python -m benchmarks.zoo [NAME ...]`.

Each result is kept in `qnn-artifacts/zoo`, so a run that was stopped goes on. Names are always run again.
"""

import argparse
import functools
import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.architectures import CALIBRATION_CALLS, ZOO, make
from benchmarks.small_segments import limit_segments
from pytest_qnn import Pipeline, Program, QnnError
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.util.files import write_atomically
from tests.helpers import pasted

SOC = "SM8750"
PRECISIONS = ("16a8w", "fp16")
ADVISED = "8a8w"  # at which each failure's `try:` line is pasted
_ALL = (*PRECISIONS, ADVISED)
FOLDER = harness.ROOT / "qnn-artifacts" / "zoo"
_INTRODUCTION = """# Architectures that pass

Of {total} common architectures, {counts} pass on the emulator for {soc}, each as one partition.
They come unchanged from transformers, timm and torchvision, shrunk to a block or two, with seeded weights. Trained
weights have other ranges, so they can need other work-arounds or more bits.

Each is tested with `workarounds=True`, the default checks and no `allow_*`. It is calibrated on {batches} other inputs.
The figure is the SQNR of its worst output against float. The work-arounds are named by their
[known faults](known-faults.md). `python -m benchmarks.zoo` writes this page. Work-arounds were written for the faults
that these models met, so an architecture that is not listed is less likely to pass. Of ten that were held back from
that work, marked †, 7 passed at 16a8w and 9 at fp16 without any further one.

Each saved file is also verified on four new inputs, with other padding if it takes a mask. {new_inputs}

{at_8_bits}"""


@functools.cache
def _pipeline() -> Pipeline:
    torch.set_num_threads(1)
    return Pipeline(SOC, save_programs=_saved_folder())


def _saved_folder() -> Path:
    return FOLDER / "programs"


def _tested(name: str, **options: Any) -> dict[str, Any]:
    module, inputs, calibration = make(name)
    try:
        result = _pipeline().export_and_verify(module, inputs, calibration=calibration, workarounds=True, **options)
    except QnnError as error:
        culprit = error.culprit and f"{error.culprit.op} in {error.culprit.module or 'the model'}"
        faults = [fault.id for fault in error.faults]
        found = {"error": type(error).__name__, "culprit": culprit, "faults": faults, "message": error.message}
        if list(options) == ["precision"] and "\ntry: " in error.message:
            found["try"] = re.search(r"^try: (.*)", error.message, re.MULTILINE)[1]
            found["pasted"] = _tested(name, **options | pasted(error), no_diagnosis=True)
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
    if segment_ops:
        limit_segments(segment_ops)
    started = time.monotonic()
    found = _tested(name, precision=precision)
    if not segment_ops:
        write_atomically(FOLDER / f"{name}-{precision}.json", json.dumps(found).encode())
    print(f"{name} at {precision}, {time.monotonic() - started:.0f} s: {found.get('message') or found}", flush=True)


def table(found: dict[tuple[str, str], dict[str, Any]]) -> str:
    def cell(result: dict[str, Any]) -> str:
        if "error" not in result:
            new = "" if result["new_inputs"] == "passes" else "; **fails on the new inputs**"
            return f"passes, {result['db']:.0f} dB{new}"
        blame = re.search(r"blame: \w+", result.get("message", ""))
        parts = [blame[0] if blame else result["error"], result.get("culprit"), *result.get("faults", ())]
        cause = ", ".join(filter(None, parts))
        is_cured = "pasted" in result and "error" not in result["pasted"]
        return f"**fails:** {cause}" + (f"; passes with `{result['try']}`" if is_cured else "")

    rows = [["Architecture", "Kind", *PRECISIONS, "Work-arounds"], ["---"] * (len(PRECISIONS) + 3)]
    for name, architecture in ZOO.items():
        results = [found[name, precision] for precision in PRECISIONS]
        used = {fault: [p for p in PRECISIONS if fault in found[name, p].get("workarounds", ())] for fault in CATALOGUE}
        listed = [fault + ("" if at[1:] else f" ({at[0]})") for fault, at in used.items() if at]
        rows.append([name + " †" * architecture.held_back, architecture.kind, *map(cell, results), ", ".join(listed)])
    counts = [f"{sum('error' not in found[name, each] for name in ZOO)} at {each}" for each in PRECISIONS]
    lines = ("| " + " | ".join(row) + " |\n" for row in rows)
    verified = [each["new_inputs"] for each in found.values() if "new_inputs" in each]
    new_inputs = f"{verified.count('passes')} of the {len(verified)} files pass."
    figures = {"total": len(ZOO), "counts": " and ".join(counts), "batches": CALIBRATION_CALLS}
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
    parser.add_argument("--precision", action="append", choices=_ALL)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--segment-ops", type=int, help="read the ops in segments of this many, and write no page")
    options = parser.parse_args()
    cases = [(name, each) for name in options.names or ZOO for each in options.precision or _ALL]
    cases = [case for case in cases if options.names or not (FOLDER / f"{'-'.join(case)}.json").exists()]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(try_one, *case, options.segment_ops) for case in cases]:
            future.result()
    paths = {(name, each): FOLDER / f"{name}-{each}.json" for name in ZOO for each in _ALL}
    if not options.segment_ops and all(path.exists() for case, path in paths.items() if case[1] in PRECISIONS):
        found = {case: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}
        write_atomically(harness.ROOT / "docs" / "zoo.md", table(found))


if __name__ == "__main__":
    main()
