"""The folder of `--qnn-save-programs`. It changes only when a test has ended, and no program in it is ever deleted.

A run touches a file only if its own test saved it, under that very name, before the run began or in the run itself.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pytest_qnn.errors import InputError, SetupError
from pytest_qnn.settings import Settings
from pytest_qnn.util.files import read_document, starts_with_mark, write_atomically, write_document
from pytest_qnn.util.locks import Stamp, stamp_of, updating

KIND = "saved program"
VERSION = 3


class Candidate(NamedTuple):
    """A program that has passed a check."""

    pte: bytes
    record: dict[str, Any]
    names: list[str]  # of the results that verified it
    lacking: str  # why it cannot be saved, if it cannot
    failed: bool  # whether another check of it has failed


@dataclass
class Update:
    """What became of the files of one test."""

    saved: dict[str, str] = field(default_factory=dict)  # the path of each result's program, by the result's name
    lines: list[str] = field(default_factory=list)  # for the summary


def digest_of(pte: bytes) -> str:
    return hashlib.sha256(pte).hexdigest()


def is_record(path: Path) -> bool:
    return starts_with_mark(path, f"pytest-qnn {KIND}")


def without_number(name: str) -> str:
    """The test that a result's name belongs to. It is empty for a script."""
    return re.sub(r" #[0-9]+$", "", name)


class SavedPrograms:
    """The folder as one run sees it. A program is named here by the path of its `.pte`."""

    def __init__(self, folder: Path, superseded: Path, root: Path | None) -> None:
        """`root` is that of pytest's project, and None for a script."""
        self._folder = folder
        self._superseded = superseded
        # It is relative, so that a project can be moved or cloned together with its folder.
        self._project = os.path.relpath(os.path.realpath(root), os.path.realpath(folder)) if root else ""
        self._stamps: dict[Path, Stamp] = {path: _stamp(path) for path in self._programs()}

    @classmethod
    def of(cls, settings: Settings, root: Path | None = None) -> SavedPrograms | None:
        if not settings.save_programs:
            return None
        return cls(settings.save_programs, settings.artifacts_dir / "superseded", root)

    def after_a_pass(self, test: str, soc: str, candidates: Sequence[Candidate]) -> Update:
        """Save the test's programs in place of its earlier ones."""
        update = Update(lines=_refusals(candidates))
        ready = [each for each in candidates if not each.lacking]
        with self._changing(make=bool(ready)):
            earlier = self._programs_of(test, soc)
            replaced = list(earlier)
            if not ready or len(ready) < len(candidates):
                names = {each.record["name"] for each in ready}
                replaced = [path for path, name in earlier.items() if name in names]
            self._exchange(ready, replaced, "its test has saved another program", update)
        update.lines += [_kept(path, "saved nothing in its place") for path in earlier if path not in replaced]
        return update

    def after_a_failure(self, test: str, soc: str) -> Update:
        """Move the test's earlier programs away."""
        update = Update()
        with self._changing(make=False):
            self._exchange([], list(self._programs_of(test, soc)), "its test has failed", update)
        return update

    def after_a_skip(self, test: str, soc: str) -> Update:
        """Change nothing, and name the test's earlier programs."""
        return Update(lines=[_kept(path, "was skipped") for path in self._programs_of(test, soc)])

    def after_a_call(self, candidates: Sequence[Candidate]) -> Update:
        """Save a script's programs. Each is named by its hash, and leaves only if a check of it fails."""
        update = Update(lines=_refusals(candidates))
        ready = [each for each in candidates if not each.lacking]
        failed = [self._path_for(each.record) for each in candidates if each.failed]
        with self._changing(make=bool(ready)):
            self._exchange(ready, list(filter(self._is_unchanged, failed)), "a check of it has failed", update)
        return update

    def tests(self) -> dict[Path, str]:
        """The test that saved each of this project's programs."""
        records = {path: _own_record(path) for path in self._programs()}
        return {
            path: without_number(record["name"])
            for path, record in records.items()
            if record and record.get("project", self._project) == self._project and without_number(record["name"])
        }

    def _programs(self, *prefixes: str) -> list[Path]:
        try:
            names = sorted(os.listdir(self._folder))
        except OSError:  # saving reports it
            return []
        records = (name for name in names if name.endswith(".json") and name.startswith(prefixes or ""))
        return [(self._folder / name).with_suffix(".pte") for name in records]

    def _programs_of(self, test: str, soc: str) -> dict[Path, str]:
        """The programs of this test that this run may touch, with the name in each one's record."""
        found = {}
        for path in filter(self._is_unchanged, self._programs(_stem(test), _stem_before_version_3(test))):
            record = _own_record(path)
            if record and record["soc"] == soc and self._test_of(record) == self._test_of({"name": test}):
                found[path] = record["name"]
        return found

    def _is_unchanged(self, path: Path) -> bool:
        """Whether the program is as this run found it. It is not if a run that overlaps this one has saved it."""
        return path in self._stamps and self._stamps[path] == _stamp(path)

    def _test_of(self, record: Mapping[str, Any]) -> str:
        """The test's id as seen from the folder, which tells projects apart. An old record names no project."""
        module, _, case = without_number(record["name"]).partition("::")
        return f"{os.path.normpath(os.path.join(record.get('project', self._project), module))}::{case}"

    def _path_for(self, record: Mapping[str, Any]) -> Path:
        """Make a path from the test's id.

        It ends in a hash, since ids can look alike once they are safe as file names.
        """
        name = record["name"]
        if not without_number(name):
            return self._folder / _file_name("program", record, record["sha256"][:8])
        is_in_the_project = set(Path(self._project).parts) <= {".."}
        unique = _checksum(name if is_in_the_project else f"{self._project}/{name}")
        return self._folder / _file_name(_stem(name), record, unique)

    @contextlib.contextmanager
    def _changing(self, *, make: bool) -> Iterator[None]:
        try:
            with updating(self._folder / "program.pte") if make or self._folder.is_dir() else contextlib.nullcontext():
                yield
        except OSError as error:
            raise SetupError(
                f"cannot update the saved programs: {error.filename or self._folder}: {error.strerror}. Check "
                "--qnn-save-programs and --qnn-artifacts-dir."
            ) from None

    def _exchange(self, ready: Sequence[Candidate], replaced: list[Path], why: str, update: Update) -> None:
        arriving = {}
        leaving = dict.fromkeys(replaced)
        for candidate in ready:
            path = self._path_for(candidate.record)
            self._refuse_to_overwrite(path, candidate)
            is_there = path.is_file() and path.read_bytes() == candidate.pte
            if path.exists() and not self._is_unchanged(path):
                if not is_there:
                    aside = self._set_aside(path, candidate.pte)
                    self._write_record(aside.with_suffix(".json"), path, candidate)
                    update.lines.append(
                        f"not saved: another run has saved {path} meanwhile. This run's program is {aside}."
                    )
                    continue
            else:
                arriving[path] = candidate
                if is_there:
                    leaving.pop(path, None)
                elif path.exists():
                    leaving[path] = None
            update.saved |= dict.fromkeys(candidate.names, str(path))
        moved = self._commit(arriving, list(leaving))
        update.lines += [f"moved: {path} is now {aside}, since {why}." for path, aside in moved.items()]

    def _refuse_to_overwrite(self, path: Path, candidate: Candidate) -> None:
        """Refuse to replace someone else's files. A damaged record is taken for this test's, whose name it has."""
        record_path = path.with_suffix(".json")
        if (path.exists() or record_path.exists()) and not is_record(record_path):
            foreign = record_path if record_path.exists() else path
            raise InputError(f"{foreign} was not saved by pytest-qnn, and would be overwritten. Move it away.")
        record = _own_record(path)
        if record and self._test_of(record) != self._test_of(candidate.record):
            raise InputError(f"{path} was saved by another project, and would be overwritten. Move it away.")

    def _commit(self, arriving: Mapping[Path, Candidate], leaving: Sequence[Path]) -> dict[Path, Path]:
        """Put the new files in place.

        All writing is done before the first file changes, so a full disk or Ctrl-C leaves the folder as it was.
        """
        files = [file for path in arriving for file in (path.with_suffix(".json"), path)]
        moved = {}
        try:
            for path, candidate in arriving.items():
                self._write_record(_partial(path.with_suffix(".json")), path, candidate)
                _partial(path).write_bytes(candidate.pte)
            for path in filter(Path.exists, leaving):
                moved[path] = self._set_aside(path, path.read_bytes())
                write_atomically(moved[path].with_suffix(".json"), path.with_suffix(".json").read_bytes())
            for path in leaving:
                path.unlink(missing_ok=True)
                path.with_suffix(".json").unlink()
            for file in files:
                _partial(file).replace(file)
        finally:
            for file in files:
                _partial(file).unlink(missing_ok=True)
        self._stamps |= {path: _stamp(path) for path in arriving}
        return moved

    def _set_aside(self, path: Path, pte: bytes) -> Path:
        """Write a program to `superseded/`, under a name that no other program can take."""
        aside = self._superseded / f"{path.stem}-{digest_of(pte)[:12]}.pte"
        write_atomically(aside, pte)
        return aside

    def _write_record(self, destination: Path, path: Path, candidate: Candidate) -> None:
        write_document(destination, KIND, VERSION, {"file": path.name, "project": self._project, **candidate.record})


def _refusals(candidates: Sequence[Candidate]) -> list[str]:
    lines = []
    for candidate in (each for each in candidates if each.lacking):
        name = candidate.record["name"] if without_number(candidate.record["name"]) else "the program"
        lines.append(f"not saved: {name} for {candidate.record['soc']}: {candidate.lacking}")
    return lines


def _kept(path: Path, why: str) -> str:
    return f"kept: {path} is from an earlier run. Its test {why}."


def _own_record(path: Path) -> dict[str, Any] | None:
    """The program's record. None if it cannot be read, or if the files have another name than they were saved under."""
    if not is_record(path.with_suffix(".json")):
        return None
    try:
        record = read_document(path.with_suffix(".json"), KIND, VERSION)
    except InputError:
        return None
    texts = [record.get("name"), record.get("soc"), record.get("precision"), record.get("project", "")]
    if not all(isinstance(text, str) for text in texts):
        return None
    saved_as = record.get("file")
    if record["version"] < 3:
        saved_as = _file_name(_stem_before_version_3(record["name"]), record, _checksum(record["name"]))
    return record if saved_as == path.name else None


def _file_name(stem: str, record: Mapping[str, Any], unique: str) -> str:
    return f"{stem}-{record['soc']}-{record['precision']}-{unique}.pte"


def _stem(name: str) -> str:
    """The test's function with its parameters, which may hold `::` themselves."""
    function, bracket, parameters = name.partition("::")[2].partition("[")
    return _safe(function.rpartition("::")[2] + bracket + parameters)


def _stem_before_version_3(name: str) -> str:
    return _safe(name.rpartition("::")[2])


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")[:120] or "program"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(ascii(text).encode()):08x}"


def _partial(file: Path) -> Path:
    return file.with_name(f".{file.name}.partial")


def _stamp(path: Path) -> Stamp:
    return stamp_of(path.with_suffix(".json"))
