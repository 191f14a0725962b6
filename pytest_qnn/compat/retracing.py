"""Speed-ups for large graphs. Nearly all of a lowering's time is Python tracing the same graph again and again.

`patch_child` applies them for good, so call it only in the forked child that lowers one module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.compat.digests import Speedup, is_on

# The passes on the way to the edge dialect that look at one op at a time. OpReplacePass always runs, and retraces.
_OP_BY_OP = (
    "MemoryFormatOpsPass",
    "NormalizeTransposePass",
    "RemoveMixedTypeOperators",
    "ReplaceBrokenOpsWithFunctionalOpsPass",
    "ReplaceViewOpsWithViewCopyOpsPass",
    "ScalarToTensorPass",
    "SymToTensorPass",
)
_NUMBERS = (int, float, torch.dtype)


@functools.cache
def patch_child() -> None:
    if is_on(Speedup.IDLE_PASSES):
        _skip_idle_passes()
        _decompose_once()
    if is_on(Speedup.TRACING):
        _trace_quickly()
    if is_on(Speedup.SIGNATURES):
        _remember_signatures()


def _ops(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if hasattr(node.target, "_schema")]


def _is_plain(graph: GraphModule) -> bool:
    """Whether it has only tensors of static shape, and no subgraph and no write in place."""
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    static = all(x is None or (isinstance(x, torch.Tensor) and not _is_symbolic(x)) for x in values)
    nested = any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in graph.graph.nodes)
    return static and not nested and not any(node.target._schema.is_mutable for node in _ops(graph))  # type: ignore[union-attr]


def _is_symbolic(tensor: Any) -> bool:
    return bool(tensor._has_symbolic_sizes_strides)


def _skip_idle_passes() -> None:
    """Skip the passes that would change nothing.

    Such a pass is first shown each op without tracing. It runs only if it asks for anything but that op.
    """
    from executorch.exir import pass_base as edge
    from torch._export import pass_base as aten

    for module, base in ((edge, edge._ExportPassBase), (aten, aten._ExportPassBaseDeprecatedDoNotUse)):

        def call(self: Any, graph: GraphModule, module: Any = module, stock: Any = base.call) -> Any:
            idle = type(self).__name__ in _OP_BY_OP and _is_plain(graph) and _is_idle(self, graph, module)
            return module.PassResult(graph, False) if idle else stock(self, graph)

        base.call = call  # type: ignore[method-assign]


def _is_idle(graph_pass: Any, graph: GraphModule, module: Any) -> bool:
    if vars(type(graph_pass)).keys() & {"placeholder", "output", "call_getitem"}:
        return False
    proxies = {node: module.ProxyValue(node.meta.get("val"), node) for node in graph.graph.nodes}
    asked: list[tuple[Any, ...]] = []
    with mock.patch.object(graph_pass, "_fx", lambda _, *call: asked.append(call[:3])):
        for node in _ops(graph):
            args, kwargs = map_arg((node.args, node.kwargs), proxies.__getitem__)
            asked.clear()
            try:
                graph_pass.call_operator(node.target, args, dict(kwargs), module.NodeMetadata(node.meta))
            except Exception:  # it has used the result of an op that it added, and there is none here
                return False
            if not _is_same(asked, [(node.target, args, kwargs)]):
                return False
    return not graph.graph.find_nodes(op="get_attr")


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other


def _decompose_once() -> None:
    """Skip the decompositions that would change nothing.

    ExecuTorch decomposes three times: with no table, with most of the table, and with all of it. The second time does
    all that the first does, and the third mostly finds none of its ops.
    """
    from executorch.exir.program import _program

    generate = _program._gen_edge_manager_for_partitioners
    decompose = torch.export.ExportedProgram.run_decompositions
    latest: list[Any] = []

    def decompose_if_needed(program: Any, table: Any) -> Any:
        again = any(program is each for each in latest)
        idle = not table or (again and not any(node.target in table for node in _ops(program.graph_module)))
        if not (idle and _is_plain(program.graph_module)):
            program = decompose(program, table)
            latest[:] = [program] if table else []
        return program

    def generate_quickly(partitioners: Any, programs: Any, *args: Any, **kwargs: Any) -> Any:
        kinds = [[type(each).__name__ for each in partitioners.get(name, ())] for name in programs]
        if any(each != ["QnnPartitioner"] for each in kinds):  # then the second time is not certain to come
            return generate(partitioners, programs, *args, **kwargs)
        with mock.patch.object(torch.export.ExportedProgram, "run_decompositions", decompose_if_needed):
            edge = generate(partitioners, programs, *args, **kwargs)
        latest.clear()
        return edge

    _program._gen_edge_manager_for_partitioners = generate_quickly


def _trace_quickly() -> None:
    """Work out fake results more quickly.

    Two thirds of a quantized graph's ops only change a dtype, and torch's cache of fake results takes none.
    """
    from executorch.exir import pass_base as edge
    from executorch.exir.dialects._ops import ops as dialects
    from torch._export import pass_base as aten
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils._mode_utils import no_dispatch

    rounding = {
        getattr(space.quantized_decomposed, f"{name}_per_tensor").default
        for space in (torch.ops, dialects.edge)
        for name in ("quantize", "dequantize")
    }
    dispatch: Any = FakeTensorMode.dispatch
    known: dict[object, tuple[tuple[int, ...], torch.dtype]] = {}

    def result_of(op: Any, x: Any, rest: Any, kwargs: Any, compute: Callable[[], Any]) -> Any:
        if not (isinstance(x, FakeTensor) and x.constant is None) or _is_symbolic(x):
            return compute()
        key = (op, x.shape, x.stride(), x.dtype, *rest[2:], *kwargs.items())  # all but the scale and the zero point
        if key not in known:
            result = compute()
            known[key] = result.stride(), result.dtype
            return result
        strides, dtype = known[key]
        with no_dispatch():
            empty = torch.empty_strided(x.shape, strides, dtype=dtype, device="meta")
            return FakeTensor(x.fake_mode, empty, x.fake_device)

    def dispatch_quickly(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in rounding or getattr(args[0], "fake_mode", None) is not mode:
            return dispatch(mode, op, types, args, kwargs)
        return result_of(op, args[0], args[1:], kwargs or {}, lambda: dispatch(mode, op, types, args, kwargs))

    def adding_directly(stock: Any, proxy_value: Any) -> Any:
        """A pass hands nearly all of these ops on as they are, and the tracer looks at each argument five times."""

        def add(self: Any, kind: str, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
            is_plain = op in rounding and not kwargs and isinstance(args[0], proxy_value)
            if not (is_plain and all(isinstance(x, _NUMBERS) for x in args[1:])):
                return stock(self, kind, op, args, kwargs, meta)
            x, *rest = args
            result = result_of(op, x.data, rest, kwargs, lambda: op(x.data, *rest))
            name = op.overloadpacket.__name__ if isinstance(op, torch._ops.OpOverload) else None
            node = self.tracer.graph.create_node(kind, op, (x.proxy.node, *rest), name=name)
            node.meta = meta.data | {"val": result, "tensor_meta": None}
            return proxy_value(result, self.tracer.proxy(node))

        return add

    FakeTensorMode.dispatch = dispatch_quickly  # type: ignore[assignment]
    for module, base in ((edge, edge._ExportPassBase), (aten, aten._ExportPassBaseDeprecatedDoNotUse)):
        base._fx = adding_directly(base._fx, module.ProxyValue)  # type: ignore[method-assign]
    # For each weight, the tracer formats its own call stack, and then deletes it.
    no_stack = SimpleNamespace(summary=lambda: None)
    torch.fx.proxy.CapturedTraceback = SimpleNamespace(extract=lambda: no_stack)  # type: ignore[attr-defined, assignment]


def _remember_signatures() -> None:
    """Cache the lookups in a graph's signature.

    Asking whether a node is a weight builds a dict of all the weights, so the time grows with their square.
    """
    from torch.export.graph_signature import ExportGraphSignature, InputSpec, TensorArgument

    latest: dict[object, tuple[list[InputSpec], Any]] = {}

    def remembering(build: Any) -> property:
        def get(signature: ExportGraphSignature) -> Any:
            if build not in latest or latest[build][0] != signature.input_specs:
                latest[build] = list(signature.input_specs), build(signature)
            return latest[build][1]

        return property(get)

    def forget_and_set(spec: object, name: str, value: object) -> None:
        latest.clear()
        object.__setattr__(spec, name, value)

    InputSpec.__setattr__ = TensorArgument.__setattr__ = forget_and_set  # type: ignore[method-assign]
    for name in ("inputs_to_parameters", "inputs_to_buffers", "inputs_to_lifted_tensor_constants"):
        setattr(ExportGraphSignature, name, remembering(getattr(ExportGraphSignature, name).fget))
