"""Private copies of what the user passed, so that tracing and running it change nothing of theirs."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from pytest_qnn.compat.internals import adopt
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import InputError, summarize
from pytest_qnn.graph.tensors import dense_copy


class _Closure(torch.nn.Module):
    """A function with the modules that it calls, which export then takes for submodules, not for loose constants."""

    def __init__(self, function: Callable[..., Any], modules: dict[str, torch.nn.Module]) -> None:
        super().__init__()
        self._function = function
        adopt(self, modules)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def private_copy(model: Any) -> Callable[..., Any]:
    """A copy whose state may be changed freely, with every weight in the standard layout."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, type) or not callable(model):
        raise InputError(f"{model!r} is not a module or a function. Pass an instance, such as torch.nn.ReLU().")
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, torch.nn.Module):
        return _with_copied_modules(model)
    # deepcopy refuses tensors that autograd made, such as those that weight_norm leaves on a module.
    memo = {
        id(value): value.detach().clone()
        for module in owner.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        with quiet():
            copied: Callable[..., Any] = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(f"the module cannot be copied ({summarize(error)}). Give it a __deepcopy__.") from error
    owner = getattr(copied, "__self__", copied)
    for tensor in (*owner.parameters(), *owner.buffers()):
        if not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and tensor.device.type == "cpu":
            tensor.data = dense_copy(tensor)
    return copied


def modules_of(model: Any) -> list[torch.nn.Module]:
    """The user's own modules that `private_copy` copies."""
    if isinstance(owner := getattr(model, "__self__", model), torch.nn.Module):
        return [owner]
    if isinstance(model, functools.partial):
        named = [model.func, *model.args, *model.keywords.values()]
    elif isinstance(model, types.FunctionType):
        named = [cell.cell_contents for cell in model.__closure__ or () if cell != types.CellType()]
        named += [model.__globals__.get(name) for name in model.__code__.co_names]
    else:
        return []
    return [owner for each in named if isinstance(owner := getattr(each, "__self__", each), torch.nn.Module)]


def _with_copied_modules(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `lambda x: model(x).logits` and partials. A module that is reached in any other way stays shared."""
    modules: dict[str, Any] = {}
    copies: dict[int, Any] = {}

    def own(name: str, value: Any) -> Any:
        if isinstance(getattr(value, "__self__", value), torch.nn.Module) and id(value) not in copies:
            copies[id(value)] = copied = private_copy(value)
            modules[name] = getattr(copied, "__self__", copied)
        return copies.get(id(value), value)

    rebuilt = function
    if isinstance(function, functools.partial):
        args = [own(f"argument{index}", value) for index, value in enumerate(function.args)]
        keywords = {name: own(name, value) for name, value in function.keywords.items()}
        rebuilt = functools.partial(own("function", function.func), *args, **keywords)
    elif isinstance(function, types.FunctionType):
        code = function.__code__
        known = function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():
            if cell != types.CellType() and (value := own(name, cell.cell_contents)) is not cell.cell_contents:
                cells[name] = types.CellType(value)
        scope = known | {name: own(name, known[name]) for name in code.co_names if name in known}
        rebuilt = types.FunctionType(code, scope, function.__name__, function.__defaults__, tuple(cells.values()))
        rebuilt.__kwdefaults__ = function.__kwdefaults__
    return _Closure(rebuilt, modules) if modules else function


def empty_graph() -> GraphModule:
    graph = Graph()
    graph.output(())
    return GraphModule({}, graph)


def copy_graph(module: GraphModule, *, own_tensors: bool = False) -> GraphModule:
    """A graph that may be rewritten freely. It can share its tensors, which passes replace and do not write to."""
    shared = () if own_tensors else (*module.parameters(), *module.buffers())
    with quiet():
        return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})


def stored(module: GraphModule, value: torch.Tensor, *, before: Node) -> Node:
    """A node for a new buffer."""
    with module.graph.inserting_before(before):
        node = module.graph.create_node("get_attr", "constant")
    node.target = f"{before.name}_{node.name}"
    while hasattr(module, node.target):
        node.target += "_"
    module.register_buffer(node.target, value)
    return node
