"""A `pytest-qnn watch` process, read line by line. The benchmark uses it too."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

from pytest_qnn.compat.digests import package_folders


class Watch:
    def __init__(self, folder, *arguments, **variables):
        # A shell's background job ignores Ctrl-C, and would pass that on.
        command = ["env", "--default-signal=INT", sys.executable, "-Pm", "pytest_qnn", "watch", *arguments]
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._lines = queue.Queue()
        self._reader = threading.Thread(
            target=lambda: [*map(self._lines.put, self.process.stdout), self._lines.put("")]
        )
        self._reader.start()

    def until(self, text="waiting for a save"):
        """All that it prints up to this text."""
        printed = ""
        while text not in printed:
            line = self._lines.get(timeout=300)
            assert line, f"it ended after printing:\n{printed}"
            printed += line
        return printed

    def processes(self):
        """The living ones of its session."""
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
                found += [int(path.parent.name)] * (int(session) == self.process.pid and state != "Z")
        return found

    def close(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        self._reader.join()
        self.process.stdout.close()


def source_checkout(folder):
    """The installed ExecuTorch with a source build's version, for PYTHONPATH. Its QNN backend is a copy."""
    (installed,) = package_folders("executorch")
    for inside in ("", "backends"):
        (folder / "executorch" / inside).mkdir(parents=True)
        for path in (installed / inside).iterdir():
            if path.name not in ("backends", "qualcomm"):
                (folder / "executorch" / inside / path.name).symlink_to(path)
    backend = folder / "executorch/backends/qualcomm"
    shutil.copytree(installed / "backends/qualcomm", backend, ignore=shutil.ignore_patterns("tests"))
    (metadata := folder / "executorch-1.6.0a0+1a2b3c4.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: executorch\nVersion: 1.6.0a0+1a2b3c4\n")
    return backend
