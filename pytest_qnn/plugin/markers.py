"""The markers: validated at collection, then turned into pytest's own skip and xfail."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_qnn.errors import (
    DeviceError,
    InputError,
    NeedsExecuTorch,
    NothingRuns,
    QnnError,
    SetupError,
    UnsupportedPrecision,
)
from pytest_qnn.plugin.cases import parameter, soc_of
from pytest_qnn.plugin.state import STATE
from pytest_qnn.precision import find_precision
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings, check_threshold, override
from pytest_qnn.socs import htp_versions
from pytest_qnn.util.names import choose

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

    from pytest_qnn.targets.target import Target

_KEYWORDS = {
    "qnn_requires": ("htp", "device", "fp16", "vtcm_mb", "program", "reason"),
    "qnn_xfail": ("raises", "reason", "htp", "precision", "target", "match", "qnn", "executorch"),
}
_HELP = (
    "qnn_requires(htp=, device=, fp16=, vtcm_mb=, program=, reason=): skip unless the SoC and the target have these",
    "qnn_xfail(raises=, reason=, htp=, precision=, target=, match=, qnn=, executorch=): a known fault",
    "qnn_settings(**settings): per-test values, such as timeout or iterations",
    "qnn_extended: run only with --qnn-extended",
    *(f"qnn_{name}: set by pytest_qnn.cases.{name}" for name in ("cases", "fault", "refusal")),
)
_STAGES_AFTER_COMPILING = ("run", "compare", "profile")
_TOOLS = ("qnn", "executorch")
_FAULTS = pytest.StashKey[list[Any]]()
UNSUPPORTED = pytest.StashKey[bool]()
NOT_RUN = pytest.StashKey[str]()  # why the target refused the test's program


def register(config: pytest.Config) -> None:
    for line in _HELP:
        config.addinivalue_line("markers", line)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    settings = config.stash[STATE].settings
    if not settings.extended:
        # A test asked for by its full id is wanted, extended or not.
        named = {str(arg).partition("::")[2] for arg in config.args if "[" in str(arg)}
        extended = [
            i for i in items if i.get_closest_marker("qnn_extended") and i.nodeid.partition("::")[2] not in named
        ]
        if extended:
            config.hook.pytest_deselected(items=extended)
            dropped = set(extended)
            items[:] = [item for item in items if item not in dropped]
    for item in items:
        try:
            _apply(item, settings)
        except InputError as error:
            raise pytest.UsageError(f"{item.nodeid}: {error}") from None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Check the markers' thresholds. Only now is it known which tests will run, and so need a baseline."""
    if not session.config.stash[STATE].runs_tests:
        return
    for item in session.items:
        if item.get_closest_marker("qnn_settings") and soc_of(item) and not item.get_closest_marker("skip"):
            try:
                check_threshold(settings_for(item), "its qnn_settings marker")
            except InputError as error:
                raise pytest.UsageError(f"{item.nodeid}: {error}") from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    try:
        return (yield)
    except (UnsupportedPrecision, NothingRuns) as error:
        item.stash[UNSUPPORTED] = isinstance(error, UnsupportedPrecision)
        item.stash[NOT_RUN] = error.reason if isinstance(error, NeedsExecuTorch) else ""
        raise pytest.skip.Exception(error.message, _use_item_location=True) from None


pytest_runtest_setup = pytest_runtest_call  # a fixture may make the call


def settings_for(item: pytest.Item) -> Settings:
    settings = item.config.stash[STATE].settings
    for mark in reversed(list(item.iter_markers("qnn_settings"))):
        if mark.args:
            raise InputError("qnn_settings takes only keywords, such as timeout=60.")
        settings = override(settings, mark.kwargs)
    return settings


def has_known_faults(item: pytest.Item, *, before_running: bool = False) -> bool:
    return any(not (before_running and _needs_a_run(fault)) for fault in item.stash.get(_FAULTS, []))


def mark_faults(item: pytest.Item, precision: str | None) -> None:
    """Turn the known faults that apply into one xfail, as pytest heeds only one. A precision may come up late."""
    known = item.stash.setdefault(_FAULTS, [])
    soc = soc_of(item)
    target = item.config.stash[STATE].settings.target
    marks = [mark.kwargs for mark in item.iter_markers("qnn_xfail")]
    if fresh := [fault for fault in marks if soc and fault not in known and applies(fault, soc, precision, target)]:
        known += fresh
        measured = [fault for fault in known if fault.get("target") in (None, target) or target == "compile-only"]
        measured = list(filter(_is_of_this_toolchain, measured))
        if item.config.stash[STATE].settings.against_emulator:  # a wrong run that the device lacks is a finding
            measured = [fault for fault in measured if fault.get("target") or not _needs_a_run(fault)]
        raises = pytest.RaisesExc(Exception, check=lambda error: is_known(item, error))
        reason = "; ".join(fault["reason"] for fault in measured or known)
        item.add_marker(pytest.mark.xfail(raises=raises, reason=reason, strict=bool(measured)), append=False)


def is_known(item: pytest.Item, error: BaseException) -> bool:
    precision = getattr(error, "precision", None)
    marks = [fault for fault in item.stash.get(_FAULTS, []) if precision is None or _covers(fault, precision)]
    return not item.config.getoption("runxfail", False) and _excuses(marks, error)


def _covers(fault: Any, precision: str | None) -> bool:
    return not fault.get("precision") or precision in [find_precision(name).name for name in _many(fault["precision"])]


def applies(fault: Any, soc: Soc, precision: str | None, target: str) -> bool:
    if fault.get("htp") and soc.htp not in htp_versions(fault["htp"]):
        return False
    if not _covers(fault, precision):
        return False
    return not (target == "compile-only" and _needs_a_run(fault))


def _is_of_this_toolchain(fault: Any) -> bool:
    from pytest_qnn.compat import without_flavour
    from pytest_qnn.toolchain.sdk import versions

    scopes = {name: _versions(name, fault[name]) for name in _TOOLS if fault.get(name)}
    return all(scope.contains(without_flavour(versions()[name]), prereleases=True) for name, scope in scopes.items())


def _versions(keyword: str, scope: object) -> SpecifierSet:
    """Parse a range of versions as pip does. A bare "2.51" means every 2.51 release."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return SpecifierSet(f"=={scope}.*" if re.fullmatch(r"[0-9.]+", str(scope)) else str(scope))
    except InvalidSpecifier:
        raise InputError(f"cannot read {keyword}={scope!r}. Write, for example, '2.51' or '>=2.50,<2.52'.") from None


def what_was_fixed(item: pytest.Item) -> str:
    """Say which known fault seems fixed, for a test that has one and has passed."""
    from pytest_qnn.toolchain.sdk import describe_versions, versions

    faults = item.stash.get(_FAULTS, [])
    (path, line, _) = item.location
    if not faults or any(
        fault.get("target") not in (None, item.config.stash[STATE].settings.target) for fault in faults
    ):
        return ""
    toolchain = describe_versions({name: versions()[name] for name in _TOOLS})
    when = (
        "" if all(map(_is_of_this_toolchain, faults)) else ", once you no longer test with the toolchain that it names"
    )
    reasons = "; ".join(fault["reason"] for fault in faults)
    return f"{item.name} passes with {toolchain}. Delete its mark at {path}:{(line or 0) + 1}{when} ({reasons})"


def _needs_a_run(fault: Any) -> bool:
    return all(getattr(kind, "stage", None) in _STAGES_AFTER_COMPILING for kind in _many(fault["raises"]))


def _apply(item: pytest.Item, settings: Settings) -> None:
    marks = [mark for mark in item.iter_markers() if mark.name in _KEYWORDS]
    soc = soc_of(item)
    for mark in marks:
        _validate(mark)
    needs = [mark.kwargs for mark in marks if mark.name == "qnn_requires"]
    absent = next(filter(None, (_run_lacks(need, item.config.stash[STATE].target) for need in needs)), None)
    if soc is None:  # it uses no QNN fixture, so it runs once if any SoC of the run will do
        lacks = [_soc_lacks(needs, each) for each in item.config.stash[STATE].socs] if needs else [None]
        if reason := absent or (lacks[0] if all(lacks) else None):
            item.add_marker(pytest.mark.skip(reason=reason))
        return
    settings_for(item)
    precision = parameter(item, "qnn_precision")
    lacking = _soc_lacks(needs, soc)
    lacking = lacking or (precision and find_precision(precision).missing_on(soc))
    item.stash[UNSUPPORTED] = bool(lacking)
    from pytest_qnn.toolchain.sdk import unsupported_host

    if reason := unsupported_host() or lacking or absent:
        item.add_marker(pytest.mark.skip(reason=reason))
    else:
        mark_faults(item, precision and find_precision(precision).name)


def _soc_lacks(needs: list[Any], soc: Soc) -> str | None:
    for need in needs:
        if need.get("htp") and soc.htp not in htp_versions(need["htp"]):
            return _because(need, f"needs HTP {need['htp']}, and {soc} is v{soc.htp}")
        if need.get("fp16") and not soc.fp16:
            return _because(need, f"needs fp16, which {soc} lacks")
        if need.get("vtcm_mb", 0) > soc.vtcm_mb:
            return _because(need, f"needs {need['vtcm_mb']} MB of VTCM, and {soc} has {soc.vtcm_mb}")
    return None


def _run_lacks(need: Any, target: Target) -> str | None:
    if need.get("device") is not None and need["device"] != target.is_device:
        return _because(need, "needs a device (--device)" if need["device"] else "runs on the emulator only")
    sdk_programs = os.path.join(os.environ.get("QNN_SDK_ROOT") or os.devnull, "bin", "x86_64-linux-clang")
    for program in _many(need.get("program", ())):
        if not (shutil.which(program) or shutil.which(program, path=sdk_programs)):
            return _because(need, f"needs the program {program}")
    return None


def _because(need: Any, text: str) -> str:
    return f"{text}: {need['reason']}" if need.get("reason") else text


def _validate(mark: pytest.Mark) -> None:
    given = mark.kwargs
    if mark.args:
        raise InputError(f"{mark.name} takes only keywords: {', '.join(_KEYWORDS[mark.name])}.")
    for keyword in given:
        choose(f"{mark.name} keyword", keyword, _KEYWORDS[mark.name])
    if given.get("htp") is not None and not htp_versions(given["htp"]):
        raise InputError(f"htp={given['htp']!r} admits no HTP version.")
    if not isinstance(given.get("vtcm_mb", 0), int | float):
        raise InputError("vtcm_mb must be a number.")
    if mark.name == "qnn_xfail":
        kinds = _many(given.get("raises"))
        reason = isinstance(given.get("reason"), str) and given["reason"]
        if not reason or not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise InputError("qnn_xfail needs raises=<error class> and reason=<what comes out, and what should>.")
        if any(issubclass(kind, SetupError | DeviceError) for kind in kinds):
            raise InputError(
                "a SetupError or DeviceError says nothing about the module, so qnn_xfail cannot expect one."
            )
        if given.get("target") not in (None, "emulator", "device"):
            raise InputError("qnn_xfail's target says where the fault was measured: 'emulator' or 'device'.")
        for tool in (tool for tool in _TOOLS if given.get(tool)):
            _versions(tool, given[tool])
        for name in _many(given.get("precision") or ()):
            find_precision(name)
        try:
            re.compile(given.get("match") or "")
        except (re.error, TypeError) as error:
            raise InputError(f"qnn_xfail's match is not a regular expression ({error}). Use re.escape().") from None


def _many(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)


def _excuses(marks: Sequence[Mapping[str, Any]], error: BaseException) -> bool:
    """Whether the `qnn_xfail` marks excuse the error. A mark excuses its own fault, and nothing else.

    Each fault in the error needs a mark of its own, or else its own text in one mark's pattern.
    """
    if isinstance(error, SetupError | DeviceError) or (isinstance(error, QnnError) and error.timed_out):
        return False
    faults = [error, *error.others] if isinstance(error, QnnError) else [error]
    return _one_each([_excuses_for(marks, fault) for fault in faults])


def _excuses_for(marks: Sequence[Mapping[str, Any]], error: BaseException) -> set[tuple[int, str]]:
    found = set()
    for number, mark in enumerate(marks):
        if isinstance(error, _many(mark["raises"])) and (match := re.search(mark.get("match") or "", str(error))):
            found.add((number, match[0] if "|" in match.re.pattern else ""))
    return found


def _one_each(choices: Sequence[set[tuple[int, str]]]) -> bool:
    return not choices or any(_one_each([other - {choice} for other in choices[1:]]) for choice in choices[0])
