"""On AMD hosts MKLDNN is off for the plugin's own work, and for nobody else's."""

import subprocess
import sys

import pytest
import torch

from pytest_qnn import ExportError, apply_workarounds
from pytest_qnn.toolchain.isolate import Child
from pytest_qnn.toolchain.warm_up import warm_up
from tests.helpers import needs_qnn

pytestmark = needs_qnn


@pytest.fixture(autouse=True)
def on_amd(toolchain, monkeypatch):
    monkeypatch.setattr("pytest_qnn.compat.mkldnn.host_is_amd", lambda: True)
    monkeypatch.setattr("executorch.backends.qualcomm.utils.qnn_sdk_setup._vendor_is_amd", True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)


@pytest.mark.parametrize("own", [True, False])
def test_a_call_runs_without_it_and_restores_the_users_setting(export_and_verify, own):
    def model(x):
        assert not torch.backends.mkldnn.enabled
        return x.relu()

    torch.backends.mkldnn.enabled = own
    export_and_verify(model, torch.linspace(-1, 1, 8))
    apply_workarounds(model, torch.linspace(-1, 1, 8), soc="SM8750")
    with pytest.raises(ExportError):
        export_and_verify(lambda x: x if x.sum() > 0 else -x, torch.ones(4))
    assert torch.backends.mkldnn.enabled == own


def test_a_child_runs_without_it():
    child = Child(lambda _: torch.backends.mkldnn.enabled)
    assert child.call(None, 60)[0] is False
    child.close()


def test_preloading_for_watch_leaves_it_on():
    warm_up()
    assert torch.backends.mkldnn.enabled


def test_loading_the_toolchain_leaves_it_on():
    script = (
        "from pytest_qnn.toolchain.loading import load_toolchain; load_toolchain(True)\n"
        "import torch; assert torch.backends.mkldnn.enabled"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
