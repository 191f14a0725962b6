"""`feedback` and `steps`: each call's outputs make the next call's inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.errors import InputError, summarize
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.records import Program
from pytest_qnn.targets.base import Execution
from pytest_qnn.util.progress import bar

_ANOTHER_PATH_DB = 20


@dataclass(frozen=True)
class Decoding:
    feedback: Callable[[Tensors, Tensors], Any]
    steps: int
    signature: Signature

    @classmethod
    def of(cls, feedback: Any, steps: Any, signature: Signature, *, other_inputs: bool) -> Decoding | None:
        if feedback is None and steps is None:
            return None
        if not (callable(feedback) and isinstance(steps, int) and steps > 0):
            raise InputError("feedback and steps go together: feedback=lambda inputs, outputs: ..., steps=16.")
        if other_inputs:
            raise InputError("feedback makes every later call, in one shape. Drop more_inputs and dynamic_shapes.")
        return cls(feedback, steps, signature)

    def next_call(self, inputs: Tensors, outputs: Sequence[Any]) -> Tensors:
        copies = (tuple(x.clone() for x in each if isinstance(x, torch.Tensor)) for each in (inputs, outputs))
        try:
            with torch.no_grad():
                values = self.feedback(*copies)
        except Exception as error:
            raise InputError(
                f"feedback fails: {summarize(error)}. It gets a call's input tensors and its output tensors, as two "
                "flat tuples."
            ) from error
        return self.signature.fed_back(values, same_shapes=True)

    def extend(self, calls: list[Tensors], done: int, outputs: Sequence[Any]) -> None:
        """Add the call that follows from the outputs of the `done` calls so far, unless that was the last."""
        if done < self.steps:
            calls.append(self.next_call(calls[-1], outputs))

    def on_the_target(self, stages: Stages, program: Program) -> tuple[list[Tensors], Execution]:
        """A device's runner cannot wait for its next input. So a program with state starts over for each step."""
        calls, outputs = [self.signature.example], list[Tensors]()
        job = stages.job(program, "forward", calls)
        stateful = job.has_state
        with bar(f"decoding on the {stages.settings.target}", self.steps, stages.terminal) as advance:
            for done in range(1, self.steps + 1):
                stages.attempt.called(list(calls))
                execution = stages.target.run(
                    dataclasses.replace(job, calls=calls[0 if stateful else -1 :]), stages.settings
                )
                outputs = execution.outputs if stateful else outputs + execution.outputs
                self.extend(calls, done, outputs[-1])
                advance(1)
        return calls, dataclasses.replace(execution, outputs=outputs)


def diverged_at(target: Sequence[Tensors], floats: Sequence[Tensors]) -> int | None:
    """The first step whose outputs make other inputs than float's do: other integers, or if it has none, floats."""
    discrete = not all(x.is_floating_point() for x in floats[0])

    def differs(one: torch.Tensor, other: torch.Tensor) -> bool:
        if not one.is_floating_point():
            return not one.equal(other)
        return not discrete and sqnr_db(one, other) < _ANOTHER_PATH_DB

    return next(
        (step - 1 for step, pair in enumerate(zip(target, floats, strict=True)) if any(map(differs, *pair))), None
    )


def describe_path(step: int | None, steps: int) -> str:
    if step is None:
        return f"the target follows float's path through all {steps} steps"
    return f"the target's path leaves float's at step {step} of {steps}, counting from 0"
