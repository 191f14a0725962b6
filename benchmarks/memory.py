"""Peak memory for many calls: `python -m benchmarks.memory`.

Each figure is the peak PSS of a whole process with its children. Nothing is cached.
"""

import os
import sys

import torch
from torch import nn

from benchmarks import harness
from pytest_qnn import export_and_verify

_FEW_CALLS = 8


def calls(count: int) -> None:
    """A small model whose output has 8 MB."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 16384)).eval()
    first, *more = torch.randn(count, 128, 8)
    export_and_verify(model, first, more_inputs=more, soc="SM8750", precision="16a8w", no_cache=True)


def peak_of(count: int) -> float:
    with harness.scratch() as folder:
        usage = harness.watch(folder / "log", "-m", "benchmarks.memory", count)
    print(f"{count} calls take {usage.peak_gb:.2f} GB and {usage.cpu_seconds:.0f} CPU seconds", flush=True)
    return usage.peak_gb


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's idle threads spin, which would count as CPU time
    if sys.argv[1:]:
        calls(int(sys.argv[1]))
    else:
        few, many = peak_of(_FEW_CALLS), peak_of(10 * _FEW_CALLS)
        print(f"ten times the calls take {many / few:.2f} times the memory")
