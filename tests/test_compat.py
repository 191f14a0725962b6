"""Which speed-ups are on, and which versions are refused."""

import shutil

import pytest

from pytest_qnn import SetupError, compat
from pytest_qnn.compat import probes
from pytest_qnn.compat.probes import NEEDS, Speedup
from tests.helpers import needs_qnn


@pytest.mark.parametrize(("suffix", "checked"), [("", True), ("+cpu", True), ("+1a2b3c", False), (".post1", False)])
def test_a_source_build_is_not_the_checked_release(monkeypatch, suffix, checked):
    monkeypatch.setattr(compat, "package_version", lambda name: compat.CHECKED[name] + suffix)
    assert compat.is_checked("executorch") == checked


@needs_qnn
def test_the_digests_are_those_of_the_checked_releases():
    known = {need: digest for needs in NEEDS.values() for need, digest in needs.items()}
    assert {need: probes.digest_of(need) for need in known} == known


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
    (installed,), backend = probes.package_folders("executorch"), tmp_path / "backends/qualcomm"
    for folder in ("_passes", "builders", "partition", "quantizer", "serialization", "utils"):
        shutil.copytree(installed / "backends/qualcomm" / folder, backend / folder)
    (tmp_path / "exir").symlink_to(installed / "exir")
    (backend / file).write_text((backend / file).read_text().replace(old, new))
    monkeypatch.setattr(probes, "package_folders", lambda _: [tmp_path])
    monkeypatch.setattr(probes, "is_checked", lambda package: package != "executorch")
    assert {speedup for speedup in Speedup if not probes.is_on.__wrapped__(speedup)} == off


@pytest.mark.parametrize("version", ["1.6.0a0+1a2b3c", "1.10.0", "2.0.0", "missing", "1.5.1"])
def test_only_an_older_executorch_is_refused(monkeypatch, version):
    monkeypatch.setattr(compat, "package_version", lambda _: version)
    if version == "1.5.1":
        with pytest.raises(SetupError, match=r"needs 1\.6 or later"):
            compat.refuse_an_old_executorch()
    else:
        assert compat.refuse_an_old_executorch() is None
