"""What adb and ssh have in common: a shell, files that arrive whole or not at all, and a way to lose the device."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from shlex import quote

from pytest_qnn.errors import DeviceError

SLOWEST_BYTES_PER_SECOND = 250_000
_PROGRAMS_KEPT = 64
_PROGRAM_BYTES_KEPT = 1 << 30
# The size and the name in a line of `ls -ln`, if the file is named by a hash.
_LISTED = re.compile(r"(?m)^-(?:\S+ +){4}([0-9]+) .* ([0-9a-f]{20}\.[\w.]+)$")


class LinkLost(DeviceError):
    """The device stopped answering. Reconnecting may help."""


class Link(ABC):
    """The way to one device. Every call has a deadline."""

    serial: str

    @property
    @abstractmethod
    def address(self) -> str:
        """A text that is the same in every process of this host that reaches this device."""

    @property
    @abstractmethod
    def advice(self) -> str:
        """What to check once the device is lost."""

    @abstractmethod
    def shell(self, script: str, doing: str, seconds: float = 0) -> tuple[int, str]:
        """Return the exit status and the merged output of a script, which may take `seconds`."""

    @abstractmethod
    def push(self, source: bytes | Path, path: str) -> None:
        """Write a file on the device, and make its folder."""

    @abstractmethod
    def reconnect(self) -> bool:
        """Whether the device answers again within the adb timeout."""

    def install(self, source: bytes | Path, path: str) -> None:
        """Push a file, which gets its name only once it has arrived whole."""
        size = len(source) if isinstance(source, bytes) else source.stat().st_size
        name = path.rpartition("/")[2]
        partial = f"{path}.{os.urandom(4).hex()}.partial"
        self.push(source, partial)
        whole = f"[ $(wc -c < {quote(partial)}) -eq {size} ] && chmod 755 {quote(partial)}"
        status, log = self.shell(f"{whole} && mv {quote(partial)} {quote(path)}", f"installing {name}")
        if status:
            raise DeviceError(f"{name} did not arrive whole on {self.serial}. Check its disk. {log}")

    def keep_program(self, data: bytes, folder: str, suffix: str) -> str:
        """Return a program's path on the device, and push it if it is not there. The least recently used make room."""
        name = hashlib.sha256(data).hexdigest()[:20] + suffix
        folder = f"{folder}/qnn-programs"
        enter = f"cd {quote(folder)}"
        listing = self.shell(f"{enter} && touch -c {name} && ls -lnt", "looking for the program")[1]
        sizes = {other: int(size) for size, other in _LISTED.findall(listing)}
        if sizes.pop(name, None) != len(data):
            room = _PROGRAM_BYTES_KEPT - len(data)
            surplus = []
            for count, (other, size) in enumerate(sizes.items(), 1):
                room -= size
                if room < 0 or count >= _PROGRAMS_KEPT:
                    surplus.append(other)
            if surplus:
                self.shell(f"{enter} && rm -f {shlex.join(surplus)}", "removing old programs")
            self.install(data, f"{folder}/{name}")
        return f"{folder}/{name}"
