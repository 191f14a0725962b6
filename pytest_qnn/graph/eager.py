"""Running the user's own module in PyTorch, and refusing one that a program cannot stand for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.errors import ExportError, InputError, summarize
from pytest_qnn.graph.copies import modules_of, private_copy
from pytest_qnn.graph.inputs import Signature, check_tensor, output_leaves
from pytest_qnn.graph.interpreter import left_as_found, run_graph
from pytest_qnn.graph.reachable import Reachable
from pytest_qnn.graph.storage import DiskBackedCalls, picked
from pytest_qnn.graph.tensors import Tensors, dense_copy, dtype_name

_CALLS_WITH_STATE = 3
_FAR_AHEAD = 720_720_000  # a multiple of every usual period
_CALLS_COMPARED = 16
_SAME_IN_BOTH_MODES = 1e-4  # in eval mode, PyTorch's attention layers take a fused path that rounds otherwise


def run_eagerly(
    model: Any,
    signature: Signature,
    calls: Sequence[Tensors],
    after: Callable[[list[Any]], None] = lambda _: None,
) -> DiskBackedCalls:
    """Return what the module gives in each call, starting from the model's present state.

    `after` is given each call's outputs, and may append the next call to `calls`.
    """
    copied = private_copy(model) if calls else model
    results = DiskBackedCalls()
    with torch.no_grad(), left_as_found(copied):
        for call in calls:
            args, kwargs = signature.private().unflatten(map(dense_copy, call))
            try:
                output = copied(*args, **kwargs)
            except Exception as error:
                _name_other_floats(model, call)
                raise InputError(f"the module fails on these inputs in plain PyTorch: {summarize(error)}") from error
            leaves = [dense_copy(x) if isinstance(x, torch.Tensor) else x for x in output_leaves(output)]
            _check_outputs(leaves)
            results.append(leaves)
            after(leaves)
    return results


def _check_outputs(leaves: Sequence[Any]) -> None:
    if not any(map(torch.is_tensor, leaves)):
        raise InputError("the module returns no tensor, so there is nothing to compare. Return one.")
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            check_tensor(f"output {index}", leaf)


def _name_other_floats(model: Any, call: Tensors) -> None:
    """For a module that fails in PyTorch: a checkpoint in another float type than its inputs is the likely cause."""
    inputs = {x.dtype for x in call if x.is_floating_point()}
    for name, weight in (pair for module in modules_of(model) for pair in module.named_parameters()):
        if weight.is_floating_point() and weight.dim() and inputs and weight.dtype not in {*inputs, torch.float32}:
            raise InputError(
                f"the module's tensor {name} is {dtype_name(weight)}, and its inputs are not. "
                "Convert the module and its inputs with .float()."
            )


def refuse_training_mode(model: Any, signature: Signature, calls: Sequence[Tensors]) -> None:
    """Refuse a module in training mode, unless eval mode gives the same. The module that ships is in eval mode."""
    if not any(module.training for module in Reachable.of(model).modules):
        return
    numbers = range(len(calls))
    calls = picked(calls, sorted({*numbers[:_CALLS_COMPARED], *numbers[-4:]}))
    shipped = private_copy(model)
    for module in modules_of(shipped):
        with contextlib.suppress(NotImplementedError):  # an exported module has no modes
            module.eval()
    with torch.random.fork_rng(devices=[]), left_as_found(shipped) as reachable:
        for module in reachable.modules:  # those that were not copied too
            module.training = False
        wanted = run_eagerly(shipped, signature, calls)
    with torch.random.fork_rng(devices=[]):
        given = run_eagerly(model, signature, calls)
    if not all(same_outputs(one, other, _SAME_IN_BOTH_MODES) for one, other in zip(given, wanted, strict=True)):
        raise InputError("the module is in training mode, and gives another result in eval mode. Call .eval() on it.")


def refuse_hidden_state(model: Any, signature: Signature, graph: GraphModule) -> None:
    """Run the module beside its graph. After three calls, any Python counter is moved far ahead for the rest."""
    example = signature.example
    shuffled = tuple(x.flatten().roll(1).view_as(x) for x in example)
    calls = [example, shuffled, example, example, example, example]
    copied = private_copy(model)
    seed = torch.get_rng_state()
    results: list[list[torch.Tensor]] = []
    counters: list[str] = []
    with torch.no_grad(), left_as_found(copied) as reachable:
        for call in calls:
            if len(results) == _CALLS_WITH_STATE:
                for counter in reachable.counters():
                    counters.append(counter.name)
                    counter.write(_FAR_AHEAD - 2)
                if not counters:
                    break
            args, kwargs = signature.private().unflatten(map(dense_copy, call))
            try:
                results.append([dense_copy(x) for x in output_leaves(copied(*args, **kwargs)) if torch.is_tensor(x)])
            except Exception:  # the calls are none of the user's: a cache may be full, or an input out of its domain
                break
    torch.set_rng_state(seed)
    if not all(map(same_outputs, run_graph(graph, calls[: len(results)]), results)):
        raise hidden_state_error(counters)


def same_outputs(one: Sequence[Any], other: Sequence[Any], tolerance: float = 1e-3) -> bool:
    """Whether two calls returned the same tensors, within this share of each one's norm."""
    got, wanted = ([x.double().nan_to_num(0, 0, 0) for x in leaves if torch.is_tensor(x)] for leaves in (one, other))
    if [x.shape for x in got] != [x.shape for x in wanted]:
        return False
    return all((x - want).norm() <= tolerance * want.norm() for x, want in zip(got, wanted, strict=True))


def hidden_state_error(counters: Sequence[str] = ()) -> ExportError:
    found = f" Each call changes {', '.join(counters)}." if counters else ""
    return ExportError(
        "over several calls the captured graph differs from the module, so the module has state that torch.export "
        f"does not see, such as a plain attribute, a Python counter or a global.{found} Keep state in a registered "
        "buffer and update it in place, or pass it in and return it."
    )
