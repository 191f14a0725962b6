"""What a Pipeline works with: a test's collaborators, or a script's own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pytest_qnn.errors import InputError, QnnError
from pytest_qnn.pipeline.recorder import Recorder
from pytest_qnn.pipeline.session import Session
from pytest_qnn.pipeline.stages import Progress, Stages
from pytest_qnn.precision import DEFAULT_PRECISION, find_precision
from pytest_qnn.profiling.baseline import Entries, group_of
from pytest_qnn.settings import Settings, override, resolve_arguments
from pytest_qnn.socs import Soc, find_soc
from pytest_qnn.util.progress import progress


@dataclass(frozen=True)
class Context:
    soc: Soc
    settings: Settings
    session: Session
    recorder: Recorder
    precision: str = DEFAULT_PRECISION
    baseline: Entries = field(default_factory=dict)
    progress: Progress = progress
    terminal: int = 2  # the file descriptor for progress bars

    @classmethod
    def standalone(cls, soc: str, given: Mapping[str, object]) -> Context:
        settings = resolve_arguments({"soc": find_soc(soc), **given})
        if settings.baseline or settings.save_baseline:
            raise InputError("baselines are keyed by test, so they need pytest. Compare `result.profile` yourself.")
        recorder = Recorder(folder=settings.artifacts_dir / settings.soc[0] if "artifacts_dir" in given else None)
        return cls(settings.soc[0], settings, Session(settings), recorder)

    def for_trials(self) -> Context:
        """For trying out advice: it records nothing, measures nothing, and looks for no culprit."""
        settings = dataclasses.replace(
            self.settings,
            no_diagnosis=True,
            against_emulator=False,
            save_programs=None,
            profile=False,
            baseline=None,
            save_baseline=None,
        )
        return dataclasses.replace(self, settings=settings, recorder=Recorder())

    @contextlib.contextmanager
    def stages(
        self, precision: str | None, settings: Mapping[str, object] | None = None, *, whole: bool = False
    ) -> Iterator[Stages]:
        """The stages for one call of a public method, recorded as one attempt."""
        __tracebackhide__ = True
        own = override(self.settings, settings or {})
        wanted = find_precision(self.precision if precision is None else precision)
        before = self.baseline.get(group_of(self.soc, own.target), {}).get(self.recorder.next_name)

        def expects(error: QnnError) -> bool:
            return self.recorder.expects(error, wanted.name)

        with self.recorder.attempt(self.soc, wanted, own.target, whole=whole) as attempt:
            yield Stages(self.soc, wanted, own, self.session, attempt, self.progress, before, expects, self.terminal)
