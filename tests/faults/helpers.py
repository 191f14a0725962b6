"""The faulty cases of each entry, and the context that they are matched in."""

import importlib
import types
from collections import defaultdict
from pathlib import Path

import torch

from pytest_qnn.cases.marks import fault_id_of
from pytest_qnn.cases.values import build, build_example
from pytest_qnn.faults.context import MatchContext
from pytest_qnn.graph.capture import Captured
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.socs import FLAGSHIPS
from pytest_qnn.toolchain.quantize import QuantConfig
from tests.htp.siblings import SIBLINGS

ROOT = Path(__file__).parents[2]


def suite_tests():
    """Each test of the op suite that has variants, with those and its op."""
    for path in sorted(ROOT.glob("tests/htp/*/ops/test_*.py")):
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for test in vars(module).values():
            marks = test.__dict__.get("pytestmark", []) if isinstance(test, types.FunctionType) else []
            if any(mark.name == "qnn_fault" for mark in marks):
                (variants,) = [mark.args[0] for mark in marks if mark.name == "qnn_cases"]
                ops = []
                test(types.SimpleNamespace(verify=ops.append))
                yield [mark.kwargs for mark in marks if mark.name == "qnn_fault"], variants, ops[0]


MARKED = defaultdict(list)
for faults, variants, op in suite_tests():
    for fault in faults:
        for case in map(variants.__getitem__, fault["variants"]):
            precisions = [
                each for each in fault.get("precision", PRECISIONS) if each in (case.precisions or PRECISIONS)
            ]
            MARKED[fault_id_of(fault)].append((case, op, precisions))


def cases_of(entry):
    """Its example, and the suite's further variants: each a call, with its precisions and `per_channel`."""
    yield build_example(entry.example), [entry.shown_on[1]], True
    for case, op, precisions in MARKED[entry.id][1:]:
        torch.manual_seed(0)
        yield build(case, op), precisions, case.options.get("per_channel", True)
    for fault_id, precision, example in SIBLINGS.values():
        if fault_id == entry.id:
            yield build_example(example), [precision], True


def context_of(
    module, signature, soc="v79", precision="8a8w", per_channel=True, calls=(), dims=None, calibration=None, **options
):
    captured = Captured.unrun(module, signature, [signature.example, *calls], dims)
    config = QuantConfig(FLAGSHIPS[soc], PRECISIONS[precision], per_channel, calibration=calibration)
    return MatchContext(captured, config, options)
