"""Stand-in boards: a real sshd on a private loopback port, and a Python that has only ONNX Runtime and numpy."""

import contextlib
import getpass
import importlib.metadata
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sysconfig
import venv
from pathlib import Path

from tests.rig import wait_for

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
MISSING = [name for name, path in (("sshd", SSHD), ("ssh", shutil.which("ssh"))) if not path]
# With this in its Python, the machine says that it is a Snapdragon board. It still runs each program on the emulator.
_POSING = """
import ctypes, os, pathlib, platform
platform.machine = lambda: "aarch64"
read, load, listdir = pathlib.Path.read_text, ctypes.CDLL, os.listdir
skels = ["libQnnHtpV73Skel.so", "libQnnHtpV79Skel.so"]
os.listdir = lambda path=".": listdir(path) + skels * str(path).endswith("onnxruntime_qnn")
pathlib.Path.read_text = lambda self, **k: {soc_id!r} if self.match("/sys/devices/soc0/soc_id") else read(self, **k)
ctypes.CDLL = lambda name, *a, **k: load(None if {fastrpc} and name == "libcdsprpc.so" else name, *a, **k)
"""


def _make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


def _descendants(pid):
    with contextlib.suppress(OSError):  # it has just ended
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            yield child
            yield from _descendants(child)


class Machine:
    def __init__(self, root, key):
        self.root, self.home, self.serial = root, root / "home", f"ssh:{root.name}"
        self.programs = self.home / ".cache/pytest-qnn/qnn-programs"
        venv.create(self.home / "venv", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.home / "venv"}))
        for name in ("numpy", "onnxruntime", "onnxruntime-qnn"):
            installed = importlib.metadata.distribution(name)
            for top in {file.parts[0] for file in installed.files} - {".."}:
                (self.packages / top).symlink_to(installed.locate_file(top))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        (root / "authorized_keys").write_text(key)
        self.known_host = f"[127.0.0.1]:{self.port} {_make_key(root / 'host_key')}"
        config = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": root / "host_key",
            "AuthorizedKeysFile": root / "authorized_keys",
            "AuthenticationMethods": "publickey",
            "AllowUsers": getpass.getuser(),
            "DisableForwarding": "yes",
            "PermitUserRC": "no",
            "StrictModes": "no",  # the temporary folder's parents are open to all
            "PidFile": "none",
            "SetEnv": f"HOME={self.home} PATH={self.home}/venv/bin:{os.defpath}",
        }
        (root / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in config.items()))
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # root's sshd needs this empty folder, which its service would make
        self.process = subprocess.Popen([SSHD, "-D", "-f", root / "sshd_config", "-E", root / "log"])
        wait_for(self._listening)

    def at_start(self, source):
        """Have the machine's Python run this source whenever it starts."""
        with (self.packages / "rig_start.py").open("a") as file:
            print(source, file=file)
        (self.packages / "rig.pth").write_text("import rig_start\n")

    def pose_as(self, soc_id, *, fastrpc=True):
        self.at_start(_POSING.format(soc_id=soc_id, fastrpc=fastrpc))

    def sessions(self):
        """The processes that serve connections, with all that they have started."""
        return list(_descendants(self.process.pid))

    def signal_sessions(self, number=signal.SIGKILL):
        for pid in self.sessions():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self):
        if self.process.poll() is None:
            self.signal_sessions()
            self.process.kill()
            self.process.wait()

    def _listening(self):
        assert self.process.poll() is None, (self.root / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Boards:
    """An `ssh` with a configuration of its own, in which every name leads to loopback."""

    def __init__(self, root):
        self.root, self.machines = root, []
        self.known_hosts = root / "known_hosts"
        self._key = _make_key(root / "key")
        (root / "bin").mkdir()
        command = shlex.join([shutil.which("ssh"), "-F", str(root / "config")])
        (root / "bin/ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (root / "bin/ssh").chmod(0o755)
        self.environment = {"PATH": f"{root}/bin:{os.environ['PATH']}"}

    def add(self):
        machine = Machine(self.root / f"board{len(self.machines)}", self._key)
        self.machines.append(machine)
        self.known_hosts.write_text("".join(each.known_host for each in self.machines))
        hosts = [f"Host {each.root.name} {each.root.name}-*\nPort {each.port}" for each in self.machines]
        common = [
            f"Host *\nHostName 127.0.0.1\nPort {machine.port}",
            f"IdentityFile {self.root / 'key'}\nIdentitiesOnly yes\nIdentityAgent none",
            f"UserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile none",
            "KexAlgorithms curve25519-sha256\n",  # the default takes ten times as long
        ]
        (self.root / "config").write_text("\n".join([*hosts, *common]))
        return machine

    def close(self):
        for machine in self.machines:
            machine.stop()
