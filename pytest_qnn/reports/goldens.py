"""Golden files: for each case, lines of text by HTP version. Versions that agree share their lines.

# pytest-qnn golden 1
# recorded with: QNN 2.51.0, executorch 1.6.0, torch 2.15.0, torchao 0.18.0
test_add[main-8a8w]
  v68-v81: add.Tensor -> add.Tensor; 1 partition; 8a
"""

from __future__ import annotations

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_qnn.errors import InputError, SetupError
from pytest_qnn.precision import PRECISION_IN_AN_ID
from pytest_qnn.socs import HTP_VERSIONS
from pytest_qnn.util.files import check_version, read_text, write_atomically
from pytest_qnn.util.names import plural

_VERSION = 1
_HEADER = "# pytest-qnn golden "
_TOOLCHAIN = "# recorded with: "
_LINE = re.compile(r"\s+(v[0-9]{2}(?:[-,]v[0-9]{2})*):\s*(\S.*)")
_LOWERING = re.compile(r"(.*) -> (.*?); [0-9]+ partitions?;.*")
Lines = tuple[str, ...]
_NAMED = " # "


@dataclass
class Golden:
    cases: dict[str, dict[int, Lines]] = field(default_factory=dict)
    toolchains: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Golden:
        """Read a golden file. An absent one is empty."""
        return cls.parse(read_text(path, "golden"), path) if path.exists() else cls()

    @classmethod
    def parse(cls, text: str, path: Path) -> Golden:
        lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        header = re.fullmatch(_HEADER + "([0-9]{1,9})", lines[0][1]) if lines else None
        if not header and lines and lines[0][1].startswith("<<<<<<<"):
            raise InputError(f"{path} starts with a conflict marker. Resolve any merge conflict in it.")
        if not header:
            raise InputError(f"{path} is not a golden: it does not start with '{_HEADER}{_VERSION}'. Restore it.")
        check_version(path, int(header[1]), _VERSION)
        golden = cls()
        case = None
        for number, line in lines[1:]:
            match = _LINE.fullmatch(line)
            if line.startswith(_TOOLCHAIN):
                golden.toolchains.append(line.removeprefix(_TOOLCHAIN))
            elif line.startswith("#"):
                continue
            elif line[0].isidentifier() and line not in golden.cases and not _LINE.fullmatch(f" {line}"):
                case = golden.cases[line] = {}
            elif match and case is not None and (versions := _expand(match[1])):
                for version in versions:
                    case[version] = canonical([*case.get(version, ()), match[2]])
            else:
                raise InputError(
                    f"{path}, line {number}: {line[:60]!r} is neither a new test's name nor an indented 'v68-v81: ...' "
                    "line. Resolve any merge conflict, or delete the file and run with --qnn-update-golden."
                )
        return golden

    def format(self) -> str:
        lines = [f"{_HEADER}{_VERSION}", *(_TOOLCHAIN + toolchain for toolchain in self.toolchains)]
        for name, by_version in sorted(self.cases.items()):
            lines.append(name)
            for value in dict.fromkeys(by_version[version] for version in sorted(by_version)):
                versions = format_versions(version for version in by_version if by_version[version] == value)
                lines += [f"  {versions}: {line}" for line in value]
        return "\n".join(lines) + "\n"

    def write(self, path: Path) -> None:
        if self.cases:
            write_atomically(path, self.format())
        else:
            path.unlink(missing_ok=True)


def is_golden(path: Path) -> bool:
    """Whether it is a golden, and not someone else's file in the folder. A merge conflict may precede the header."""
    try:
        return path.is_file() and bool(re.match(rf"\s*(?:<{{7}}.*\n)?{_HEADER}", read_text(path, "golden")))
    except InputError:
        return False


def canonical(lines: Iterable[str]) -> Lines:
    return tuple(sorted(part.strip() for line in lines for part in line.splitlines() if part.strip()))


def describe_lowering(
    ops: Iterable[str], delegated: Iterable[str], cpu: Iterable[str], count: int, precision: str
) -> str:
    def names(group: Iterable[str]) -> str:
        return " ".join(map(short_name, group))

    on_cpu = f"; on the CPU: {names(cpu)}" if names(cpu) else ""
    return f"{names(ops) or '?'} -> {names(delegated) or 'nothing'}; {plural(count, 'partition')}; {precision}{on_cpu}"


def short_name(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")


def ops_in(line: str) -> tuple[list[str], list[str]]:
    """The captured and the delegated ops of a line that `describe_lowering` wrote."""
    match = _LOWERING.fullmatch(line)
    return (match[1].split(), match[2].split()) if match else ([], [])


def format_versions(versions: Iterable[int]) -> str:
    """Write HTP versions as ranges, such as "v68,v73-v81"."""
    chosen = set(versions)
    runs = [list(run) for inside, run in itertools.groupby(HTP_VERSIONS, chosen.__contains__) if inside]
    return ",".join(f"v{run[0]}" if len(run) == 1 else f"v{run[0]}-v{run[-1]}" for run in runs)


def _expand(text: str) -> list[int]:
    ends = [[int(end) for end in span.replace("v", "").split("-")] for span in text.split(",")]
    if any(end not in HTP_VERSIONS for span in ends for end in span):
        return []
    return [version for version in HTP_VERSIONS if any(span[0] <= version <= span[-1] for span in ends)]


class GoldenStore:
    """A project's goldens over one run: where each lies, how a value differs from it, and what is stale.

    A `module` is a test file's path from the root, a `case` a test's id within it, and a `key` a named value.
    """

    def __init__(self, folder: Path, root: Path, precisions: Collection[str]) -> None:
        self._folder = folder
        self._root = root
        self._precisions = set(precisions)
        self._read: dict[str, Golden] = {}
        self.collected: dict[str, list[str]] = defaultdict(list)  # by module
        self.seen: dict[str, dict[tuple[str, int], Lines]] = defaultdict(dict)
        self._passed: set[tuple[str, str, int]] = set()
        self._toolchains: dict[str, None] = {}

    def collect(self, module: str, case: str) -> None:
        self.collected[module].append(PRECISION_IN_AN_ID.sub("", case))

    def complaint(self, module: str, key: str, htp: int, lines: Lines, command: str) -> str | None:
        """How `lines` differ from their golden, if they do. `command` would record them."""
        from pytest_qnn.toolchain.sdk import describe_versions, versions

        try:
            golden = self._read[module] = self._read.get(module) or Golden.read(self._path(module))
        except InputError as error:
            raise SetupError(error.message) from None
        recorded = golden.cases.get(key, {}).get(htp)
        where = f"{self._path(module)}, for HTP v{htp}"
        if recorded == lines:
            return None
        if recorded is None:
            return (
                f"no golden in {where}. This run gave {plural(len(lines), 'line')}:\n  {lines[0]}\nrecord it: {command}"
            )
        now = f"now ({describe_versions(versions())})"
        diff = difflib.unified_diff(recorded, lines, f"golden ({' | '.join(golden.toolchains)})", now, n=0, lineterm="")
        shown = "\n".join(line for line in diff if not line.startswith("@@"))
        return f"the golden differs, in {where}:\n{shown}\nif the change is right: {command}"

    def has(self, module: str, key: str, htp: int) -> bool:
        """Whether this value has a golden. Call it after `complaint`, which reads the file."""
        return htp in self._read[module].cases.get(key, {})

    def add(self, module: str, case: str, htp: int, values: Mapping[str, Lines], toolchain: str, passed: bool) -> None:
        self.seen[module].update({(key, htp): tuple(lines) for key, lines in values.items()})
        self._toolchains[toolchain] = None
        if passed:
            self._passed.add((module, case, htp))

    def list_stale(self, module: str, *, full: bool) -> list[str]:
        """List the stale entries. Only a `full` run, with no test left out, can tell what is stale."""
        path = self._path(module)
        stale = sorted({key for key, _ in self._stale(module, Golden.read(path))}) if full else []
        return [f"stale golden: {path.name}: {key} (--qnn-update-golden removes it)" for key in stale]

    def update(self, module: str, *, full: bool) -> list[str]:
        from pytest_qnn.util.locks import updating

        path = self._path(module)
        seen = self.seen[module]
        with updating(path):  # one job per SoC may be updating the same file
            golden = Golden.read(path)
            changed = sum(golden.cases.get(key, {}).get(htp) != lines for (key, htp), lines in seen.items())
            stale_entries = self._stale(module, golden) if full else []
            for key, htp in stale_entries:
                del golden.cases[key][htp]
            for (key, htp), lines in seen.items():
                golden.cases.setdefault(key, {})[htp] = lines
            golden.cases = {key: versions for key, versions in golden.cases.items() if versions}
            if not (changed or stale_entries):
                return []
            renewed = all((key, htp) in seen for key, versions in golden.cases.items() for htp in versions)
            golden.toolchains = list(dict.fromkeys([*([] if renewed else golden.toolchains), *self._toolchains]))
            golden.write(path)
        return [f"golden: {path}: {changed} recorded, {len(stale_entries)} stale removed"]

    def orphans(self) -> Iterator[str]:
        for path in sorted(self._folder.rglob("*.txt")):
            module = path.relative_to(self._folder).with_suffix(".py")
            if not (self._root / module).exists() and not (self._root / "tests" / module).exists() and is_golden(path):
                yield f"stale golden: {path} has no test module. Move it with its tests, or delete it"

    def _stale(self, module: str, golden: Golden) -> list[tuple[str, int]]:
        """Entries of tests that are gone, or that passed without using them.

        A case may exist at one precision alone. So at a precision not asked for, only a whole function counts as gone.
        """
        collected = set(self.collected.get(module, ()))
        functions = {case.partition("[")[0] for case in collected}

        def unused(key: str, htp: int) -> bool:
            words = key.split(_NAMED)  # a test's own id may hold the separator too
            cases = [_NAMED.join(words[:count]) for count in range(1, len(words) + 1)]
            if self._precisions.issuperset(PRECISION_IN_AN_ID.findall(key)):
                gone = not any(PRECISION_IN_AN_ID.sub("", case) in collected for case in cases)
            else:
                gone = words[0].partition("[")[0] not in functions
            return gone or any((module, case, htp) in self._passed for case in cases)

        entries = [(key, htp) for key, versions in golden.cases.items() for htp in versions]
        return [entry for entry in entries if collected and entry not in self.seen[module] and unused(*entry)]

    def _path(self, module: str) -> Path:
        relative = Path(module.removeprefix("tests/"))
        if not module or ".." in relative.parts:
            raise InputError("this test lies outside pytest's rootdir, so its golden has no place. Pass --rootdir.")
        if (self._root / relative).exists() and (self._root / "tests" / relative).exists():
            raise InputError(f"{relative} and tests/{relative} would share one golden. Rename one of them.")
        return self._folder / relative.with_suffix(".txt")


def key_of(case: str, name: str | None) -> str:
    return _NAMED.join(filter(None, [case, " ".join(str(name or "").split())]))


def lines_of(value: Any) -> Lines:
    program = getattr(value, "program", value)
    if hasattr(program, "delegated_ops"):
        facts = (program.delegated_ops, program.cpu_ops, program.partitions, program.achieved_precision)
        return (describe_lowering(getattr(value, "ops", ()), *facts),)
    whole = isinstance(value, str | Mapping) or not hasattr(value, "__iter__")  # a dict would give only its keys
    lines = [value] if whole else list(value)
    if not all(isinstance(line, str) for line in lines):
        raise InputError(f"qnn_golden takes a Result, a Program or lines of text, not {type(value).__name__}.")
    return canonical(lines)
