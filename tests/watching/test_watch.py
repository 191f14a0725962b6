"""`pytest-qnn watch`, as a contributor uses it. Each start loads the toolchain, so each test does a lot."""

import contextlib
import os
import signal

import pytest

from tests.rig import wait_for
from tests.watching.session import Watch, source_checkout

TEST = """
import torch
from model import op
def test_op(export_and_verify, qnn_golden):
    assert (torch.ones(600, 600) @ torch.ones(600, 600)).all()  # with threads, which do not survive a fork
    qnn_golden(export_and_verify(op, torch.linspace(-1, 1, 12).view(3, 4)))
"""


def test_each_save_runs_the_new_code_and_ctrl_c_leaves_nothing(project):
    project.makepyfile(test_it=TEST, model="from torch import relu as op")
    with contextlib.closing(Watch(project.path, "-W", "error", "--qnn-update-golden", "--qnn-report=out")) as watch:
        assert "1 passed" in watch.until()
        project.makepyfile(model="def op(x): return 2.0**x")
        printed = watch.until()
        assert "model.py changed" in printed and "pow-scalar-base" in printed and "loading" not in printed
        assert printed.count("test session starts") == 1 and list(project.path.glob("qnn-artifacts/*/reproducer.py"))

        project.makepyfile(test_it="import time\ndef test_it(qnn_pipeline): time.sleep(600)")
        assert "test_it.py changed" in watch.until("collected")
        os.killpg(watch.process.pid, signal.SIGINT)
        assert watch.process.wait(30) == 130
        wait_for(lambda: not watch.processes(), 10)


@pytest.mark.qnn_extended
def test_a_project_that_would_load_another_toolchain_gets_a_new_process(project):
    project.makeconftest("import os; os.environ['OMP_NUM_THREADS'] = '1'")
    project.makepyfile("import torch\ndef test_it(): assert torch.get_num_threads() == 1")
    with contextlib.closing(Watch(project.path)) as watch:
        printed = watch.until()
    assert "the project sets OMP_NUM_THREADS" in printed and "1 passed" in printed


@pytest.mark.qnn_extended
def test_a_builder_in_a_source_checkout_is_broken_and_mended(project, tmp_path):
    builder = source_checkout(tmp_path) / "builders/op_relu.py"
    healthy = builder.read_text()
    project.makepyfile(test_it=TEST, model="from torch import relu as op")
    with contextlib.closing(Watch(project.path, "--soc=v79", "--qnn-update-golden", PYTHONPATH=str(tmp_path))) as watch:
        printed = watch.until()
        assert "executorch 1.6.0a0+1a2b3c4" in printed and "1 passed" in printed and "off, since" not in printed
        builder.write_text(healthy.replace("OpRelu.op_name", "'Tanh'"))
        printed = watch.until()
        assert "op_relu.py is part of the loaded toolchain" in printed and "culprit: aten.relu.default" in printed
        builder.write_text(healthy)
        assert "1 passed" in watch.until()


@pytest.mark.slow
def test_it_keeps_watching_files_outside_the_root_that_cannot_be_imported(project):
    project.makefile(".ini", **{"root/pytest": "[pytest]\npythonpath = ../lib"})
    by_path = "import importlib.util as u, sys\nspec = u.spec_from_file_location('far', '../far/far.py')\n"
    by_path += "spec.loader.exec_module(module := u.module_from_spec(spec))\nsys.modules['far'] = module\n"
    healthy = {"lib/early": "", "lib/outside": "", "far/far": ""}
    project.makepyfile(**healthy | {"lib/early": "def (", "root/conftest": "import early"})
    project.makepyfile(**{"root/test_it": f"import outside\n{by_path}def test_it(): pass"})
    with contextlib.closing(Watch(project.path / "root")) as watch:
        assert "SyntaxError" in watch.until()
        project.makepyfile(**{"lib/early": ""})
        assert "1 passed" in watch.until()
        for name in ("lib/outside", "far/far"):
            project.makepyfile(**{name: "def ("})
            assert "SyntaxError" in watch.until()
            project.makepyfile(**{name: ""})
            assert "1 passed" in watch.until()

        project.makefile(".ini", **{"root/pytest": "[pytest]\npythonpath = ../lib\nqnn_no_speedups = true"})
        printed = watch.until()
        assert "--qnn-no-speedups, so the tests run in a new process" in printed and "1 passed" in printed
