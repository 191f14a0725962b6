"""Running a job over ssh: ONNX Runtime runs the context binary that is inside the `.pte`."""

from __future__ import annotations

import time
from typing import Any

from pytest_qnn.errors import DeviceError, ExecutionError, QnnError
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.device import READ_THERMAL, Device, thermal_state
from pytest_qnn.targets.executor_runner import diagnose
from pytest_qnn.targets.onnx_model import OnnxModel
from pytest_qnn.targets.ssh import SshLink
from pytest_qnn.toolchain import nativelog

_PROFILE_BYTES_PER_RUN = 100_000  # a generous guess, for the transfer's deadline
_UNREACHABLE = (
    "ONNX Runtime cannot reach HTP. Check that the board's DSP runs, that this user may open /dev/fastrpc-cdsp, and "
    "that QNN for Linux knows this chip"
)


class Board(Device):
    """A Linux machine that ssh reaches. On x86-64 it has no SoC, and its QNN library is the emulator."""

    _link: SshLink

    def _run(self, job: Job, settings: Settings) -> Execution:
        model = OnnxModel(job, settings)
        logs: list[str] = []

        def ask(doing: str, name: str, *arguments: object, size: int = 0) -> dict[str, Any]:
            seconds = max(0, min(settings.seconds_allowed, job.deadline - time.monotonic()))
            answer: dict[str, Any] = self._link.ask(doing, name, *arguments, seconds, size=size)
            logs.append(answer["log"])
            if "error" in answer:
                raise self._failure(doing, answer, "".join(logs), inferring=name == "call")
            return answer

        path = self._link.keep_program(model.binary, self._link.folder, ".bin")
        ask("loading the program", "load", model.request(path))
        size = sum(spec.nbytes for spec in (*job.method.inputs, *job.method.outputs * 2) if spec)
        outputs = DiskBackedCalls()
        for call in job.calls:
            inputs = model.inputs(call)
            answer = ask("running the program", "call", inputs, job.repetitions, size=size)
            outputs.extend(model.outputs(inputs, results) for results in answer["outputs"])
            job.on_calls(1)
        size = job.repetitions * _PROFILE_BYTES_PER_RUN if job.profile_level else 0
        profile = ask("releasing the program", "unload", size=size)["profile"]
        return self._execution(outputs, "".join(logs), profile if job.profile_level else None)

    def _execution(self, outputs: DiskBackedCalls, log: str, profile: str | None) -> Execution:
        facts = self._link.facts
        runtime = (
            f"ONNX Runtime {facts['onnxruntime']} ran the context binary with QNN {facts['qnn']} on "
            f"{'' if self.soc else 'the emulator of '}{self.serial}, without ExecuTorch's runtime"
        )
        if not self.soc:
            return Execution(outputs, log, "emulator", host_cpu=facts["cpu"], runtime=runtime, qnn_profile=profile)
        thermal = thermal_state("" if profile is None else self._link.shell(READ_THERMAL, "reading its temperature")[1])
        return Execution(
            outputs, log, "device", device=self.serial, thermal=thermal, runtime=runtime, qnn_profile=profile
        )

    def _failure(self, doing: str, answer: dict[str, Any], log: str, *, inferring: bool) -> QnnError:
        """Make the error. Only a failed inference, with no sign of a device fault, is the program's at once."""
        everything = f"{log}\n{answer['error']}"
        cause = diagnose(everything)
        meaning = cause and cause.meaning
        if "Failed to create device" in everything or "found no device" in everything:
            meaning = meaning or _UNREACHABLE
        sections = {"diagnosis: ": meaning, "log tail:": nativelog.tail(log)}
        details = "".join(f"\n{title}{text}" for title, text in sections.items() if text)
        message = f"on {self.serial}, ONNX Runtime failed while {doing}: {answer['error'].rstrip('.')}.{details}"
        if inferring and not meaning:
            return ExecutionError(message, log=everything, timed_out="timed_out" in answer)
        failure = DeviceError(message, log=everything, timed_out="timed_out" in answer)
        can_be_the_programs = cause.can_be_the_programs if cause else not meaning
        failure.unless_healthy = ExecutionError if can_be_the_programs else DeviceError
        return failure
