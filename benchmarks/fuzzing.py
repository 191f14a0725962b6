"""What screening in batches saves `pytest-qnn fuzz`: `python -m benchmarks.fuzzing`."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import harness
from pytest_qnn import Pipeline, QnnError
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.toolchain.loading import load_toolchain

SOC, SIZE, PRECISIONS = "SM8750", 16, ("8a8w", "16a8w", "fp16") * 2


def main() -> None:
    load_toolchain(True)
    from pytest_qnn.generate import graphs
    from pytest_qnn.generate.screening import screen
    from pytest_qnn.toolchain.warm_up import warm_up

    warm_up()
    context, spent = Stages.standalone(SOC, {"no_cache": True, "no_diagnosis": True}), Counter[str]()

    @contextmanager
    def counted(*names: str) -> Iterator[None]:
        before = harness.cpu_seconds(os.getpid())
        yield
        spent.update(dict.fromkeys(names, harness.cpu_seconds(os.getpid()) - before))

    settled = missed = 0
    for turn, precision in enumerate(PRECISIONS):
        made = [graphs.generate(0, number) for number in range(turn * SIZE, (turn + 1) * SIZE)]
        calls = {str(graph.seed): graphs.write(graph).call(graph.seed) for graph in made}
        with counted("screening"), context.call(precision) as stages:
            passed, on_the_cpu = screen(stages, calls)
        settled += len(passed) + len(on_the_cpu)
        for name, call in calls.items():
            with counted("alone", *["confirming"] * (name not in passed and name not in on_the_cpu)):
                try:
                    Pipeline(SOC, _stages=context.for_trials()).export_and_verify(*call, precision=precision)
                except QnnError:
                    missed += name in passed
    cases, whole = SIZE * len(PRECISIONS), spent["screening"] + spent["confirming"]
    print(f"CPU seconds a case: {spent['alone'] / cases:.2f} alone, {spent['screening'] / cases:.2f} screened")
    print(f"screening is {spent['alone'] / spent['screening']:.1f} times as fast, and settles {settled} of {cases}")
    print(f"with the rest confirmed alone, it is {spent['alone'] / whole:.1f} times as fast")
    print(f"{missed} pass the screen and fail alone")


if __name__ == "__main__":
    main()
