"""The cases of the op suite that are marked with each fault."""

from __future__ import annotations

import importlib
import sys
import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_qnn.cases.marks import fault_id_of
from pytest_qnn.cases.values import Case
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.util.files import suite_root


class Marked(NamedTuple):
    case: Case
    op: Any
    precisions: Sequence[str]  # at which it is faulty


def marked_cases() -> dict[str, list[Marked]]:
    """By the fault's id."""
    found = defaultdict(list)
    root = suite_root()
    sys.path.insert(0, str(root))
    for path in sorted(root.glob("tests/htp/*/ops/test_*.py")):
        module = importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        for test in filter(callable, vars(module).values()):
            marks = getattr(test, "pytestmark", [])
            for mark in (mark for mark in marks if mark.name == "qnn_fault"):
                (variants,) = [each.args[0] for each in marks if each.name == "qnn_cases"]
                ops: list[Any] = []
                test(types.SimpleNamespace(verify=ops.append))
                for case in map(variants.__getitem__, mark.kwargs["variants"]):
                    among = case.precisions or PRECISIONS
                    precisions = [name for name in mark.kwargs.get("precision", PRECISIONS) if name in among]
                    found[fault_id_of(mark.kwargs)].append(Marked(case, ops[0], precisions))
    return found
