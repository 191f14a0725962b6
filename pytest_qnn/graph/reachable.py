"""What a model can reach outside its graph: attributes, closures and globals. Running it must leave those as found."""

from __future__ import annotations

import collections
import contextlib
import functools
import site
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

# Objects of these packages hold none of a model's state, and some of them change by right while it runs.
_NOT_ENTERED = {*sys.stdlib_module_names, "_pytest", "hypothesis", "numpy", "pytest", "pytest_qnn", "torch"}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), f"{sys.base_prefix}/lib", "<frozen ")
_MODULE_INTERNALS = vars(torch.nn.Module()).keys() - {"_buffers", "_modules", "_parameters"}
_PLAIN = (type(None), bool, int, float, str, bytes)
_MISSING = object()

Container = list[Any] | dict[Any, Any] | set[Any] | collections.deque[Any]


class Variable(NamedTuple):
    """A global, a closure's variable or an attribute, with the value that it had when it was found."""

    name: str
    value: Any
    read: Callable[[], Any]
    write: Callable[[Any], None]


@dataclass
class Reachable:
    """A snapshot of all that a module or a function refers to, however indirectly."""

    variables: list[Variable] = field(default_factory=list)
    containers: list[tuple[Container, Container]] = field(default_factory=list)  # each with a shallow copy
    modules: list[torch.nn.Module] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, model: object) -> Reachable:
        found = cls()
        seen: dict[int, object] = {}
        pending = [model]
        while pending:
            value = pending.pop()
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                pending += found._enter(value)
        return found

    def restore(self) -> None:
        """Put back each variable and each container's content. Writes into tensors are not undone."""
        for variable in self.variables:
            if variable.read() is not variable.value:
                variable.write(variable.value)
        for container, before in self.containers:
            if _identities(container) != _identities(before):
                container.clear()
                fill = container.update if isinstance(container, dict | set) else container.extend
                fill(before)

    def counters(self) -> list[Variable]:
        """The Python integers that have changed since the snapshot."""
        variables = list(self.variables)
        for container, before in self.containers:
            if isinstance(container, dict | list) and len(container) == len(before):
                items = before.items() if isinstance(before, dict) else enumerate(before)
                variables += [_item(container, key)._replace(value=x) for key, x in items if type(x) is int]
        return [
            each for each in variables if type(each.value) is type(each.read()) is int and each.read() != each.value
        ]

    def _enter(self, value: Any) -> list[Any]:
        """Note what `value` holds, and return what it refers to."""
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return []
        if isinstance(value, tuple | frozenset):
            return list(value)
        if isinstance(value, dict):
            self.containers.append((value, dict(value)))
            return list(value.values())
        if isinstance(value, list | set | collections.deque):
            self.containers.append((value, list(value)))
            return list(value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, types.FunctionType):
            variables = _variables_of(value)
            self.variables += variables
            return [*(each.value for each in variables), value.__defaults__, vars(value)]
        if isinstance(value, type):
            return self._enter_class(value)
        if isinstance(value, torch.nn.Module):
            self.modules.append(value)
            self.containers.append((vars(value), dict(vars(value))))
            return [type(value), *(each for name, each in vars(value).items() if name not in _MODULE_INTERNALS)]
        if isinstance(value, types.SimpleNamespace) or type(value).__module__.partition(".")[0] not in _NOT_ENTERED:
            slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
            return (
                [] if isinstance(value, types.ModuleType) else [type(value), getattr(value, "__dict__", None), *slots]
            )
        return []

    def _enter_class(self, kind: type) -> list[Any]:
        if not _is_the_users(getattr(sys.modules.get(kind.__module__), "__dict__", {"__name__": kind.__module__})):
            return []
        for name, value in vars(kind).items():
            if not name.startswith("__"):
                read = functools.partial(vars(kind).get, name)
                self.variables.append(Variable(name, value, read, functools.partial(setattr, kind, name)))
        return [*vars(kind).values(), *kind.__bases__]


def _variables_of(function: types.FunctionType) -> list[Variable]:
    """Its closure; and if it is the user's own code, the globals that it names."""
    variables = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            read = functools.partial(getattr, cell, "cell_contents")
            variables.append(Variable(name, read(), read, functools.partial(setattr, cell, "cell_contents")))
    names = set(_names_in(function.__code__))
    scopes = [function.__globals__]
    scopes += [vars(each) for each in map(scopes[0].get, names) if isinstance(each, types.ModuleType)]
    for scope in filter(_is_the_users, scopes):
        variables += [_item(scope, name) for name in names if name in scope]
    return variables


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _is_the_users(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that is no installed library's."""
    package = str(scope.get("__name__")).partition(".")[0]
    return package not in _NOT_ENTERED and not str(scope.get("__file__")).startswith(_INSTALLED)


def _item(container: Any, key: Any) -> Variable:
    def read() -> Any:
        return container.get(key, _MISSING) if isinstance(container, dict) else container[key]

    return Variable(str(key), read(), read, functools.partial(container.__setitem__, key))


def _identities(container: Container) -> list[int]:
    return [id(each) for each in (container.values() if isinstance(container, dict) else container)]
