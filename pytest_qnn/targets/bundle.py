"""The runner and the libraries that a device needs: finding them on the host, and installing them by content."""

from __future__ import annotations

import functools
import hashlib
import re
import shlex
from pathlib import Path
from shlex import quote

from pytest_qnn.compat import internal, package_version
from pytest_qnn.errors import SetupError
from pytest_qnn.settings import DEVICE_TARGETS, Settings
from pytest_qnn.targets.link import Link
from pytest_qnn.toolchain.sdk import HOST_LIBRARIES, Sdk, build_id

RUNNER = "qnn_executor_runner"
_GUIDE = "https://docs.pytorch.org/executorch/stable/backends-qualcomm.html"
_BUILT = (Path("examples/qualcomm/executor_runner", RUNNER), Path("backends/qualcomm/libqnn_executorch_backend.so"))


class Bundle:
    def __init__(self, settings: Settings, sdk: Sdk, htp: int | None) -> None:
        """List the files for this HTP version. With `htp` unknown, the stub and the skel are left out."""
        self._settings = settings
        self._sdk = sdk
        self._build = settings.build_dir
        if self._build and (self._build / DEVICE_TARGETS[settings.device_target]).is_dir():
            self._build /= DEVICE_TARGETS[settings.device_target]  # the checkout was given, not the build inside it
        names = [f"{settings.device_target}/libQnn{name}.so" for name in ("Htp", "HtpPrepare", "System")]
        if htp:
            names.append(f"{settings.device_target}/libQnnHtpV{htp}Stub.so")
            names.append(f"hexagon-v{htp}/unsigned/libQnnHtpV{htp}Skel.so")
        self._built = [self._build / path for path in _BUILT] if self._build else []
        self._libraries = [sdk.root / "lib" / name for name in names] if sdk.root else []

    def problems(self) -> list[str]:
        found = []
        missing = [path for path in self._built if not path.is_file()]
        if missing or not self._built:
            what = f"{missing[0]} is missing" if missing else f"no build of {RUNNER} was given with --qnn-build-dir"
            found.append(f"{what}. {self._how_to_build()}")
        if not self._libraries:
            found.append("the onnxruntime-qnn wheel has no device libraries. Set QNN_SDK_ROOT to a full QNN SDK.")
        for path in self._libraries:
            if not path.is_file():
                found.append(f"{path} is missing. Use an SDK with this HTP version, and check --qnn-device-target.")
            elif (other := build_id(path)) and other != self._sdk.version:
                found.append(f"{path} is from QNN {other}, but the compiler is {self._sdk.version}. Reinstall the SDK.")
        if (other := self._built_against()) and other.split(".")[0] != self._sdk.version.split(".")[0]:
            found.append(
                f"the runner was built against QNN {other}, but the compiler is {self._sdk.version}. Rebuild it."
            )
        return found

    def warnings(self) -> list[str]:
        """Warn of a runner that was built against another SDK. The backend refuses only another major version."""
        other = self._built_against()
        if not other or other == self._sdk.version:
            return []
        return [f"the runner was built against QNN {other}, and runs with the libraries of {self._sdk.version}."]

    def install(self, link: Link) -> None:
        """Push what the device lacks."""
        files = {self._remote(path): path for path in (*self._built, *self._libraries)}
        sizes = "; ".join(f"{{ wc -c < {quote(remote)}; }} 2>/dev/null || echo 0" for remote in files)
        folders = shlex.join(remote.rpartition("/")[0] for remote in files)
        sizes += f"; touch -c {folders} 2>/dev/null"  # folders that have long been unused are removed
        found = link.shell(sizes, "looking for the libraries")[1].split()
        for index, (remote, path) in enumerate(files.items()):
            if found[index : index + 1] != [str(path.stat().st_size)]:
                link.install(path, remote)

    @property
    def runner(self) -> str:
        return self._remote(self._built[0])

    @property
    def environment(self) -> str:
        folders = [self._remote(path).rpartition("/")[0] for path in (*self._built, *self._libraries)]
        # The DSP's loader reads a path with ':' in it as one name, so it gets the skel's folder alone.
        # It prefers DSP_LIBRARY_PATH, which a board may have set already.
        skel = quote(folders[-1])
        return f"LD_LIBRARY_PATH={quote(':'.join(folders))} DSP_LIBRARY_PATH={skel} ADSP_LIBRARY_PATH={skel}"

    def _how_to_build(self) -> str:
        """Say what to build. No command is given, since none has been run."""
        folder = self._build or Path(DEVICE_TARGETS[self._settings.device_target])
        return "\n".join(
            [
                f"ExecuTorch's guide says how to build it: {_GUIDE}",
                f"Build {_revision()}, which is the installed ExecuTorch, with QNN SDK {self._sdk.version}, for "
                f"{self._settings.device_target}.",
                "Keep that checkout outside your project: a folder named executorch there hides the installed package.",
                f"Then pass --qnn-build-dir={folder}, with these files in it:",
                *(f"  {path}" for path in _BUILT),
            ]
        )

    def _remote(self, path: Path) -> str:
        return f"{self._settings.adb_dir}/qnn-lib/{_content_hash(path, path.stat().st_mtime_ns)}/{path.name}"

    def _built_against(self) -> str | None:
        """Find the SDK that the runner was built against. The runner does not name it, but CMake remembers."""
        cache = self._build / "CMakeCache.txt" if self._build else None
        text = cache.read_text(errors="replace") if cache and cache.is_file() else ""
        root = re.search(r"(?m)^QNN_SDK_ROOT:\w+=(.+)$", text)
        library = Path(root[1].strip(), HOST_LIBRARIES, "libQnnHtp.so") if root else None
        return build_id(library) if library and library.is_file() else None


def _revision() -> str:
    try:
        commit = internal("executorch.version", "git_version", "name its commit")
    except SetupError:  # a checkout that is merely on the path
        commit = None
    return f"commit {commit}" if commit else f"version {package_version('executorch')}"


@functools.cache
def _content_hash(path: Path, _modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]
