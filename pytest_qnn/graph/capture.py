"""Capturing a module as a graph, without changing the caller's objects."""

from __future__ import annotations

import dataclasses
import keyword
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.compat.internals import exported_from, forget_source
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.compat.speedups import lowers_like_strict_export
from pytest_qnn.errors import ExportError, InputError, QnnError, summarize
from pytest_qnn.graph import queries
from pytest_qnn.graph.copies import modules_of, private_copy, stored
from pytest_qnn.graph.eager import hidden_state_error, refuse_hidden_state, run_eagerly, same_outputs
from pytest_qnn.graph.inputs import Signature, check_tensor, input_names, output_leaves
from pytest_qnn.graph.interpreter import left_as_found, restored, run_graph, state_of
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.tensors import Tensors, dense_copy
from pytest_qnn.records import Fault

# In a node's meta: the name that it had when it was captured. Most of the quantizer's passes hand it on.
ORIGIN = "qnn_origin"
_NOTES = "qnn_notes"
_OPS = "qnn_ops"
_SINGLE_OP = "qnn_single_op"
_CALLS_REPLAYED = 16


@dataclass(frozen=True, repr=False)
class Captured:
    """The user's module as a float graph, with the calls to make and what the module itself returns for each."""

    model: Any
    signature: Signature
    dims: tuple[Any, ...] | None
    calls: Sequence[Tensors]
    graph: GraphModule
    eager: Sequence[Tensors]  # each call's outputs, with any Python values among them
    workarounds: tuple[Fault, ...] = ()  # the faults that a rewrite of the graph avoids
    declined: tuple[str, ...] = ()  # why each other rewrite was not made
    original: GraphModule | None = None  # the graph before its work-arounds, if any were asked for
    masks: tuple[int, ...] = ()  # the positions of the inputs that a work-around takes to hold only 0 and 1

    @classmethod
    def unrun(
        cls,
        model: Any,
        signature: Signature,
        calls: Sequence[Tensors] = (),
        dims: tuple[Any, ...] | None = None,
        *,
        graph: GraphModule | None = None,
    ) -> Captured:
        """For looking at the graph, where nothing is compared with the module's own outputs."""
        graph = graph or capture(model, signature, dims)
        return cls(model, signature, dims, calls or [signature.example], graph, ())

    @property
    def notes(self) -> tuple[str, ...]:
        """Where the graph is something other than the module as given."""
        return (*self.graph.meta.get(_NOTES, ()), *self.declined)

    @property
    def ops(self) -> tuple[str, ...]:
        """As the user wrote them, before any rewrite."""
        return tuple(self.graph.meta.get(_OPS, ()))

    @property
    def single_op(self) -> str:
        """Likewise. It is empty if there are several."""
        return str(self.graph.meta.get(_SINGLE_OP, ""))


class _TensorsOnly(torch.nn.Module):
    """The model behind a flat signature: a device's runner takes and returns nothing but tensors."""

    def __init__(self, model: Callable[..., Any], signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.unflatten = signature.unflatten

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        args, kwargs = self.unflatten(tensors)
        leaves = output_leaves(self.model(*args, **kwargs))
        if any(isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) for leaf in leaves):
            raise InputError("the module returns a Python number that varies with its input. Return it as a tensor.")
        return tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def capture(
    model: Any,
    signature: Signature,
    dims: tuple[Any, ...] | None = None,
    *,
    training: bool = False,
    speed_up: bool = True,
) -> GraphModule:
    """Export the model to a graph that owns its tensors.

    ExecuTorch's QNN flow exports strictly. The other mode is faster and takes more models, so it serves where
    it is known to lower alike, and where strict export fails.
    """

    def export(strict: bool, grad: bool = True) -> GraphModule:
        flat = _TensorsOnly(private_copy(model), signature.private())
        example = tuple(map(dense_copy, signature.example))
        with quiet(), left_as_found(flat.model), torch.set_grad_enabled(grad):
            program = torch.export.export(flat, example, dynamic_shapes=dims and (dims,), strict=strict)
            # A no_grad region becomes a subgraph, which the quantizer does not enter, unless grad is off already.
            if grad and not training and any("set_grad_enabled" in str(node.target) for node in program.graph.nodes):
                return export(strict, grad=False)
            return program.module(check_guards=False)

    try:
        module = export(strict=False)
    except QnnError:
        raise
    except Exception as error:
        run_eagerly(model, signature, [signature.example])  # a module that cannot run at all is the plainer fault
        _refuse_unusable_layer_names(model)
        raise ExportError(
            f"torch.export could not capture the module: {summarize(error)}\n"
            "Remove control flow that depends on tensor values, and calls that leave torch."
        ) from error
    if not training:
        _refuse_training_ops(module)
    notes = list(signature.notes)
    if not (speed_up and lowers_like_strict_export(module)):
        try:
            module = export(strict=True)
        except Exception as error:
            notes.append(
                f"the module was exported with strict=False, since strict=True fails ({summarize(error, lines=1)}). "
                "Ship the saved program, or export it in the same way"
            )
    originals = _take_ownership(module)
    if not training and queries.mutated_roots(module):
        module = _write_state_last(module, signature.example, dims)
        notes += _drop_writes_to_inputs(module, input_names(model, signature))
    _mark(module)
    only = queries.only_op(module)
    module.meta[_NOTES] = (*notes, *_layout_notes(model, originals))
    module.meta[_OPS] = queries.op_names(module)
    module.meta[_SINGLE_OP] = queries.op_name(only.target) if only else ""
    return module


def recapture(captured: Captured, changed: GraphModule, *, functional: bool = False) -> Captured:
    """`captured` with a graph that calls Python functions, traced again. `functional` also removes writes in place."""
    example = tuple(map(dense_copy, captured.signature.example))
    for node in changed.graph.find_nodes(op="get_attr"):
        if "lifted_tensor" in str(node.target):  # export would give that name to the next constant that it meets
            node.replace_all_uses_with(stored(changed, queries.attribute(changed, node), before=node))
            delattr(changed.get_submodule(str(node.target).rpartition(".")[0]), str(node.target).rpartition(".")[2])
            changed.graph.erase_node(node)
    changed.graph.eliminate_dead_code()
    written = queries.overwritten(changed)
    for node in changed.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        if node not in written:  # what it views may now have other strides
            node.target = torch.ops.aten.reshape.default
    changed.recompile()
    try:
        with quiet():
            program = torch.export.export(changed, example, dynamic_shapes=captured.dims, strict=False)
            module = program.module(check_guards=False)
    except Exception as error:
        raise ExportError(f"the rewritten module could not be captured: {summarize(error)}") from error
    _take_ownership(module)
    module.graph.eliminate_dead_code()
    module.recompile()
    if functional:
        module = _write_state_last(module, example, captured.dims)
    replaced = {node.name: node.meta[queries.REPLACED] for node in changed.graph.nodes if queries.REPLACED in node.meta}
    for node in module.graph.nodes:
        if queries.is_op(node) and exported_from(node) in replaced:
            node.meta[queries.REPLACED] = replaced[exported_from(node)]
    _mark(module)
    module.meta |= {key: captured.graph.meta[key] for key in (_NOTES, _OPS, _SINGLE_OP)}
    return dataclasses.replace(captured, graph=module)


def is_captured(module: object) -> bool:
    """Whether it is a graph that `capture` made, perhaps quantized since."""
    return isinstance(module, GraphModule) and any(ORIGIN in node.meta for node in module.graph.nodes)


def check_state_is_captured(captured: Captured) -> None:
    """Refuse a module whose later calls differ from its graph's, as export drops state in Python without a word."""
    given = captured.calls[:_CALLS_REPLAYED]  # a few calls show such state
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.no_grad(), restored(state_of(captured.graph)):
                for call in captured.calls[1:] if captured.dims else ():  # only a call of the graph checks the sizes
                    captured.graph(*map(dense_copy, call))
            replayed = run_graph(captured.graph, given if len(given) > 1 else [])
        except RuntimeError as error:
            raise InputError(
                f"more_inputs do not fit the captured graph ({summarize(error)}). Keep them within dynamic_shapes."
            ) from error
    if not all(map(same_outputs, replayed, captured.eager)):
        raise hidden_state_error()
    refuse_hidden_state(captured.model, captured.signature, captured.graph)


def _refuse_unusable_layer_names(model: Any) -> None:
    """torch.fx writes each layer's name into Python source."""
    for path, _ in (each for module in modules_of(model) for each in module.named_modules()):
        name = path.rpartition(".")[2]
        if keyword.iskeyword(name) or not name.isprintable() or {*name} & {*"'\"\\"}:
            raise ExportError(f"torch.export cannot capture a layer named {name!r}. Rename the layer {path!r}.")


def _mark(module: GraphModule) -> None:
    for node in module.graph.nodes:
        node.meta[ORIGIN] = node.name
        forget_source(node)


def _layout_notes(model: Any, constants: Sequence[torch.Tensor]) -> list[str]:
    named = {
        name: x for module in modules_of(model) for name, x in (*module.named_parameters(), *module.named_buffers())
    }
    strided = [name for name, x in named.items() if not torch.nn.parameter.is_lazy(x) and not x.is_contiguous()]
    strided += ["a constant" for tensor in constants if not tensor.is_contiguous()]
    if not strided:
        return []
    return [
        f"{strided[0]}{f' and {len(strided) - 1} more weights' if len(strided) > 1 else ''} had to be made contiguous. "
        "ExecuTorch lowers other layouts wrongly, so do the same before your own export"
    ]


def _take_ownership(module: GraphModule) -> list[torch.Tensor]:
    """Replace the constants that a function closed over with copies, and return the originals."""
    originals = []
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = queries.attribute(module, node)
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.dtype == torch.float64 and tensor.dim() > 0 and node.users:
            check_tensor(f"the module's tensor {str(node.target).removeprefix('model.')}", tensor)
        if not isinstance(tensor, torch.nn.Parameter) or not tensor.is_contiguous():
            owner, _, name = str(node.target).rpartition(".")
            copied = dense_copy(tensor)
            setattr(module.get_submodule(owner), name, torch.nn.Parameter(copied, False) if _folds(node) else copied)
            originals.append(tensor)
    return originals


def _folds(constant: Node) -> bool:
    """Whether torchao will fold a BatchNorm into this weight or bias, which it can do only to a parameter."""
    return any(
        op in Kind.WEIGHTED and constant in op.args[1:] and any(user in Kind.BATCH_NORM for user in op.users)
        for op in constant.users
    )


def _write_state_last(module: GraphModule, example: Tensors, dims: tuple[Any, ...] | None) -> GraphModule:
    """Turn in-place ops on inputs and buffers into plain ones, followed by one write per buffer.

    The quantizer mishandles them in place.
    """
    for node in queries.mutated_roots(module):
        if node.op == "get_attr":  # a function's closure gives constants, and only buffers may change
            owner, _, name = str(node.target).rpartition(".")
            tensor = queries.attribute(module, node)
            delattr(module.get_submodule(owner), name)
            module.get_submodule(owner).register_buffer(name, tensor.detach())
    try:
        with quiet():
            program = torch.export.export(module, tuple(map(dense_copy, example)), dynamic_shapes=dims)
            functional = program.run_decompositions({}).module(check_guards=False)
    except Exception as error:
        raise ExportError(f"the module's in-place ops could not be captured: {summarize(error)}") from error
    assert isinstance(functional, GraphModule)
    for node in functional.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        node.replace_all_uses_with(node.args[1])
    functional.recompile()
    return functional


def _drop_writes_to_inputs(module: GraphModule, names: Sequence[str]) -> list[str]:
    """Remove each write to an input, since no runner hands an input back. Its new value must be among the outputs."""
    notes = []
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), names, strict=True))
    returned = [queries.before_reshapes(node) for node in queries.outputs(module)]
    for write in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, value = write.args[:2]
        if target not in inputs:
            continue
        if queries.before_reshapes(value) not in returned:
            raise InputError(
                f"the module writes to its input {inputs[target]}, and a program cannot, so that write would be lost. "
                "Return the changed tensor as an output. If nothing needs it, use an op that is not in place, or clone "
                "the input first."
            )
        output = returned.index(queries.before_reshapes(value))
        notes.append(f"the module writes to {inputs[target]}, and the program only returns that as output {output}")
        module.graph.erase_node(write)
    module.recompile()
    return notes


def _refuse_training_ops(module: GraphModule) -> None:
    for node in module.graph.nodes:
        name = queries.op_name(node.target)
        given = queries.arguments(node)
        drops = ("dropout" in name and given.get("train") and given.get("p")) or given.get("dropout_p")
        tracks = "batch_norm" in name and given.get("training") and given.get("running_mean") is not None
        if drops or tracks:
            where = queries.module_path(node) or "the module"
            kind = "dropout" if drops else "BatchNorm"
            raise InputError(
                f"{where} has {kind} in training mode, so no two runs agree. Call .eval() on the model."
            ).blaming(node)
