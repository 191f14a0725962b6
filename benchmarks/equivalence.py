"""Whether the speed-ups change anything: `python -m benchmarks.equivalence [--sample N] [part ...]`.

Each test runs with the speed-ups on and off. The benchmark exits with 1 if the ops that QNN is given, the ops left on
the CPU, an output or an outcome differ, for any program that a test lowers.
"""

import argparse
import hashlib
import json
import os
import random
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import pytest

from benchmarks import harness, whole_models, workload
from pytest_qnn import DeviceError, QnnError, SetupError

PARTS = {
    "ops": [f"{__file__}::test_op", "--soc=v68,v73,v81"],
    "suite": ["tests/htp/v68/ops", "tests/htp/v68/blocks", "--qnn-extended", "--soc=SM8750"],
    "models": [f"{__file__}::test_model", "--soc=SM8750"],
}
_SAMPLE = "EQUIVALENCE_SAMPLE"


@pytest.mark.parametrize("name", [*workload.OPS, *workload.FOR_EQUIVALENCE])
def test_op(export_and_verify: Any, qnn_precision: str, record_property: Any, name: str) -> None:
    if name in workload.FOR_EQUIVALENCE and qnn_precision == "16a8w":
        pytest.skip("one quantized precision is enough for a minute per SoC")
    try:
        export_and_verify(*workload.make(name))
    except (DeviceError, SetupError):  # on both sides, these would look like agreement
        raise
    except QnnError as error:
        record_property("error", error.message)


@pytest.mark.parametrize("name", ["transformer", "mobilenet_v3", "language_model", "chain_100"])
def test_model(export_and_verify: Any, name: str) -> None:
    module, inputs, precision = whole_models.make(name)
    export_and_verify(module, inputs, precision=precision, outputs_only=True)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    chosen = set(random.Random(0).sample(range(len(items)), min(len(items), int(os.environ[_SAMPLE]))))
    items[:] = [item for number, item in enumerate(items) if number in chosen]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    from pytest_qnn.targets.emulator import Emulator
    from pytest_qnn.toolchain.compile_pool import Lowering

    finish = Lowering.result
    run = Emulator.run
    found: list[object] = []

    def noting_the_ops(*arguments: Any) -> Any:
        program = finish(*arguments)
        if program.pte:  # one speed-up stops before compiling, where the test has failed already
            found.append([program.partitions, program.delegated_ops, program.cpu_ops])
        return program

    def noting_the_outputs(*arguments: Any) -> Any:
        execution = run(*arguments)
        data = b"".join(output.numpy().tobytes() for call in execution.outputs for output in call)
        found.append(hashlib.sha256(data).hexdigest())
        return execution

    with mock.patch.object(Lowering, "result", noting_the_ops), mock.patch.object(Emulator, "run", noting_the_outputs):
        try:
            return (yield)
        finally:
            ran = any(isinstance(each, str) for each in found)
            errors = [text for name, text in item.user_properties if name == "error"]
            item.user_properties.append(("found", json.dumps([found if ran else [], errors])))


def differences(part: str) -> int:
    """Pytest itself checks the suite's outcomes, since each failure there is a strict xfail."""
    common = ["-p", "benchmarks.equivalence", "--qnn-no-cache", "--qnn-no-diagnosis", "-n2", "-ojunit_family=xunit1"]
    with harness.scratch() as folder:
        on, off = (harness.properties(folder, "found", *PARTS[part], *common, *s) for s in ([], ["--qnn-no-speedups"]))
    different = sorted(test for test in on.keys() | off.keys() if on.get(test) != off.get(test))
    for test in different:
        print(f"{test}\n  on:  {on.get(test)}\n  off: {off.get(test)}")
    print(f"{part}: {len(on) - len(different)} of {len(on)} cases have identical ops, outputs and outcomes", flush=True)
    return len(different) if on else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="part", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--sample", type=int, default=sys.maxsize, metavar="N", help="a seeded sample of each part")
    options = parser.parse_args()
    os.environ[_SAMPLE] = str(options.sample)
    return 1 if sum(map(differences, options.parts)) else 0


if __name__ == "__main__":
    sys.exit(main())
