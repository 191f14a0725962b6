"""Flags and ini keys, and their resolution into Settings."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_qnn.errors import InputError
from pytest_qnn.plugin import sdk_hook
from pytest_qnn.settings import (
    FIELDS,
    REPEATABLE,
    Layer,
    Settings,
    argparse_keywords,
    flag_of,
    from_environment,
    resolve,
    variable_of,
)

SHORT = ("soc", "device", "profile")
# Short flags that were typed, but belong to another plugin or a conftest.
FOREIGN_FLAGS = pytest.StashKey[list[str]]()


def _add(parser: pytest.Parser, name: str, flag: str, note: str = "") -> None:
    keywords = argparse_keywords(name)
    keywords["help"] += note
    parser.getgroup("qnn", "Qualcomm NPU (pytest-qnn)").addoption(flag, dest=f"qnn_{name}", **keywords)


def pytest_addoption(parser: pytest.Parser) -> None:
    for name, field in FIELDS.items():
        _add(parser, name, flag_of(name), f". Also --{name}, if nothing else owns it" if name in SHORT else "")
        parser.addini(f"qnn_{name}", field.metadata["help"], type=_ini_type(name), default=None)


def _ini_type(name: str) -> Any:
    """pytest's native TOML table refuses a value of any other type than the declared one."""
    scalar = next((kind for kind in ("bool", "int", "float") if str(FIELDS[name].type).startswith(kind)), "string")
    return "args" if name in REPEATABLE else scalar


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, object, object]:
    """Claim a short flag only if it was typed and, with all plugins and conftests loaded, is still unknown.

    Two owners of one flag crash pytest even when nobody types it, and many torch projects have a --device.
    """
    sdk_hook.install(early_config)
    # A flag that is still unknown has its value taken for a path, and then the conftests of `testpaths` are not loaded.
    paths = early_config.known_args_namespace.file_or_dir
    for flag, value in itertools.pairwise(args):
        if flag in ("--soc", "--device") and value in paths:
            paths.remove(value)
    result = yield
    typed = [name for name in SHORT if f"--{name}" in _flags(args)]
    if typed:
        unknown = _flags(parser.parse_known_and_unknown_args(args)[1])
        for name in typed:
            if f"--{name}" in unknown:
                _add(parser, name, f"--{name}")
        early_config.stash[FOREIGN_FLAGS] = [name for name in typed if f"--{name}" not in unknown]
    return result


def _flags(args: list[str]) -> set[str]:
    return {str(arg).partition("=")[0] for arg in args}


def read_settings(config: pytest.Config) -> tuple[Settings, bool]:
    """The settings, and whether the user gave any."""
    flags = {name: config.getoption(f"qnn_{name}") for name in FIELDS}
    ini = {name: _ini(config, name) for name in FIELDS}
    here = Path(config.invocation_params.dir)
    layers = (
        Layer(flags, here),
        Layer(from_environment(), here, variable_of),
        Layer(ini, config.rootpath, "the ini key qnn_{}".format),
    )
    return resolve(*layers), any(value is not None for layer in layers for value in layer.values.values())


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(f"qnn_{name}")
    except (TypeError, ValueError, pytest.UsageError, Warning) as error:  # a warning, under `-W error`
        raise InputError(f"the ini key qnn_{name} cannot be read: {error}") from None
