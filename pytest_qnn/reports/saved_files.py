"""The folder of `--qnn-save-programs`, which holds only what each test's latest run has verified. It needs no torch."""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path

from pytest_qnn.errors import InputError, SetupError
from pytest_qnn.util.files import read_document, starts_with_mark

KIND = "saved program"
VERSION = 2


def stem_of(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name.rpartition("::")[2]).strip("-.")[:120] or "program"


def is_record(path: Path) -> bool:
    return starts_with_mark(path, f"pytest-qnn {KIND}")


def remove_program(pte: Path) -> None:
    pte.unlink(missing_ok=True)
    pte.with_suffix(".json").unlink(missing_ok=True)


def set_aside(folder: Path, test: str, soc: str, aside: Path) -> list[Path]:
    """Move away what earlier runs of this test have saved for this SoC, at any precision. It gives the new paths."""
    moved = []
    for record in filter(is_record, sorted(folder.glob(f"{stem_of(test)}*-{soc}-*.json"))):
        with contextlib.suppress(InputError):  # a record that cannot be read is not known to be this test's
            if re.fullmatch(rf"{re.escape(test)}( #[0-9]+)?", str(read_document(record, KIND, VERSION).get("name"))):
                try:
                    aside.mkdir(parents=True, exist_ok=True)
                    files = filter(Path.exists, (record.with_suffix(".pte"), record))
                    moved += [Path(shutil.move(file, aside / file.name)) for file in files][:1]
                except OSError as error:
                    raise SetupError(f"cannot move {record} to {aside}: {error.strerror}. Move it yourself.") from None
    return moved
