"""What the pipeline hands back: programs, results and the figures in them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

TargetName = Literal["emulator", "device", "compile-only"]
Stage = Literal[
    "verify", "input", "export", "quantize", "lower", "partition", "run", "compare", "profile", "setup", "device"
]
# From the worst to the best.
Outcome = Literal["failed", "xfailed", "passed", "compiled", "refused", "unsupported", "skipped"]
# What gave a profile's times. QNN's leave out the runtime around the graph.
BY_ETDUMP = "the ETDump"
BY_QNN = "QNN's own profile"


class Soc(str):
    """A SoC's name, such as "SM8750", with its HTP version, VTCM size and whether it has fp16."""

    htp: int
    vtcm_mb: int
    fp16: bool
    qnn_id: int

    def __new__(cls, name: str, htp: int, vtcm_mb: int, fp16: bool, qnn_id: int) -> Soc:
        soc = super().__new__(cls, name)
        vars(soc).update(htp=htp, vtcm_mb=vtcm_mb, fp16=fp16, qnn_id=qnn_id)
        return soc

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return Soc, (self.name, self.htp, self.vtcm_mb, self.fp16, self.qnn_id)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, handler: Any) -> Any:
        """Let pydantic read a stored SoC as its bare name, which the reader then looks up."""
        return handler(str)

    @property
    def name(self) -> str:
        return str.__str__(self)


class Widths(NamedTuple):
    """What a graph really computes in: the bits of its quantized activations and weights, and whether some are fp16."""

    activations: tuple[int, ...]
    weights: tuple[int, ...]
    fp16: bool

    def __str__(self) -> str:
        """ "8a8w", "16a", "8a+fp16" or "int"."""
        names = sorted(f"{bits}a" for bits in self.activations)
        if self.fp16:
            names.append("fp16a" if self.weights else "fp16")
        return ("+".join(names) or "int") + "+".join(f"{bits}w" for bits in self.weights)

    @property
    def quantized(self) -> bool:
        return bool(self.activations or self.weights)

    @property
    def mixed(self) -> bool:
        return len(self.activations) + self.fp16 > 1 or len(self.weights) > 1


class CpuNode(NamedTuple):
    op: str  # as the edge program names it
    layer: str  # its submodule's path, as the user's model names it
    source: str  # the name of its node there


class HtpNode(NamedTuple):
    name: str  # as a profile names it
    op: str
    layer: str
    user: str  # the name of the only node that takes its result, if there is just one


@dataclass(frozen=True)
class Cost:
    """The file's size, and the compiler's estimate of DDR traffic in one call. A count that it did not give is None."""

    size_bytes: int
    read_bytes: int | None = None
    write_bytes: int | None = None
    spill_bytes: int | None = None  # the part of `write_bytes` that did not fit in VTCM
    fill_bytes: int | None = None  # the part of `read_bytes` that fetches it back

    @property
    def traffic_bytes(self) -> int | None:
        return None if self.read_bytes is None or self.write_bytes is None else self.read_bytes + self.write_bytes


@dataclass(frozen=True)
class Program:
    """A lowered program: the `.pte`, and what went where."""

    pte: bytes = field(repr=False)
    soc: Soc
    precision: str
    partitions: int
    cpu_ops: tuple[str, ...] = ()
    delegated_ops: tuple[str, ...] = ()
    # What the delegated ops compute in, read from the lowered graph: "8a8w", "16a", "8a+fp16", "int".
    achieved_precision: str = "unknown"
    log: str = field(default="", repr=False)
    cached: bool = False
    # Private: what each method computes in, and each node on the CPU and on HTP.
    widths: dict[str, Widths] = field(default_factory=dict, repr=False, hash=False)
    cpu_nodes: tuple[CpuNode, ...] = field(default=(), repr=False)
    htp_nodes: tuple[HtpNode, ...] = field(default=(), repr=False)
    padded_layers: tuple[str, ...] = field(default=(), repr=False)  # whose block scales the plugin has padded
    traffic: dict[str, dict[str, int]] = field(default_factory=dict, repr=False, hash=False)  # by method
    # By method: the name of each input that a work-around takes to hold only 0 and 1, by its position.
    masks: dict[str, dict[int, str]] = field(default_factory=dict, repr=False, hash=False)
    # By method: what it was made of in this process. It is never stored, and `dataclasses.replace` drops it.
    origins: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def cost(self) -> Cost:
        """Of several methods, it has the counts of the one with the most traffic."""
        return max(map(self.cost_of, self.traffic or [""]), key=lambda cost: cost.traffic_bytes or 0)

    def cost_of(self, method: str) -> Cost:
        if not self.partitions:  # nothing of it runs on HTP
            return Cost(len(self.pte), 0, 0, 0, 0)
        return Cost(len(self.pte), **self.traffic.get(method, {}))


@dataclass(frozen=True)
class Accuracy:
    """The worst figures over all float outputs, each pooled over the calls. A figure that does not apply is None."""

    sqnr_db: float | None = None  # target against float
    backend_sqnr_db: float | None = None  # target against the fake-quantized module
    quantization_sqnr_db: float | None = None  # the fake-quantized module against float
    max_error: float | None = None  # target against float
    max_steps: float | None = None  # target against the fake-quantized module
    # The share of positions with float's top class, if the output looks like scores.
    top1_agreement: float | None = None

    def __str__(self) -> str:
        figures = {
            "HTP against float": self.sqnr_db,
            "against the fake-quantized model": self.backend_sqnr_db,
            "that model against float": self.quantization_sqnr_db,
        }
        parts = [f"{name} {db:.1f} dB" for name, db in figures.items() if db is not None]
        parts += [] if self.top1_agreement is None else [f"top-1 agreement {self.top1_agreement:.1%}"]
        return ", ".join(parts) or "no float output"


@dataclass(frozen=True)
class Profile:
    """Latency of one program on one target, warm-ups dropped."""

    target: TargetName
    device: str | None
    thermal: str | None
    warmup: int
    iterations: int
    level: int
    min_ms: float
    p50_ms: float
    p90_ms: float
    mean_ms: float
    stdev_ms: float
    iqr_ms: float
    load_ms: float | None
    accelerator_ms: float | None
    framework_ms: float | None
    accelerator_cycles: float | None
    op_cycles: dict[str, float]
    layer_cycles: dict[str, float] = field(default_factory=dict)
    timed_by: str = BY_ETDUMP

    @property
    def measured_on(self) -> str:
        where = f"device {self.device}, thermal {self.thermal}" if self.device else "emulator, not device latency"
        return where if self.timed_by == BY_ETDUMP else f"{where}; timed by {self.timed_by}"


@dataclass(frozen=True)
class Culprit:
    """The op behind an error, as the user wrote it."""

    op: str
    module: str
    location: str
    shapes: str
    quantization: str
    reason: str

    @property
    def place(self) -> str:
        return _place(self.op, self.module, self.location)


@dataclass(frozen=True)
class Fault:
    """A known defect of the toolchain, and the op of the user's module that it matches, if it is an op's."""

    id: str
    symptom: str
    workaround: str
    cause: str = ""
    may: bool = False  # the model's own data decides, so the op can be right
    rewritable: bool = False  # whether workarounds=True avoids it
    seen_in: str = ""  # the toolchain that it was measured on, if that is not the installed one
    op: str = ""
    module: str = ""
    location: str = ""
    limit: bool = False  # it is a limit of the precision or of HTP, and no fault of the toolchain

    @property
    def place(self) -> str:
        return _place(self.op, self.module, self.location)

    @property
    def standing(self) -> str:
        if self.limit:
            return "known limit"
        return f"seen in {self.seen_in}" if self.seen_in else "known fault"

    def __str__(self) -> str:
        return f"{self.id} ({self.place})" if self.op else self.id


@dataclass(frozen=True)
class Layer:
    """One op of the user's module. An op that HTP fuses with the next, or a reshape, has the next one's figures."""

    op: str
    module: str
    location: str
    sqnr_db: float | None  # its own error: against PyTorch, given the target's inputs. None if its result is not float
    sqnr_so_far_db: float | None  # against the float module
    checked: bool
    error: str | None = None  # what is wrong with it


@dataclass(frozen=True)
class Result:
    """One verified module. `target` says where it ran: "emulator", "device" or "compile-only"."""

    outputs: tuple[torch.Tensor | float | bool | str | None, ...] = field(repr=False)
    soc: Soc
    precision: str
    target: TargetName
    partitions: int
    cpu_ops: tuple[str, ...]
    accuracy: Accuracy | None
    profile: Profile | None
    program: Program = field(repr=False)
    ops: tuple[str, ...] = ()
    device: str | None = None
    notes: tuple[str, ...] = ()  # what a passing test should still tell its author
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    workarounds: tuple[Fault, ...] = ()  # the faults that were avoided by a rewrite or a patch, each with its op
    all_outputs: tuple[tuple[torch.Tensor | float | bool | str | None, ...], ...] = field(default=(), repr=False)
    diverged_at: int | None = None  # with `feedback`: the first step whose outputs lead off float's path
    simulated_calls: int = 0  # with `target_calls`: for how many calls the fake-quantized module stood in


@dataclass
class Record:
    """One attempt, passed or failed, as reports show it."""

    soc: str
    precision: str
    target: TargetName
    name: str = ""  # the test without its SoC, and a number from its second module on
    device: str | None = None
    stage: Stage | None = None  # where it failed
    ops: tuple[str, ...] = ()
    single_op: str | None = None  # empty if it has several ops, and None if it was not captured
    partitions: int | None = None
    cpu_ops: tuple[str, ...] = ()
    check: str | None = None
    accuracy: Accuracy | None = None
    scores: dict[str, str] = field(default_factory=dict)  # what each task check reached, as messages show it
    ops_checked: bool | None = None  # False: only the outputs were judged
    calls: int | None = None  # how many the test gave
    simulated_calls: int = 0  # those of them for which the fake-quantized module stood in
    notes: tuple[str, ...] = ()
    workarounds: tuple[str, ...] = ()
    workaround_ids: tuple[str, ...] = ()  # the fault behind each of them
    workaround_symptoms: dict[str, str] = field(default_factory=dict)  # of those faults, by id
    method: str | None = None  # the one that `cost` and `profile` are of
    only_lowered: bool = False  # the test neither verified nor ran it
    cost: Cost | None = None
    profile: Profile | None = None
    baseline: str | None = None  # how the profile, or the cost, compared
    compared: bool | None = None  # False if the baseline has no entry to compare it with
    saved: str | None = None  # the .pte that --qnn-save-programs wrote
    baseline_p50_ms: float | None = None
    culprit: Culprit | None = None
    faults: tuple[Fault, ...] = ()
    next_steps: str = ""
    slowest_ops: dict[str, float] = field(default_factory=dict)  # the profile's cycles, by layer and type
    layers: tuple[Layer, ...] = ()  # of a mismatch: those around the culprit
    host_cpu: str | None = None  # of an emulator run, whose numbers it computed
    runtime: str | None = None  # what ran the program and where, in words, if that was not ExecuTorch's runtime
    cached: bool | None = None
    cached_run: bool = False  # the outputs are those of an earlier run of the emulator
    artifacts: str | None = None
    emulator_differences: tuple[str, ...] | None = None  # None: the device's run was not compared with the emulator's


def _place(op: str, module: str, location: str) -> str:
    return op + (f" in {module}" if module else "") + (f" at {location}" if location else "")


def plain(value: Any) -> Any:
    """`value` in exact builtin types: xdist ends the session over so much as a subclass of float."""
    if dataclasses.is_dataclass(value):
        return {item.name: plain(getattr(value, item.name)) for item in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if value is None or isinstance(value, bool):
        return value
    return int(value) if isinstance(value, int) else float(value)
