"""Reading the log that the compiler and the runtime print."""

from __future__ import annotations

import re
import textwrap

# All of these appear in healthy runs.
_NOISE = re.compile(
    r"unexpected GraphHtpSettings option|expected magic number|Heap profiling path is empty|LIBNATIVE"
    r"|requested for preservation|PassManager is deprecated|backend_opinfo module|will delegate torch mutable buffer"
    r"|^\[INFO\]|^Visiting: |\| (True|Forced Passed)$|is memory planned|^I [0-9:.]+ executorch"
)
_CHATTER = re.compile(r"^\[(?:INFO|WARNING)\] \[Qnn ExecuTorch\]:.*\n(?:(?:=.*)?\n)*", re.MULTILINE)
# A builder that declines an op says why only in a Python warning.
BUILDER_WARNING = "[QNN Delegate Op Builder]:"
_NATIVE_ERROR = re.compile(rf"(?:\[ERROR\] \[Qnn ExecuTorch\]:|{re.escape(BUILDER_WARNING)})\s*(?:<E>)?\s*(.*)")
_DECISION = re.compile(r"\[QnnPartitioner\] (\S+) \| (.*)")
_BOILERPLATE = re.compile(r"validateOpConfig failed|Failed to validate op|validation failed")
_SUPPORTED_TYPES = re.compile(r" There is a mismatch for the combination.*")  # their list runs to pages
_ADVICE = {
    "expected >= 73": "this needs HTP v73 or later; use 8-bit weights and matmuls on this SoC",
    "doesn't support FP16": "this SoC has no fp16; quantize the op",
    "incorrect Rank": "HTP takes only some ranks for this op; reshape the tensor",
    "Unsupported input/output datatypes": "HTP lacks this op for these types; cast the operands, or change precision",
    "only have static dimensions": "HTP takes only static shapes for this op",
    "bad scale": "a tensor's range is infinite; check the calibration data",
    "greater than the TCM size": "one op needs more VTCM than this SoC has; make its tensors smaller",
    "sufficiently tiled": "one op needs more VTCM than this SoC has; make its tensors smaller",
    "could not create op": "the op passed validation, but HTP could not build it; rewrite it or keep it on the CPU",
}
_INDEXED = "HTP cannot index with tensors of this rank"


def without_chatter(log: str) -> str:
    """Cut a log to what it would be at QNN's default level, which shows only errors."""
    return _CHATTER.sub("", log)


def traffic(log: str) -> dict[str, dict[str, int]]:
    """The compiler's counts for each method, over its partitions. Empty unless each graph has just one summary."""
    graphs = re.findall(r"QnnGraph_create started for graph (\S+)", log)
    summaries = log.split("DDR bandwidth summary")[1:]
    found: dict[str, dict[str, int]] = {}
    for method, summary in zip(graphs, summaries, strict=True) if len(graphs) == len(summaries) else ():
        counts = found.setdefault(method, {})
        for name, count in dict(re.findall(r"\b(spill|fill|read|write)(?:_total)?_bytes=(\d+)", summary[:600])).items():
            counts[f"{name}_bytes"] = counts.get(f"{name}_bytes", 0) + int(count)
    return found


def tail(log: str, lines: int = 10) -> str:
    """The last lines that matter, indented under a heading; empty if there are none."""
    native = log.partition("Traceback (most recent call last):")[0]  # the error itself is in the message
    kept = [line[:240] for line in native.splitlines() if line.strip() and not _NOISE.search(line)]
    return "".join(f"\n  {line}" for line in kept[-lines:])


def explain(log: str) -> str:
    """The end of an error message: what the log is known to mean, and its tail."""
    meaning = advice(log.rpartition("[QnnPartitioner]")[2])
    last = tail(log)  # a rejection is not the failure
    return (f"\ncause: {meaning}" if meaning else "") + (f"\nlog tail:{last}" if last else "")


def first_error(log: str) -> str | None:
    errors = (_NATIVE_ERROR.search(line) for line in log.splitlines() if not _NOISE.search(line))
    return next((error[1].strip() for error in errors if error), None)


def advice(text: str) -> str | None:
    return next((meaning for signature, meaning in _ADVICE.items() if signature in text), None)


def rejection(op: str, reason: str) -> str:
    """Word an op's rejection as the partitioner would print it."""
    return f"{BUILDER_WARNING} {reason}\n[QnnPartitioner] {op} | False"


def rejections(log: str) -> dict[str, str]:
    """Each op that the partitioner turned down, with the errors that QNN printed just before."""
    reasons: dict[str, str] = {}
    errors: list[str] = []
    for line in log.splitlines():
        if decision := _DECISION.search(line):
            op, outcome = decision.groups()
            if outcome == "False":
                specific = [error for error in errors if not _BOILERPLATE.search(error)]
                reason = " ".join(dict.fromkeys(specific or errors)) or "the backend's op builder declined it"
                reason = textwrap.shorten(_SUPPORTED_TYPES.sub("", reason), 300)
                meaning = _INDEXED if op == "aten.index.Tensor" and "incorrect Rank" in reason else advice(reason)
                reasons.setdefault(op, f"{reason} ({meaning})" if meaning else reason)
            elif outcome.startswith(("Skipped", "No node visitor", "Forced Fallback")):
                reasons.setdefault(op, outcome)
            errors = []
        elif (error := _NATIVE_ERROR.search(line)) and not _NOISE.search(line):
            errors.append(error[1].strip())
    return reasons
