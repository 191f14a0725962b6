"""A file that the plugin did not write is neither overwritten nor deleted, and the plugin leaves no litter."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_qnn import InputError
from pytest_qnn.cli import main
from pytest_qnn.records import Record
from pytest_qnn.reports.outcomes import discard_artifacts
from pytest_qnn.toolchain.cache import ProgramCache
from pytest_qnn.util.files import write_document
from tests.helpers import needs_qnn
from tests.rig import wait_for

STORED = Path(__file__).parents[1] / "release/version1"
RELU = "import torch\ndef test_relu(export_and_verify): export_and_verify(torch.relu, torch.linspace(-1, 1, 12))\n"


def test_profiling_keeps_the_users_files_in_the_artifacts_folder(project, run_pytest):
    project.makepyfile(test_it=RELU)
    mine = {"profile.json": '{"my": "own"}', "trace.json": '{"traceEvents": [{"ph": "M", "name": "process_name"}]}'}
    for name, text in mine.items():
        Path(name).write_text(text)
    result = run_pytest("--profile", "--qnn-artifacts-dir=.")
    result.stdout.fnmatch_lines(["warning: *profile.json*something else*--qnn-profile-json*", "warning: *trace.json*"])
    assert {name: Path(name).read_text() for name in mine} == mine


def test_a_file_that_appears_in_the_report_folder_during_the_run_is_kept(project, run_pytest):
    project.makepyfile("def test_it(qnn_soc): open('out/index.html', 'w').write('mine')")
    result = run_pytest("--qnn-report=out")
    assert (result.ret, Path("out/index.html").read_text()) == (1, "mine")
    result.stdout.fnmatch_lines(["*report is not up to date*index.html holds something else*"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("results.json", '{"note": "made from pytest-qnn results"}'),
        ("results.json", '{"mine": 1, "copy": {"format": "pytest-qnn results", "version": 1}}'),
        ("summary.md", "# Release notes\n\n## QNN results\n"),
        ("results.csv", "owner,name,op,soc,precision,\n"),
        ("dump.txt", "Run pytest-qnn etdump on it."),
        ("dump.txt", "It took 3 executions, after 2 warm-ups."),
    ],
)
def test_a_file_that_merely_mentions_a_mark_is_someone_elses(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    command = ["report", STORED, "-o", tmp_path]
    if name == "dump.txt":
        command = ["etdump", STORED / "etdump.etdp", "-o", tmp_path / name]
    assert (main(list(map(str, command))), (tmp_path / name).read_text()) == (2, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_replaces_only_its_own_kind_however_that_was_saved(tmp_path, encoding):
    path = tmp_path / "file.json"
    path.write_text(json.dumps({"long": [{"db": 1}] * 500, "format": "pytest-qnn case"}, indent="\t"), encoding)
    with pytest.raises(InputError, match="holds something else"):
        write_document(path, "profiles", 1, {})
    write_document(path, "case", 2, {})
    assert json.loads(path.read_text())["version"] == 2


def test_pruning_the_cache_removes_only_its_own_files(tmp_path):
    mine = {"model.qnn-program", "model.qnn-program.partial"}
    for name in (*mine, ".0a1b.qnn-program.00c0ffee.partial"):
        (tmp_path / name).write_text("data")
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / "0a1b.qnn-program").write_text("pytest-qnn program 1\n")
    ProgramCache(tmp_path, 0).prune()
    assert set(os.listdir(tmp_path)) == mine


def test_discarding_an_expected_failure_keeps_the_users_files_in_its_folder(tmp_path):
    for path in (STORED / "failure").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    (tmp_path / "reproducer_mine.py").write_text("mine")
    discard_artifacts([Record("SM8750", "8a8w", "emulator", artifacts=str(tmp_path))])
    assert os.listdir(tmp_path) == ["reproducer_mine.py"]


@needs_qnn
@pytest.mark.parametrize("killed", [False, True])
def test_a_home_that_cannot_be_written_leaves_nothing_in_the_temporary_folder(tmp_path, killed):
    script = f"""
import atexit, os
from pytest_qnn.toolchain.sdk import find_sdk
root = find_sdk().root_for_executorch()
if os.fork() == 0:
    atexit._run_exitfuncs()
    os._exit(0)
os.wait()
print(root.parent, any(root.glob("lib/*/libQnnHtp.so")), flush=True)
if {killed}:
    os.kill(os.getpid(), {signal.SIGKILL})
"""
    environment = os.environ | {"XDG_CACHE_HOME": os.devnull, "TMPDIR": str(tmp_path), "QNN_SDK_ROOT": ""}
    ended = subprocess.run([sys.executable, "-Werror", "-c", script], env=environment, capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == (f"{tmp_path} True\n", "")
    if killed:
        wait_for(lambda: not os.listdir(tmp_path), 10)
    assert os.listdir(tmp_path) == []
