"""Whether the verdict is right both ways: `python -m benchmarks.verdict [pytest arguments]`.

It judges the networks of `networks.py`, and healthy ones at the other precisions for the floors' margins. Pass
`--soc=v68,v73,v81 -k twin` for the healthy twins on other versions. It exits with 1 if a healthy network fails.
"""

import argparse
import json
import sys
from collections import defaultdict
from typing import Any

import pytest
import torch
from torch import nn

from benchmarks import harness, networks
from pytest_qnn import OutputMismatch, QnnError, UnsupportedPrecision
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.util.tables import table


def named(error: QnnError) -> list[str] | None:
    return error.culprit and [error.culprit.op.split(".")[1], error.culprit.module.partition(".")[0]]


def judged(export_and_verify: Any, *case: Any, **options: Any) -> dict[str, Any]:
    try:
        result, culprit, message = export_and_verify(*case, **options), None, ""
    except OutputMismatch as error:
        result, message = error.result, error.message
        culprit = named(error)
    except UnsupportedPrecision:
        raise
    except QnnError as error:
        return {"message": error.message, "culprit": named(error), "ops": [], "precision": error.precision}
    message = message or next((note for note in result.notes if "only the outputs" in note), "")
    ops = [[layer.sqnr_db, layer.op, bool(layer.error)] for layer in result.layers if layer.sqnr_db is not None]
    return {"message": message, "culprit": culprit, "ops": ops, "precision": result.precision}


@pytest.mark.parametrize("kind", ["faulty", "twin"])
@pytest.mark.parametrize(("name", "place", "head"), networks.NETWORKS)
def test_network(export_and_verify: Any, record_property: Any, name: str, place: str, head: str, kind: str) -> None:
    case, pair = networks.make(name, place, head, faulty=kind == "faulty"), networks.PAIRS[name]
    found = judged(export_and_verify, *case, precision=pair.precision)
    if kind == "faulty":
        outputs = judged(export_and_verify, *case, precision=pair.precision, outputs_only=True, no_diagnosis=True)
        found |= {"named": found["culprit"] == [pair.op, "suspect"], "hidden": "only the" in outputs["message"][:9]}
    record_property("found", json.dumps(found))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("qnn_precision", PRECISIONS)
def test_healthy(export_and_verify: Any, record_property: Any, qnn_precision: str, seed: int) -> None:
    layers = [nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.Sigmoid()]
    case = nn.Sequential(*layers).eval(), torch.randn(16, 64)
    per_channel = qnn_precision != "16a16w"  # there its biases overflow int32, which is a real fault
    record_property("found", json.dumps(judged(export_and_verify, *case, per_channel=per_channel)))


def main() -> int:
    _, for_pytest = argparse.ArgumentParser(description=__doc__, allow_abbrev=False).parse_known_args()
    with harness.scratch() as folder:
        arguments = [__file__, "-n2", "-o", "junit_family=xunit1", *for_pytest]
        found = {test: json.loads(text) for test, text in harness.properties(folder, "found", *arguments).items()}
    faulty = {test: each for test, each in found.items() if "named" in each}
    healthy = {test: each for test, each in found.items() if test not in faulty}
    misses = {test: each for test, each in faulty.items() if not each["named"]}
    alarms = {test: each for test, each in healthy.items() if each["message"]}
    for test, each in (misses | alarms).items():
        print(f"{test}: {each['message'] or 'passed'}\n")
    right, wrong = defaultdict(list), defaultdict(list)
    for each in found.values():
        for db, op, is_wrong in each["ops"]:
            if is_wrong or not each["message"]:
                (wrong if is_wrong else right)[each["precision"]].append((round(db, 1), op))
    rows = [[p, len(right[p]), min(right[p]), max(wrong[p], default=None)] for p in PRECISIONS if right[p]]
    print(*table(["precision", "right ops", "the worst of them, in dB", "the mildest wrong op"], rows), sep="\n")
    hidden = sum(each["hidden"] for each in faulty.values())
    print(f"{len(faulty) - len(misses)} of {len(faulty)} faults fail with the right op; the outputs hide {hidden}")
    print(f"{len(healthy) - len(alarms)} of {len(healthy)} healthy networks pass with each op checked")
    return 1 if alarms or not found else 0


if __name__ == "__main__":
    sys.exit(main())
