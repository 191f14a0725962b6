"""Running native code in a forked child, so that a crash or a hang costs one test and no more.

Forking, unlike spawning, needs no imports again and lets the child use objects that cannot be pickled.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import logging
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.compat.quiet import TRACE_LOGGER
from pytest_qnn.errors import summarize
from pytest_qnn.toolchain.nativelog import BUILDER_WARNING

_PR_SET_PDEATHSIG = 1


class ChildFailure(Exception):
    """The child raised, died or ran out of time. `log` is what it printed meanwhile."""

    def __init__(self, message: str, log: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.log = log
        self.timed_out = timed_out


def end_with_the_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


class Child:
    """A forked process that answers each request with `serve(request)`."""

    def __init__(self, serve: Callable[[Any], Any], set_up: Callable[[], None] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the child
        self._read = 0
        self._pipe, far_end = multiprocessing.Pipe()
        self._owner = os.getpid()
        with warnings.catch_warnings(action="ignore"):  # Python 3.12 warns of any fork beside threads
            self._pid = os.fork()
        if self._pid == 0:
            self._pipe.close()
            self._serve_until_closed(serve, set_up, far_end)
        with contextlib.suppress(OSError):  # both sides do it, since either may come first
            os.setpgid(self._pid, self._pid)
        far_end.close()

    @property
    def alive(self) -> bool:
        """False also in a process that merely inherited this handle."""
        if self._pipe.closed or self._owner != os.getpid():
            return False
        return not self._pipe.poll(0)  # an idle child says nothing, so this is the end of the pipe

    def fileno(self) -> int:
        """It becomes readable when the child has answered, or died."""
        return self._pipe.fileno()

    def call(self, request: Any, timeout: float) -> tuple[Any, str]:
        """The answer and the log. After a failure the child is gone."""
        self.send(request)
        return self.receive(timeout)

    def send(self, request: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` tells how the child died
            self._pipe.send_bytes(pickle.dumps(request))

    def receive(self, timeout: float, since: float | None = None) -> tuple[Any, str]:
        """Wait for the answer and the log. The timeout counts from the time `since`, or else from now."""
        try:
            if self._pipe.poll(timeout if since is None else max(0, since + timeout - time.monotonic())):
                succeeded, answer = pickle.loads(self._pipe.recv_bytes())
            else:
                message = (
                    f"it was still busy after {timeout:g} s and was killed. If it is only slow, raise --qnn-timeout"
                )
                raise ChildFailure(message, self._new_log(), timed_out=True)
            if not succeeded:
                raise ChildFailure(answer, self._new_log())
            return answer, self._new_log()
        except (EOFError, ConnectionError):
            os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
            self._kill()
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            log = self._new_log()
            self._pid = 0
            self.close()
            how = f"crashed with {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise ChildFailure(f"the process {how}", log) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._pid and self._owner == os.getpid():
            self._kill()
            threading.Thread(target=_reap, args=[self._pid], daemon=True).start()  # freeing its memory takes 50 ms
        self._pid = 0
        self._pipe.close()
        self._log.close()

    def _kill(self) -> None:
        """The child leads a process group, so that whatever a recipe has started ends with it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)

    def _new_log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        data = os.pread(self._log.fileno(), size - self._read, self._read)
        self._read = size
        return data.decode(errors="replace")

    def _serve_until_closed(
        self, serve: Callable[[Any], Any], set_up: Callable[[], None] | None, pipe: Connection
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)
            libc = ctypes.CDLL(None)
            end_with_the_parent()
            self._detach()
            if set_up:
                set_up()
            while True:
                request = pickle.loads(pipe.recv_bytes())
                try:
                    with mkldnn_off_on_amd():
                        answer = pickle.dumps((True, serve(request)))
                except BaseException as error:  # ExecuTorch's saver, for one, calls exit()
                    traceback.print_exc()
                    answer = pickle.dumps((False, summarize(error)))
                libc.fflush(None)
                pipe.send_bytes(answer)
        finally:
            os._exit(1)

    def _detach(self) -> None:
        """Send native and Python output to the log, in the order in which it is written."""
        import resource

        import torch
        from tqdm import tqdm

        torch.set_num_threads(1)  # the parent's OpenMP threads did not come along, and waiting for them hangs
        # Every run of a torch.fx graph takes this lock. Shared, it would stay locked if the child died holding it.
        tqdm.set_lock(threading.RLock())
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(self._log.fileno(), 1)
        os.dup2(self._log.fileno(), 2)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", re.escape(BUILDER_WARNING))
        warnings.showwarning = lambda message, *_: print(message)
        logging.disable(logging.NOTSET)
        logging.getLogger(TRACE_LOGGER).handlers.clear()
        logging.root.handlers[:] = [logging.StreamHandler(sys.stderr)]
