"""A case's arguments, and making a module and its inputs of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import InputError
from pytest_qnn.precision import PRECISIONS, PrecisionName, find_precision


@dataclass(frozen=True)
class Draw:
    """A tensor that `make` makes only when its test runs, under that test's seed."""

    make: Callable[[], torch.Tensor]
    is_float: bool = True
    is_constant: bool = False


def randn(*shape: int, scale: float = 1.0, shift: float = 0.0) -> Draw:
    """Normal values with the mean `shift` and the deviation `scale`."""
    return Draw(lambda: torch.randn(shape) * scale + shift)


def uniform(low: float, high: float, *shape: int) -> Draw:
    """Values spread evenly from `low` to `high`."""
    return Draw(lambda: torch.rand(shape) * (high - low) + low)


def among(values: Sequence[float], *shape: int) -> Draw:
    """These values, each about equally often. For ops with jumps, where rounding an input must not cross one."""
    return Draw(lambda: _shuffled(torch.tensor(values), shape), torch.tensor(values).is_floating_point())


def distinct(*shape: int) -> Draw:
    """Evenly spaced values in random order, so that 8 bits keep them apart and an argmax has one answer."""
    return Draw(lambda: _shuffled(torch.linspace(-2, 3, math.prod(shape)), shape))


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Draw:
    """Integers from `low` up to, but not including, `high`."""
    return Draw(lambda: torch.randint(low, high, shape, dtype=dtype), is_float=False)


def indices(count: int, *shape: int) -> Draw:
    """int64 indices into a dim of `count` elements."""
    return integers(0, count, *shape, dtype=torch.int64)


def bools(*shape: int) -> Draw:
    """A mask, about half of which is True."""
    return among([True, False], *shape)


def tensor(values: Any) -> Draw:
    """Exactly these values, as `torch.tensor` takes them."""
    return Draw(lambda: torch.tensor(values), torch.tensor(values).is_floating_point())


def constant(value: Draw | torch.Tensor) -> Draw:
    """The same tensor, compiled into the program as a weight is, and not passed to it as an input."""
    draw = value if isinstance(value, Draw) else Draw(value.clone, value.is_floating_point())
    return dataclasses.replace(draw, is_constant=True)


@dataclass(frozen=True)
class Case:
    """One variant of a test. `given` makes it, and each method returns a changed copy."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    op: Callable[..., Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    precisions: tuple[str, ...] = ()
    checks: Mapping[str, Check] = field(default_factory=dict)

    def of(self, op: Callable[..., Any]) -> Case:
        """Run this function or module class instead of the test's op."""
        return dataclasses.replace(self, op=op)

    def using(self, **options: Any) -> Case:
        """Pass these arguments to `export_and_verify`."""
        return dataclasses.replace(self, options={**self.options, **options})

    def checked(self, precision: PrecisionName, check: Check) -> Case:
        """Use a looser check at one precision. It must carry its measured `reason`."""
        if not check.reason:
            raise InputError(f"a looser check needs its measured reason: pass reason='...' to {check!r}.")
        return dataclasses.replace(self, checks={**self.checks, find_precision(precision).name: check})

    def at(self, *precisions: str) -> Case:
        """Run at these precisions, and not at the run's."""
        return dataclasses.replace(self, precisions=tuple(find_precision(name).name for name in precisions))

    @property
    def draws(self) -> list[Draw]:
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Draw)]


def given(*args: Any, **kwargs: Any) -> Case:
    """The op's arguments. For a module class, the keywords go to its constructor."""
    return Case(args, kwargs)


def ranks(draw: Callable[..., Draw] = randn, *which: int) -> dict[str, Case]:
    """Variants of a one-input op in odd sizes, of the ranks `which` among 1, 2, 3 and 5. By default, 1 and 5."""
    shapes = {1: (37,), 2: (5, 7), 3: (3, 1, 11), 5: (2, 1, 3, 5, 3)}
    return {f"rank{rank}": given(draw(*shapes[rank])) for rank in which or (1, 5)}


def weights(case: Case, without: Collection[str] = ()) -> dict[str, Case]:
    """Variants of a weighted op: every precision that all SoCs have, per channel and per tensor."""
    names = [name for name, p in PRECISIONS.items() if p.weight_bits and p.since_htp == 68 and name not in without]
    return {"per_channel": case.at(*names), "per_tensor": case.using(per_channel=False).at(*names)}


class Call(NamedTuple):
    module: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def build(case: Case, op: Callable[..., Any]) -> Call:
    op = case.op or op
    args, kwargs = pytree.tree_map_only(Draw, lambda draw: draw.make(), (case.args, case.kwargs))
    call = Call(_with_varied_weights(op(**kwargs).eval()), args, {}) if isinstance(op, type) else Call(op, args, kwargs)
    described = pytree.tree_leaves((case.args, {} if isinstance(op, type) else case.kwargs))
    fixed = [isinstance(leaf, Draw) and leaf.is_constant for leaf in described]
    if not any(fixed):
        return call
    bound = _WithConstants(call, fixed)
    return Call(bound, bound.example, {})


def build_example(example: Callable[[], tuple[Any, ...]]) -> Call:
    """Make the module and the inputs of a known fault's example. They are the same each time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, *args = example()
        if isinstance(module, torch.nn.Module):
            module = _with_varied_weights(module.eval())
    return Call(module, tuple(args), {})


class _WithConstants(torch.nn.Module):
    def __init__(self, call: Call, fixed: Sequence[bool]) -> None:
        super().__init__()
        leaves, self.structure = pytree.tree_flatten((call.args, call.kwargs))
        self.op = call.module
        self.others = [None if isinstance(x, torch.Tensor) else x for x in leaves]
        self.places = [at for at, x in enumerate(leaves) if isinstance(x, torch.Tensor) and not fixed[at]]
        self.example = tuple(leaves[at] for at in self.places)
        self.constants = torch.nn.ParameterDict(
            {f"argument{at}": torch.nn.Parameter(x, requires_grad=False) for at, x in enumerate(leaves) if fixed[at]}
        )

    def forward(self, *tensors: torch.Tensor) -> Any:
        inputs = dict(zip(self.places, tensors, strict=True))
        leaves = [inputs.get(at, self.constants.get(f"argument{at}", x)) for at, x in enumerate(self.others)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return self.op(*args, **kwargs)


def _shuffled(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    count = math.prod(shape)
    return values.repeat(count // len(values) + 1)[:count][torch.randperm(count)].view(shape)


def _with_varied_weights(module: torch.nn.Module) -> torch.nn.Module:
    """A norm starts with weight 1 and bias 0, which would hide a backend that ignores them."""
    for each in (*module.parameters(), *module.buffers()):
        if each.is_floating_point() and (each == each.flatten()[0]).all():
            each.data += torch.rand_like(each) - 0.5 if each.flatten()[0] else torch.randn_like(each) * 0.3
    return module
