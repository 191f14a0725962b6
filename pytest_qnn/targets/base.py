"""What a target is given to run, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pytest_qnn.errors import InputError
from pytest_qnn.graph.storage import lazy_map
from pytest_qnn.graph.tensors import Tensors, describe, dtype_name
from pytest_qnn.records import Soc, TargetName
from pytest_qnn.toolchain.encodings import IoEncodings, dequantized, quantized
from pytest_qnn.toolchain.pte import Method

# The largest that the runner takes. Only the part that is written takes memory.
_SCRATCH_BYTES = 2**31 - 1
UNSHARED = (
    "the program was not compiled for shared buffers, so its inputs and outputs are still copied. "
    "Lower it with --qnn-shared-buffer too"
)


@dataclass(frozen=True)
class Job:
    """Calls to one method, made in order on one loaded program, so that its state carries over."""

    pte: bytes = field(repr=False)
    method: Method
    calls: Sequence[Tensors] = field(repr=False)
    soc: Soc
    # Per call, for a program with dynamic shapes: a device's runner has to be told how much to write.
    output_shapes: Sequence[Sequence[Sequence[int]]] | None = None
    warmup: int = 0
    iterations: int = 1
    profile_level: int = 0
    debug_buffer_size: int = 0
    fresh_process: bool = False  # on a device, every run has one
    on_calls: Callable[[int], object] = lambda _: None  # is told how many more calls have been made
    encodings: IoEncodings | None = field(default=None, repr=False)  # by default they are read from the program
    # Only the emulator makes use of the rest.
    call_seconds: float = 0  # an estimate of one call's time
    meanwhile: Callable[[], object] | None = None  # other work for this process, while the program runs in a child
    deadline: float = math.inf  # on the monotonic clock

    def __post_init__(self) -> None:
        """Quantize the floats that are given for quantized inputs, and refuse inputs that do not fit the method.

        The runner reads an input file before it looks at the size.
        """
        if None in (*self.method.inputs, *self.method.outputs):
            raise InputError(f"method {self.method.name!r} takes or returns something other than tensors. Wrap it.")
        if self.encodings is None:
            object.__setattr__(self, "encodings", IoEncodings.of(self.pte, self.method))
        if self.encodings and (encodings := self.encodings.inputs):
            object.__setattr__(self, "calls", lazy_map(lambda call: quantized(call, encodings), self.calls))
        for call in self.calls:
            if len(call) != len(self.method.inputs):
                raise InputError(f"the program takes {len(self.method.inputs)} inputs, and was given {len(call)}.")
            for index, (tensor, spec) in enumerate(zip(call, self.method.inputs, strict=True)):
                assert spec is not None
                within = tensor.dim() == len(spec.shape) and all(map(int.__le__, tensor.shape, spec.shape))
                if dtype_name(tensor) != spec.dtype or not (within if spec.dynamic else tensor.shape == spec.shape):
                    bound = "at most " if spec.dynamic else ""
                    in_order = ", ".join(map(str, self.method.inputs))
                    hint = f" Its inputs are, in order: {in_order}." if len(call) > 1 else ""
                    raise InputError(f"input {index} is {describe(tensor)}, and the program takes {bound}{spec}.{hint}")

    def in_floats(self, outputs: Tensors) -> Tensors:
        """A call's outputs, with the quantized ones turned into floats."""
        return dequantized(outputs, self.encodings.outputs if self.encodings else {})

    @property
    def traced(self) -> bool:
        return bool(self.profile_level or self.debug_buffer_size)

    @property
    def buffer_size(self) -> int:
        """The debug buffer's size. A program that dumps its tensors aborts without one, even if nobody wants them."""
        return self.debug_buffer_size or _SCRATCH_BYTES * self.method.dumps

    @property
    def repetitions(self) -> int:
        return self.warmup + self.iterations

    @property
    def has_state(self) -> bool:
        """Whether it writes to a buffer, outside the delegate or in it."""
        return "aten.copy_.default" in self.method.operators or b"mutbuf_" in self.pte


@dataclass(frozen=True)
class Execution:
    """What a target gave: a flat tuple of outputs for each call, and where it ran.

    A call that is repeated gives two: those of its first repetition, and those of its last.
    """

    outputs: Sequence[Tensors]
    log: str
    target: TargetName
    etdump: bytes | None = None
    debug_buffer: bytes | None = None
    device: str | None = None
    thermal: str | None = None
    host_cpu: str | None = None  # of the emulator
    runtime: str | None = None  # what ran the program, if not ExecuTorch's runtime
    qnn_profile: str | None = None  # as CSV, from a runtime that writes no ETDump
    cached: bool = False  # the outputs are those of an earlier run of the emulator
