"""Input lists as ExecuTorch's Qualcomm CLI takes them: a line per inference, its files in order or as NAME:=FILE.

A line that starts with # or %, as qnn-net-run's list of outputs does, is skipped.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from pytest_qnn.errors import InputError
from pytest_qnn.graph.inputs import check_tensor
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.pipeline.artifacts import load_tensor
from pytest_qnn.toolchain.pte import Method, TensorSpec
from pytest_qnn.util.files import read_bytes, read_text


def read_input_list(path: Path, method: Method, names: Sequence[str]) -> list[Tensors]:
    """`names` are the inputs' names in order, if the program records them."""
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
    """Relative to the list, or to the working directory as ExecuTorch has it, but never a guess between the two."""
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
