"""Imports go one way, as `CONTRIBUTING.md` draws them, and only `compat` reaches into internals."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "pytest_qnn"
LAYERS = [
    "records",
    "errors",
    "util",
    "socs",
    "precision",
    "settings",
    "compat",
    "graph",
    "toolchain",
    "accuracy profiling targets etdump",
    "faults execution",
    "diagnosis",
    "reports",
    "pipeline",
    "advice",
    "api",
    "cases",
    "generate",
    "plugin watching cli __init__ __main__",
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
    above = {name for name in names if name.startswith("pytest_qnn.") and LAYER[name.split(".")[1]] > LAYER[part]}
    assert not above
    assert part in ("compat", "toolchain") or not any(name.startswith("executorch.backends") for name in names)
    assert part in ("plugin", "watching", "cases", "cli") or not {"pytest", "_pytest", "xdist"} & {
        name.split(".")[0] for name in names
    }


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and those for type checkers count too."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    needs = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(paths)


def is_private(name):
    return bool(re.search(r"(^|\.)_[a-zA-Z]", name))


def test_only_compat_reaches_into_internals():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {"_asdict", "_fields", "_replace", "_exit"}  # the standard library's
    attributes = [
        (path.name, node.attr)
        for path, node in nodes
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours
        if getattr(node.value, "id", "") not in ("self", "other")
    ]
    # One extends xdist's scheduler, and pytest has no public list of a test's fixtures.
    assert [each for each in attributes if each[0] != "scheduling.py" and each[1] != "_arg2fixturedefs"] == []
    assert [(path.name, name) for path in trees for name in imported(path) if is_private(name)] == []
