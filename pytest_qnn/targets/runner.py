"""The contract of ExecuTorch's `qnn_executor_runner`: its files and its flags."""

from __future__ import annotations

import io
import itertools
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from pytest_qnn.errors import DeviceError, InputError
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.settings import PERFORMANCE_MODES, Settings
from pytest_qnn.targets.base import Job
from pytest_qnn.toolchain.pte import TensorSpec

ETDUMP = "out/etdump.etdp"
DEBUG_BUFFER = "out/debug_output.bin"


class Invocation:
    """One start of the runner. Its shape files hold for every call, so calls of other shapes need another.

    The runner loads a line's inputs once, and the program may reuse their memory. So its own `--iteration` and
    `--warm_up` would run on garbage, and each repetition gets a line of the input list instead.
    """

    def __init__(self, job: Job, calls: Sequence[int]) -> None:
        self._job = job
        self._calls = calls
        self._specs = [spec for spec in job.method.outputs if spec]
        ends = sorted({0, job.repetitions - 1})
        self._kept = [position * job.repetitions + end for position in range(len(calls)) for end in ends]
        inputs = job.calls[calls[0]]
        self._resized = any(spec and x.shape != spec.shape for x, spec in zip(inputs, job.method.inputs, strict=True))
        known = job.output_shapes[calls[0]] if job.output_shapes else None
        if known and len(known) == len(self._specs):
            self._specs = [
                spec._replace(shape=tuple(shape)) if spec.dynamic else spec
                for spec, shape in zip(self._specs, known, strict=True)
            ]
            self._resized |= self._specs != list(job.method.outputs)
        elif self._resized:
            raise InputError("a device's runner must be told the output shapes, so verify this input against a module.")

    @classmethod
    def all_for(cls, job: Job) -> list[Invocation]:
        groups = itertools.groupby(range(len(job.calls)), lambda call: [x.shape for x in job.calls[call]])
        invocations = [cls(job, list(calls)) for _, calls in groups]
        if invocations[1:] and job.has_state:
            raise InputError(
                "a device's runner starts anew for each input shape, so this module would lose its state between the "
                "calls. Give all calls one shape, or pass the state in and out as tensors."
            )
        return invocations

    def write_archive(self, path: Path) -> None:
        """Everything in one file, since each adb transfer costs a tenth of a second."""
        with tarfile.open(path, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for name, data in self._files():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
            # The runner writes every line's outputs, which would wear out the flash, and warm the phone up.
            unwanted = sorted(set(range(len(self._calls) * self._job.repetitions)).difference(self._kept))
            for line, index in itertools.product(unwanted, range(len(self._specs))):
                member = tarfile.TarInfo(_output(line, index))
                member.type = tarfile.SYMTYPE
                member.linkname = "/dev/null"
                tar.addfile(member)

    def _files(self) -> Iterator[tuple[str, bytes]]:
        yield "model.pte", self._job.pte
        lines = []
        for line, call in enumerate(self._calls):
            named = {f"input_{line}_{i}.raw": RawTensor.of(x).data for i, x in enumerate(self._job.calls[call])}
            yield from named.items()
            lines += [" ".join(named) + "\n"] * self._job.repetitions  # a blank line or a trailing space aborts it
        yield "input_list.txt", "".join(lines).encode()
        if self._resized:
            yield "input_shape.txt", _shape_file([x.shape for x in self._job.calls[self._calls[0]]])
            yield "output_shape.txt", _shape_file([spec.shape for spec in self._specs])

    def arguments(self, settings: Settings) -> list[str]:
        job = self._job
        flags: dict[str, object] = {
            "model_path": "model.pte",
            "input_list_path": "input_list.txt",
            "output_folder_path": "out",
            "etdump_path": ETDUMP,
            "method_index": job.method.position,
        }
        # The next two override the program's own value merely by being there.
        if job.profile_level:
            flags["profile_level"] = job.profile_level
        if settings.performance_mode:
            flags["htp_performance_mode"] = PERFORMANCE_MODES.index(settings.performance_mode)
        if self._resized:
            flags |= {"input_shape_path": "input_shape.txt", "output_shape_path": "output_shape.txt"}
        if job.buffer_size:
            path = DEBUG_BUFFER if job.debug_buffer_size else "/dev/null"
            flags |= {"debug_output_path": path, "debug_buffer_size": job.buffer_size}
        switches = {"dump_intermediate_outputs": job.buffer_size, "shared_buffer": settings.shared_buffer}
        return [f"--{name}={value}" for name, value in flags.items()] + [
            f"--{name}" for name in switches if switches[name]
        ]

    @property
    def result_size(self) -> int:
        """A generous guess, for the transfer's deadline."""
        dumps = self._job.debug_buffer_size + len(self._calls) * self._job.repetitions * 100_000
        return len(self._kept) * sum(spec.nbytes for spec in self._specs) + dumps

    def read(self, archive: bytes) -> tuple[list[Tensors], dict[str, bytes]]:
        """Each call's outputs, and all files. The runner exits with 0 even when it wrote nothing."""
        try:
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                files = {
                    member.name: file.read() for member in tar if member.isfile() and (file := tar.extractfile(member))
                }
        except tarfile.TarError as error:
            raise DeviceError(f"the runner's outputs arrived damaged ({error})") from None
        if self._job.traced and not files.get(ETDUMP):
            raise DeviceError("the runner wrote no ETDump. Build it with the event tracer")
        outputs = [
            tuple(_tensor(files, _output(line, index), spec) for index, spec in enumerate(self._specs))
            for line in self._kept
        ]
        return outputs, files


def _output(line: int, index: int) -> str:
    return f"out/output_{line}_{index}.raw"


def _tensor(files: dict[str, bytes], name: str, spec: TensorSpec) -> torch.Tensor:
    if name not in files or len(files[name]) != spec.nbytes:
        state = f"has {len(files[name])} bytes, not {spec.nbytes}" if name in files else "is missing"
        raise DeviceError(
            f"the runner exited with 0, but {name} {state}. Check the device's disk and the runner's build"
        )
    return RawTensor(files[name], spec.dtype, spec.shape).tensor()


def _shape_file(shapes: Sequence[Sequence[int]]) -> bytes:
    if not all(shapes):
        raise InputError("a device's runner cannot mix dynamic shapes with 0-D tensors. Give them one dimension.")
    return "".join(", ".join(map(str, shape)) + "\n" for shape in shapes).encode()
