"""The folder that `pytest-qnn run` writes its outputs to, which may hold other programs' files too."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from pytest_qnn.errors import InputError
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.keys import hash_files
from pytest_qnn.util.files import read_document_as, refuse_foreign, starts_with_mark, write_document

_KIND = "outputs"


@dataclass(frozen=True)
class _Listing:
    files: dict[str, str]  # the hash of each, by its path in the folder


class OutputFolder:
    """A `.pt` does not say who wrote it, so a listing does. A file that has changed since is no longer ours."""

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
        """An earlier run's files go first, since they would pass for this one's."""
        for path in self._ours:
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
        if starts_with_mark(self._folder / "performance.json", "pytest-qnn performance"):
            dumps = [
                path for name in ("etdump.etdp", "cycles.etdp") if starts_with_mark(path := self._folder / name, "ED00")
            ]
            for path in (self._folder / "performance.json", *dumps):
                path.unlink()
        files = {}
        try:
            for call, tensors in enumerate(outputs):
                for index, tensor in enumerate(tensors):
                    (path := self._path(call, index)).parent.mkdir(parents=True, exist_ok=True)
                    torch.save(tensor, path)
                    files[self._name(path)] = hash_files([path])
        finally:
            write_document(self._listing, _KIND, 1, {"files": files})

    def _path(self, call: int, index: int) -> Path:
        return self._folder / f"Result_{call}" / f"output_{index}.pt"

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()
