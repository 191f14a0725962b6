"""Reading a lowered program: what was delegated, in which precision, and what was left behind."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch.fx import GraphModule, Node

from pytest_qnn.errors import InputError, NotDelegated
from pytest_qnn.names import plural
from pytest_qnn.pte import read_methods
from pytest_qnn.records import Program
from pytest_qnn.socs import Soc
from pytest_qnn.toolchain import graphs, nativelog

_PLUMBING = ("executorch_call_delegate", "alloc")


def describe_edge(manager: Any) -> dict[str, Any]:
    """The facts about a partitioned EdgeProgramManager that a Program carries."""
    methods = {name: list(manager.exported_program(name).graph_module.modules()) for name in sorted(manager.methods)}
    children = [child for some in methods.values() for child in some]
    delegated = _delegated(children)
    on_cpu = {name for child in children if isinstance(child, GraphModule) for name in graphs.op_names(child)}
    return {
        "partitions": sum(map(_is_delegate, children)),
        "cpu_ops": tuple(sorted(on_cpu.difference(_PLUMBING))),
        "delegated_ops": tuple(sorted({graphs.op_name(node.target) for node in delegated})),
        "achieved_precision": _achieved_precision(delegated),
        "achieved_by_method": {name: _achieved_precision(_delegated(some)) for name, some in methods.items()},
    }


def describe_pte(pte: bytes, soc: Soc, precision: str) -> Program:
    """A Program for a `.pte` that was lowered elsewhere. Only what the file itself tells is known."""
    methods = read_methods(pte).values()
    compiled_for = sorted({other for method in methods for other in method.socs})
    if compiled_for and soc not in compiled_for:
        raise InputError(f"the program was compiled for {', '.join(compiled_for)}, not {soc}. Ask for that SoC.")
    plumbing = ("quantized_decomposed.", "executorch_prim.", "aten.copy_.", "aten.sym_")
    cpu_ops = {name for method in methods for name in method.operators if not name.startswith(plumbing)}
    return Program(pte, soc, precision, sum(method.partitions for method in methods), tuple(sorted(cpu_ops)))


def named_ops(ops: Any) -> frozenset[str]:
    """Ops given as names or as torch ops, alone or in a collection."""
    if not isinstance(ops, Collection) or isinstance(ops, str):
        ops = [ops]
    return frozenset(op if isinstance(op, str) else getattr(op, "_name", str(op)).replace("::", ".") for op in ops)


def covered(ops: Iterable[str], allowed: Collection[str]) -> set[str]:
    """The ops that `allowed` names, with or without their overload."""
    return {op for op in ops if op in allowed or op.rpartition(".")[0] in allowed}


def check_delegated(program: Program, allow_cpu: Collection[str]) -> None:
    if left := set(program.cpu_ops) - covered(program.cpu_ops, allow_cpu):
        advice = f"Rewrite the model, or accept the fallback with allow_cpu={{{', '.join(map(repr, sorted(left)))}}}."
        raise not_delegated(left, program.log, advice)
    if not program.partitions and not program.cpu_ops:
        raise NotDelegated(
            "nothing was left to run on HTP: the graph only hands its input back. Add an op that computes something.",
            log=program.log,
        )


def not_delegated(ops: Collection[str], log: str, advice: str) -> NotDelegated:
    rejected = nativelog.rejections(log)
    unexplained = "the partitioner left it out: it is unsupported, or cut off from the inputs by a CPU op"
    reasons = {op: rejected.get(op, unexplained) for op in sorted(ops)}
    listed = "".join(f"\n  {op}: {reason}" for op, reason in reasons.items())
    return NotDelegated(f"{plural(len(ops), 'op')} did not reach HTP:{listed}\n{advice}", ops=reasons, log=log)


def _is_delegate(module: Any) -> bool:
    return hasattr(module, "processed_bytes")


def _delegated(modules: list[Any]) -> list[Node]:
    delegates = filter(_is_delegate, modules)
    return [node for delegate in delegates for node in delegate.original_module.graph.nodes if _computes(node)]


def _computes(node: Node) -> bool:
    """A node that is bypassed, or that feeds only a dequantization, is part of how a weight is stored."""
    stores = node.meta.get("bypass_node") or (node.users and all(map(graphs.is_dequantize, node.users)))
    return graphs.is_op(node) and not stores


def _achieved_precision(delegated: list[Node]) -> str:
    activations = sorted({kind for node in delegated for kind in _activation_kinds(node)})
    weights = sorted({bits for node in delegated if (bits := _weight_bits(node))})
    name = "+".join(activations) or "int"
    return (name + "a" if weights and name.endswith("fp16") else name) + "+".join(f"{bits}w" for bits in weights)


def _bits(node: Node) -> int | None:
    attributes = node.meta.get("quant_attrs")
    return int(attributes["quant_max"] - attributes["quant_min"]).bit_length() if attributes else None


def _activation_kinds(node: Node) -> Iterator[str]:
    # An op with several results is annotated through them, and one that yields no float through its inputs.
    tensors = [node] if graphs.yields_float(node) else node.all_input_nodes
    for tensor in filter(graphs.yields_float, tensors):
        carriers = [tensor, *(user for user in tensor.users if graphs.op_name(user.target) == "getitem")]
        bits = next(filter(None, map(_bits, carriers)), None)
        yield f"{bits}a" if bits else "fp16"


def _weight_bits(node: Node) -> int | None:
    if graphs.op_name(node.target) not in ("aten.convolution.default", "aten.linear.default"):
        return None
    weight: Any = node.args[1]
    while not _bits(weight) and not graphs.is_dequantize(weight) and weight.all_input_nodes:
        weight = weight.all_input_nodes[0]
    return graphs.quantized_bits(weight) if graphs.is_dequantize(weight) else _bits(weight)
