"""Reading and writing the files that users keep."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_qnn.errors import InputError

TEXT_LIMIT = 256 << 20
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/[0-9]+)|/proc/self/fd/[0-9]+")


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-qnn"


def write_atomically(path: Path, *parts: bytes | str) -> None:
    """A reader sees the old file or the new one, whatever kills the writer. A link is followed, and stays a link."""
    data = (part.encode(errors="backslashreplace") if isinstance(part, str) else part for part in parts)
    try:
        if _is_stream(path):
            with path.open("ab") as file:
                file.writelines(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _is_stream(path: Path) -> bool:
    """A FIFO, a device, or a name for an open descriptor, even if a shell has pointed that at a file."""
    return bool(_DESCRIPTOR.fullmatch(str(path))) or (path.exists() and not path.is_file())


def _replace(path: Path, data: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def starts_with_mark(path: Path, mark: str) -> bool:
    """Whether the file names itself near its start, in UTF-8 or UTF-16. The rest may be damaged."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return mark.encode() in file.read(1024).replace(b"\0", b"")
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
    """Write JSON that names its format and version. Without `indent`, that is five times as fast."""
    document = {"format": f"pytest-qnn {kind}", "version": version, **content}
    write_atomically(path, json.dumps(document, indent=indent, allow_nan=False), "\n")


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `write_document` wrote, refusing other formats and later versions."""
    try:
        document = json.loads(read_bytes(path, f"{kind} file"), parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or make it again.") from None
    if not isinstance(document, dict) or document.get("format") != f"pytest-qnn {kind}":
        raise InputError(f"{path} is not a pytest-qnn {kind} file. Check the path.")
    check_version(path, document.get("version"), version)
    return document


def check_version(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is damaged: it has no format version. Restore it, or make it again.")
    if found > newest:
        raise InputError(
            f"{path} has format version {found}, and this release reads up to {newest}. Upgrade pytest-qnn."
        )


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
