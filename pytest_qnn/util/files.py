"""Reading and writing the files that users keep, and finding the package's own."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pytest_qnn.errors import InputError

TEXT_LIMIT = 256 << 20
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/[0-9]+)|/proc/self/fd/[0-9]+")
# Before a mark may stand the opening of a document, or a FlatBuffer's size and offset.
_BEFORE_A_MARK = r'\s*(?:\{\s*"format"\s*:\s*"|.{0,7}\x00)?'
_MAKE_IT_AGAIN = "Restore it, or make it again."
_Shape = TypeVar("_Shape")
_PACKAGE = Path(__file__).parents[1]
INSTALLED_SUITE = _PACKAGE / "_suite"


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-qnn"


def write_atomically(path: Path, *parts: bytes | str) -> None:
    """Write a file whole or not at all.

    A reader sees the old file or the new one, whatever kills the writer. A link is followed, and stays a link.
    """
    data = (part.encode(errors="backslashreplace") if isinstance(part, str) else part for part in parts)
    try:
        if _is_stream(path):
            with path.open("ab") as file:
                file.writelines(data)
        else:
            replace_atomically(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _is_stream(path: Path) -> bool:
    """Whether it is a FIFO, a device, or a name for an open descriptor, even one that a shell has pointed at a file."""
    return bool(_DESCRIPTOR.fullmatch(str(path))) or (path.exists() and not path.is_file())


def replace_atomically(path: Path, data: Iterable[bytes]) -> None:
    """Put a new file in the place of whatever has this name, once all its data is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def starts_with_mark(path: Path, mark: str) -> bool:
    """Whether the file begins with `mark`, a regular expression, or is a document of that format.

    The rest may be damaged. A file that merely mentions the mark is someone else's.
    """
    import webencodings

    with contextlib.suppress(OSError, InputError, ValueError, RecursionError), path.open("rb") as file:
        start, _ = webencodings.decode(file.read(1024), "utf-8")
        if re.match(f"{_BEFORE_A_MARK}(?:{mark})", start, re.DOTALL):
            return True
        if start.startswith("{"):  # a tool may have put the keys in another order
            document, _ = json.JSONDecoder().raw_decode(read_text(path, "file"))
            return bool(document.get("format") == mark)
    return False


def refuse_foreign(path: Path, *marks: str) -> None:
    filled = not _is_stream(path) and path.is_file() and path.stat().st_size
    if filled and not any(starts_with_mark(path, mark) for mark in marks):
        raise InputError(f"{path} holds something else, and would be overwritten. Move it, or choose another place.")


def read_bytes(path: Path, what: str, limit: int = TEXT_LIMIT) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > limit else file.read((size or min(limit, TEXT_LIMIT)) + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if size > limit or len(data) > (limit if size else min(limit, TEXT_LIMIT)):
        raise InputError(f"the {what} {path} is larger than the limit of {limit:,} bytes. Check the path.")
    return data


def full_temporary_folder() -> str | None:
    """Why files cannot be written where the toolchain keeps its own, if they cannot."""
    try:
        with tempfile.TemporaryFile(buffering=0) as file:
            for _ in range(2):  # the first write to a full disk may merely be cut short
                file.write(bytes(1 << 20))
    except OSError as error:
        return str(error.strerror)
    return None


def read_text(path: Path, what: str) -> str:
    """The text of a file as any editor saves it: UTF-8 or UTF-16, with or without a BOM, any line ending."""
    import webencodings

    try:
        text: str = webencodings.decode(read_bytes(path, what), "utf-8", errors="strict")[0]
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise InputError(f"the {what} {path} is not UTF-8 text. Check the path, or save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_document(path: Path, kind: str, version: int, content: dict[str, Any], indent: int | None = 1) -> None:
    """Write JSON that names its format and version, but never over a file of another kind.

    `content` may hold dataclasses. Without `indent`, writing is five times as fast.
    """
    document = {"format": f"pytest-qnn {kind}", "version": version, **content}
    refuse_foreign(path, document["format"])
    write_atomically(path, json.dumps(document, indent=indent, allow_nan=False, default=vars), "\n")


def read_document(path: Path, kind: str, version: int, each: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """Read what `write_document` wrote, refusing other formats and later versions. `each` may convert any object."""
    try:
        hooks: Any = {"parse_constant": _finite, "parse_float": _finite, "object_hook": each}
        document = json.loads(read_bytes(path, f"{kind} file"), **hooks)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. {_MAKE_IT_AGAIN}") from None
    if not isinstance(document, dict) or document.get("format") != f"pytest-qnn {kind}":
        raise InputError(f"{path} is not a pytest-qnn {kind} file. Check the path.")
    check_version(path, document.get("version"), version)
    return document


def read_document_as(shape: type[_Shape], path: Path, kind: str, version: int, fix: str = _MAKE_IT_AGAIN) -> _Shape:
    """Read a document into the dataclass `shape`. `fix` tells the user how to replace a damaged one."""
    return parse_as(shape, json.dumps(read_document(path, kind, version)), str(path), fix)


def parse_as(shape: type[_Shape], text: str, source: str, fix: str = _MAKE_IT_AGAIN) -> _Shape:
    """JSON as a dataclass or a NamedTuple, with every type checked. `__post_init__` may raise a ValueError.

    Fields that a later release has added become attributes, so that writing the value again loses nothing.
    """
    from pydantic import ValidationError

    try:
        parsed: _Shape = _adapter()(shape).validate_json(text, strict=True, extra="allow")
    except ValidationError as error:
        first = error.errors()[0]
        place = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise InputError(f"{source} is damaged{place}: {first['msg']}. {fix}") from None
    return parsed


@functools.cache
def _adapter() -> Any:
    """Return pydantic's TypeAdapter with a cache, since building a validator takes far longer than using it."""
    from pydantic import TypeAdapter

    return functools.cache(TypeAdapter)


def check_version(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is damaged: it has no format version. {_MAKE_IT_AGAIN}")
    if found > newest:
        raise InputError(
            f"{path} has format version {found}, and this release reads up to {newest}. Upgrade pytest-qnn."
        )


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def suite_root() -> Path:
    """The folder that holds `tests/htp` and `golden`: inside the wheel, or else the clone that is installed."""
    return INSTALLED_SUITE if INSTALLED_SUITE.is_dir() else _PACKAGE.parent
