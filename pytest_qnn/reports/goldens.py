"""Golden files: for each case, lines of text by HTP version. Versions that agree share their lines.

# pytest-qnn golden 1
# recorded with: QNN 2.51.0, executorch 1.6.0, torch 2.15.0, torchao 0.18.0
test_add[main-8a8w]
  v68-v81: add.Tensor -> add.Tensor; 1 partition; 8a
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_qnn.errors import InputError
from pytest_qnn.socs import HTP_VERSIONS
from pytest_qnn.util.files import check_version, read_text, write_atomically
from pytest_qnn.util.names import plural

_VERSION = 1
_HEADER = "# pytest-qnn golden "
_TOOLCHAIN = "# recorded with: "
_LINE = re.compile(r"\s+(v[0-9]{2}(?:[-,]v[0-9]{2})*):\s*(\S.*)")
_LOWERING = re.compile(r"(.*) -> (.*?); [0-9]+ partitions?;.*")
Lines = tuple[str, ...]


@dataclass
class Golden:
    cases: dict[str, dict[int, Lines]] = field(default_factory=dict)
    toolchains: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Golden:
        """An absent file is an empty golden."""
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
    """The folder may hold other people's files too. A merge conflict may begin before the header."""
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
    """ "v68,v73-v81"."""
    chosen = set(versions)
    runs = [list(run) for inside, run in itertools.groupby(HTP_VERSIONS, chosen.__contains__) if inside]
    return ",".join(f"v{run[0]}" if len(run) == 1 else f"v{run[0]}-v{run[-1]}" for run in runs)


def _expand(text: str) -> list[int]:
    ends = [[int(end) for end in span.replace("v", "").split("-")] for span in text.split(",")]
    if any(end not in HTP_VERSIONS for span in ends for end in span):
        return []
    return [version for version in HTP_VERSIONS if any(span[0] <= version <= span[-1] for span in ends)]
