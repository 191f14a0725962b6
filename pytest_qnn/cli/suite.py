"""Run the op and utils suite that comes with the package. All arguments go to pytest.

To run a part, name it as in the repository, such as tests/htp/v68/ops/test_pooling.py, or use -k.
"""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path

from pytest_qnn.util.files import suite_root

_TESTS = "tests/htp"


def main(options: argparse.Namespace) -> int:
    import pytest

    root = suite_root()
    words = [str(root / word) if word.startswith(_TESTS) else word for word in options.rest]
    # The suite's folder may be read-only, and the working directory's configuration is another project's.
    ini = {"cache_dir": Path.cwd() / ".pytest_cache", "qnn_artifacts_dir": Path.cwd() / "qnn-artifacts"}
    own = [f"--rootdir={root}", f"--confcutdir={root / _TESTS}", "-c", os.devnull, "--import-mode=importlib"]
    own += [f"--override-ini={key}={value}" for key, value in (ini | {"pythonpath": shlex.quote(str(root))}).items()]
    own += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
    if words == options.rest:
        own.append(str(root / _TESTS))
    return int(pytest.main([*own, *words]))
