"""Whether a run over ssh equals the local emulator's: `python -m benchmarks.ssh [--cases N] [--models NAME,...]`.

A seeded sample of the op suite's cases, each at three precisions, and some models of the zoo are tested twice: locally,
and on a stand-in board. Both runs get the same programs, from a cache in `qnn-artifacts/ssh`. It exits with 1
if an outcome differs, or a bit in the outputs of any run, which includes the runs that read each op's result.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from benchmarks import harness
from tests.rig.sshd import Boards

FOLDER = harness.ROOT / "qnn-artifacts" / "ssh"
MODELS = "BERT,Llama,ViT,MobileNetV2,Whisper"
_PRECISIONS = 3
_CASES = "SSH_BENCHMARK_CASES"
_MODELS = "SSH_BENCHMARK_MODELS"
_RESULTS = "SSH_BENCHMARK_RESULTS"


@pytest.mark.parametrize("name", list(filter(None, os.environ.get(_MODELS, "").split(","))))
def test_model(export_and_verify: Any, name: str) -> None:
    from benchmarks.architectures import make

    module, inputs, calibration = make(name)
    export_and_verify(module, inputs, calibration=calibration, precision="16a8w", workarounds=True)


def pytest_collection_modifyitems(items: list[Any]) -> None:
    cases = defaultdict(list)
    for item in items:
        if precision := getattr(item, "callspec", None) and item.callspec.params.get("qnn_precision"):
            cases[item.nodeid.replace(precision, "")].append(item)
    whole = sorted(name for name, some in cases.items() if len(some) == _PRECISIONS)
    chosen = {item for name in random.Random(0).sample(whole, int(os.environ[_CASES])) for item in cases[name]}
    items[:] = [
        item for item in items if item in chosen or (item.path == Path(__file__) and item.callspec.id != "NOTSET")
    ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    from pytest_qnn.graph.tensors import RawTensor
    from pytest_qnn.targets.device import Pool
    from pytest_qnn.targets.emulator import Emulator

    runs: list[str] = []

    def noting_the_outputs(kind: Any) -> Any:
        run = kind.run

        def noting(*arguments: Any) -> Any:
            execution = run(*arguments)
            data = b"".join(RawTensor.of(output).data for call in execution.outputs for output in call)
            runs.append(hashlib.sha256(data).hexdigest())
            return execution

        return mock.patch.object(kind, "run", noting)

    item.user_properties.append(("runs", runs))
    with noting_the_outputs(Emulator), noting_the_outputs(Pool):
        return (yield)


def pytest_runtest_logreport(report: Any) -> None:
    if part := getattr(report, "qnn", None):
        found = {"outcome": part["outcome"], "runs": sorted(set(dict(report.user_properties).get("runs", ())))}
        with open(os.environ[_RESULTS], "a") as file:
            print(json.dumps([report.nodeid, found, part["not_run"], part["message"][:500]]), file=file)


def _test(name: str, *flags: str) -> dict[str, Any]:
    results = FOLDER / f"{name}.jsonl"
    results.unlink(missing_ok=True)
    os.environ[_RESULTS] = str(results)
    tests = ["tests/htp/v68/ops", __file__, "-p", "benchmarks.ssh", "--qnn-extended", "--qnn-no-diagnosis"]
    harness.start(FOLDER / f"{name}.log", *harness.pytest_arguments(FOLDER, *tests, "--soc=SM8750", *flags)).wait()
    if not results.exists():
        sys.exit((FOLDER / f"{name}.log").read_text()[-4000:])
    return {test: rest for test, *rest in map(json.loads, results.read_text().splitlines())}


def compare(local: dict[str, Any], remote: dict[str, Any]) -> int:
    """Print how the two runs compare, and return how many tests differ."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    different = 0
    for test, (here, _, _) in local.items():
        there, refusal, message = remote.get(test, ({}, "", "it did not end"))
        if refusal:
            verdict = f"refused, since {refusal}"
        elif here == there:
            verdict = f"{here['outcome']} on both, " + ("with equal bits" if here["runs"] else "without a run")
        else:
            verdict = "different"
            different += 1
            print(f"{test}\n  local:    {here}\n  over ssh: {there}\n  {message}")
        counts["models" if "test_model" in test else "op suite"][verdict] += 1
    for part, verdicts in counts.items():
        print(f"{part}: {verdicts.total()} tests", *(f"  {n} {text}" for text, n in verdicts.most_common()), sep="\n")
    return different


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100, metavar="N")
    parser.add_argument("--models", default=MODELS, metavar="NAME,...")
    options = parser.parse_args()
    os.environ.update({_CASES: str(options.cases), _MODELS: options.models})
    FOLDER.mkdir(parents=True, exist_ok=True)
    local = _test("local")
    with harness.scratch() as folder, contextlib.closing(Boards(folder)) as boards:
        os.environ.update(boards.environment)
        remote = _test("remote", f"--device={boards.add().serial}")
    return 1 if compare(local, remote) else 0


if __name__ == "__main__":
    sys.exit(main())
