"""Running a benchmark's parts in processes of their own."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent


class Finished(NamedTuple):
    seconds: float
    peak_gb: float  # of the largest process


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def start(log: Path, *arguments: object) -> subprocess.Popen[bytes]:
    with log.open("wb") as file:
        return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=file, stderr=file)


def run(folder: Path, *arguments: object, expect: int = 0) -> Finished:
    """Run Python with these arguments. A part that fails ends the benchmark, with its log."""
    started, process = time.monotonic(), start(folder / "log", *arguments)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expect:
        sys.exit(f"{(folder / 'log').read_text()[-4000:]}\n{arguments} exited with {process.returncode}")
    return Finished(time.monotonic() - started, usage.ru_maxrss / 2**20)


class Usage(NamedTuple):
    """What a process took with its children."""

    wall_seconds: float
    cpu_seconds: float
    peak_gb: float  # PSS


def watch(log: Path, *arguments: object) -> Usage:
    """Run Python with these arguments, and sample what it takes. A part that fails ends the benchmark."""
    started, process = time.monotonic(), start(log, *arguments)
    peak = seconds = 0.0
    while process.poll() is None:
        peak = max(peak, gigabytes(process.pid))
        seconds = max(seconds, cpu_seconds(process.pid))
        time.sleep(1)  # a sample takes up to a tenth of a second
    if process.returncode:
        sys.exit(f"{log.read_text()[-4000:]}\n{arguments} exited with {process.returncode}")
    return Usage(time.monotonic() - started, seconds, peak)


def pytest_arguments(folder: Path, *arguments: object) -> list[object]:
    places = [f"--qnn-cache-dir={folder / 'cache'}", f"--qnn-artifacts-dir={folder / 'artifacts'}"]
    return ["-m", "pytest", "-q", "-p", "no:cacheprovider", *places, *arguments]


def time_tests(folder: Path, *arguments: object) -> dict[str, float]:
    """Each test's seconds from set-up to teardown, as pytest reports them."""
    run(folder, *pytest_arguments(folder, f"--junitxml={folder / 'junit.xml'}", *arguments))
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    return {case.attrib["name"]: float(case.attrib["time"]) for case in cases}


def properties(folder: Path, name: str, *arguments: object) -> dict[str, str]:
    """The value that each test recorded under `name`."""
    time_tests(folder, *arguments)
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    return {c.attrib["name"]: p.attrib["value"] for c in cases for p in c.iter("property") if p.attrib["name"] == name}


def proc_field(path: str, name: str) -> float:
    found = re.search(rf"{name}:\s+([0-9]+)", Path(path).read_text())
    return int(found[1]) / 2**20 if found else 0


def gigabytes(pid: object) -> float:
    """A process with its children, counting the pages that they share once."""
    try:
        own = proc_field(f"/proc/{pid}/smaps_rollup", "Pss")
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has just ended
        return 0
    return own + sum(map(gigabytes, children))


def cpu_seconds(pid: object) -> float:
    """A process with its children, both those that have ended and those that live."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has just ended
        return 0
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))
