"""Whether the verdict is right both ways: `python -m benchmarks.verdict [pytest arguments]`.

It judges the networks of `held_out.py`, which set no floor; those of `networks.py`, which did; and healthy ones at the
other precisions, for the floors' margins. Pass `-k held_out` for the first alone, or `--soc=v68,v73,v81 -k twin` for
the healthy twins on other versions. It exits with 1 if a fault is missed or a healthy network fails.
"""

import argparse
import json
import sys
from collections import defaultdict
from typing import Any

import pytest
import torch
from torch import nn

from benchmarks import harness, held_out, networks
from benchmarks.sabotage import sabotaged
from pytest_qnn import OutputMismatch, QnnError, UnsupportedPrecision
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.util.tables import table


def judged(export_and_verify: Any, *case: Any, **options: Any) -> dict[str, Any]:
    try:
        result = export_and_verify(*case, **options)
    except UnsupportedPrecision:
        raise
    except QnnError as error:
        culprit = error.culprit and [error.culprit.op.split(".")[1], error.culprit.module.partition(".")[0]]
        found = {"right": False, "message": error.message, "culprit": culprit}
        result = error.result if isinstance(error, OutputMismatch) else None
    else:
        found = {"right": True, "message": "passed", "culprit": None}
    layers = [layer for layer in (result.layers if result else ()) if layer.sqnr_db is not None]
    ops = [[result.precision, layer.sqnr_db, layer.op, bool(layer.error)] for layer in layers]
    return found | {"ops": ops}


def judged_as_faulty(export_and_verify: Any, culprit: list[str], *case: Any, **options: Any) -> dict[str, Any]:
    found = judged(export_and_verify, *case, **options)
    outputs = judged(export_and_verify, *case, **options | {"outputs_only": True, "no_diagnosis": True})
    ops = [op for op in found["ops"] if op[-1]]
    return found | {"right": found["culprit"] == culprit, "hidden": outputs["message"] == "passed", "ops": ops}


@pytest.fixture
def record(record_property: Any) -> Any:
    return lambda group, found: record_property("found", json.dumps(found | {"group": group}))


@pytest.mark.parametrize("name", held_out.MUTANTS)
def test_held_out_mutant(export_and_verify: Any, record: Any, name: str) -> None:
    mutant = held_out.MUTANTS[name]
    case = held_out.make(mutant.network)
    options = {"precision": mutant.precision, "no_cache": True}
    with sabotaged(mutant.quantized_as or mutant.op, mutant.change, mutant.layer):
        record("held-out mutants", judged_as_faulty(export_and_verify, [mutant.op, mutant.layer], *case, **options))


@pytest.mark.parametrize("qnn_precision", ["fp16", "8a8w", "16a8w"])
@pytest.mark.parametrize("name", held_out.NETWORKS)
def test_held_out_network(export_and_verify: Any, record: Any, name: str, qnn_precision: str) -> None:
    record("held-out healthy networks", judged(export_and_verify, *held_out.make(name)))


@pytest.mark.parametrize("kind", ["faulty", "twin"])
@pytest.mark.parametrize(("name", "place", "head"), networks.NETWORKS)
def test_network(export_and_verify: Any, record: Any, name: str, place: str, head: str, kind: str) -> None:
    case = networks.make(name, place, head, faulty=kind == "faulty")
    pair = networks.PAIRS[name]
    if kind == "faulty":
        record(
            "real faults", judged_as_faulty(export_and_verify, [pair.op, "suspect"], *case, precision=pair.precision)
        )
    else:
        record("healthy twins", judged(export_and_verify, *case, precision=pair.precision))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("qnn_precision", PRECISIONS)
def test_healthy(export_and_verify: Any, record: Any, qnn_precision: str, seed: int) -> None:
    layers = [nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.Sigmoid()]
    case = nn.Sequential(*layers).eval(), torch.randn(16, 64)
    per_channel = qnn_precision != "16a16w"  # there its biases overflow int32, which is a real fault
    record("healthy, at each precision", judged(export_and_verify, *case, per_channel=per_channel))


def main() -> int:
    _, for_pytest = argparse.ArgumentParser(description=__doc__, allow_abbrev=False).parse_known_args()
    with harness.scratch() as folder:
        arguments = [__file__, "-n2", "-o", "junit_family=xunit1", *for_pytest]
        found = {test: json.loads(text) for test, text in harness.properties(folder, "found", *arguments).items()}
    groups = defaultdict(list)
    ops = defaultdict(list)
    for test, each in found.items():
        groups[each["group"]].append(each)
        if not each["right"]:
            print(f"{test}: {each['message']}\n")
        for precision, db, op, is_wrong in each["ops"] if each["right"] else ():
            ops[precision, is_wrong].append((round(db, 1), op))
    rows = [[p, min(ops[p, False], default=None), max(ops[p, True], default=None)] for p in PRECISIONS]
    print(*table(["precision", "the worst right op, in dB", "the mildest wrong op"], rows), "", sep="\n")
    rows = [
        [group, len(cases), sum(each["right"] for each in cases), sum(each.get("hidden", 0) for each in cases)]
        for group, cases in groups.items()
    ]
    print(*table(["networks", "count", "judged rightly", "faults that the outputs hide"], rows), sep="\n")
    return 0 if found and all(each["right"] for each in found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
