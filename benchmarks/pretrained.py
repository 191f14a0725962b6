"""Take ten pretrained models to a saved file, and print their table: `python -m benchmarks.pretrained [NAME ...]`.

Each gets a process and an empty cache of its own. If its test fails with a `try:` line, that is pasted once. Results
and logs are kept in `qnn-artifacts/pretrained`, so a run that was stopped goes on. Names are always run again.
With `--speed`, it times the named models with one call instead: the stock path, a cold test and its unchanged rerun.
It needs `.[models]` and `espeak-ng`.
"""

import argparse
import contextlib
import json
import os
import re
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.pretrained_models import JUDGED, MODELS, Pretrained
from benchmarks.stock import lower_and_run
from pytest_qnn import Pipeline, QnnError
from pytest_qnn.util.files import write_atomically
from pytest_qnn.util.tables import table
from tests.helpers import pasted

SOC = "SM8750"
FOLDER = harness.ROOT / "qnn-artifacts" / "pretrained"
_TARGET_CALLS = 1
_JUDGED_AT_FP16 = 2  # there, no module can stand in, so all calls run


def _tested(pipeline: Pipeline, model: Pretrained, **changes: Any) -> dict[str, Any]:
    first, *more = model.calls[: _JUDGED_AT_FP16 if model.precision == "fp16" else JUDGED]
    options: dict[str, Any] = {"precision": model.precision, "workarounds": True, "target_calls": _TARGET_CALLS}
    options |= {"more_inputs": more, "calibration": model.calls[JUDGED:], "check": model.check}
    options["no_diagnosis"] = not model.advised
    try:
        result = pipeline.export_and_verify(model.module.eval(), first, **options | changes)
    except QnnError as error:
        print(error, flush=True)
        if not changes and (line := re.search(r"^try: (.*)", error.message, re.MULTILINE)):
            return _tested(pipeline, model, **pasted(error)) | {"pasted": line[1]}
        faults = dict.fromkeys(fault.id for each in (error, *error.others) for fault in each.faults)
        return {"culprit": error.culprit and error.culprit.op, "faults": list(faults)}
    print(*result.notes, sep="\n")
    return {
        "figure": next(note.rpartition("with ")[2] for note in result.notes if note.startswith("check=")),
        "db": result.accuracy.sqnr_db,
        "megabytes": len(result.program.pte) / 1e6,
        "simulated": result.simulated_calls,
        "workarounds": sorted({fault.id for fault in result.workarounds}),
    }


def to_a_saved_file(name: str, folder: Path) -> dict[str, Any]:
    model = MODELS[name]()
    with contextlib.closing(Pipeline(SOC, cache_dir=folder / "cache", save_programs=folder / "saved")) as pipeline:
        found = _tested(pipeline, model)
    found |= {"inputs": model.inputs, "precision": model.precision, "check": repr(model.check)}
    return found | {"saved": any(folder.glob("saved/*.pte"))}


class _FlatInputs(torch.nn.Module):
    """The stock path takes only positional tensors, and returns only tensors."""

    def __init__(self, module: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module = module
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = self.module(**dict(zip(self.names, inputs, strict=True))) if self.names else self.module(*inputs)
        return outputs if isinstance(outputs, torch.Tensor) else outputs.to_tuple()


def timed(name: str, folder: Path, path: str) -> dict[str, Any]:
    """One call, on the stock path or in a test. The time leaves out the imports and the loading of the model."""
    model = MODELS[name]()
    first, calibration = model.calls[0], model.calls[JUDGED:]
    with contextlib.closing(Pipeline(SOC, cache_dir=folder / "cache")) as pipeline:
        if path == "inspect":
            return vars(pipeline.inspect(model.module.eval(), first, precision=model.precision).estimate)
        started, used = time.monotonic(), resource.getrusage(resource.RUSAGE_SELF)
        if path == "stock":
            names = list(first) if isinstance(first, dict) else []
            first, *calibration = (tuple(call.values()) if names else (call,) for call in (first, *calibration))
            lower_and_run(_FlatInputs(model.module, names).eval(), first, SOC, model.precision, calibration)
        else:
            options = {"precision": model.precision, "calibration": calibration, "check": model.check}
            pipeline.export_and_verify(model.module.eval(), first, workarounds=True, no_diagnosis=True, **options)
        return {"seconds": time.monotonic() - started, "cpu_seconds_before": used.ru_utime + used.ru_stime}


def _in_a_process(name: str, folder: Path, path: str) -> dict[str, Any]:
    FOLDER.mkdir(parents=True, exist_ok=True)
    usage = harness.watch(FOLDER / f"{name}-{path}.log", "-m", "benchmarks.pretrained", name, "--one", path, folder)
    found = json.loads((folder / "found.json").read_text()) | {"usage": usage._asdict()}
    print(f"{name}, {path}: {found}", flush=True)
    return found


def _add_to_the_table(name: str) -> None:
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    (FOLDER / name).mkdir(parents=True)
    write_atomically(FOLDER / f"{name}.json", json.dumps(_in_a_process(name, FOLDER / name, "table")))


def print_the_table() -> None:
    header = ["Model", "Input", "Precision", "Check", "Reached", "SQNR", "File", "CPU minutes", "Memory"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    pastes = []
    for name in (name for name in MODELS if (FOLDER / f"{name}.json").exists()):
        found = json.loads((FOLDER / f"{name}.json").read_text())
        precision = found["precision"]
        if "pasted" in found:
            precision += ", then a paste"
            pastes.append(f"- {name}: `{found['pasted']}`")
        row = [name, found["inputs"], precision, f"`{found['check']}`"]
        if found["saved"]:
            row += [found["figure"], f"{found['db']:.0f} dB", f"{found['megabytes']:.0f} MB"]
        else:
            row += [f"**no file:** {', '.join(found.get('faults', ())) or found.get('culprit')}", "", ""]
        row += [f"{found['usage']['cpu_seconds'] / 60:.1f}", f"{found['usage']['peak_gb']:.1f} GB"]
        print("| " + " | ".join(row) + " |")
    print("", *pastes, sep="\n")


def print_the_speed(names: list[str]) -> None:
    rows = []
    for name in names:
        with harness.scratch() as folder:
            stock, cold, rerun, estimate = (
                _in_a_process(name, folder, path) for path in ("stock", "cold", "rerun", "inspect")
            )
        cpu_seconds = cold["usage"]["cpu_seconds"] - cold["cpu_seconds_before"]
        ratios = [estimate["cpu_seconds"] / cpu_seconds, estimate["memory_bytes"] / 2**30 / cold["usage"]["peak_gb"]]
        rows.append([name, stock["seconds"], cold["seconds"], rerun["seconds"], *ratios])
    header = ["model", "stock s", "cold s", "rerun s", "estimated / measured CPU time", "and memory"]
    print(*table(header, rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        (name,), path, folder = options.names, options.one[0], Path(options.one[1])
        found = to_a_saved_file(name, folder) if path == "table" else timed(name, folder, path)
        write_atomically(folder / "found.json", json.dumps(found))
    elif options.speed:
        print_the_speed(options.names)
    else:
        os.environ["OMP_NUM_THREADS"] = "1"  # torch's idle threads spin, which would count as CPU time
        names = options.names or [name for name in MODELS if not (FOLDER / f"{name}.json").exists()]
        with ThreadPoolExecutor(options.workers) as pool:
            list(pool.map(_add_to_the_table, names))
        print_the_table()


if __name__ == "__main__":
    main()
