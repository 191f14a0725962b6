"""The `pytest-qnn` command. Each subcommand imports what it needs when it runs, so that the quick ones stay quick."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO, cast

from pytest_qnn.cli import coverage, doctor, etdump, faults, fuzz, report, run, socs, suite, watch
from pytest_qnn.errors import InputError, QnnError, SetupError

_FOR_PYTEST = ("suite", "watch")  # they pass all their arguments on


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. Return 0 if all is well, 1 if what was tested failed, and 2 for bad input or set-up."""
    parser = argparse.ArgumentParser(prog="pytest-qnn", description="Test PyTorch ops and models on Qualcomm's NPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (doctor, socs, faults, coverage, run, etdump, report, watch, suite, fuzz):
        name = module.__name__.rpartition(".")[2]
        summary = (module.__doc__ or "").partition("\n")[0]
        usage = f"pytest-qnn {name} [pytest arguments]" if name in _FOR_PYTEST else None
        command = commands.add_parser(name, help=summary, description=module.__doc__, usage=usage)
        command.set_defaults(main=module.main)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    words = list(sys.argv[1:] if arguments is None else arguments)
    own = 1 if words and words[0] in _FOR_PYTEST and words[1:] not in (["-h"], ["--help"]) else len(words)
    options = parser.parse_args(words[:own], argparse.Namespace(rest=words[own:]))
    if words[0] in _FOR_PYTEST:  # pytest takes the streams over, and `watch` has no end but its reader's
        return _status_of(options)
    with ignoring_closed_pipes():
        return _status_of(options)


def _status_of(options: argparse.Namespace) -> int:
    try:
        status: int = options.main(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the command did not finish, so it has no verdict
        drop_output(sys.stdout)
        return 128 + signal.SIGPIPE
    except (QnnError, OSError) as error:
        print(f"pytest-qnn: {type(error).__name__}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError | SetupError | OSError) else 1
    except KeyboardInterrupt:
        return 130
    return status


class _Stream:
    """Drops what is written once the pipe is closed, so that a command under `| head` ends with its own status."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            drop_output(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            drop_output(self._stream)


def drop_output(stream: TextIO) -> None:
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


@contextlib.contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    out = cast(TextIO, _Stream(sys.stdout))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(cast(TextIO, _Stream(sys.stderr))):
        try:
            yield
        finally:
            out.flush()
