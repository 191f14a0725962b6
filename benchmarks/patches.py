"""What each speed-up is worth: `python -m benchmarks.patches [SPEEDUP ...]`.

A job runs with all speed-ups, and again with one off. Each has the job that it helps most, and must save it 5%.
"""

import contextlib
import dataclasses
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import harness
from pytest_qnn.compat import digests
from pytest_qnn.compat.digests import Speedup
from pytest_qnn.util.tables import table

JOBS = {
    Speedup.SIGNATURES: "chain_300",
    Speedup.BATCH_NORM: "a norm after an activation",
    Speedup.CODE: "transformer",
    Speedup.EXPORT: "transformer",
    Speedup.IDLE_PASSES: "transformer",
    Speedup.TRACING: "transformer",
    Speedup.EARLY_STOP: "MobileNet, then an op on the CPU",
    Speedup.SHARED_PASSES: "single ops on three SoCs",
    Speedup.OPTIONS: "single ops on three SoCs",
    Speedup.REGISTRY: "single ops",
    Speedup.CPU_VENDOR: "one op, with the imports",
}
_LEAST = 0.05


def one(job: str, off: str) -> float:
    """CPU seconds, with the children's."""
    is_on = digests.is_on
    digests.is_on = lambda speedup: speedup.name != off and is_on(speedup)  # before the patches' modules import it

    from torch import nn

    from benchmarks import whole_models, workload
    from pytest_qnn import NotDelegated, Pipeline
    from pytest_qnn.pipeline.stages import Stages

    socs = ["SM8750", "SM8650", "SM8550"] if "SoCs" in job else ["SM8750"]
    stages = Stages.standalone(socs[0], {"soc": socs, "no_cache": True, "no_diagnosis": True})
    pipelines = [Pipeline(soc, _stages=dataclasses.replace(stages, soc=soc)) for soc in stages.settings.soc]
    pipelines[0].export_and_verify(*workload.make("warm_up"))
    if "imports" in job:
        return harness.cpu_seconds(os.getpid())
    if "single ops" in job:
        cases = [(*workload.make(name), "8a8w") for name in list(workload.OPS)[:6]]
    elif "norm" in job:
        module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.BatchNorm2d(8)).eval()
        cases = [(module, whole_models.make("mobilenet_v3")[1], "8a8w")]
    elif "CPU" in job:
        module, inputs, precision = whole_models.make("mobilenet_v3")
        cases = [(nn.Sequential(module, nn.Unflatten(1, (10, 100)), nn.Softmax(0)), inputs, precision)]
    else:
        cases = [whole_models.make(job)]
    before = harness.cpu_seconds(os.getpid())
    for module, inputs, precision in cases:
        for pipeline in pipelines:
            with contextlib.suppress(NotDelegated):
                pipeline.export_and_verify(module, inputs, precision=precision)
    return harness.cpu_seconds(os.getpid()) - before


def measure(job: str, off: str) -> float:
    with harness.scratch() as folder:
        harness.run(folder, "-m", "benchmarks.patches", "--one", job, off, folder / "seconds")
        return float((folder / "seconds").read_text())


def main(speedups: list[Speedup]) -> int:
    runs = dict.fromkeys(run for each in speedups for run in ((JOBS[each], ""), (JOBS[each], each.name)))
    with ThreadPoolExecutor(2) as pool:
        seconds = dict(zip(runs, pool.map(measure, *zip(*runs, strict=True)), strict=True))
    saved = {each: 1 - seconds[JOBS[each], ""] / seconds[JOBS[each], each.name] for each in speedups}
    rows = [(each.value, JOBS[each], seconds[JOBS[each], each.name], f"{share:.0%}") for each, share in saved.items()]
    print(*table(["speed-up", "job", "CPU seconds without it", "it saves"], rows), sep="\n")
    return int(min(saved.values()) < _LEAST)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        Path(sys.argv[4]).write_text(str(one(*sys.argv[2:4])))
    else:
        sys.exit(main([Speedup[name.upper()] for name in sys.argv[1:]] or list(JOBS)))
