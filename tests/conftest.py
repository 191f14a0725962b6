import contextlib
import os
import shutil
import sys
import time
import traceback
import warnings

import pytest
from hypothesis import settings

from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.sdk import unsupported_host
from tests.rig import Rig, sshd

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

_REAL_CACHE_HOME = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="fail a test that skips for a missing program or SDK")
    parser.addoption(
        "--segment-ops", type=int, help="read the ops in segments of this many, which must change no verdict"
    )


def pytest_configure(config):
    if config.getoption("segment_ops"):
        from benchmarks.small_segments import limit_segments

        limit_segments(config.getoption("segment_ops"))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and isinstance(report.longrepr, tuple) and item.config.getoption("require_tools"):
        reason = report.longrepr[2]
        missing = any(text in reason for text in ("needs the program", "could not import", "need Linux on x86-64"))
        if missing and "full QNN SDK" not in reason:  # the SDK's own programs are not on any public registry
            report.outcome, report.longrepr = "failed", f"skipped for a missing tool: {reason}"
    return report


@pytest.fixture(scope="session")
def toolchain():
    """Loaded before pytester starts, since it forgets every module that is imported under it."""
    if unsupported_host():
        pytest.skip(unsupported_host())
    load_toolchain(True)
    from pytest_qnn.compat.speedups import warm_up

    warm_up()


@pytest.fixture
def clean_environment(toolchain, monkeypatch):
    """None of this run's own settings."""
    for name in [name for name in os.environ if name.startswith(("PYTEST_QNN_", "PYTEST_XDIST_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def project(clean_environment, pytester, monkeypatch):
    """A user's project."""
    monkeypatch.setenv("XDG_CACHE_HOME", _REAL_CACHE_HOME)  # pytester moves HOME
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:rerunfailures")  # one shuffles, the other opens a socket
    for name in ("CI", "BUILD_NUMBER"):  # with either, pytest prints each failure a second time, in its summary
        monkeypatch.delenv(name, raising=False)
    return pytester


@pytest.fixture
def run_pytest(project, tmp_path_factory):
    """Run pytest on the project in a fork of this process, which spares each run ten seconds of imports."""
    logs = tmp_path_factory.mktemp("logs")

    def run(*args):
        started = time.monotonic()
        with open(logs / "out", "w") as out, open(logs / "err", "w") as err, warnings.catch_warnings(action="ignore"):
            pid = os.fork()
            if pid == 0:
                _be_pytest(out, err, [*map(str, args), f"--basetemp={logs / 'tmp'}"])
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        lines = [(logs / name).read_text().splitlines() for name in ("out", "err")]
        print(*lines[0], *lines[1], sep="\n")
        return pytest.RunResult(status, *lines, time.monotonic() - started)

    return run


def _be_pytest(out, err, args):
    status = 70
    try:
        import torch

        torch.set_num_threads(1)
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
        warnings.resetwarnings()
        sys.modules.pop("conftest", None)
        status = pytest.main(["-W", "ignore::pytest.PytestAssertRewriteWarning", *args])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


@pytest.fixture
def rig(clean_environment, tmp_path_factory, monkeypatch):
    """An adb server with no devices yet, and the environment that points at it."""
    if not shutil.which("g++"):
        pytest.skip("needs the program g++ to build the rig's runner: apt install g++")
    with contextlib.closing(Rig(tmp_path_factory.mktemp("rig"))) as rig:
        for name, value in rig.environment.items():
            monkeypatch.setenv(name, value)
        yield rig


@pytest.fixture
def boards(clean_environment, tmp_path_factory, monkeypatch):
    """An `ssh` that reaches the stand-in boards which a test adds, and nothing else."""
    if sshd.MISSING:
        pytest.skip(f"needs the program {sshd.MISSING[0]}: apt install openssh-server openssh-client")
    with contextlib.closing(sshd.Boards(tmp_path_factory.mktemp("boards"))) as boards:
        monkeypatch.setenv("PATH", boards.environment["PATH"])
        yield boards
