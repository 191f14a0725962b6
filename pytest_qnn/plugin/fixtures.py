"""The fixtures, and their parametrization by SoC and precision."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import pytest

from pytest_qnn.plugin import markers
from pytest_qnn.plugin.cases import parameter, rerun_command, without_soc
from pytest_qnn.plugin.state import STATE
from pytest_qnn.precision import DEFAULT_PRECISION, PrecisionName, find_precision
from pytest_qnn.socs import Soc, find_soc

if TYPE_CHECKING:
    from pytest_qnn.pipeline.api import Pipeline
    from pytest_qnn.pipeline.arguments import ExportAndVerify
    from pytest_qnn.pipeline.recorder import Recorder
    from pytest_qnn.targets.device import Device
    from pytest_qnn.targets.pool import Pool

RECORDER: pytest.StashKey[Recorder] = pytest.StashKey()


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """The SoC comes last, so that one case's SoCs run one after another and can share their work."""
    if "qnn_soc" not in metafunc.fixturenames:
        return
    state = metafunc.config.stash[STATE]
    by_the_test: set[str] = set()
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        by_the_test.update(re.split(r"\s*,\s*", names.strip()) if isinstance(names, str) else names)
    for name, values in (("qnn_precision", state.settings.precision), ("qnn_soc", [soc.name for soc in state.socs])):
        if name in metafunc.fixturenames and name not in by_the_test:
            metafunc.parametrize(name, values, indirect=True)


@pytest.fixture
def qnn_soc(request: pytest.FixtureRequest) -> Soc:
    """The SoC under test: its name, with `.htp`, `.vtcm_mb` and `.fp16`."""
    if not hasattr(request, "param"):
        pytest.fail("name the QNN fixture among the test's arguments, so that it can be parametrized by SoC", False)
    return find_soc(request.param)


@pytest.fixture
def qnn_precision(request: pytest.FixtureRequest, qnn_soc: Soc) -> PrecisionName:
    """Runs the test once per `--qnn-precision`, and becomes its default precision."""
    return find_precision(request.param).name


@pytest.fixture
def qnn_device(request: pytest.FixtureRequest, qnn_soc: Soc) -> Iterator[Device | None]:
    """A device with this SoC, held for the whole test; None on the emulator."""
    state = request.config.stash[STATE]
    if not state.settings.device:
        yield None
        return
    with cast("Pool", state.session.target).hold(find_soc(qnn_soc)) as device:
        yield device


@pytest.fixture
def qnn_pipeline(request: pytest.FixtureRequest, qnn_soc: Soc) -> Pipeline:
    """The stages of `export_and_verify`, one at a time."""
    item, state = request.node, request.config.stash[STATE]
    session = state.session
    from pytest_qnn.pipeline.api import Pipeline
    from pytest_qnn.pipeline.context import Context
    from pytest_qnn.pipeline.recorder import Recorder
    from pytest_qnn.util.progress import progress

    # Different ids can look alike once they are made safe for a file name.
    folder = (
        re.sub(r"[^A-Za-z0-9_.-]+", "-", item.name).strip("-")[:120] + f"-{zlib.crc32(ascii(item.nodeid).encode()):08x}"
    )
    item.stash[RECORDER] = recorder = Recorder(
        name=without_soc(item.nodeid),
        folder=state.settings.artifacts_dir / folder,
        rerun=rerun_command(item),
        on_start=lambda precision: markers.mark_faults(item, precision),
        expects=lambda error, precision: markers.is_known(item, error, precision),
    )
    context = Context(
        find_soc(qnn_soc),
        markers.settings_for(item),
        session,
        recorder,
        precision=parameter(item, "qnn_precision") or DEFAULT_PRECISION,
        baseline=state.baseline,
        progress=lambda doing: progress(f"{doing}: {item.name}", state.say),
    )
    return Pipeline(qnn_soc, _context=context)


@pytest.fixture
def export_and_verify(qnn_pipeline: Pipeline) -> ExportAndVerify:
    """Quantize a module, lower it for the SoC, run it, and fail unless its output is right."""
    return qnn_pipeline.export_and_verify
