"""A sign of life during long stages, with the time left. Short ones print nothing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

FIRST_AFTER_SECONDS = 10.0
_EVERY_SECONDS = 30.0
_FEWEST_WITH_A_BAR = 10
_ALWAYS_WITH_A_BAR = 100
_LONG_WAIT_SECONDS = 300


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@dataclass
class Step:
    """Something that is under way, with what is known of its length."""

    doing: str
    estimate: Callable[[], float] | None = None  # of its seconds in all. It is asked only if the step takes long
    calls: int = 0  # how many it has to make
    if_long: str = ""  # advice for a step that takes over five minutes
    deadline: float | None = None  # of the search that it belongs to
    started: float = field(default_factory=time.monotonic)
    done: int = 0
    _seconds_per_call: float = 0

    def advance(self, calls: int) -> None:
        self.done += calls
        self._seconds_per_call = (time.monotonic() - self.started) / self.done

    @property
    def seconds(self) -> float:
        """How long it takes in all, by its pace so far or else by its estimate; 0 if that is unknown."""
        if self.done:
            return self._seconds_per_call * self.calls
        return self.estimate() if self.estimate else 0

    def __str__(self) -> str:
        return f"{self.doing} ({self.done} of {self.calls} calls done)" if self.calls > 1 else self.doing


class Progress:
    """Writes one line at intervals, which names the steps that are under way, from the outermost to the innermost."""

    def __init__(self, write: Callable[[str], None] = _to_stderr, test: str = "", terminal: int = 2) -> None:
        """`terminal` is the file descriptor for progress bars."""
        self.write = write
        self._test = test
        self._terminal = terminal
        self._steps: list[Step] = []

    def __call__(
        self, doing: str, estimate: Callable[[], float] | None = None
    ) -> contextlib.AbstractContextManager[Step]:
        return self.of(Step(doing, estimate))

    @contextlib.contextmanager
    def of(self, step: Step) -> Iterator[Step]:
        finished = threading.Event()
        self._steps.append(step)
        if len(self._steps) == 1:
            threading.Thread(target=self._report_until, args=[finished], daemon=True).start()
        try:
            yield step
        finally:
            finished.set()
            self._steps.pop()

    @contextlib.contextmanager
    def with_a_bar(self, step: Step) -> Iterator[Callable[[int], None]]:
        """Yield a function that is told of finished calls. A few calls get no bar."""
        if step.calls < _FEWEST_WITH_A_BAR:
            with self.of(step):
                yield step.advance
            return
        from tqdm import tqdm

        def advance(calls: int) -> None:
            step.advance(calls)
            bar.update(calls)

        with self.of(step), open(self._terminal, "w", errors="replace", closefd=False) as stream:
            pause = 0.2 if stream.isatty() else _EVERY_SECONDS
            delay = 0 if step.calls >= _ALWAYS_WITH_A_BAR else FIRST_AFTER_SECONDS
            title = f"qnn: {step.doing}" if stream.isatty() else f"\nqnn: {step.doing}"  # a log cannot redraw a line
            with tqdm(None, title, step.calls, unit="call", file=stream, mininterval=pause, delay=delay) as bar:
                yield advance

    def _report_until(self, finished: threading.Event) -> None:
        pause = FIRST_AFTER_SECONDS
        while not finished.wait(pause):
            if steps := list(self._steps):
                line = self._line(steps)
                self.write(line)
                if not os.path.sameopenfile(2, self._terminal):  # what pytest captures shows where the time went, too
                    os.write(2, f"{line}\n".encode(errors="replace"))
            pause = _EVERY_SECONDS

    def _line(self, steps: list[Step]) -> str:
        now = time.monotonic()
        line = f"qnn: still {': '.join(map(str, steps))}"
        line += f" in {self._test}" if self._test else ""
        line += f", after {now - steps[0].started:.0f} s"
        left = [step.started + step.seconds - now for step in steps if step.seconds]
        if left and max(left) > 0:
            line += f"; about {max(left):.0f} s left"
        elif left:
            line += "; it takes longer than estimated"
        line += "".join(f"; {step.if_long}" for step in steps if step.if_long and step.seconds > _LONG_WAIT_SECONDS)
        if steps[0].deadline is not None:
            line += (
                f"; the search ends within {max(0, steps[0].deadline - now):.0f} s, and Ctrl-C keeps the failure above"
            )
        return line
