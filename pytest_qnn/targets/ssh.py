"""The link to a board: the user's own `ssh`, with execnet over it, and a deadline on every call."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import execnet
from execnet.gateway_base import Popen2IO, get_execmodel
from execnet.gateway_bootstrap import bootstrap

from pytest_qnn.errors import DeviceError
from pytest_qnn.settings import Settings
from pytest_qnn.targets import board_agent
from pytest_qnn.targets.link import SLOWEST_BYTES_PER_SECOND, Link, LinkLost
from pytest_qnn.util.tables import printable

# Nobody is there to answer a prompt, so an unknown host key is an error. This ssh gets killed, so no other
# connection may depend on it.
_SSH = ("ssh", "-T", "-oBatchMode=yes", "-oControlMaster=no", "-oClearAllForwardings=yes", "-oRemoteCommand=none")
_READY = "pytest-qnn is ready"  # whatever the login scripts print comes before it
_START = f'import sys; print("{_READY}", flush=True); exec(eval(sys.stdin.readline()))'
_CHUNK_BYTES = 1 << 20
_NO_SUCH_COMMAND = (126, 127)
_LINK_ERRORS = (OSError, EOFError, ValueError, AssertionError, execnet.RemoteError)


class _Pipes(Popen2IO):
    """execnet's own way to start ssh hides the process and its errors, and splits the host's name into options."""

    def wait(self) -> None:
        raise EOFError

    def kill(self) -> None:
        """The link ends ssh itself."""

    def close_write(self) -> None:
        with contextlib.suppress(OSError):  # closing flushes, into a pipe that is broken by now
            super().close_write()


class SshLink(Link):
    """It connects when it is first used, and again after a loss."""

    def __init__(self, serial: str, settings: Settings) -> None:
        self.serial = serial
        self.host = serial if serial.startswith("ssh://") else serial.removeprefix("ssh:")
        self._python = settings.remote_python
        self._folder = settings.device_dir
        self._patience = settings.adb_timeout
        self._channel: execnet.Channel | None = None

    @functools.cached_property
    def address(self) -> str:
        """The host and the port that ssh's configuration gives, so that two names of one board share a lock."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = [*_SSH, "-G", "--", self.host]
            printed = subprocess.run(command, input=b"", capture_output=True, timeout=self._patience).stdout
            return f"ssh {re.findall(rb'(?m)^(?:hostname|port) (.+)', printed) or self.host}"
        return f"ssh {self.host}"

    @property
    def advice(self) -> str:
        return f"Check that `ssh {shlex.quote(self.host)} true` works, and asks nothing."

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        return dict(self.ask("asking what it is", "describe"))

    @property
    def folder(self) -> str:
        return self._folder or f"{self.facts['home']}/.cache/pytest-qnn"

    def shell(self, script: str, doing: str, seconds: float = 0) -> tuple[int, str]:
        seconds = seconds or self._patience
        status, output = self.ask(doing, "shell", script, seconds)
        if status is None:
            raise DeviceError(f"{self.serial} was still {doing} after {seconds:g} s, so that was killed.")
        return status, output

    def push(self, source: bytes | Path, path: str) -> None:
        data = source if isinstance(source, bytes) else source.read_bytes()
        try:
            for start in range(0, len(data), _CHUNK_BYTES):
                self.ask("pushing", "append", path, data[start : start + _CHUNK_BYTES], size=_CHUNK_BYTES)
        except LinkLost:
            raise
        except DeviceError as error:
            self.shell(f"rm -f {shlex.quote(path)}", "removing a failed push")
            raise DeviceError(f"{error.message} Free some space, or set --qnn-device-dir.") from None

    def reconnect(self) -> bool:
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            with contextlib.suppress(LinkLost):
                return self.shell("true", "reconnecting")[0] == 0
            time.sleep(1)
        return False

    def ask(self, doing: str, name: str, *arguments: object, size: int = 0) -> Any:
        """Call a method of the board's Agent. `size` is how many bytes travel, for which the link may be silent."""
        channel = self._channel or self._connect()
        seconds = self._patience + size / SLOWEST_BYTES_PER_SECOND
        with self._deadline(doing, seconds):
            channel.send((name, arguments))
        answer = None
        while answer is None:
            with self._deadline(doing, seconds):
                answer = channel.receive(seconds)
        succeeded, value = answer
        if not succeeded:
            raise DeviceError(f"{self.serial} failed while {doing} ({value}).")
        return value

    def close(self) -> None:
        self._channel = None
        if "_end" in vars(self):
            self._end()

    def _connect(self) -> execnet.Channel:
        python = re.sub(r"^~/", "./", self._python)  # ssh starts in the home folder
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as ssh
        try:
            self._process = process = subprocess.Popen(
                [*_SSH, "--", self.host, shlex.join([python, "-c", _START])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,  # so that a proxy that it starts can be ended with it
            )
        except OSError as error:
            self._errors.close()
            raise DeviceError(f"ssh cannot be started ({error.strerror}). Install OpenSSH's client.") from None
        self._end = weakref.finalize(self, _end_ssh, process, self._errors, os.getpid())
        assert process.stdout
        pipes = _Pipes(process.stdin, process.stdout, get_execmodel("thread"))
        gateway = None
        try:
            with self._deadline("connecting", self._patience):
                if not any(line.endswith(f"{_READY}\n".encode()) for line in process.stdout):
                    raise EOFError
                gateway = bootstrap(pipes, execnet.XSpec("ssh=board//id=board//execmodel=thread"))
                self._channel = gateway.remote_exec(board_agent)
        finally:
            if gateway is None:  # or else its thread closes them
                pipes.close_write()
                pipes.close_read()
        return self._channel

    @contextlib.contextmanager
    def _deadline(self, doing: str, seconds: float) -> Iterator[None]:
        """Kill ssh if a step takes too long, which ends any read or write. After any error the link is closed."""
        timer = threading.Timer(seconds, _kill, [self._process])
        timer.daemon = True
        started = time.monotonic()
        timer.start()
        try:
            yield
        except BaseException as error:
            try:
                if not isinstance(error, _LINK_ERRORS):
                    raise
                if time.monotonic() - started >= seconds:
                    raise LinkLost(f"no answer within {seconds:.0f} s while {doing}.") from None
                raise LinkLost(self._why_it_ended(doing, error)) from None
            finally:
                self.close()
        finally:
            timer.cancel()

    def _why_it_ended(self, doing: str, error: BaseException) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").splitlines() or str(error).splitlines()
        said = printable(" ".join(lines[-3:]).strip()[-400:].rstrip(".")) or "it said nothing"
        if self._process.returncode in _NO_SUCH_COMMAND:
            return f"it cannot start {self._python!r} ({said}). Name its Python with --qnn-remote-python."
        return f"ssh ended while {doing} ({said})."


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _end_ssh(process: subprocess.Popen[bytes], errors: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a fork inherits finalizers
        _kill(process)
        process.wait()
        errors.close()
