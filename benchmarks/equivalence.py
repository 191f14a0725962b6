"""Whether the speed-ups change anything: `python -m benchmarks.equivalence`. It exits with 1 if they do."""

import hashlib
import json
import sys
from typing import Any

import pytest

from benchmarks import harness, workload
from pytest_qnn import ExecutionError, LoweringError, NotDelegated, OutputMismatch


@pytest.mark.parametrize("name", [*workload.OPS, *workload.FOR_EQUIVALENCE])
def test_case(export_and_verify: Any, qnn_precision: str, record_property: Any, name: str) -> None:
    if name in workload.FOR_EQUIVALENCE and qnn_precision == "16a8w":
        pytest.skip("one quantized precision is enough for a minute per SoC")
    try:
        result, verdict = export_and_verify(*workload.make(name), no_diagnosis=True), "passed"
    except OutputMismatch as mismatch:
        result, verdict = mismatch.result, mismatch.message
    except (ExecutionError, LoweringError, NotDelegated) as error:  # any other says nothing of the speed-ups
        return record_property("found", type(error).__name__)
    outputs = hashlib.sha256(b"".join(output.numpy().tobytes() for output in result.outputs)).hexdigest()
    record_property("found", json.dumps([verdict, outputs, result.partitions, result.program.delegated_ops]))


def main() -> int:
    found = []
    with harness.scratch() as folder:
        for switch in ([], ["--qnn-no-speedups"]):
            arguments = [__file__, "--soc=v68,v73,v81", "--qnn-no-cache", "-n2", "-o", "junit_family=xunit1", *switch]
            found.append(harness.properties(folder, "found", *arguments))
    on, off = found
    different = sorted(test for test in on.keys() | off.keys() if on.get(test) != off.get(test))
    for test in different:
        print(f"{test}\n  on:  {on.get(test)}\n  off: {off.get(test)}")
    print(f"{len(on) - len(different)} of {len(on)} cases have identical outputs, partitions and verdicts")
    return 1 if different or not on else 0


if __name__ == "__main__":
    sys.exit(main())
