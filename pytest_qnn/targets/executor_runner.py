"""The contract of ExecuTorch's `qnn_executor_runner`: its files, its flags, and what its log means."""

from __future__ import annotations

import io
import itertools
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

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
        self.program_path: str | None = None  # where the device keeps the program, if it need not be packed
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
        if len(invocations) > 1 and job.has_state:
            raise InputError(
                "a device's runner starts anew for each input shape, so this module would lose its state between the "
                "calls. Give all calls one shape, or pass the state in and out as tensors."
            )
        return invocations

    def write_archive(self, path: Path) -> None:
        """Pack all that the runner reads into one file, since each adb transfer costs a tenth of a second."""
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
        if not self.program_path:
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
            "model_path": self.program_path or "model.pte",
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
        """A generous guess at the size of the results, for the transfer's deadline."""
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


class LogPattern(NamedTuple):
    """A text in a failed runner's log, and its meaning. The texts come from public bug reports and QNN's libraries."""

    pattern: str
    meaning: str
    can_be_the_programs: bool = False  # a healthy device says this too, of a program that it cannot take


# At the default log level, this is all that either cause prints.
STUB_FAILED = LogPattern(
    r"loadRemoteSymbols failed",
    "the stub library is missing or from another SDK, or it cannot load libcdsprpc.so. Check the device's SoC, use a "
    "single SDK, and keep --qnn-device-dir under /data/local/tmp",
)
# Causes come before the errors that they lead to.
_LOG_PATTERNS = [
    LogPattern(
        r"Stub lib id mismatch|Unable to load Remote symbols",
        "SDK mismatch: the stub and libQnnHtp.so come from different SDKs. Take every library from one SDK",
    ),
    LogPattern(
        r"Skel lib id mismatch",
        "SDK mismatch: the skel and libQnnHtp.so come from different SDKs. Take every library from one SDK",
    ),
    LogPattern(
        r"libcdsprpc\.so(\W* not found|: cannot open)|Failed in loading stub: libcdsprpc\.so",
        "the runner cannot load libcdsprpc.so, the device's own link to the DSP. On Android, keep --qnn-device-dir "
        "under /data/local/tmp; on a board, install its FastRPC package",
    ),
    LogPattern(
        r"app lacks NPU usage permission",
        "the device does not let the shell use its NPU. Use a device or a build that does",
    ),
    LogPattern(
        r"Using newer context binary on old SDK",
        "SDK mismatch: the device's libraries are older than the compiler. Compile and run with one QNN_SDK_ROOT",
    ),
    LogPattern(
        r"Failed in loading stub|Stub\.so\W* not found",
        "the stub library for the device's HTP version is missing. Check that --soc and --qnn-device-soc are right",
    ),
    STUB_FAILED,
    LogPattern(
        r"Unsupported HTP arch|Request feature arch with value \d+ unsupported",
        "wrong arch: the program was compiled for a newer HTP than the device has. Compile for the device's SoC",
    ),
    LogPattern(
        r"Request feature vtcm size",
        "the program was compiled for more VTCM than the device has. Compile for the device's exact SoC",
    ),
    LogPattern(r"No Snapdragon SOC detected|Unsupported SoC model", "the SDK does not know this chip. Use a newer SDK"),
    LogPattern(
        r"createUnsignedPD", "the device refuses unsigned DSP sessions. Use a device or a build that allows them"
    ),
    LogPattern(
        r"Failed to load skel|Unable to load Skel|qnn_open failed|Transport layer setup failed|outside ELF segment",
        "the skel library could not be loaded on the DSP. Check the SoC's HTP version and the SDK's hexagon-vNN folder",
    ),
    LogPattern(
        r"Failed to map weights buffer|Failed to find available PD|fastrpc memory map for fd(?!.*succeeded)",
        "the weights could not be mapped to the DSP. Free the device's memory, or split the model",
        can_be_the_programs=True,
    ),
    LogPattern(
        r"Failed to interpret QNN context binary",
        "the runtime cannot read the program. Build the runner with the SDK that compiled the program",
        can_be_the_programs=True,
    ),
    LogPattern(r"SSR (detected|triggered)", "the DSP restarted. Run the test again; if it recurs, reboot the device"),
    LogPattern(
        r"Unable to load shared buffer|Failed to allocate custom memory",
        "shared buffers are not available here. Drop --qnn-shared-buffer",
    ),
    LogPattern(
        r"CANNOT LINK EXECUTABLE|error while loading shared libraries|Exec format error|not executable",
        "the runner was built for another platform. Check --qnn-build-dir and --qnn-device-target",
    ),
    LogPattern(r"No space left on device", "the device's disk is full. Free some space, or set --qnn-device-dir"),
]


def diagnose(log: str) -> LogPattern | None:
    return next((each for each in _LOG_PATTERNS if re.search(each.pattern, log, re.IGNORECASE)), None)
