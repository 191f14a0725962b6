"""Imports go one way, as `docs/architecture.md` draws them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "pytest_qnn"
LAYERS = [
    "errors files flatbuffer locks names precision progress pte records settings socs tables tensors",
    "toolchain",
    "accuracy profiling targets etdump",
    "attempt evidence measure request session",
    "diagnosis",
    "verify reports",
    "plugin cli __init__ __main__",
]
LAYER = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(path.stem for path in PACKAGE.glob("[a-z]*") if path.suffix in ("", ".py")))
def test_a_part_imports_only_from_below(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/*.py")]
    names = {name for path in files for name in imported(path)}
    assert [name for name in names if name.startswith("pytest_qnn.") and LAYER[name.split(".")[1]] > LAYER[part]] == []
    assert part == "toolchain" or not any(name.startswith("executorch.backends") for name in names)
    assert part == "plugin" or not {"pytest", "_pytest", "xdist"} & {name.split(".")[0] for name in names}
