"""Small graphs of one to three ops, as source code that can be pasted into a test.

Each op is drawn from a family: a layer or a function, over its modes and options.
A family is a template of source code. `<a|b>` is a choice, and `[[, option]]` may be left out. In braces, `x` is the
operand, `c` its channels, `w` its last size, `d` its spatial dims, and `dim` one of its dims. `y` and `same` are
second operands, and `tensor:SHAPE`, `mask` and `index` inputs or constants. A template with `nn.` is a layer.
Choices that PyTorch refuses, or that leave the op's domain, are drawn again.
"""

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

_PADDING_MODE = "[[, padding_mode=<'reflect'|'replicate'|'circular'>]]"
_CONV = "[[, stride=<2|3>]][[, dilation=2]][[, groups=<2|{c}>]][[, bias=False]]"
_WINDOW = "<2|3>[[, stride=<1|2|3>]][[, padding=1]][[, ceil_mode=True]]"
_SIZE = "<1|2|3|4|(<1|2|4>,) * {d}>"
_NORM = "[[, eps=<1e-3|0.1>]]"
_OVER = "{x}, <{dim}|{dim}|(0, -1)|(-1, -2)>[[, keepdim=True]]"

LAYERS = [
    *["nn.Conv{d}d({c}, <{c}|2|8>, <1|2|3|5>[[, padding=<1|2|'same'|'valid'>]]" + _CONV + _PADDING_MODE + ")"] * 3,
    "nn.ConvTranspose{d}d({c}, <{c}|2|8>, <1|2|3|4>[[, padding=1]][[, output_padding=1]]" + _CONV + ")",
    "nn.Linear({w}, <1|{w}|16>[[, bias=False]])",
    "nn.BatchNorm{d}d({c}" + _NORM + "[[, affine=False]][[, track_running_stats=False]])",
    "nn.InstanceNorm{d}d({c}" + _NORM + "[[, affine=True]][[, track_running_stats=True]])",
    "nn.GroupNorm(<1|2|{c}>, {c}" + _NORM + "[[, affine=False]])",
    "nn.LayerNorm(<{w}|{w}|{tail}>" + _NORM + "[[, elementwise_affine=False]][[, bias=False]])",
    "nn.RMSNorm(<{w}|{w}|{tail}>" + _NORM + "[[, elementwise_affine=False]])",
    "nn.LocalResponseNorm(<2|3>[[, alpha=0.5]])",
    "nn.PReLU(<1|{c}>)",
    "nn.MaxPool{d}d(" + _WINDOW + ")",
    "nn.AvgPool{d}d(" + _WINDOW + "[[, count_include_pad=False]])",
    "nn.LPPool{d}d(2, <2|3>)",
    "nn.Adaptive<Avg|Max>Pool{d}d(" + _SIZE + ")",
    "nn.<Reflection|Replication|Circular|Zero>Pad{d}d(<1|2|(1, 0) * {d}|(0, 2) * {d}>)",
    "nn.Pixel<Shuffle|Unshuffle>(2)",
    "nn.ChannelShuffle(2)",
    "nn.Unfold(<2|3>[[, stride=<2|3>]][[, padding=1]][[, dilation=2]])",
    "nn.<ReLU6|Hardswish|Hardsigmoid|SiLU|Mish|SELU|Softsign|Tanhshrink|LogSigmoid|Tanh|Sigmoid|ReLU>()",
    "nn.<ELU|CELU|LeakyReLU|Softplus|Softshrink>(<0.3|2.0>)",
    "nn.<Softmax|LogSoftmax|Softmin|GLU>({dim})",
]
FUNCTIONS = [
    "F.<relu|relu6|gelu|silu|hardswish|tanh|sigmoid>({x})",
    "F.gelu({x}, approximate='tanh')",
    "torch.<abs|neg|exp|sin|cos|atan|square|expm1|sinh|cosh|asinh>({x})",
    "torch.<log|log2|log10|log1p|sqrt|rsqrt|reciprocal>({x})",
    "torch.clamp({x}<, min=-0.5|, max=0.7|, -1, 0.5|, 0.5, 4>)",
    "torch.pow(<{x}, 2|{x}, 3|{x}, 0.5|{x}, -1|2.0, {x}>)",
    *["torch.<add|sub>({x}, {y}[[, alpha=<2|-0.5>]])", "torch.<mul|div|maximum|minimum>({x}, {y})"] * 2,
    "<{x} * <0.3|-2|100>|{x} + <1|-7.5>|<1|0.5> - {x}|{x} / <3|-0.1>|3 / {x}>",
    "{x} * {mask}",
    "torch.where({mask}, {x}, <{y}|0.0|-3.0>)",
    "{x}.masked_fill({mask}, <0.0|-4.0|9.0>)",
    "torch.<sum|mean|amax|amin|var|std|logsumexp>(" + _OVER + ")",
    "torch.<sum|mean|max|min>({x})",
    "torch.<max|min>({x}, {dim}[[, keepdim=True]]).values",
    "torch.<argmax|argmin>({x}[[, dim={dim}]][[, keepdim=True]])",
    "torch.linalg.vector_norm({x}[[, ord=<1|3>]][[, dim={dim}]][[, keepdim=True]])",
    "F.normalize({x}[[, p=1]][[, dim={dim}]])",
    "torch.cumsum({x}, {dim})",
    "torch.<topk({x}, 2|sort({x}>[[, dim={dim}]])<.values|.indices>",
    "F.<max|avg>_pool{d}d({x}, " + _WINDOW + ")",
    "F.pad({x}, <(1, 2)|(0, 1, 2, 0)|(1, 1) * {d}|(0, 0, 0, 0, 1, 1)|(-1, 1)>[[, value=<0.5|6.0>]])",
    "F.interpolate({x}, <scale_factor=<2|3|0.5|1.7>|size=<3|7|12>>[[, mode=<'nearest-exact'|'area'>]])",
    "F.interpolate({x}, <scale_factor=<2|0.5|1.7>|size=<1|3|7|12>>, mode=<'linear'|'bilinear'|'bicubic'|'trilinear'>"
    "[[, align_corners=True]][[, antialias=True]])",
    "F.grid_sample({x}, {tensor:(n, 3, 5, 2)}.tanh(), align_corners=<True|False>"
    "[[, padding_mode=<'border'|'reflection'>]])",
    "F.scaled_dot_product_attention({x}, {tensor:shape}, {tensor:shape}[[, is_causal=True]][[, scale=0.3]])",
    "F.linear({x}, {tensor:(3, w)}[[, {tensor:(3,)}]])",
    "torch.matmul({x}, <{tensor:(w, 3)}|{tensor:(w,)}|{tensor:(*shape[:-2], w, 2)}|{x}.transpose(-1, -2)>)",
    "torch.addmm({tensor:(3,)}, {x}, {tensor:(w, 3)}[[, beta=2]][[, alpha=0.5]])",
    *["torch.<cat|cat|stack>([<{x}, {same}|{same}, {x}|{x}, {x}|{x}, {same}, {same}>], {dim})"] * 2,
    "{x}.<transpose({dim}, {dim})|movedim({dim}, {dim})|t()|flip({dim})|roll(<1|-2>, {dim})|roll(3)>",
    "{x}.<flatten(1)|flatten(-2)|reshape(-1, {w})|unsqueeze({dim})|squeeze()|unflatten({dim}, (2, -1))>",
    "{x}<[..., 1:]|[..., ::2]|[:, 1]|[0]|[:, :-1]|[..., -1]|[:, 1::2]|[..., 1:3, :]>",
    "{x}.<chunk(<2|3>, {dim})|split(<1|2>, {dim})|unbind({dim})>[<0|-1>]",
    "{x}.<repeat(<(2,) * {rank}|(1,) * {rank} + (2,)|(1,) * ({rank} - 1) + (3,)>)|repeat_interleave(2, {dim})|tile(2)>",
    "{x}.unsqueeze(1).expand(-1, 2, *[-1] * ({rank} - 1))",
    "torch.<triu|tril>({x}[[, <1|-1>]])",
    "torch.diagonal({x}[[, offset=<1|-1>]], dim1=-2, dim2=-1)",
    "<{x}.index_select({dim}, {index:(3,)})|{x}[:, {index:(3,)}]|{x}[..., {index:(2, 3)}]|{x}[{index:(3,)} - 2]>",
    "{x}.gather({dim}, {index:shape})",
    "{x}.<scatter_add({dim}, {index:shape}, {same})|scatter({dim}, {index:(1,) * rank}, 0.5)>",
    "{x}.slice_scatter({tensor:(*shape[:-1], 2)}, -1, <0, 2|1, 3|0, 4, 2>)",
    "{x}.<to(torch.bool)|to(torch.int32)>",
]
FAMILIES = LAYERS + FUNCTIONS
# What real models have before another op.
COMMON_STARTS = [
    "nn.Conv{d}d({c}, <{c}|8>, <1|3, padding=1>)",
    "nn.Linear({w}, {w})",
    "nn.<MaxPool|AvgPool>{d}d(2, 2)",
    "F.relu({x})",
]
SHAPES = [
    *[(1, 4, 8, 8), (2, 4, 6, 10), (1, 3, 7, 9), (1, 8, 4, 4)] * 2,
    *[(1, 4, 12), (2, 6, 8), (4, 8), (2, 40), (24,), (1, 2, 4, 6, 6), (2, 4, 4, 4, 4), (2, 4, 1, 6)],
]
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
        """Yield smaller graphs: those with one op fewer, and then those with one option fewer."""
        for at in range(len(self.steps) if len(self.steps) > 1 else 0):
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
    """Draw the graph with this number. Every other graph is a single op, and those take the families in turn."""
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
    """Write the graph as source code. None if PyTorch refuses it, or its input leaves an op's domain."""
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
