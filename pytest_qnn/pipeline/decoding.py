"""`feedback` and `steps`: each call's outputs make the next call's inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.errors import InputError, summarize
from pytest_qnn.execution.runner import GraphRunner
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.interpreter import GraphInterpreter
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.util.progress import Step

_ANOTHER_PATH_DB = 20


class Forcing(NamedTuple):
    """Of a language model that is fed given tokens: only its cache is fed back, so the target cannot leave the path."""

    cache_inputs: Sequence[int]
    calibrated_steps: int  # so many of the first steps are those of a text that calibrated
    description: Mapping[str, Any]  # for the record of a saved program


@dataclass(frozen=True)
class Decoding:
    feedback: Callable[[Tensors, Tensors], Any]
    steps: int
    signature: Signature
    seed: int  # a `feedback` that samples gets the same random numbers on float's path and on the target's
    forcing: Forcing | None = None
    start: Tensors | None = None  # the target's first call, if it follows from another method's outputs

    @classmethod
    def of(cls, feedback: Any, steps: Any, signature: Signature, *, other_inputs: bool) -> Decoding | None:
        if feedback is None and steps is None:
            return None
        if not (callable(feedback) and isinstance(steps, int) and steps > 0):
            raise InputError("feedback and steps go together: feedback=lambda inputs, outputs: ..., steps=16.")
        if other_inputs:
            raise InputError("feedback makes every later call, in one shape. Drop more_inputs and dynamic_shapes.")
        return cls(feedback, steps, signature, int(torch.randint(2**31, ())))

    def extend(self, calls: DiskBackedCalls, outputs: Sequence[Any]) -> None:
        """Add the call that follows from the outputs of the last one, unless there are enough."""
        if len(calls) == self.steps:
            return
        copies = (tuple(x.clone() for x in each if isinstance(x, torch.Tensor)) for each in (calls[-1], outputs))
        try:
            with torch.no_grad(), _seeded(self.seed + len(calls)):
                values = self.feedback(*copies)
        except Exception as error:
            raise InputError(
                f"feedback fails: {summarize(error)}. It gets a call's input tensors and its output tensors, as two "
                "flat tuples."
            ) from error
        calls.append(self.signature.fed_back(values, same_shapes=True))

    def after(self, call: Tensors, outputs: Any) -> Decoding:
        """The decoding that goes on from a call of another method."""
        return dataclasses.replace(self, start=self.signature.fed_back(self.feedback(call, outputs), same_shapes=True))

    def on_the_target(
        self, job: Job, runner: GraphRunner, calls: DiskBackedCalls, stand_in: GraphModule, simulated: Collection[int]
    ) -> Execution:
        """Run the steps one by one, and append each call to `calls`. The steps in `simulated` run in `stand_in`."""
        outputs = DiskBackedCalls()
        executions: list[Execution] = []

        def keep(answer: Tensors) -> None:
            outputs.append(answer)
            self.extend(calls, answer)

        def calls_to_simulate() -> Iterator[Tensors]:
            """Run the target's steps in between, so that one run of the stand-in serves all the others."""
            for number in range(self.steps):
                if number in simulated:
                    yield calls[number]
                    continue
                executions[:] = [step(calls[number])]
                keep(executions[0].outputs[-1])
                advance(1)

        def keep_the_outputs(_: int, node: Node, value: Any) -> Any:
            if node.op == "output":
                keep(tuple(value))
            return value

        progress = Step(f"decoding on the {runner.settings.target}", calls=self.steps - len(simulated))
        with runner.progress.with_a_bar(progress) as advance, runner.stepping(job) as step:
            GraphInterpreter(stand_in).run(calls_to_simulate(), keep_the_outputs)
        return dataclasses.replace(executions[0], outputs=outputs)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    pythons = random.getstate()
    numpys = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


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
