"""Peak memory for a large model, and for many calls: `python -m benchmarks.memory [whisper] [calls]`.

Each figure is the peak PSS of a whole process with its children. Nothing is cached. `whisper` needs `.[models]`.
"""

import os
import sys
import time

import torch
from torch import nn

from benchmarks import harness
from pytest_qnn import OutputMismatch, export_and_verify

_FEW_CALLS = 8


def whisper() -> None:
    """The whole encoder of whisper-tiny, with its own weights, on its window of 30 s."""
    from tests.models.zoo import whisper_encoder

    model, inputs = whisper_encoder()
    options = {"precision": "16a8w", "workarounds": True, "no_cache": True, "no_diagnosis": True}
    try:
        result = export_and_verify(model, inputs(0), calibration=map(inputs, range(1, 4)), soc="SM8750", **options)
    except OutputMismatch as error:
        print(f"verdict: {error.message}")
    else:
        print(f"verdict: passed, {result.accuracy}")


def calls(count: int) -> None:
    """A small model whose output has 8 MB."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 16384)).eval()
    first, *more = torch.randn(count, 128, 8)
    result = export_and_verify(model, first, more_inputs=more, soc="SM8750", precision="16a8w", no_cache=True)
    print(f"verdict: passed, {result.accuracy}")


def peak_of(*job: object) -> float:
    with harness.scratch() as folder:
        process = harness.start(folder / "log", "-m", "benchmarks.memory", "--one", *job)
        peak = seconds = 0.0
        while process.poll() is None:
            peak = max(peak, harness.gigabytes(process.pid))
            seconds = max(seconds, harness.cpu_seconds(process.pid))
            time.sleep(0.2)
        log = (folder / "log").read_text()
    if process.returncode:
        sys.exit(f"{log[-4000:]}\n{job} exited with {process.returncode}")
    print(*job, f"takes {peak:.2f} GB and {seconds:.0f} CPU seconds", flush=True)
    print(log[log.index("verdict:") :], flush=True)
    return peak


def main(names: list[str]) -> None:
    if "calls" in names:
        few, many = (peak_of("calls", count) for count in (_FEW_CALLS, 10 * _FEW_CALLS))
        print(f"ten times the calls take {many / few:.2f} times the memory", flush=True)
    if "whisper" in names:
        peak_of("whisper")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's idle threads spin, which would count as CPU time
    if sys.argv[1:3] == ["--one", "whisper"]:
        whisper()
    elif sys.argv[1:3] == ["--one", "calls"]:
        calls(int(sys.argv[3]))
    else:
        main(sys.argv[1:] or ["calls", "whisper"])
