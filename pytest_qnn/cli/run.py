"""Run a QNN .pte, or replay a failed test's folder, on the emulator or a device."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_qnn.cli.flags import TARGET_SETTINGS, add_settings, given_settings
from pytest_qnn.errors import InputError
from pytest_qnn.records import HtpNode
from pytest_qnn.settings import Settings, resolve_arguments
from pytest_qnn.socs import Soc
from pytest_qnn.toolchain.pte import Method, read_method, read_methods, read_pte
from pytest_qnn.util.files import refuse_foreign, starts_with_mark, write_atomically, write_document
from pytest_qnn.util.names import plural
from pytest_qnn.util.progress import progress
from pytest_qnn.util.tables import printable

if TYPE_CHECKING:
    from pytest_qnn.graph.tensors import Tensors
    from pytest_qnn.targets.base import Job, Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.pte|FOLDER")
    parser.add_argument("-i", "--input-list", "--input_list", type=Path, metavar="FILE", help="a line per inference")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("qnn-output"), metavar="DIR", help="default: qnn-output"
    )
    parser.add_argument("--method", help="default: forward, or the only one")
    add_settings(parser, *TARGET_SETTINGS, "profile", "iterations", "warmup", "profile_level")


def main(options: argparse.Namespace) -> int:
    replay = options.model.is_dir()
    pte = read_pte(options.model / "model.pte" if replay else options.model)
    methods = read_methods(pte)
    if not (replay or options.input_list):
        raise InputError("pass --input-list FILE, with one line of .pt or raw files per inference.")
    with progress("loading torch"):
        import torch

        from pytest_qnn.accuracy.judging import judge
        from pytest_qnn.cli.input_list import read_input_list
        from pytest_qnn.graph.tensors import describe
        from pytest_qnn.pipeline.artifacts import read_case, stored_mismatch
        from pytest_qnn.pipeline.saved import read_record
        from pytest_qnn.targets.base import UNSHARED, Job
        from pytest_qnn.targets.select import open_target

    if saved := None if replay else read_record(options.model, pte):
        print(printable(f"{options.model.name} was {saved.summary}"))
    name, expectation = read_case(options.model) if replay else (None, None)
    if options.input_list or options.method not in (None, name):
        expectation = None  # it belongs to the test's own inputs
    only = [method.name for method in methods.values() if method.partitions]
    method = read_method(pte, options.method or name or (only[0] if len(only) == 1 else "forward"))
    given = given_settings(options)
    soc = _soc(method, resolve_arguments(given))
    settings = resolve_arguments(given | {"soc": soc})
    if settings.profile:
        refuse_foreign(options.output / "performance.json", "pytest-qnn performance")
        for dump in ("etdump.etdp", "cycles.etdp"):
            refuse_foreign(options.output / dump, "ED00")
    names = methods["input_order"].strings if "input_order" in methods else ()
    calls = read_input_list(options.input_list or options.model / "input_list.txt", method, names)
    shapes = [[tensor.shape for tensor in call] for call in expectation.floats] if expectation else None
    job = Job(pte, method, calls, soc, shapes)
    for warning in settings.warnings + [UNSHARED] * (settings.shared_buffer and not method.shared_buffer):
        print(f"warning: {warning}")

    with contextlib.closing(open_target(settings)) as target:
        with progress(f"running {plural(len(calls), 'input')} on the {settings.target}"):
            execution = target.run(job, settings)
        _remove_earlier_run(options.output)
        for line, outputs in enumerate(execution.outputs):
            (folder := options.output / f"Result_{line}").mkdir(parents=True, exist_ok=True)
            for index, tensor in enumerate(outputs):
                torch.save(tensor, folder / f"output_{index}.pt")
        where = f"device {execution.device}" if execution.device else "the emulator"
        print(f"ran {plural(len(calls), 'input')} for {soc} on {where}")
        print(f"outputs: {', '.join(map(describe, execution.outputs[0]))} in {options.output / 'Result_*'}")
        if settings.profile:
            _profile(target, job, settings, execution.outputs[0], saved.htp_nodes if saved else (), options.output)
    if expectation is None:
        as_the_test = replay and not options.input_list and options.method in (None, name)
        if as_the_test and (same := stored_mismatch(options.model, execution.outputs)):  # that of a task check
            raise same
        print("the outputs were not compared with anything")
    elif mismatch := judge(expectation, execution.outputs).mismatch or stored_mismatch(
        options.model, execution.outputs
    ):
        raise mismatch
    else:
        print("the outputs match the test's references; a replay does not check each op")
    return 0


def _remove_earlier_run(folder: Path) -> None:
    """Its files would pass for this run's. Whatever else the folder holds stays."""
    for path in list(folder.glob("Result_*/output_*.pt")):
        if re.fullmatch(r"Result_[0-9]+/output_[0-9]+\.pt", path.relative_to(folder).as_posix()):
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    if starts_with_mark(folder / "performance.json", "pytest-qnn performance"):
        for name in ("performance.json", "etdump.etdp", "cycles.etdp"):
            (folder / name).unlink(missing_ok=True)


def _soc(method: Method, settings: Settings) -> Soc:
    if not method.socs:
        raise InputError(f"method {method.name!r} has no QNN partition for a known SoC. Lower it with the QNN backend.")
    soc, *others = settings.soc or method.socs[:1]
    if others or soc not in method.socs:
        raise InputError(
            f"the program was compiled for {', '.join(method.socs)}. Pass one of those to --soc, or omit it."
        )
    return soc


def _profile(
    target: Target, job: Job, settings: Settings, outputs: Tensors, nodes: Sequence[HtpNode], folder: Path
) -> None:
    from pytest_qnn.pipeline.timing import COUNTING_WARMUP, Timer, Uncounted
    from pytest_qnn.profiling import export, latency
    from pytest_qnn.profiling.dump import ETDump
    from pytest_qnn.profiling.layers import layer_names
    from pytest_qnn.records import plain
    from pytest_qnn.toolchain.sdk import versions

    with progress("profiling the first input"):
        timer = Timer(target, job, settings, outputs, layer_names(nodes))
        profile, dump = timer.time()
        try:
            counted = timer.count_cycles(profile)
        except Uncounted as error:
            counted = None
            print(f"warning: {error}")
    dumps, tables = {"etdump.etdp": dump}, export.to_plain(ETDump(dump), profile.warmup)
    if counted:
        profile, dumps["cycles.etdp"] = counted
        tables["ops"] = export.to_plain(ETDump(counted.etdump), min(profile.warmup, COUNTING_WARMUP))["ops"]
    for name, data in dumps.items():
        write_atomically(folder / name, data)
    content = {"soc": job.soc.name, "toolchain": versions(), **plain(profile)}
    write_document(folder / "performance.json", "performance", 1, content | tables)
    print(latency.describe(profile), f"profile: {folder / 'performance.json'}, with {' and '.join(dumps)}", sep="\n")
