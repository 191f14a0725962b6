"""The SDK and the build folder that a rig's user would have: our runner, and placeholders for the libraries."""

import hashlib
import importlib.util
import shutil
import subprocess
from pathlib import Path

from pytest_qnn.settings import DEVICE_TARGETS
from pytest_qnn.socs import HTP_VERSIONS
from pytest_qnn.toolchain.sdk import HOST_LIBRARIES, find_sdk
from pytest_qnn.util.files import user_cache_dir
from pytest_qnn.util.locks import locked

SOURCE = Path(__file__).with_name("runner.cpp")


def compiled_runner():
    """Built against the headers and libraries in the executorch wheel, once per version of the source."""
    wheel = Path(importlib.util.find_spec("executorch").submodule_search_locations[0])
    name = hashlib.sha256(SOURCE.read_bytes() + bytes(wheel)).hexdigest()[:16]
    runner = user_cache_dir() / "rig" / name
    runner.parent.mkdir(parents=True, exist_ok=True)
    with locked(runner.parent):
        if not runner.exists():
            libraries = ("", "_etdump", "_backend_qnn", "_kernels_optimized", "_kernels_quantized")
            command = [
                *("g++", "-std=c++17", "-w", SOURCE, "-o", f"{runner}.partial"),
                *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
                *(f"-I{wheel}/include", f"-I{wheel}/include/executorch/runtime/core/portable_type/c10"),
                *(f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib", "-Wl,--no-as-needed", "-ldl"),
                *(f"-lexecutorch{suffix}" for suffix in libraries),
            ]
            subprocess.run(command, check=True)
            Path(f"{runner}.partial").rename(runner)
    return runner


def make_sdk(root):
    sdk = find_sdk()
    names = [f"hexagon-v{htp}/unsigned/libQnnHtpV{htp}Skel.so" for htp in HTP_VERSIONS]
    for target in DEVICE_TARGETS:
        parts = ("Htp", "HtpPrepare", "System", *(f"HtpV{htp}Stub" for htp in HTP_VERSIONS))
        names += [f"{target}/libQnn{part}.so" for part in parts]
    for name in names:
        _write(root / "lib" / name, f"placeholder for {name} v{sdk.version}\n" * 200)
    (root / HOST_LIBRARIES).symlink_to(sdk.libraries)


def make_build(root):
    for folder in set(DEVICE_TARGETS.values()):
        _write(root / folder / "backends/qualcomm/libqnn_executorch_backend.so", f"placeholder for {folder}\n")
        runner = root / folder / "examples/qualcomm/executor_runner/qnn_executor_runner"
        runner.parent.mkdir(parents=True)
        shutil.copy(compiled_runner(), runner)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
