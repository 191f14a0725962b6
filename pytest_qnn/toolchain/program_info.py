"""Reading what a lowered program delegated, and in which precision; and refusing one that left ops behind."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch.fx import GraphModule, Node

from pytest_qnn.compat.internals import encoding_bits, exported_from, has_block_encoding, is_bypassed
from pytest_qnn.errors import InputError, NotDelegated
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.records import CpuNode, HtpNode, Program, Soc, Widths
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.pte import read_methods
from pytest_qnn.util.names import plural

_PLUMBING = ("executorch_call_delegate", "alloc")


def describe_edge(manager: Any) -> dict[str, Any]:
    """The facts about a partitioned EdgeProgramManager that a Program carries, and whether it has `block_weights`."""
    methods = {name: list(manager.exported_program(name).graph_module.modules()) for name in sorted(manager.methods)}
    children = [child for some in methods.values() for child in some]
    delegated = _delegated(children)
    nodes = [node for child in children if isinstance(child, GraphModule) for node in child.graph.nodes]
    on_cpu = [node for node in nodes if queries.is_op(node) and queries.op_name(node.target) not in _PLUMBING]
    return {
        "partitions": sum(map(_is_delegate, children)),
        "cpu_ops": tuple(sorted({queries.op_name(node.target) for node in on_cpu})),
        "delegated_ops": tuple(sorted({queries.op_name(node.target) for node in delegated})),
        "achieved_precision": str(_widths(delegated)),
        "widths": {name: _widths(_delegated(some)) for name, some in methods.items()},
        "cpu_nodes": tuple(dict.fromkeys(map(cpu_node, on_cpu))),
        "htp_nodes": tuple(map(_htp_node, delegated)),
        "block_weights": any(
            has_block_encoding(node)
            for delegate in filter(_is_delegate, children)
            for node in delegate.original_module.graph.nodes
        ),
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


def cpu_node(node: Node) -> CpuNode:
    """Describe a node that stays on the CPU.

    A node that a pass made may have no layer or source of its own, and then belongs with its neighbours.
    """
    near = (node, *node.users, *node.all_input_nodes)
    layers = [queries.module_path(each) for each in near if each.meta.get("nn_module_stack")]
    sources = [exported_from(each) for each in near if each.meta.get("stack_trace")]
    return CpuNode(queries.op_name(node.target), next(iter(layers), ""), next(filter(None, sources), ""))


def _htp_node(node: Node) -> HtpNode:
    users = [user.name for user in node.users if user.op != "output"]
    return HtpNode(node.name, *cpu_node(node)[:2], users[0] if len(users) == 1 else "")


def _is_delegate(module: Any) -> bool:
    return hasattr(module, "processed_bytes")


def _delegated(modules: list[Any]) -> list[Node]:
    delegates = filter(_is_delegate, modules)
    return [node for delegate in delegates for node in delegate.original_module.graph.nodes if _computes(node)]


def _computes(node: Node) -> bool:
    """Whether the node is an op of the model.

    A node that is bypassed, or that feeds only a dequantization, is part of how a weight is stored.
    """
    stores = is_bypassed(node) or (node.users and all(map(queries.is_dequantize, node.users)))
    return queries.is_op(node) and not stores


def _widths(delegated: list[Node]) -> Widths:
    activations = {bits for node in delegated for bits in _activation_bits(node)}
    weights = {bits for node in delegated if (bits := _weight_bits(node))}
    return Widths(tuple(sorted(filter(None, activations))), tuple(sorted(weights)), fp16=None in activations)


def _activation_bits(node: Node) -> Iterator[int | None]:
    # An op with several results is annotated through them, and one that yields no float through its inputs.
    tensors = [node] if queries.yields_float(node) else node.all_input_nodes
    for tensor in filter(queries.yields_float, tensors):
        carriers = [tensor, *(user for user in tensor.users if queries.op_name(user.target) == "getitem")]
        yield next(filter(None, map(encoding_bits, carriers)), None)


def _weight_bits(node: Node) -> int | None:
    if queries.op_name(node.target) not in ("aten.convolution.default", "aten.linear.default"):
        return None
    weight: Any = node.args[1]
    while not encoding_bits(weight) and not queries.is_dequantize(weight) and weight.all_input_nodes:
        weight = weight.all_input_nodes[0]
    return queries.quantized_bits(weight) if queries.is_dequantize(weight) else encoding_bits(weight)


def check_delegated(program: Program, allow_cpu: Allowed) -> None:
    nodes = program.cpu_nodes or [CpuNode(op, "", "") for op in program.cpu_ops]  # a .pte does not name layers
    if left := [node for node in nodes if not allow_cpu.covers(node.op, node.layer)]:
        raise not_delegated(left, program.log)
    if not program.partitions and not program.cpu_ops:
        raise NotDelegated(
            "nothing was left to run on HTP: the graph only hands its input back. Add an op that computes something.",
            log=program.log,
        )


def not_delegated(nodes: Collection[CpuNode], log: str, advice: str = "") -> NotDelegated:
    ops = {node.op for node in nodes}
    rejected = nativelog.rejections(log)
    unexplained = "the partitioner left it out: it is unsupported, or cut off from the inputs by a CPU op"
    reasons = {op: rejected.get(op, unexplained) for op in sorted(ops)}
    listed = "".join(f"\n  {op}: {reason}" for op, reason in reasons.items())
    message = f"{plural(len(ops), 'op')} did not reach HTP:{listed}\n{advice}".rstrip()
    return NotDelegated(message, ops=reasons, log=log, nodes=tuple(nodes), advice=advice)
