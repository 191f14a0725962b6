"""Which speed-ups are on, which versions are refused, and what happens on a release that has moved its internals."""

import shutil
from pathlib import Path

import pytest

from pytest_qnn import SetupError, compat
from pytest_qnn.compat import digests
from pytest_qnn.compat.digests import NEEDS, Speedup
from tests.helpers import needs_qnn


@pytest.mark.parametrize(("suffix", "checked"), [("", True), ("+cpu", True), ("+1a2b3c", False), (".post1", False)])
def test_a_source_build_is_not_the_checked_release(monkeypatch, suffix, checked):
    monkeypatch.setattr(compat, "package_version", lambda name: compat.CHECKED[name] + suffix)
    assert compat.is_checked("executorch") == checked


@needs_qnn
def test_the_digests_are_those_of_the_checked_releases():
    known = {need: digest for needs in NEEDS.values() for need, digest in needs.items()}
    assert {need: digests.digest_of(need) for need in known} == known


@needs_qnn
@pytest.mark.parametrize(
    ("file", "old", "new", "off"),
    [
        ("builders/op_relu.py", "import torch", "import os, torch", set()),
        ("builders/op_relu.py", "import torch", "import torch  # source_fn_stack", {Speedup.EXPORT}),
        ("serialization/qc_schema_serialize.py", "def _convert_to_object", "def _decode", {Speedup.OPTIONS}),
        ("partition/qnn_partitioner.py", "def partition(", "def split(", {Speedup.EARLY_STOP}),
    ],
    ids=["a_builder", "a_new_match_on_sources", "patched_code", "renamed"],
)
def test_an_edit_in_a_checkout_turns_off_only_what_relies_on_it(monkeypatch, tmp_path, file, old, new, off):
    (installed,), backend = digests.package_folders("executorch"), tmp_path / "backends/qualcomm"
    for folder in ("_passes", "builders", "partition", "quantizer", "serialization", "utils"):
        shutil.copytree(installed / "backends/qualcomm" / folder, backend / folder)
    (tmp_path / "exir").symlink_to(installed / "exir")
    (backend / file).write_text((backend / file).read_text().replace(old, new))
    monkeypatch.setattr(digests, "package_folders", lambda _: [tmp_path])
    monkeypatch.setattr(digests, "is_checked", lambda package: package != "executorch")
    assert {speedup for speedup in Speedup if not digests.is_on.__wrapped__(speedup)} == off


@pytest.mark.parametrize("version", ["1.6.0a0+1a2b3c", "1.6.0.dev20261201", "1.10.0", "2.0.0", "missing", "1.5.1"])
def test_only_an_older_executorch_is_refused(monkeypatch, version):
    monkeypatch.setattr(compat, "package_version", lambda _: version)
    if version == "1.5.1":
        with pytest.raises(SetupError, match=r"needs 1\.6 or later"):
            compat.refuse_an_old_executorch()
    else:
        assert compat.refuse_an_old_executorch() is None


SPY = """
from pytest_qnn.compat import digests, lowering, retracing, speedups
from pytest_qnn.toolchain.loading import load_toolchain

def is_on(speedup):
    with open({log!r}, "a") as log:
        print(speedup, file=log)
    return digests.is_on(speedup)

lowering.is_on = retracing.is_on = speedups.is_on = is_on
load_toolchain.cache_clear()
"""
EVERY_PATH = """
import pytest, torch
from pytest_qnn import NotDelegated, OutputMismatch
X = torch.linspace(-1, 2, 8).view(2, 4)

def test_a_pass(export_and_verify):
    export_and_verify(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), X)

def test_a_diagnosis(export_and_verify):
    with pytest.raises(OutputMismatch):
        export_and_verify(lambda x: (2.0**x).sigmoid(), X)

def test_an_op_on_the_cpu(export_and_verify):
    with pytest.raises(NotDelegated, match="erf"):
        export_and_verify(lambda x: x.relu().erf(), X, precision="fp16", no_diagnosis=True)

def test_the_stages(qnn_pipeline):
    qnn_pipeline.lower(qnn_pipeline.quantize(qnn_pipeline.prepare(torch.nn.Linear(4, 4), X), [X]), X)
"""


@pytest.mark.slow
def test_no_speedups_turns_off_every_one(project, run_pytest):
    """Each speed-up asks the gate before it applies, in whatever process."""
    log = project.path / "asked"
    project.makeconftest(SPY.format(log=str(log)))
    project.makepyfile(EVERY_PATH)
    run_pytest("--qnn-no-cache", "-k", "a_pass").assert_outcomes(passed=1)
    assert set(log.read_text().splitlines()) == set(Speedup)
    log.write_text("")
    run_pytest("--qnn-no-cache", "--qnn-no-speedups").assert_outcomes(passed=4)
    assert set(log.read_text().splitlines()) == set()


UNKNOWN_RELEASE = """
import sys
import executorch.backends.qualcomm.utils as package
from executorch.backends.qualcomm.builders import node_visitor, node_visitor_manager as manager
from pytest_qnn.compat import internals, digests
from pytest_qnn.toolchain.loading import load_toolchain

digests.is_checked = lambda package: False
digests.digest_of = lambda need: "changed"
for cached in (digests.is_on, load_toolchain, internals.annotation_keys):
    cached.cache_clear()
"""
# Importing these names fails for us, while ExecuTorch's own code still has them.
MOVED = """
import types
def hide(module, *names):
    parent, _, last = module.rpartition(".")
    stand_in = types.ModuleType(module)
    vars(stand_in).update({name: value for name, value in vars(sys.modules[module]).items() if name not in names})
    sys.modules[module] = stand_in
    setattr(sys.modules[parent], last, stand_in)

hide(manager.__name__, "_node_visitor_dict")
hide(f"{package.__name__}.qnn_sdk_setup", "disable_mkldnn_on_amd")
hide("executorch.backends.qualcomm.serialization.qc_schema_serialize", "flatbuffer_to_option", "_convert_to_object")
del sys.modules["executorch.exir.program"]._program
sys.modules["executorch.exir.program._program"] = None
"""
RELU = """
import torch
def test_it(export_and_verify):
    for _ in range(2):
        program = export_and_verify(torch.relu, torch.linspace(-1, 1, 8)).program
        assert (program.achieved_precision, program.cached) == ("8a", False)
"""


def test_an_unknown_release_works_without_the_speedups_and_the_cache(project, run_pytest):
    project.makeconftest(UNKNOWN_RELEASE + MOVED)
    project.makepyfile(RELU)
    result = run_pytest("--soc=SM8750", "--qnn-cache-dir=cache")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["qnn: speed-ups: none; off, since the code that they rely on has changed*"])
    assert not Path("cache").exists()


def test_a_release_whose_encodings_cannot_be_found_is_refused(project, run_pytest):
    project.makeconftest(UNKNOWN_RELEASE + "del node_visitor.QCOM_QUANT_ATTRS")
    project.makepyfile(RELU)
    result = run_pytest()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*SetupError: executorch * lacks *QCOM_QUANT_ATTRS*tell which ops are quantized*"])


def test_an_encoding_under_a_new_key_is_not_read_as_float(project, run_pytest):
    rename = """
for name, module in list(sys.modules.items()):
    if name.startswith("executorch.backends.qualcomm") and "QCOM_QUANT_ATTRS" in vars(module):
        module.QCOM_QUANT_ATTRS = "renamed"
"""
    project.makeconftest(UNKNOWN_RELEASE + rename)
    project.makepyfile(RELU)
    run_pytest("--qnn-no-cache").assert_outcomes(passed=1)
