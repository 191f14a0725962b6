"""The fixtures, and their parametrization by SoC and precision."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_qnn.plugin import markers
from pytest_qnn.plugin.cases import case_of, rerun_command, soc_of
from pytest_qnn.plugin.state import STATE
from pytest_qnn.precision import DEFAULT_PRECISION, PrecisionName, find_precision
from pytest_qnn.records import Soc
from pytest_qnn.socs import find_soc

if TYPE_CHECKING:
    from pytest_qnn.api import Pipeline
    from pytest_qnn.pipeline.options import ExportAndVerify
    from pytest_qnn.pipeline.recorder import Recorder
    from pytest_qnn.pipeline.saved import VerifiedPrograms
    from pytest_qnn.targets.device import Device

RECORDER: pytest.StashKey[Recorder] = pytest.StashKey()
VERIFIED_PROGRAMS: pytest.StashKey[VerifiedPrograms] = pytest.StashKey()
_SCOPES = ("function", "class", "module", "package", "session")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize by precision and SoC.

    The SoC comes last, so that one case's SoCs run one after another and can share their work.
    """
    if "qnn_soc" not in metafunc.fixturenames:
        return
    state = metafunc.config.stash[STATE]
    by_the_test: set[str] = set()
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        by_the_test.update(re.split(r"\s*,\s*", names.strip()) if isinstance(names, str) else names)
    for name, values in (("qnn_precision", state.settings.precision), ("qnn_soc", [soc.name for soc in state.socs])):
        if name in metafunc.fixturenames and name not in by_the_test:
            metafunc.parametrize(name, values, indirect=True, scope=_scope_needed(metafunc, name))


def _scope_needed(metafunc: pytest.Metafunc, name: str) -> Any:
    """Return the scope of the widest fixture that uses `name`. A wider one would make pytest order tests by SoC."""
    definitions = [each for some in metafunc._arg2fixturedefs.values() for each in some]
    return max(["function", *(each.scope for each in definitions if name in each.argnames)], key=_SCOPES.index)


def failure_folder_of(item: pytest.Item) -> Path:
    """Make a path from the test's id. It ends in a hash, since ids can look alike once they are safe as file names."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", item.name).strip("-")[:120]
    return item.config.stash[STATE].settings.artifacts_dir / f"{name}-{zlib.crc32(ascii(item.nodeid).encode()):08x}"


def _only(request: pytest.FixtureRequest, kind: str, values: tuple[str, ...]) -> str:
    """Return the test's parameter, or else the run's only value.

    For a test that pytest does not parametrize: a unittest method, or one that asks for a fixture as it runs.
    """
    if hasattr(request, "param"):
        return str(request.param)
    if len(values) > 1:
        pytest.fail(
            f"this test cannot be run once for each {kind} ({', '.join(values)}). Name the QNN fixture among a test "
            f"function's arguments. For a unittest.TestCase, pass one --qnn-{kind.lower()} to each run.",
            pytrace=False,
        )
    return values[0]


@pytest.fixture(scope="session")
def qnn_soc(request: pytest.FixtureRequest) -> Soc:
    """The SoC under test: its name, with `.htp`, `.vtcm_mb` and `.fp16`."""
    return find_soc(_only(request, "SoC", request.config.stash[STATE].socs))


@pytest.fixture
def qnn_precision(request: pytest.FixtureRequest, qnn_soc: Soc) -> PrecisionName:
    """Runs the test once per `--qnn-precision`, and becomes its default precision."""
    return find_precision(_only(request, "precision", request.config.stash[STATE].settings.precision)).name


@pytest.fixture
def qnn_device(request: pytest.FixtureRequest, qnn_soc: Soc) -> Iterator[Device | None]:
    """A device with this SoC, held for the whole test; None on the emulator."""
    state = request.config.stash[STATE]
    if not state.target.is_device:  # then the toolchain need not be loaded
        yield None
        return
    with state.session.target.hold(find_soc(qnn_soc)) as device:
        yield device


@pytest.fixture
def qnn_pipeline(request: pytest.FixtureRequest, qnn_soc: Soc) -> Pipeline:
    """The stages of `export_and_verify`, one at a time."""
    item = request.node
    state = request.config.stash[STATE]
    if soc_of(item) is None:
        pytest.fail("name the QNN fixture among the test's arguments, so that it can be parametrized by SoC", False)
    session = state.session
    from pytest_qnn.api import Pipeline
    from pytest_qnn.pipeline.recorder import Recorder
    from pytest_qnn.pipeline.saved import VerifiedPrograms
    from pytest_qnn.pipeline.stages import Stages
    from pytest_qnn.util.progress import Progress

    item.stash[RECORDER] = recorder = Recorder(
        name=case_of(item),
        folder=failure_folder_of(item),
        rerun=rerun_command(item),
        on_start=lambda precision: markers.mark_faults(item, precision),
    )
    item.stash[VERIFIED_PROGRAMS] = VerifiedPrograms(state.settings.save_programs)
    precision = request.getfixturevalue("qnn_precision") if "qnn_precision" in item.fixturenames else DEFAULT_PRECISION
    stages = Stages(
        soc=find_soc(qnn_soc),
        settings=markers.settings_for(item),
        session=session,
        recorder=recorder,
        verified_programs=item.stash[VERIFIED_PROGRAMS],
        precision=find_precision(precision),
        expects=lambda error: markers.is_known(item, error),
        baseline=state.baseline,
        progress=Progress(state.say, item.name, state.terminal),
    )
    return Pipeline(qnn_soc, _stages=stages)


@pytest.fixture
def export_and_verify(qnn_pipeline: Pipeline) -> ExportAndVerify:
    """Quantize a module, lower it for the SoC, run it, and fail unless its output is right."""
    return qnn_pipeline.export_and_verify
