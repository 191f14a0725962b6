"""What happens before the tests are configured: flags and ini keys, their resolution, and a hook for the SDK."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_qnn.errors import InputError, SetupError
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
# Flags that are ours only if nothing else owns them: the short ones, and those of ExecuTorch's own tests.
_BORROWED = {
    **{f"--{name}": name for name in (*SHORT, "compile_only", "shared_buffer", "profile_level")},
    "--soc_model": "soc",
    "--build_folder": "build_dir",
}
# Borrowed flags that were typed, but belong to another plugin or a conftest; each with its setting.
FOREIGN_FLAGS = pytest.StashKey[dict[str, str]]()
_NO_COMMENTS = "pytest keeps a comment after a value as part of that value. Move the comment to a line of its own."
_BACKEND = "executorch.backends.qualcomm"


def _add(parser: pytest.Parser, name: str, flag: str, note: str = "") -> None:
    keywords = argparse_keywords(name)
    keywords["help"] += note
    parser.getgroup("qnn", "Qualcomm NPU (pytest-qnn)").addoption(flag, dest=f"qnn_{name}", **keywords)


def pytest_addoption(parser: pytest.Parser) -> None:
    for name, field in FIELDS.items():
        _add(parser, name, flag_of(name), f". Also --{name}, if nothing else owns it" if name in SHORT else "")
        parser.addini(f"qnn_{name}", field.metadata["help"], type=_ini_type(name), default=None)


def _ini_type(name: str) -> Any:
    """Choose an ini key's type. pytest's native TOML table refuses a value of any other type than the declared one."""
    scalar = next((kind for kind in ("bool", "int", "float") if str(FIELDS[name].type).startswith(kind)), "string")
    return "args" if name in REPEATABLE else scalar


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, object, object]:
    """Claim a short flag only if it was typed and, with all plugins and conftests loaded, is still unknown.

    Two owners of one flag crash pytest even when nobody types it, and many torch projects have a --device.
    """
    hook = _SdkHook()
    sys.meta_path.insert(0, hook)
    early_config.add_cleanup(lambda: sys.meta_path.remove(hook) if hook in sys.meta_path else None)
    # A flag that is still unknown has its value taken for a path, and then the conftests of `testpaths` are not loaded.
    paths = early_config.known_args_namespace.file_or_dir
    for flag, value in itertools.pairwise(args):
        if flag in _BORROWED and FIELDS[_BORROWED[flag]].metadata["metavar"] and value in paths:
            paths.remove(value)
    result = yield
    if typed := sorted(_flags(args) & _BORROWED.keys()):
        unknown = _flags(parser.parse_known_and_unknown_args(args)[1])
        for flag in (flag for flag in typed if flag in unknown):
            _add(parser, _BORROWED[flag], flag)
        early_config.stash[FOREIGN_FLAGS] = {flag: _BORROWED[flag] for flag in typed if flag not in unknown}
    return result


def _flags(args: list[str]) -> set[str]:
    return {str(arg).partition("=")[0] for arg in args}


def read_settings(config: pytest.Config) -> tuple[Settings, dict[str, str]]:
    """The settings; and for each that the user gave, the flag, variable or ini key that gave it."""
    flags = {name: config.getoption(f"qnn_{name}") for name in FIELDS}
    ini = {name: _ini(config, name) for name in FIELDS}
    here = Path(config.invocation_params.dir)
    layers = (
        Layer(flags, here),
        Layer(from_environment(), here, variable_of),
        Layer(ini, config.rootpath, "the ini key qnn_{}".format),
    )
    sources = {
        name: layer.spell(name)
        for layer in reversed(layers)
        for name, value in layer.values.items()
        if value is not None
    }
    return resolve(*layers), sources


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        value = config.getini(f"qnn_{name}")
    except (TypeError, ValueError, pytest.UsageError, Warning) as error:  # a warning, under `-W error`
        hint = f" {_NO_COMMENTS}" if _has_a_comment(config, str(error)) else ""
        raise InputError(f"the ini key qnn_{name} cannot be read: {error}.{hint}") from None
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    if _has_a_comment(config, text):
        raise InputError(f"the ini key qnn_{name} has the value {text!r}. {_NO_COMMENTS}")
    # So that `-o qnn_baseline=` lets a project that names its baseline in the ini file save it again.
    return None if name == "baseline" and value == "" else value


def _has_a_comment(config: pytest.Config, text: str) -> bool:
    is_ini = config.inipath is not None and config.inipath.suffix != ".toml"
    return is_ini and bool(re.search(r"(?:^|\s)[#;]", text))


class _SdkHook:
    """An import finder that finds nothing. It points the QNN backend at the SDK, lest the backend download one."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == _BACKEND:
            from pytest_qnn.toolchain.loading import load_sdk

            with contextlib.suppress(SetupError):  # the first QNN test reports it
                load_sdk()
