"""Checks of what a model is for, over all its calls together. They replace the floors of the outputs they read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch.fx import GraphModule

from pytest_qnn.errors import InputError, summarize
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.storage import DiskBackedCalls, column
from pytest_qnn.graph.tensors import Tensors, describe


class TaskCheck:
    """A figure of the target's outputs and float's, which must reach `needed`."""

    reason: str

    @property
    def needed(self) -> float:
        raise NotImplementedError

    def measure(self, outputs: Sequence[Tensors], floats: Sequence[Tensors]) -> float:
        raise NotImplementedError

    def reads(self, index: int) -> bool:
        return True

    def show(self, value: float) -> str:
        return f"{value:.4g}"


@dataclass(frozen=True, repr=False)
class Agreement(TaskCheck):
    """At `share` or more of the positions, over all calls, the target picks float's top class.

    Args:
        share: From above 0 to 1.
        top: Float's top class must be among this many of the target's.
        dim: The dim of the classes.
        output: Which output holds the scores. If it holds integers, they are the picks themselves.
        reason: Why this share will do. Reports show it.

    Example:
        export_and_verify(model, images[0], more_inputs=images[1:], check=Agreement(0.98))
    """

    share: float
    top: int = 1
    dim: int = -1
    _: KW_ONLY
    output: int = 0
    reason: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.share, int | float) and 0 < self.share <= 1):
            raise InputError(f"Agreement's share must be above 0 and at most 1, such as 0.98, not {self.share!r}.")
        if not all(isinstance(each, int) for each in (self.top, self.dim, self.output)) or self.top < 1:
            raise InputError(
                "Agreement's top must be a whole number of at least 1, and its dim and output whole numbers."
            )

    @property
    def needed(self) -> float:
        return self.share

    def measure(self, outputs: Sequence[Tensors], floats: Sequence[Tensors]) -> float:
        if not 0 <= self.output < len(floats[0]):
            raise InputError(f"Agreement is for output {self.output}, and the module has {len(floats[0])}.")
        agreeing = positions = 0
        for got, want in zip(column(outputs, self.output), column(floats, self.output), strict=True):
            hits = self._hits(got, want)
            agreeing += int(hits.sum())
            positions += hits.numel()
        return agreeing / positions

    def reads(self, index: int) -> bool:
        return index == self.output

    def show(self, value: float) -> str:
        return f"{value:.1%}"

    def __repr__(self) -> str:
        others = [
            f", {name}={getattr(self, name)}"
            for name in ("top", "dim", "output")
            if getattr(self, name) != getattr(Agreement, name)
        ]
        return f"Agreement({self.share:.12g}{''.join(others)})"

    def _hits(self, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        if not want.is_floating_point():
            return got == want
        if not -want.dim() <= self.dim < want.dim() or want.shape[self.dim] <= self.top:
            raise InputError(
                f"{self!r} needs more than {self.top} classes along dim {self.dim}, or anything would agree. "
                f"Output {self.output} is {describe(want)}. Pass the dim of its classes, or use Metric."
            )
        # Of equal scores, the first wins, as with argmax. Scores that are all equal, or NaN, pick nothing.
        if self.top == 1:
            picks = got.argmax(self.dim, keepdim=True)
        else:
            picks = got.argsort(dim=self.dim, descending=True, stable=True).narrow(self.dim, 0, self.top)
        decided = (got.amax(self.dim) > got.amin(self.dim)) | (want.amax(self.dim) == want.amin(self.dim))
        return (picks == want.argmax(self.dim, keepdim=True)).any(self.dim) & decided


@dataclass(frozen=True, repr=False)
class Metric(TaskCheck):
    """Your own measure of the task reaches `at_least`.

    Args:
        function: Called as `function(target_outputs, float_outputs)`, each a list with a flat tuple for each call.
            It returns a number, of which more is better. It may be called several times.
        at_least: The lowest value that passes.
        reason: Why this value will do. Reports show it.
    """

    function: Callable[[list[Tensors], list[Tensors]], float | torch.Tensor]
    at_least: float
    reason: str = ""

    def __post_init__(self) -> None:
        if not (callable(self.function) and isinstance(self.at_least, int | float) and math.isfinite(self.at_least)):
            raise InputError("Metric takes a function and a finite number: Metric(accuracy, at_least=0.9).")

    @property
    def needed(self) -> float:
        return self.at_least

    def measure(self, outputs: Sequence[Tensors], floats: Sequence[Tensors]) -> float:
        copies = (
            list(DiskBackedCalls([x.clone() for x in call] for call in calls).mapped()) for calls in (outputs, floats)
        )
        try:
            return float(self.function(*copies))
        except Exception as error:
            raise InputError(
                f"{self!r} fails: {summarize(error)}. Its function gets two lists, with a tuple of outputs for each "
                "call, and must return one number."
            ) from error

    def __repr__(self) -> str:
        return f"Metric({getattr(self.function, '__name__', 'function')}, {self.at_least:.12g})"


@dataclass(frozen=True, repr=False)
class Perplexity(TaskCheck):
    """For `verify_decoder`: the target's perplexity on the tokens is at most `increase` above float's.

    Args:
        increase: A share of float's perplexity, such as 0.05.
        reason: Why this increase will do. Reports show it.
    """

    increase: float
    reason: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.increase, int | float) and 0 <= self.increase < math.inf):
            raise InputError(
                f"Perplexity's increase must be a share of at least 0, such as 0.05, not {self.increase!r}."
            )

    def of(self, labels: torch.Tensor, floats: torch.Tensor) -> Perplexity:
        """This check for the tokens that are to be predicted, given float's logits for them."""
        by_chance = math.log(floats.shape[-1]) - float(torch.nn.functional.cross_entropy(floats, labels))
        return _PerplexityOf(self.increase, self.reason, labels, by_chance > math.log1p(self.increase))

    @property
    def needed(self) -> float:
        return -1 - self.increase

    def measure(self, outputs: Sequence[Tensors], floats: Sequence[Tensors]) -> float:
        raise InputError("Perplexity needs a decoder's tokens. Pass it to verify_decoder, or write a Metric.")

    def show(self, value: float) -> str:
        return f"{-value:.1%} of float's perplexity"

    def __repr__(self) -> str:
        return f"Perplexity({self.increase:.12g})"


@dataclass(frozen=True, repr=False)
class _PerplexityOf(Perplexity):
    labels: torch.Tensor = field(default_factory=lambda: torch.zeros(0), compare=False)
    # An untrained model predicts no better than constant logits do, so its outputs keep their floors.
    beats_chance: bool = True

    def measure(self, outputs: Sequence[Tensors], floats: Sequence[Tensors]) -> float:
        """The ratio of the two perplexities, negated, since more must be better."""
        return -float((self._loss(outputs) - self._loss(floats)).exp())

    def reads(self, index: int) -> bool:
        return index == 0 and self.beats_chance

    def _loss(self, outputs: Sequence[Tensors]) -> torch.Tensor:
        rows = (row for logits in column(outputs, 0) for row in logits[0].double().log_softmax(-1))
        return -torch.tensor([float(row[label]) for label, row in zip(self.labels, rows, strict=False)]).mean()


def top1_agreement(graph: GraphModule, outputs: Sequence[Tensors], floats: Sequence[Tensors]) -> float | None:
    """None unless the first output looks like class scores: a model's rows, straight from a layer that gives such."""
    scores = floats[0][0]
    shaped = scores.is_floating_point() and scores.dim() in (2, 3) and scores.shape[-1] > 1
    is_a_model = len(outputs) > 1 or not queries.only_op(graph)
    scoring = queries.before_reshapes(queries.outputs(graph)[0]) in Kind.SCORING
    return Agreement(1).measure(outputs, floats) if shaped and is_a_model and scoring else None
