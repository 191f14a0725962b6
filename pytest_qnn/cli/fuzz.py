"""Generate cases, and look for faults of the toolchain that the catalogue lacks. Run it again to resume."""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path

from pytest_qnn.cli.flags import TARGET_SETTINGS, add_settings, given_settings
from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.errors import InputError
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.settings import resolve_arguments
from pytest_qnn.socs import DEFAULT_SOC
from pytest_qnn.targets.target import open_target
from pytest_qnn.util.locks import sole_writer

_SOURCES = ("graphs", "opinfo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=float, default=10, help="no case is begun after this (default: 10)")
    parser.add_argument("--source", choices=_SOURCES, help="small graphs, or PyTorch's samples (default: both)")
    parser.add_argument("-o", "--output", type=Path, default=Path("qnn-fuzz"), metavar="DIR", help="default: qnn-fuzz")
    parser.add_argument("-n", "--workers", type=int, metavar="N", help="default: one for each core")
    parser.add_argument("--no-catalogue", action="store_true", help="treat the known faults as new")
    add_settings(parser, *TARGET_SETTINGS, "precision", "seed")


def main(options: argparse.Namespace) -> int:
    given = {"timeout": 120} | given_settings(options)
    settings = resolve_arguments(given)
    workers = options.workers or len(os.sched_getaffinity(0))
    if not (options.minutes >= 0 and workers > 0):
        raise InputError("--minutes must be at least 0, and --workers at least 1.")
    soc, *others = settings.soc or (DEFAULT_SOC,)
    precisions = [name for name in settings.precision if not PRECISIONS[name].missing_on(soc)]
    if others or not precisions:
        raise InputError("pass one --soc, and a --precision that it has. `pytest-qnn socs` lists them.")
    from pytest_qnn.generate.journal import Journal, summarize
    from pytest_qnn.toolchain.loading import load_toolchain
    from pytest_qnn.toolchain.sdk import versions

    if settings.over_ssh:  # only the preflight tells a board from an emulator
        settings = open_target(settings).settings
    with sole_writer(options.output):
        search_of = {"seed": settings.seed, "soc": soc.name, "target": settings.target, "toolchain": versions()}
        journal = Journal(options.output, search_of)
        if options.minutes:
            load_toolchain(not settings.no_speedups)
            from pytest_qnn.generate.search import Worker, cases_left, search
            from pytest_qnn.toolchain.warm_up import warm_up

            if not settings.no_speedups:
                warm_up()
            sources = [options.source] if options.source else _SOURCES
            cases = cases_left(sources, precisions, journal, settings.seed)
            worker = Worker(soc, given, settings.seed, catalogue=not options.no_catalogue)
            with contextlib.suppress(KeyboardInterrupt), mkldnn_off_on_amd():
                search(worker, cases, journal, workers, options.minutes * 60)
        lines, new = summarize(journal, catalogue=not options.no_catalogue)
    print(f"{soc}, on the {settings.target}", *lines, sep="\n")
    return 1 if new else 0
