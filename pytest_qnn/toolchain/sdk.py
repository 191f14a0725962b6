"""Finding the QNN SDK, without importing or loading anything."""

from __future__ import annotations

import atexit
import functools
import hashlib
import importlib.util
import mmap
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from pytest_qnn.compat import package_version
from pytest_qnn.errors import SetupError
from pytest_qnn.util.files import user_cache_dir

HOST_LIBRARIES = Path("lib/x86_64-linux-clang")
_BUILD_ID = re.compile(rb"v[2-9]\.[0-9]{1,3}\.[0-9]{1,2}\.[0-9]{12}")
_WHEEL_LINK = "wheel-sdk-"
_REMOVERS: dict[str, subprocess.Popen[bytes]] = {}


class Sdk(NamedTuple):
    libraries: Path  # the folder with the host's libQnnHtp.so
    root: Path | None  # None: the onnxruntime-qnn wheel, which has no device libraries and no programs

    @property
    def version(self) -> str:
        return build_id(self.libraries / "libQnnHtp.so") or "unknown"

    @property
    def validates_strictly(self) -> bool:
        """Whether the quantizer will find the SDK's table of what each op accepts, which the wheel lacks."""
        packages = self.root / "lib/python" if self.root else None
        return packages is not None and (packages / "qti").is_dir() and _has_validator(packages)

    def root_for_executorch(self) -> Path:
        """Return a folder with an SDK's layout, as ExecuTorch wants it. For the wheel, make one with a link in it."""
        if self.root:
            return self.root
        name = _WHEEL_LINK + hashlib.sha256(bytes(self.libraries)).hexdigest()[:12]
        try:
            return self._link(user_cache_dir() / name)
        except OSError:  # a read-only home
            return self._link(_temporary_folder(name))

    def _link(self, root: Path) -> Path:
        link = root / HOST_LIBRARIES
        link.parent.mkdir(parents=True, exist_ok=True)
        try:
            link.symlink_to(self.libraries)
        except FileExistsError:
            if link.resolve() != self.libraries.resolve():  # a restored cache can hold a copy in its place
                raise
        return root


def _temporary_folder(prefix: str) -> Path:
    """Make a folder for the wheel's link.

    It lasts as long as this process. A shell removes it, since no handler of ours would run on a kill or an exec.
    """
    folder = tempfile.mkdtemp(prefix=prefix)
    _REMOVERS[folder] = subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line; command -p rm -rf -- "$0"', folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    owner = os.getpid()

    def remove_now() -> None:
        if os.getpid() == owner:  # a fork inherits exit handlers
            _REMOVERS[folder].communicate(b"\n")

    atexit.register(remove_now)
    return Path(folder)


@functools.cache
def _has_validator(packages: Path) -> bool:
    """Whether the SDK's validator can be imported. It is built for only some versions of Python."""
    script = "import sys; sys.path.insert(0, sys.argv[1]); from qti.aisw.converters.common import backend_opinfo"
    return subprocess.run([sys.executable, "-c", script, packages], capture_output=True, check=False).returncode == 0


def unsupported_host() -> str | None:
    """Why QNN cannot run on this machine at all, or None if it can."""
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return None
    return f"QNN's compiler and emulator need Linux on x86-64, and this is {platform.system()} on {platform.machine()}"


def find_sdk() -> Sdk:
    """The user's QNN_SDK_ROOT if it is set, else the libraries in the onnxruntime-qnn wheel."""
    if reason := unsupported_host():
        raise SetupError(f"{reason}. Run these tests on such a machine.")
    chosen = os.environ.get("QNN_SDK_ROOT")
    if chosen and not Path(chosen).name.startswith(_WHEEL_LINK):  # a parent process may have passed ours on
        root = Path(chosen).expanduser().absolute()
        if not (root / HOST_LIBRARIES / "libQnnHtp.so").is_file():
            raise SetupError(
                f"QNN_SDK_ROOT is {chosen}, which has no {HOST_LIBRARIES}/libQnnHtp.so. "
                "Point it at the SDK's top folder, or unset it to use the onnxruntime-qnn wheel."
            )
        return Sdk(root / HOST_LIBRARIES, root)
    spec = importlib.util.find_spec("onnxruntime_qnn")
    if spec is None or spec.origin is None or not Path(spec.origin).with_name("libQnnHtp.so").is_file():
        raise SetupError("no QNN SDK was found. Run `pip install onnxruntime-qnn`, or set QNN_SDK_ROOT.")
    return Sdk(Path(spec.origin).parent, None)


def build_id(library: Path) -> str | None:
    """The SDK build that a QNN library names inside itself, such as "2.51.0.260929181845"."""
    status = library.stat()
    return _scan(library, status.st_mtime_ns) if status.st_size else None


@functools.cache
def _scan(library: Path, _modified: int) -> str | None:
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        match = _BUILD_ID.search(data)
        return match[0][1:].decode() if match else None


def versions() -> dict[str, str]:
    """The versions of everything that decides what is compiled."""
    try:
        qnn = ".".join(find_sdk().version.split(".")[:3])
    except SetupError:
        qnn = "missing"
    return {"qnn": qnn} | {name: package_version(name) for name in ("executorch", "torch", "torchao")}


def toolchain_remarks() -> list[str]:
    """What sets this toolchain apart from the usual one, beside its versions."""
    try:
        strict = find_sdk().validates_strictly
    except SetupError:
        return []
    remark = "the full SDK's validator is in use. It is stricter than the wheel's, so verdicts can differ"
    return [remark] if strict else []


def describe_versions(toolchain: dict[str, str]) -> str:
    return ", ".join(f"{'QNN' if name == 'qnn' else name} {version}" for name, version in toolchain.items())
