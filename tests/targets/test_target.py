"""Whatever differs between targets is asked of the target's class."""

import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "pytest_qnn"


def test_only_the_targets_ask_which_device_was_set():
    asking = [path for path in PACKAGE.rglob("*.py") if re.search(r"settings\.device\b", path.read_text())]
    assert {path.relative_to(PACKAGE).parts[0] for path in asking} == {"targets", "settings.py"}


def test_a_target_describes_itself_without_a_heavy_import():
    script = """
import sys
from pytest_qnn.settings import resolve_arguments
from pytest_qnn.targets.target import choose_target
for given in ({}, {"device": "abc"}):
    target = choose_target(resolve_arguments(given))
    print(target.describe(), target.is_device, target.warmup, target.iterations)
print(sorted({"torch", "numpy", "adbutils"} & set(sys.modules)))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["on the HTP emulator False 5 10", "on device abc True 10 100", "[]"]
