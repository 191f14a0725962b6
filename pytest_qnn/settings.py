"""Every setting, declared once: the flag, ini key and environment variable follow from its name."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.precision import PRECISIONS, find_precision
from pytest_qnn.records import Soc, TargetName
from pytest_qnn.socs import parse_socs
from pytest_qnn.util.names import choose

DEVICE_TARGETS = {
    "aarch64-android": "build-android",
    "aarch64-oe-linux-gcc9.3": "build-oe-linux",
    "aarch64-oe-linux-gcc11.2": "build-oe-linux",
}
# In the order of the runner's --htp_performance_mode numbers.
PERFORMANCE_MODES = (
    "default",
    "sustained_high_performance",
    "burst",
    "high_performance",
    "power_saver",
    "low_power_saver",
    "high_power_saver",
    "low_balanced",
    "balanced",
)
COUNTS = ("traffic", "size")
STATISTICS = ("min", "p50", "p90", "mean", *COUNTS)
DEFAULT_THRESHOLD = "p50:10%"
_ADB_DIR = "/data/local/tmp/pytest-qnn"


def _words(value: Any, separators: str = r"[,\s]+") -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple) else [value]
    words = tuple(dict.fromkeys(word for part in parts for word in re.split(separators, str(part).strip()) if word))
    if parts and not words:
        raise InputError("it is empty. Give a value, or leave it out.")
    return words


def _serials(value: Any) -> tuple[str, ...]:
    """A serial may hold a space, so only adb's list tells whether a space separates two."""
    words = _words(value, r"\s*[,\n]\s*")
    if not any(word.startswith("ssh:") for word in _words(value)):
        return words
    for word in _words(value):
        if not word.startswith("ssh:"):
            raise InputError(f"{word!r} does not start with ssh:, as the others do. Give adb's devices their own run.")
        if not re.fullmatch(r"ssh:(//)?(\w[\w.+-]*@)*[\w\[:][\w.%:\[\]-]*", word):
            raise InputError(f"{word!r} is not ssh:HOST or ssh:USER@HOST. Put ssh's options in ~/.ssh/config.")
    return _words(value)


def _remote_python(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not re.fullmatch(r"[^\s\0-][^\n\0]*", str(value)):
        raise InputError(f"{value!r} is not the name or the path of a program, such as venv/bin/python.")
    return str(value)


def _socs(value: Any) -> tuple[Soc, ...]:
    return parse_socs(_words(value))


def _precisions(value: Any) -> tuple[str, ...]:
    groups = (PRECISIONS if word.lower() == "all" else [find_precision(word).name] for word in _words(value))
    return tuple(dict.fromkeys(name for group in groups for name in group))


def _switch(value: Any) -> bool:
    yes = ("1", "true", "yes", "on")
    no = ("0", "false", "no", "off")
    return choose("value", value, yes + no) in yes


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        try:
            number = kind(str(value))
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and least <= number <= most):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise InputError(f"{value!r} is not a {'whole ' if kind is int else ''}number {bounds}.")
        return number

    return parse


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"{value!r} is not a path. Give one, as a string.")
    if not str(value).strip():
        raise InputError("it is empty. Give a path, or leave it out.")
    return Path(os.path.expanduser(value))


def _one_of(kind: str, choices: Iterable[str]) -> Callable[[Any], str]:
    return lambda value: choose(kind, value, choices)


def _device_dir(value: Any) -> str:
    if not str(value).startswith("/") or re.search(r"[:;\n]", str(value)):
        raise InputError(f"{value!r} must be an absolute path without ':' or ';', since it goes on a library path.")
    return str(value).rstrip("/") or "/"


def _address(value: Any) -> str:
    match = re.fullmatch(r"[^\s:]+:([0-9]{1,5})", str(value))
    if not match or not 0 < int(match[1]) < 65536:
        raise InputError(f"{value!r} is not HOST:PORT, such as 127.0.0.1:5037.")
    return str(value)


def parse_threshold(value: Any) -> tuple[str, float]:
    """ "p50:10%" as ("p50", 0.1)."""
    match = re.fullmatch(r"\s*(\w+)\s*:\s*([0-9]{1,6}(?:\.[0-9]+)?)\s*%\s*", str(value))
    if not match:
        raise InputError(f"{value!r} is not STATISTIC:PERCENT%, such as p50:10%.")
    return choose("statistic", match[1], STATISTICS), float(match[2]) / 100


def _threshold(value: Any) -> str:
    parse_threshold(value)
    return str(value)


def _setting(default: Any, parse: Callable[[Any], Any], metavar: str | None, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "metavar": metavar, "help": text})


def _flag(text: str) -> Any:
    return _setting(False, _switch, None, text)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Settings:
    soc: tuple[Soc, ...] = _setting(
        (), _socs, "SOC", "SoC to compile for: a name, an HTP version such as v73, or all (default: SM8750)"
    )
    precision: tuple[str, ...] = _setting(
        ("8a8w", "16a8w", "fp16"), _precisions, "NAME", "values of the qnn_precision fixture, or all"
    )
    compile_only: bool = _flag("stop after compiling; nothing is run, and no output is judged")
    timeout: float | None = _setting(
        None,
        _number(float, 0.001, 1e6),
        "SECONDS",
        "limit for one lowering or one run (default: 600, and more to lower a large graph)",
    )
    seed: int = _setting(0, _number(int, 0), "N", "mixed into each test's own seed")
    extended: bool = _flag("also run the tests marked qnn_extended")
    artifacts_dir: Path = _setting(Path("qnn-artifacts"), _path, "DIR", "where a failed test keeps its files")
    outputs_only: bool = _flag("judge only the outputs, and do not check each op in place")
    target_calls: int | None = _setting(
        None, _number(int, 1), "N", "run only N calls on the target, and simulate the others (default: all run)"
    )
    no_diagnosis: bool = _flag("do not search for the op behind a mismatch")

    device: tuple[str, ...] = _setting(
        (), _serials, "SERIAL", "adb serial to run on, all, or ssh:HOST for a Linux board (default: the emulator)"
    )
    remote_python: str = _setting(
        "python3", _remote_python, "PATH", "the Python on a board that has onnxruntime-qnn (default: python3)"
    )
    build_dir: Path | None = _setting(None, _path, "DIR", "ExecuTorch build that holds qnn_executor_runner")
    device_soc: tuple[Soc, ...] = _setting((), _socs, "SOC", "take the devices to be this SoC, whatever they report")
    device_target: str = _setting(
        "aarch64-android", _one_of("target", DEVICE_TARGETS), "NAME", "the devices' platform, as the SDK names it"
    )
    device_dir: str | None = _setting(
        None, _device_dir, "DIR", f"working folder on the devices (default: {_ADB_DIR}; over ssh, ~/.cache/pytest-qnn)"
    )
    adb_server: str | None = _setting(None, _address, "HOST:PORT", "adb server to use (default: adb's own)")
    adb_timeout: float = _setting(20.0, _number(float, 0.001, 1e6), "SECONDS", "how long a device may stay silent")
    against_emulator: bool = _flag("also run each test on the emulator, and report where the device differs from it")
    shared_buffer: bool = _flag("compile for and pass inputs and outputs in shared buffers (devices only)")
    performance_mode: str | None = _setting(
        None, _one_of("performance mode", PERFORMANCE_MODES), "MODE", "HTP power mode (default: the program's, burst)"
    )

    profile: bool = _flag("measure latency")
    iterations: int | None = _setting(
        None, _number(int, 1, 10_000), "N", "timed runs (default: 100 on a device, 10 on the emulator)"
    )
    warmup: int | None = _setting(
        None, _number(int, 0, 10_000), "N", "untimed runs before them (default: 10 on a device, 5 on the emulator)"
    )
    profile_level: int | None = _setting(
        None,
        _number(int, 1, 2),
        "N",
        "1 only times the graph; 2 counts cycles per op while it times (default: time at 1, then count in a short run)",
    )
    profile_json: Path | None = _setting(
        None, _path, "FILE", "where profiles are written (default: profile.json in the artifacts folder)"
    )
    save_baseline: Path | None = _setting(None, _path, "FILE", "add this run's latencies and costs to a baseline")
    baseline: Path | None = _setting(None, _path, "FILE", "fail unless every program is in this baseline, and no worse")
    max_slowdown: str | None = _setting(
        None,
        _threshold,
        "STAT:N%",
        f"what may grow, and by how much: p50, traffic, size (default: {DEFAULT_THRESHOLD})",
    )

    save_programs: Path | None = _setting(None, _path, "DIR", "keep each verified .pte here, with a record of its test")

    no_cache: bool = _flag("neither read nor write the cache of programs and emulator runs")
    cache_dir: Path | None = _setting(None, _path, "DIR", "the cache (default: ~/.cache/pytest-qnn/programs)")
    cache_size: float = _setting(2048.0, _number(float, 0), "MB", "the cache's size limit")
    no_speedups: bool = _flag("lower without the patches that only save time, sharing nothing between SoCs")

    update_golden: bool = _flag("record what qnn_golden is given instead of comparing it")
    golden_dir: Path = _setting(Path("golden"), _path, "DIR", "where goldens are kept")
    report: Path | None = _setting(None, _path, "DIR", "write results.json and index.html here")

    # No setting, but a finding of the preflight: the machines that ssh reaches are x86-64, and so emulators.
    remote_emulator: bool = False

    @property
    def target(self) -> TargetName:
        if self.compile_only:
            return "compile-only"
        return "device" if self.device and not self.remote_emulator else "emulator"

    @property
    def over_ssh(self) -> bool:
        return any(serial.startswith("ssh:") for serial in self.device)

    @property
    def adb_dir(self) -> str:
        return self.device_dir or _ADB_DIR

    @property
    def seconds_allowed(self) -> float:
        return self.timeout or 600.0

    @property
    def profiling(self) -> bool:
        return self.profile or self.gates_time or (self.save_baseline is not None and not self.compile_only)

    @property
    def threshold(self) -> str:
        return self.max_slowdown or DEFAULT_THRESHOLD

    @property
    def gates_time(self) -> bool:
        return self.baseline is not None and not self.gates_a_count

    @property
    def gates_a_count(self) -> bool:
        return self.baseline is not None and parse_threshold(self.threshold)[0] in COUNTS

    @property
    def warnings(self) -> list[str]:
        android = self.device and not self.over_ssh and self.device_target == "aarch64-android"
        if not android or f"{self.adb_dir}/".startswith("/data/local/tmp/"):
            return []
        return [
            f"--qnn-device-dir is {self.device_dir}. Outside /data/local/tmp, Android may not let the runner load "
            "libcdsprpc.so, which it needs to reach HTP."
        ]

    def to_plain(self, root: Path) -> dict[str, Any]:
        """Builtin values that `resolve` reads back; paths under `root` follow it to another machine."""

        def plain(value: Any) -> Any:
            if isinstance(value, Path):
                return str(value.relative_to(root) if value.is_relative_to(root) else value)
            return [str.__str__(word) for word in value] if isinstance(value, tuple) else value

        return {name: plain(getattr(self, name)) for name in FIELDS}


FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.metadata}
REPEATABLE = ("soc", "precision", "device")
# A marker or a call may set these for one test.
PER_TEST = (
    "timeout",
    "outputs_only",
    "target_calls",
    "no_diagnosis",
    "shared_buffer",
    "performance_mode",
    "profile",
    "iterations",
    "warmup",
    "profile_level",
    "max_slowdown",
    "no_cache",
)


def flag_of(name: str) -> str:
    return "--qnn-" + name.replace("_", "-")


def argparse_keywords(name: str) -> dict[str, Any]:
    """A flag that was not typed gives None, so that the next layer can speak."""
    metadata = FIELDS[name].metadata
    keywords = {"default": None, "help": metadata["help"].replace("%", "%%"), "action": "store_true"}
    if metadata["metavar"]:
        keywords |= {"action": "append" if name in REPEATABLE else "store", "metavar": metadata["metavar"]}
    return keywords


def from_environment() -> dict[str, str]:
    values = {name: os.environ.get(variable_of(name)) for name in FIELDS}
    return {name: value for name, value in values.items() if value}


class Layer(NamedTuple):
    """Raw values from one source, with the folder that its paths start from."""

    values: Mapping[str, Any]
    folder: Path
    spell: Callable[[str], str] = flag_of  # a setting's name in that source


def variable_of(name: str) -> str:
    return f"PYTEST_QNN_{name.upper()}"


def resolve(*layers: Layer | tuple[Mapping[str, Any], Path]) -> Settings:
    """Merge raw values, the first layer winning."""
    values: dict[str, Any] = {}
    for raw, folder, spell in (Layer(*layer) for layer in layers):
        for name, value in raw.items():
            field = FIELDS[choose("setting", name, FIELDS)]
            if value is None or field.name in values:
                continue
            parsed = _parse(field.name, value, spell)
            values[field.name] = folder / parsed if isinstance(parsed, Path) else parsed
    for name, field in FIELDS.items():
        if isinstance(field.default, Path):
            values.setdefault(name, layers[-1][1] / field.default)
    settings = Settings(**values)
    _check_conflicts(settings)
    return settings


def resolve_arguments(arguments: Mapping[str, Any]) -> Settings:
    """Settings outside pytest: arguments, then the environment."""
    return resolve((arguments, Path.cwd()), Layer(from_environment(), Path.cwd(), variable_of))


def override(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """`settings` with one test's or one call's own values."""
    names = {name: choose("argument or per-test setting", name, PER_TEST) for name in changes}
    return dataclasses.replace(settings, **{names[name]: _parse(names[name], changes[name]) for name in changes})


def check_threshold(settings: Settings, source: str) -> None:
    """Refuse a threshold that would compare nothing. `source` names where it was set.

    A run that saves the baseline is excused, or a project with a standing threshold could never make one.
    """
    if settings.max_slowdown and not (settings.baseline or settings.save_baseline):
        raise InputError(
            f"{source} sets the threshold {settings.max_slowdown}, but there is no baseline to compare with. Name one "
            f"with --qnn-baseline=FILE, {variable_of('baseline')} or the ini key qnn_baseline; "
            "--qnn-save-baseline=FILE makes one."
        )
    _check_timeable(settings)


def _check_timeable(settings: Settings) -> None:
    if settings.compile_only and settings.gates_time:
        raise InputError(
            f"--qnn-compile-only times nothing, so the threshold {settings.threshold} would compare nothing. "
            "Gate on a count, such as --qnn-max-slowdown=traffic:5%."
        )


def _parse(name: str, value: Any, spell: Callable[[str], str] = flag_of) -> Any:
    try:
        return FIELDS[name].metadata["parse"](value)
    except InputError as error:
        raise InputError(f"{spell(name)}: {error}") from None


def _check_conflicts(settings: Settings) -> None:
    _check_timeable(settings)
    if settings.compile_only and (settings.device or settings.profiling):
        raise InputError("--qnn-compile-only runs nothing, so it cannot go with a device or with profiling. Drop one.")
    if settings.compile_only and settings.save_programs:
        raise InputError("--qnn-save-programs keeps only verified programs, and --qnn-compile-only verifies none.")
    if settings.against_emulator and not settings.device:
        raise InputError("--qnn-against-emulator compares a device with the emulator. Add --qnn-device.")
    if settings.shared_buffer and not (settings.device or settings.compile_only):
        raise InputError("--qnn-shared-buffer needs --qnn-device: the emulator has no shared buffers.")
    if settings.shared_buffer and settings.over_ssh:
        raise InputError("--qnn-shared-buffer needs ExecuTorch's runner, so it cannot go with a board over ssh.")
    if len(settings.device_soc) > 1:
        raise InputError("--qnn-device-soc takes one SoC.")
