"""Small graphs of one to three ops, as source code that can be pasted into a test."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pytest_qnn import cases
from pytest_qnn.cases.values import Call, build
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.generate.families import COMMON_STARTS, FAMILIES, SHAPES

_OPTION = re.compile(r"\[\[(,.*?)\]\]")
_CHOICE = re.compile(r"<([^<>]*)>")
_LARGEST = 1e3  # beyond it, the input was too near a pole for rounding to leave anything
_TRIES = 30
_SOURCE = """class {name}(nn.Module):
    def __init__(self):
        super().__init__()
{attributes}
    def forward(self, {inputs}):
{lines}
"""


class Step(NamedTuple):
    family: str
    seed: int
    without: tuple[int, ...] = ()  # the options that shrinking has dropped
    twice: bool = False  # a layer that is applied again, so that its parameters are shared


@dataclass(frozen=True)
class Graph:
    shape: tuple[int, ...]
    positive: bool
    steps: tuple[Step, ...]
    seed: int

    def smaller(self) -> Iterator[Graph]:
        """With one op fewer, and then with one option fewer."""
        for at in range(len(self.steps) if self.steps[1:] else 0):
            yield dataclasses.replace(self, steps=self.steps[:at] + self.steps[at + 1 :])
        for at, step in enumerate(self.steps):
            options = [n for n in range(len(_OPTION.findall(step.family))) if _has_option(step, n)]
            plainer = [step._replace(without=(*step.without, n)) for n in options]
            if step.twice:
                plainer.append(step._replace(twice=False))
            for other in plainer:
                yield dataclasses.replace(self, steps=(*self.steps[:at], other, *self.steps[at + 1 :]))


@dataclass
class Written:
    """A graph's source code, and the shape of each value in it."""

    inputs: dict[str, str]
    shapes: dict[str, tuple[int, ...]]
    attributes: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def module(self, name: str) -> str:
        attributes = "".join(f"        {line}\n" for line in self.attributes)
        lines = [*self.lines[:-1], "return " + self.lines[-1].partition(" = ")[2]]
        body = "\n".join(f"        {line}" for line in lines)
        return _SOURCE.format(name=name, attributes=attributes, inputs=", ".join(self.inputs), lines=body)

    @property
    def arguments(self) -> str:
        return f"given({', '.join(self.inputs.values())})"

    def call(self, seed: int) -> Call:
        names: dict[str, Any] = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, **vars(cases)}
        exec(self.module("Found"), names)  # only this package's own templates are in it
        torch.manual_seed(seed)
        module, args, _ = build(eval(self.arguments, names), names["Found"])
        # Rounding an input must not be what changes a result.
        return Call(module, tuple(x.half().float() if x.is_floating_point() else x for x in args), {})


def generate(seed: int, number: int) -> Graph:
    """Every other graph is a single op, and those take the families in turn."""
    draw = random.Random(f"{seed} {number}")
    while True:
        families = [FAMILIES[number // 2 % len(FAMILIES)]]
        if number % 2:
            families = [draw.choice(COMMON_STARTS if draw.random() < 0.7 else FAMILIES), *families]
            further = draw.choice(FAMILIES + COMMON_STARTS * 5)
            if draw.random() < 0.4:
                families.append(further)
        for _ in range(_TRIES):
            steps = (Step(f, draw.getrandbits(32), twice=number % 2 > draw.random() * 10) for f in families)
            graph = Graph(draw.choice(SHAPES), draw.random() < 0.25, tuple(steps), draw.getrandbits(32))
            if write(graph):
                return graph
        number += 2


def write(graph: Graph) -> Written | None:
    """None if PyTorch refuses the graph, or its input leaves an op's domain."""
    sizes = ", ".join(map(str, graph.shape))
    written = Written({"x": f"uniform(0.2, 3, {sizes})" if graph.positive else f"randn({sizes})"}, {"x": graph.shape})
    with contextlib.suppress(Exception), quiet(), torch.no_grad():
        for position, step in enumerate(graph.steps, 1):
            _add(written, step, f"x{position}")
            module, args, _ = written.call(graph.seed)
            result = module(*args)
            if not (result.numel() and result.float().abs().max() < _LARGEST):
                return None
            if position < len(graph.steps) and not result.is_floating_point():
                return None
            written.shapes[f"x{position}"] = tuple(result.shape)
        return written
    return None


def _has_option(step: Step, number: int) -> bool:
    return number not in step.without and random.Random(f"{step.seed} {number}").random() < 0.35


def _add(written: Written, step: Step, result: str) -> None:
    draw = random.Random(step.seed)
    (x, shape) = list(written.shapes.items())[-1]
    text = step.family
    while _CHOICE.search(text):
        text = _CHOICE.sub(lambda choice: draw.choice(choice[1].split("|")), text)
    numbers = iter(range(len(text)))
    text = _OPTION.sub(lambda option: option[1] * _has_option(step, next(numbers)), text)
    sizes = {"n": shape[0], "c": shape[min(1, len(shape) - 1)], "w": shape[-1], "d": len(shape) - 2}
    facts = {**sizes, "x": x, "rank": len(shape), "shape": shape, "tail": shape[-2:]}

    def operand(kind: str, size: tuple[int, ...]) -> str:
        listed = ", ".join(map(str, size))
        name = f"{kind}{len(written.inputs) + len(written.attributes)}"
        if draw.random() < 0.5:
            written.inputs[name] = {"mask": "bools({})", "index": "indices(2, {})"}.get(kind, "randn({})").format(
                listed
            )
            return name
        made = {"mask": "torch.rand({}) > 0.5", "index": "torch.randint(2, {})"}.get(kind, "torch.randn({})")
        written.attributes.append(f'self.register_buffer("{name}", {made.format(size)})')
        return f"self.{name}"

    def fill(hole: re.Match[str]) -> str:
        kind, _, size = hole[1].partition(":")
        earlier = [name for name, other in written.shapes.items() if other == shape and name != x]
        if kind in ("y", "same") and earlier and draw.random() < 0.6:
            return draw.choice(earlier)  # a residual, or a skip connection
        if kind in ("y", "mask"):
            per_channel = tuple(size if at == 1 else 1 for at, size in enumerate(shape))
            return operand(kind, draw.choice([shape, shape, shape[-1:], per_channel, per_channel[1:] or (1,), (1,)]))
        if kind == "dim":
            return str(draw.randrange(-len(shape), len(shape)))
        if size or kind == "same":
            return operand(kind.replace("same", "tensor"), eval(size or "shape", dict(facts)))
        return str(facts[kind])

    text = re.sub(r"\{([^{}]*)\}", fill, text)
    if text.startswith("nn."):
        written.attributes.append(f"self.layer{result[1:]} = {text}")
        text = f"self.layer{result[1:]}({x})"
        text = f"self.layer{result[1:]}({text})" if step.twice else text
    written.lines.append(f"{result} = {text}")
