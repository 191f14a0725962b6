"""Each worked example's agreement, CPU time and peak memory: `python -m benchmarks.examples [test ids]`.

It needs `.[models]`. Each test gets a pytest process and an empty cache of its own.
"""

import os
import re
import sys

from benchmarks import harness

EXAMPLES = [
    "tests/models/test_image_classifier.py::test_resnet18",
    "tests/models/test_text_classifier.py::test_at_16_bits",
    "tests/models/test_language_model.py::test_language_model[SmolLM2-SM8750]",
    "tests/models/test_language_model.py::test_language_model[distilgpt2-SM8750]",
    "tests/models/test_static_llama.py",
]


def measure(test: str) -> str:
    with harness.scratch() as folder:
        arguments = harness.pytest_arguments(folder, test, "--soc=SM8750", "-p", "no:randomly", "-rA")
        _, seconds, peak = harness.watch(folder / "log", *arguments)
        log = (folder / "log").read_text()
    told = re.findall(r"^(?:accuracy:|try:|note:|  It changes).*", log, re.MULTILINE)
    return "\n".join([f"{test}: {seconds:.0f} CPU seconds, {peak:.1f} GB", *(f"  {line}" for line in told)])


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's idle threads spin, which would count as CPU time
    for each in sys.argv[1:] or EXAMPLES:
        print(measure(each), flush=True)
