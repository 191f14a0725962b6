"""Reading and writing the files that users keep."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from pytest_qnn.errors import InputError


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-qnn"


def write_atomically(path: Path, *parts: bytes | str) -> None:
    """A reader sees the old file or the new one, whatever kills the writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            for part in parts:
                file.write(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def starts_with_mark(path: Path, mark: str) -> bool:
    """Whether the file names itself near its start, in UTF-8 or UTF-16. The rest may be damaged."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return mark.encode() in file.read(1024).replace(b"\0", b"")
    return False


def refuse_foreign(path: Path, mark: str) -> None:
    if path.is_file() and path.stat().st_size and not starts_with_mark(path, mark):
        raise InputError(f"{path} holds something else, and would be overwritten. Move it, or choose another place.")


def read_bytes(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None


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


def write_document(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write JSON that names its format and version."""
    document = {"format": f"pytest-qnn {kind}", "version": version, **content}
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False), "\n")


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
