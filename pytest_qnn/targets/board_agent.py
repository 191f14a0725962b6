"""What runs on a board. execnet sends this file there, where there is no more than onnxruntime-qnn and its needs.

It answers requests, each the name of a method of `Agent` with its arguments. While it is busy, it sends None.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import platform
import re
import resource
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_HEARTBEAT_SECONDS = 0.5


class Agent:
    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._pid = 0  # of the process that has a program loaded

    def describe(self) -> dict[str, Any]:
        """Return what the preflight needs to know of this machine."""
        cpu = re.search(r"(?m)^model name\s*: (.+)", _read("/proc/cpuinfo"))
        facts: dict[str, Any] = {
            "platform": f"{platform.system()} on {platform.machine()}",
            "python": platform.python_version(),
            "home": os.path.expanduser("~"),
            "cpu": cpu[1] if cpu else platform.machine(),
            "socs": [_read(f"/sys/devices/soc0/{name}").strip() for name in ("soc_id", "machine")],
            "fastrpc": platform.machine() == "aarch64" and _loads("libcdsprpc.so"),
        }
        try:
            onnxruntime, provider = _import_runtime()
            library = Path(provider.get_qnn_htp_path())
            with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                build = re.search(rb"v([2-9]\.[0-9]{1,3}\.[0-9]{1,2})\.[0-9]{12}", data)
                facts["qnn"] = build[1].decode() if build else "unknown"
        except Exception as error:
            return {**facts, "import_error": f"{type(error).__name__}: {error}"}
        return {**facts, "onnxruntime": onnxruntime.__version__, "libraries": os.listdir(library.parent)}

    def shell(self, script: str, seconds: float) -> tuple[int | None, str]:
        """Return a script's exit status, which is None if it had to be killed, and its output."""
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(["sh", "-c", script], stdout=log, stderr=log, start_new_session=True)
            try:
                for wait in self._waits(seconds):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(wait)
                        break
            finally:
                status = process.poll()
                if status is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            return 128 - status if status and status < 0 else status, log.read().decode(errors="replace")

    def append(self, path: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)

    def load(self, program: dict[str, Any], seconds: float) -> dict[str, Any]:
        """Load a program in a process of its own, so that a crash or a hang does not cost the connection."""
        self.end()
        _import_runtime()
        self._folder = tempfile.TemporaryDirectory()
        log = os.path.join(self._folder.name, "log")
        self._log = open(log, "a+b")  # noqa: SIM115 - lives as long as the process
        self._read = 0
        self._pipe, far_end = multiprocessing.Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._pipe.close()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(self._log.fileno(), 1)
                os.dup2(self._log.fileno(), 2)
                _serve_program(far_end, program, os.path.join(self._folder.name, "profile.csv"))
            except Exception as error:
                far_end.send({"error": str(error).strip()})
            finally:
                os._exit(0)
        far_end.close()
        return self._answer(seconds)

    def call(self, inputs: list[bytes], repetitions: int, seconds: float) -> dict[str, Any]:
        """Run the program. The answer has the outputs of the first repetition, and those of the last."""
        with contextlib.suppress(ConnectionError):  # the answer tells how the process died
            self._pipe.send((inputs, repetitions))
        return self._answer(seconds)

    def unload(self, seconds: float) -> dict[str, Any]:
        """Release the program. The answer has QNN's profile of all its runs."""
        answer = self.call([], 0, seconds)
        self.end()
        return answer

    def end(self) -> int:
        """End the program's process, if there is one, and return its wait status."""
        if not self._pid:
            return 0
        os.kill(self._pid, signal.SIGKILL)
        status = os.waitpid(self._pid, 0)[1]
        self._pid = 0
        self._pipe.close()
        self._log.close()
        self._folder.cleanup()
        return status

    def _answer(self, seconds: float) -> dict[str, Any]:
        """Wait for the program's process. If the answer has an `error`, that process is gone."""
        answer = {
            "error": f"it was still busy after {seconds:.0f} s and was killed. If it is only slow, raise --qnn-timeout",
            "timed_out": True,
        }
        try:
            if any(select.select([self._pipe], [], [], wait)[0] for wait in self._waits(seconds)):
                answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            answer = {"error": ""}
        log = os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size - self._read, self._read)
        self._read += len(log)
        if "error" in answer:
            code = os.waitstatus_to_exitcode(self.end())
            how = f"crashed with {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            answer["error"] = answer["error"] or f"its process {how}"
        return {**answer, "log": re.sub(r"\x1b\[[0-9;]*m", "", log.decode(errors="replace"))}

    def _waits(self, seconds: float) -> Iterator[float]:
        """Cut a long wait into short ones, and tell the host after each that this machine is alive."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            yield max(0, min(_HEARTBEAT_SECONDS, deadline - time.monotonic()))
            self._heartbeat()


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _loads(library: str) -> bool:
    """Try a library in a fork, since FastRPC's must not be loaded before its search path is set."""
    pid = os.fork()
    if pid == 0:
        try:
            ctypes.CDLL(library)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _import_runtime() -> tuple[Any, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports each session to Microsoft
    import onnxruntime
    import onnxruntime_qnn

    return onnxruntime, onnxruntime_qnn


def _serve_program(pipe: Any, program: dict[str, Any], profile: str) -> None:
    import numpy as np

    session = _open_session(program, profile)
    pipe.send({})
    while True:
        inputs, repetitions = pipe.recv()
        if not repetitions:
            break
        tensors = zip(program["inputs"], inputs, strict=True)
        feed = {name: np.frombuffer(data, dtype).reshape(shape) for (name, dtype, shape), data in tensors}
        kept = []
        for repetition in range(repetitions):
            outputs = session.run(program["outputs"], feed)
            if repetition in (0, repetitions - 1):
                kept.append([output.tobytes() for output in outputs])
        pipe.send({"outputs": kept})
    del session
    pipe.send({"profile": _read(profile)})


def _open_session(program: dict[str, Any], profile: str) -> Any:
    """Load the model on HTP. ONNX Runtime has two ways of falling back to its CPU, and both are turned off."""
    onnxruntime, provider = _import_runtime()
    library = provider.get_qnn_htp_path()
    for name in ("DSP_LIBRARY_PATH", "ADSP_LIBRARY_PATH"):  # the wheel's skel must come before any that is installed
        os.environ[name] = ";".join(filter(None, (os.path.dirname(library), os.environ.get(name))))
    onnxruntime.set_default_logger_severity(3)
    onnxruntime.register_execution_provider_library(provider.EP_NAME, provider.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider.EP_NAME]
    if not devices:
        raise RuntimeError("the QNN provider found no device")
    npu = max(devices, key=lambda device: device.device.type == onnxruntime.OrtHardwareDeviceType.NPU)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("ep.context_file_path", program["binary"] + ".onnx")  # only its folder is used
    options.add_provider_for_devices(
        [npu], {"backend_path": library, "profiling_file_path": profile, **program["options"]}
    )
    return onnxruntime.InferenceSession(program["model"], options, enable_fallback=False)


def _serve(channel: Any) -> None:
    agent = Agent(lambda: channel.send(None))
    try:
        for name, arguments in channel:
            try:
                answer = True, getattr(agent, name)(*arguments)
            except Exception as error:
                answer = False, f"{type(error).__name__}: {error}"
            channel.send(answer)
    finally:
        agent.end()


if __name__ == "__channelexec__":
    _serve(globals()["channel"])
