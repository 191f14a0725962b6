"""A forked child and its parent cannot block each other on tqdm's lock, which every run of a torch.fx graph takes."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="children are forked on Linux only")

START = """
import os, threading, torch, tqdm
from pytest_qnn.toolchain.isolate import Child, ChildFailure

def run_a_graph(_=None):
    return torch.fx.Interpreter(torch.fx.symbolic_trace(lambda x: x + 1)).run(1)

run_a_graph()
"""

THE_CHILD_DIES_WITH_THE_LOCK = """
try:
    Child(lambda _: (tqdm.tqdm.get_lock().acquire(), os.abort())).call(None, 20)
except ChildFailure:
    print(run_a_graph())
"""

A_THREAD_HAS_THE_LOCK_AT_THE_FORK = """
with tqdm.tqdm.get_lock():
    thread = threading.Thread(target=lambda: print(Child(run_a_graph).call(None, 20)[0]))
    thread.start()
    thread.join()
"""


@pytest.mark.parametrize(
    "script", [THE_CHILD_DIES_WITH_THE_LOCK, A_THREAD_HAS_THE_LOCK_AT_THE_FORK], ids=["child", "parent"]
)
def test_a_lock_that_is_never_released_blocks_no_other_process(script):
    done = subprocess.run([sys.executable, "-c", START + script], capture_output=True, text=True, timeout=60)
    assert done.stdout == "2\n", done.stderr
