"""The latency gate's error rates, and the ETDump command beside the Inspector: `python -m benchmarks.profiling`."""

import os
import statistics
from typing import Any

import torch
from torch import nn

from benchmarks import harness, workload

RUNS = 20
INSPECTOR = "import sys; from executorch.devtools import Inspector; Inspector(sys.argv[1]).print_data_tabular()"


def test_model(export_and_verify: Any) -> None:
    layers = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()) for _ in range(int(os.environ["LAYERS"]))]
    export_and_verify(nn.Sequential(*layers), torch.randn(1, 16, 32, 32))


def gate() -> None:
    with harness.scratch() as folder:

        def slower(layers: int, flag: str = "--qnn-baseline") -> bool:
            os.environ["LAYERS"] = str(layers)
            arguments = harness.pytest_arguments(folder, __file__, f"{flag}={folder / 'baseline.json'}")
            failed = harness.start(folder / "log", *arguments).wait()
            if failed and "slower than its baseline" not in (folder / "log").read_text():
                raise SystemExit((folder / "log").read_text())
            return bool(failed)

        slower(2, "--qnn-save-baseline")
        print(f"at p50:10%, unchanged: {sum(not slower(2) for _ in range(RUNS))} of {RUNS} runs pass")
        print(f"at p50:10%, three times the layers: {sum(slower(6) for _ in range(5))} of 5 runs fail")


def reader() -> None:
    from pytest_qnn import export_and_verify

    with harness.scratch() as folder:
        model, inputs = workload.make("conv2d_relu")
        (folder / "model.pte").write_bytes(export_and_verify(model, inputs, soc="SM8750").program.pte)
        torch.save(inputs[0], folder / "x.pt")
        (folder / "list.txt").write_text("x.pt")
        profile = ["--profile", "--warmup=0", "--iterations=100", "-o", folder]
        harness.run(folder, "-m", "pytest_qnn", "run", folder / "model.pte", "-i", folder / "list.txt", *profile)
        ours, theirs = (
            statistics.median(harness.run(folder, *command, folder / "etdump.etdp").seconds for _ in range(3))
            for command in (["-m", "pytest_qnn", "etdump"], ["-c", INSPECTOR])
        )
        print(f"a 100-run dump: pytest-qnn etdump {ours:.2f} s, the Inspector {theirs:.2f} s, {theirs / ours:.0f}x")


if __name__ == "__main__":
    reader()
    gate()
