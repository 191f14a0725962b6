"""Run a QNN .pte, or replay a failed test's folder, on the emulator or a device."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_qnn.cli.flags import TARGET_SETTINGS, add_settings, given_settings
from pytest_qnn.errors import ExecutionError, InputError, NotDelegated
from pytest_qnn.records import HtpNode, Soc
from pytest_qnn.settings import Settings, resolve_arguments
from pytest_qnn.toolchain.pte import Method, read_method, read_methods, read_pte
from pytest_qnn.util.files import refuse_foreign, write_atomically, write_document
from pytest_qnn.util.names import plural
from pytest_qnn.util.progress import Progress
from pytest_qnn.util.tables import printable

if TYPE_CHECKING:
    from pytest_qnn.graph.tensors import Tensors
    from pytest_qnn.pipeline.artifacts import Replay
    from pytest_qnn.targets.base import Job
    from pytest_qnn.targets.target import Target

progress = Progress()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.pte|FOLDER")
    parser.add_argument("-i", "--input-list", "--input_list", type=Path, metavar="FILE", help="a line per inference")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("qnn-output"), metavar="DIR", help="default: qnn-output"
    )
    parser.add_argument("--method", help="default: forward, or the only one")
    add_settings(parser, *TARGET_SETTINGS, "profile", "iterations", "warmup", "profile_level")


def main(options: argparse.Namespace) -> int:
    is_folder = options.model.is_dir()
    path = options.model / "model.pte" if is_folder else options.model
    pte = None if is_folder and not path.exists() else read_pte(path)
    if not (is_folder or options.input_list):
        raise InputError("pass --input-list FILE, with one line of .pt or raw files per inference.")
    with progress("loading torch"):
        from pytest_qnn.pipeline.artifacts import Replay

    replay = Replay(options.model) if is_folder else None
    if replay and pte is None:
        raise replay.stored_error("there is nothing to run, since the test failed before it had a program")
    assert pte is not None
    if replay and (options.input_list or options.method not in (None, replay.case.method)):
        options.method = options.method or replay.case.method
        replay = None  # what it expects belongs to the test's own inputs
    if replay and replay.case.error == NotDelegated.__name__:
        raise replay.stored_error("right outputs would not make the test pass, since ops of its program are on the CPU")
    if replay and replay.caveat:
        print(f"note: {replay.caveat}")
    try:
        outputs = _run(options, pte, replay)
    except ExecutionError as error:
        if replay and replay.case.error == type(error).__name__:
            raise replay.stored_error(f"{error.message}\nThe test had failed in the same stage") from None
        raise
    if replay and (failure := replay.error_for(outputs)):
        raise failure
    if replay and replay.expectation:
        which = "the outputs of these calls" if replay.caveat else "the outputs"
        print(f"{which} match the test's references; a replay does not check each op")
    else:
        print("the outputs were not compared with anything")
    return 0


def _run(options: argparse.Namespace, pte: bytes, replay: Replay | None) -> Sequence[Tensors]:
    from pytest_qnn.cli.run_files import OutputFolder, read_input_list
    from pytest_qnn.graph.storage import lazy_map
    from pytest_qnn.graph.tensors import describe
    from pytest_qnn.pipeline.masks import check_masks
    from pytest_qnn.pipeline.saved import read_record
    from pytest_qnn.targets.base import UNSHARED, Job
    from pytest_qnn.targets.target import open_target

    saved = None if options.model.is_dir() else read_record(options.model, pte)
    if saved:
        print(printable(f"{options.model.name} was {saved}"))
    methods = read_methods(pte)
    only = [method.name for method in methods.values() if method.partitions]
    name = replay.case.method if replay else options.method or (only[0] if len(only) == 1 else "forward")
    method = read_method(pte, name)
    if saved and (inputs := saved.of(name).inputs):
        print(printable(f"it takes, in this order: {', '.join(map(' '.join, inputs))}"))
    given = given_settings(options)
    soc = _soc(method, resolve_arguments(given))
    settings = resolve_arguments(given | {"soc": soc})
    if settings.profile:
        refuse_foreign(options.output / "performance.json", "pytest-qnn performance")
        for dump in ("etdump.etdp", "cycles.etdp"):
            refuse_foreign(options.output / dump, "ED00")
    names = methods["input_order"].strings if "input_order" in methods else ()
    calls = read_input_list(options.input_list or options.model / "input_list.txt", method, names)
    folder = OutputFolder(options.output, len(calls), len(method.outputs))
    expectation = replay.expectation if replay else None
    shapes = [[tensor.shape for tensor in call] for call in expectation.floats] if expectation else None
    job = Job(pte, method, calls, soc, shapes)
    check_masks(saved.all_masks.get(name, {}) if saved else {}, calls)
    for warning in [*settings.warnings, *([UNSHARED] if settings.shared_buffer and not method.shared_buffer else [])]:
        print(f"warning: {warning}")

    with contextlib.closing(open_target(settings)) as target:
        with progress(f"running {plural(len(calls), 'input')} on the {target.settings.target}"):
            execution = target.run(job, settings)
        folder.write(execution.outputs)
        where = f"device {execution.device}" if execution.device else "the emulator"
        print(f"ran {plural(len(calls), 'input')} for {soc} on {where}")
        if execution.runtime:
            print(printable(execution.runtime))
        print(f"outputs: {', '.join(map(describe, execution.outputs[0]))} in {options.output / 'Result_*'}")
        if settings.profile:
            _profile(target, job, settings, execution.outputs[0], saved.htp_nodes if saved else (), options.output)
    return lazy_map(job.in_floats, execution.outputs)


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
    from pytest_qnn.records import plain
    from pytest_qnn.toolchain.sdk import versions

    with progress("profiling the first input"):
        timer = Timer(target, job, settings, outputs, latency.layer_names(nodes))
        profile, dump = timer.time()
        try:
            counted = timer.count_cycles(profile)
        except Uncounted as error:
            counted = None
            print(f"warning: {error}")
    dumps = {"etdump.etdp": dump} if dump else {}
    tables = export.to_plain(ETDump(dump), profile.warmup) if dump else {}
    if counted:
        profile = counted.profile
    if counted and counted.etdump:
        dumps["cycles.etdp"] = counted.etdump
        tables["ops"] = export.to_plain(ETDump(counted.etdump), min(profile.warmup, COUNTING_WARMUP))["ops"]
    for name, data in dumps.items():
        write_atomically(folder / name, data)
    content = {"soc": job.soc.name, "toolchain": versions(), **plain(profile)}
    write_document(folder / "performance.json", "performance", 1, content | tables)
    beside = f", with {' and '.join(dumps)}" if dumps else ""
    print(latency.describe(profile), f"profile: {folder / 'performance.json'}{beside}", sep="\n")
