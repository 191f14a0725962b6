"""adbutils with a deadline on every call, and with its many ways of failing made into one."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import adbutils

from pytest_qnn.errors import DeviceError, SetupError
from pytest_qnn.settings import Settings
from pytest_qnn.targets.link import SLOWEST_BYTES_PER_SECOND, Link, LinkLost

T = TypeVar("T")
# On a cut link, adbutils' own parsing raises the last three.
_LINK_ERRORS = (adbutils.AdbError, EOFError, OSError, AssertionError, struct.error, ValueError)
_this_call = threading.local()


class _Client(adbutils.AdbClient):  # type: ignore[misc]
    may_start_server = False

    def make_connection(self, timeout: float | None = None) -> Any:
        # When it cannot connect, adbutils starts a server on adb's default port, whichever one was asked for.
        if not self.may_start_server:
            socket.create_connection((self.host, self.port), timeout=3).close()
        connection = super().make_connection(timeout)
        _this_call.connections.append(connection)
        return connection


class Server:
    """An adb server: the flag's, else the one that adb's own variables name, else adb's default."""

    def __init__(self, settings: Settings) -> None:
        self.patience = settings.adb_timeout
        host, port = _address(settings.adb_server)
        self.client = _Client(host, port, socket_timeout=self.patience)
        self.client.may_start_server = host is None and not settings.adb_server
        self.address = f"{self.client.host.replace('localhost', '127.0.0.1')}:{self.client.port}"
        self.calls = 0

    def states(self) -> dict[str, str]:
        """Return each device's state by serial. adbutils' own list splits a serial that has a space."""

        def listing() -> str:
            with self.client.make_connection() as connection:
                connection.send_command("host:devices")
                connection.check_okay()
                return str(connection.read_string_block())

        rows = (line.rpartition("\t") for line in self.call("listing devices", listing).splitlines())
        return {serial: state for serial, _, state in rows if serial}

    def call(self, doing: str, action: Callable[[], T], extra_seconds: float = 0) -> T:
        """Make a call with a deadline, in a thread that can be left behind. adbutils' timeouts count only silence."""
        outcome = Future[T]()

        def work() -> None:
            _this_call.connections = []
            try:
                outcome.set_result(action())
            except Exception as error:
                for connection in _this_call.connections:  # adbutils leaves them open, which `-W error` would report
                    with contextlib.suppress(OSError):
                        connection.close()
                outcome.set_exception(error)

        self.calls += 1
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(self.patience + extra_seconds)
        if not outcome.done():
            raise LinkLost(f"no answer within {self.patience + extra_seconds:.0f} s while {doing}")
        error = outcome.exception()
        if isinstance(error, _LINK_ERRORS):
            raise LinkLost(f"adb failed while {doing} ({type(error).__name__}: {error})") from error
        return outcome.result()


class AdbLink(Link):
    def __init__(self, server: Server, serial: str) -> None:
        self.server = server
        self.serial = serial
        self._device = server.client.device(serial)
        self._v2: bool | None = None

    @property
    def address(self) -> str:
        return f"{self.server.address} {self.serial}"

    @property
    def advice(self) -> str:
        return f"Check the cable and `{adb_program()} devices`."

    def shell(self, script: str, doing: str, seconds: float = 0) -> tuple[int, str]:
        """Run a script. One that takes long must keep printing."""
        if self._v2 is None:
            self._v2 = "shell_v2" in self.server.call(doing, self._device.get_features).split(",")
        # Its own shell keeps `exit` from swallowing the status marker that the older protocol appends.
        command = f"sh -c {shlex.quote(script)}"
        done = self.server.call(doing, lambda: self._device.shell2(command, self.server.patience, v2=self._v2), seconds)
        return done.returncode, done.output.replace("\r\n", "\n")

    def push(self, source: bytes | Path, path: str) -> None:
        size = len(source) if isinstance(source, bytes) else source.stat().st_size
        try:
            self.server.call("pushing", lambda: self._device.sync.push(source, path), size / SLOWEST_BYTES_PER_SECOND)
        except LinkLost as lost:
            # The device's reason is dropped on the way, and a refusal in mid-file looks like a cut link.
            folder = shlex.quote(path.rpartition("/")[0])
            _, space = self.shell(f"rm -f {shlex.quote(path)}; df -k {folder}", "looking at a failed push")
            if lost.__cause__ is None or str(lost.__cause__) != "FAIL":
                raise
            raise DeviceError(
                f"{self.serial} refused to store {path}: its disk is full, or the folder is not writable. "
                f"Free some space, or set --qnn-device-dir.\n{space.strip()}"
            ) from lost

    def pull(self, path: str, size: int) -> bytes:
        """Fetch a file; `size` only sets the deadline. `sync.pull` would report success for a missing file."""
        seconds = size / SLOWEST_BYTES_PER_SECOND
        return self.server.call("pulling", lambda: bytes(self._device.sync.read_bytes(path)), seconds)

    def reconnect(self) -> bool:
        client = self.server.client
        deadline = time.monotonic() + self.server.patience
        over_tcp = re.fullmatch(r".+:[0-9]+", self.serial)
        with contextlib.suppress(LinkLost):
            if over_tcp:
                self.server.call("disconnecting", lambda: client.disconnect(self.serial))
            else:
                self.server.call("reconnecting", lambda: self._device.open_transport("reconnect", 5).close())
        while time.monotonic() < deadline:
            with contextlib.suppress(LinkLost):
                if over_tcp:
                    self.server.call("connecting", lambda: client.connect(self.serial))
                return self.shell("true", "reconnecting")[0] == 0
            time.sleep(0.25)
        return False


def adb_program() -> str:
    """Name the adb program for a hint. The only adb that pip installs lies inside adbutils."""
    return "adb" if shutil.which("adb") else shlex.quote(adbutils.adb_path())


def _address(flag: str | None) -> tuple[str | None, int | None]:
    environment = os.environ.get
    host = environment("ANDROID_ADB_SERVER_ADDRESS") or environment("ANDROID_ADB_SERVER_HOST") or None
    port = environment("ANDROID_ADB_SERVER_PORT") or "5037"
    if named := flag or environment("ADB_SERVER_SOCKET", "").removeprefix("tcp:"):
        name, _, port = named.rpartition(":")
        host = name or "127.0.0.1"
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise SetupError(f"adb's variables give {port!r} as the server's port. Pass --qnn-adb-server=HOST:PORT.")
    return host, int(port)
