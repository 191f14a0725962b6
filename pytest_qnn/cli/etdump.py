"""Print an ETDump's tables, or write them as JSON, CSV or a trace for Perfetto."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from pytest_qnn.errors import InputError
from pytest_qnn.profiling import export
from pytest_qnn.profiling.dump import ETDump
from pytest_qnn.util.files import refuse_foreign, write_atomically

_FORMATS = {"table": export.to_text, "json": export.to_json, "csv": export.to_csv, "trace": export.to_trace}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--format", choices=_FORMATS, help="default: by the output's suffix, else table")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--warmup", type=int, default=0, metavar="N", help="drop the first N executions")
    parser.add_argument("--clock", choices=("ns", "cycles"), default="ns", help="what the runtime's clock counted")


def main(options: argparse.Namespace) -> int:
    suffix = options.output.suffix.removeprefix(".").lower() if options.output else ""
    render = _FORMATS.get(options.format or suffix, export.to_text)
    text = render(ETDump(options.file, clock=options.clock), options.warmup)
    if options.output is None:
        sys.stdout.write(text)
    elif options.output.resolve() == options.file.resolve():
        raise InputError("the output would overwrite the dump. Choose another name.")
    else:
        refuse_foreign(options.output, *export.MARKS)
        write_atomically(options.output, text)
    return 0
