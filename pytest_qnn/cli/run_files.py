"""The files of `pytest-qnn run`: the input list that it reads, and the folder that it writes its outputs to.

An input list is as ExecuTorch's Qualcomm CLI takes it: a line per inference, its files in order or as NAME:=FILE.
A line that starts with # or %, as qnn-net-run's list of outputs does, is skipped.
"""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from pytest_qnn.errors import InputError
from pytest_qnn.graph.inputs import check_tensor
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.pipeline.artifacts import load_tensor
from pytest_qnn.toolchain.cache import hash_files
from pytest_qnn.toolchain.pte import Method, TensorSpec
from pytest_qnn.util.files import (
    read_bytes,
    read_document_as,
    read_text,
    refuse_foreign,
    starts_with_mark,
    write_document,
)

_KIND = "outputs"


def read_input_list(path: Path, method: Method, names: Sequence[str]) -> list[Tensors]:
    """Load the calls of an input list. `names` are the inputs' names in order, if the program records them."""
    calls = []
    for number, line in enumerate(read_text(path, "input list").split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "%")):
            try:
                files = _in_order(line, len(method.inputs), names)
                calls.append(
                    tuple(_load(_find(f, path.parent), spec) for f, spec in zip(files, method.inputs, strict=True))
                )
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error.message}") from None
    if not calls:
        raise InputError(f"{path} lists no inputs. Give one line of files per inference.")
    return calls


def _in_order(line: str, count: int, names: Sequence[str]) -> list[str]:
    words = [word.rpartition(":=")[::2] for word in _words(line)]
    if len(words) != count:
        raise InputError(f"the program takes {count} inputs, and the line has {len(words)}. Quote names with spaces.")
    given = dict(words)
    if set(given) == {""} or (count == 1 and not names):
        return [file for _, file in words]
    if not names:
        raise InputError("the program does not record its inputs' names. List the files in order, without NAME:=.")
    if set(given) != set(names):
        raise InputError(f"name each input once, as NAME:=FILE. The program's inputs are {', '.join(names)}.")
    return [given[name] for name in names]


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""  # in a list from Windows, a backslash separates folders
    try:
        return list(lexer)
    except ValueError:
        raise InputError(
            "a quotation mark is not closed. Put a name that has an apostrophe in double quotes."
        ) from None


def _find(name: str, beside: Path) -> Path:
    """Find a file beside the list, or in the working directory as ExecuTorch does. Refuse to guess between the two."""
    spellings = (name, name.replace("\\", "/"))
    found = {path.resolve() for text in spellings for path in (beside / text, Path(text)) if path.is_file()}
    if len(found) > 1:
        raise InputError(f"{name} exists both beside the list and in the working directory. Give its full path.")
    if not found:
        raise InputError(f"{name} is neither beside the list nor in the working directory. Check the path.")
    return found.pop()


def _load(path: Path, spec: TensorSpec | None) -> torch.Tensor:
    if spec is None:
        raise InputError("the program has an input that is not a tensor, which no runner can pass.")
    if path.suffix.lower() in (".pt", ".pth"):
        tensor = load_tensor(path)
    elif (size := path.stat().st_size) == spec.nbytes:
        tensor = RawTensor(read_bytes(path, "input", size), spec.dtype, spec.shape).tensor()
    else:
        raise InputError(f"{path} has {size} bytes, and a raw {spec} has {spec.nbytes}. Check its type and shape.")
    check_tensor(str(path), tensor)
    return tensor


@dataclass(frozen=True)
class _Listing:
    files: dict[str, str]  # the hash of each, by its path in the folder


class OutputFolder:
    """The folder of outputs, which may hold other programs' files too.

    A `.pt` does not say who wrote it, so a listing does. A file that has changed since is no longer ours.
    """

    def __init__(self, folder: Path, calls: int, outputs: int) -> None:
        self._folder = folder
        self._listing = folder / "outputs.json"
        refuse_foreign(self._listing, f"pytest-qnn {_KIND}")
        listed = read_document_as(_Listing, self._listing, _KIND, 1).files if self._listing.exists() else {}
        found = {path: listed.get(self._name(path)) for path in folder.glob("Result_*/output_*.pt")}
        self._ours = {path for path, digest in found.items() if digest and digest == hash_files([path])}
        wanted = (self._path(call, index) for call in range(calls) for index in range(outputs))
        if foreign := next((path for path in wanted if path in found and path not in self._ours), None):
            raise InputError(
                f"{foreign} is not listed in {self._listing.name} as an earlier output, and would be overwritten. "
                "Move it away, or choose another --output."
            )

    def write(self, outputs: Sequence[Tensors]) -> None:
        """Save the outputs. An earlier run's files go first, since they would pass for this one's."""
        for path in self._ours:
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
        if starts_with_mark(self._folder / "performance.json", "pytest-qnn performance"):
            paths = [self._folder / "etdump.etdp", self._folder / "cycles.etdp"]
            dumps = [path for path in paths if starts_with_mark(path, "ED00")]
            for path in (self._folder / "performance.json", *dumps):
                path.unlink()
        files = {}
        try:
            for call, tensors in enumerate(outputs):
                for index, tensor in enumerate(tensors):
                    path = self._path(call, index)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    torch.save(tensor, path)
                    files[self._name(path)] = hash_files([path])
        finally:
            write_document(self._listing, _KIND, 1, {"files": files})

    def _path(self, call: int, index: int) -> Path:
        return self._folder / f"Result_{call}" / f"output_{index}.pt"

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()
