"""Patches to torch, torchao and ExecuTorch that save time.

The equivalence check compares what they compile with the stock path. Each asks `is_on` before it imports what it
patches. Those around quantizing are undone afterwards. The CPU's vendor stays set, and the other lasting patches are
made in the forked child that lowers one module, so what they remember cannot outlive a custom op registered later.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from pytest_qnn.compat.digests import Speedup, is_on
from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.compat.quiet import quiet

_MATCHED_BY_SOURCE = tuple(
    f"aten.{name}." for name in ("max", "min", "avg_pool1d", "adaptive_avg_pool1d", "stack", "unbind")
)
_ARITHMETIC = ("aten.add", "aten.sub", "aten.rsub", "aten.mul", "aten.div")
_FP16_MAX = 65504
_decoded_options: dict[bytes, Any] = {}


def _if_on(speedup: Speedup) -> Callable[[Callable[..., Iterator[None]]], Callable[..., AbstractContextManager[None]]]:
    """As `contextlib.contextmanager`, for a context that does nothing where the speed-up is off."""

    def decorate(patch: Callable[..., Iterator[None]]) -> Callable[..., AbstractContextManager[None]]:
        patching = contextlib.contextmanager(patch)
        return lambda *args, **kwargs: patching(*args, **kwargs) if is_on(speedup) else contextlib.nullcontext()

    return decorate


def tell_cpu_vendor(is_amd: bool) -> None:
    """Tell ExecuTorch the CPU's vendor. It would ask py-cpuinfo, which takes over a second."""
    if is_on(Speedup.CPU_VENDOR):
        from executorch.backends.qualcomm.utils import qnn_sdk_setup

        qnn_sdk_setup._vendor_is_amd = is_amd


def lowers_like_strict_export(module: Any) -> bool:
    """Whether a graph from non-strict export will do.

    Only strict export records which Python function each node came from, and a few passes match on that:
    those for these ops, and the one that tames infinite scalars in arithmetic.
    """
    for node in module.graph.nodes:
        huge = any(isinstance(arg, int | float) and abs(arg) >= _FP16_MAX for arg in node.args)
        name = str(node.target)
        if name.startswith(_MATCHED_BY_SOURCE) or (huge and name.startswith(_ARITHMETIC)):
            return False
    return is_on(Speedup.EXPORT)


@_if_on(Speedup.EXPORT)
def quick_export(captured: Any) -> Iterator[None]:
    """Make the lowering's own export non-strict.

    Lowering exports a captured graph again, and strictly, which takes up to a third of its time.
    """
    export = torch.export.export
    nodes = list(captured.graph.nodes)
    flat = not any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in nodes)
    sourced = any(_may_be_matched(source) for node in nodes for _, source in node.meta.get("source_fn_stack") or ())
    # Traced in this way, a buffer that the graph writes to comes to require a gradient, and a later pass raises.
    stateful = any(node.target is torch.ops.aten.copy_.default for node in nodes)
    alike = flat and not sourced and not stateful and lowers_like_strict_export(captured)

    def export_quickly(module: Any, *args: Any, **options: Any) -> Any:
        if alike and module is captured:
            options["strict"] = False
        return export(module, *args, **options)

    with mock.patch.object(torch.export, "export", export_quickly):
        yield


def _may_be_matched(source: object) -> bool:
    """The quantizer gives a source to each linear, and to each op of those that it splits, such as attention."""
    if isinstance(source, torch._ops.OpOverload):
        return str(source).startswith((*_MATCHED_BY_SOURCE, "aten.matmul."))
    return source is not torch.nn.Linear


def decode_ahead(specs: Any) -> None:
    """Decode the compiler options now, so that children forked later inherit them. Each decoding starts flatc."""
    if is_on(Speedup.OPTIONS) and (data := specs[0].value) not in _decoded_options:
        from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option

        _decoded_options[data] = flatbuffer_to_option(data)


@functools.cache
@mkldnn_off_on_amd()
def warm_up() -> None:
    """Do the first lowering's imports and table building here, or every child would do them again."""
    # Nothing that it makes is used, so on a release where it fails, only time is lost.
    with quiet(), torch.random.fork_rng(devices=[]), contextlib.suppress(Exception), quick_decompositions():
        from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
        from executorch.backends.qualcomm.utils.utils import qnn_edge_config
        from executorch.exir import to_edge

        model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.ReLU())
        inputs = (torch.ones(1, 1, 2, 2),)
        graph = torch.export.export(model, inputs).module(check_guards=False)
        program = torch.export.export(graph, inputs, strict=True)
        passes = get_qnn_pass_manager_cls()()
        program = passes.transform_for_export_pipeline(program)
        edge = to_edge(program, compile_config=qnn_edge_config())
        edge.transform(passes.get_to_edge_transform_passes(program))
        to_edge(program).to_executorch()
    gc.collect()
    gc.freeze()


def patch_child() -> None:
    """Decode the compiler options once, not dozens of times."""
    if not is_on(Speedup.OPTIONS):
        return
    from executorch.backends.qualcomm.serialization import qc_schema_serialize

    decode = qc_schema_serialize._convert_to_object

    def decode_once(data: bytes, *schema: Any) -> Any:
        if data not in _decoded_options:
            _decoded_options[data] = decode(data, *schema)
        return copy.deepcopy(_decoded_options[data])

    qc_schema_serialize._convert_to_object = decode_once


@_if_on(Speedup.REGISTRY)
def quick_decompositions() -> Iterator[None]:
    """Make repeated decompositions cheap.

    Each `run_decompositions` scans the op registry, and registers a kernel for each of some thousand ops.
    """
    from torch._export import utils
    from torch.export import exported_program

    stock_py_impl = torch._ops.OperatorBase.py_impl

    # Called 36,000 times per lowering, and the stock one spends its time evaluating type annotations.
    def py_impl(op: Any, key: Any) -> Any:
        if type(key) is not torch._C.DispatchKey or key in op.py_kernels:
            return stock_py_impl(op, key)

        def register(kernel: Any) -> Any:
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()
            return kernel

        return register

    is_preservable = functools.cache(utils._is_preservable_cia_op)
    with (
        mock.patch.object(torch._ops.OperatorBase, "py_impl", py_impl),
        mock.patch.object(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops)),
        mock.patch.object(utils, "_is_preservable_cia_op", is_preservable),
        mock.patch.object(exported_program, "_is_preservable_cia_op", is_preservable),
    ):
        yield


@contextlib.contextmanager
def quick_quantization(graph: Any) -> Iterator[None]:
    """Speed up torchao in the user's process, for as long as our own quantizer works on this graph."""
    with deferred_code(untraced=graph), quick_decompositions(), _quick_batch_norm():
        yield


@_if_on(Speedup.BATCH_NORM)
def _quick_batch_norm() -> Iterator[None]:
    from torchao.quantization.pt2e import qat_utils

    fold = qat_utils._fold_conv_bn_qat_helper

    def idle(*_: Any, **__: Any) -> list[Any]:
        return []

    # For any BatchNorm, torchao spends a minute exporting QAT patterns. In each, it follows a division or a sum.
    def fold_only_what_can_match(module: Any, *args: Any, **kwargs: Any) -> Any:
        sources = [str(node.args[0].target) for node in module.graph.nodes if qat_utils._is_bn_node(node)]
        if any(source.startswith(_ARITHMETIC) for source in sources):
            return fold(module, *args, **kwargs)
        with mock.patch.multiple(qat_utils, _get_aten_graph_module_for_pattern=idle, replace_pattern_with_filters=idle):
            return fold(module, *args, **kwargs)

    with mock.patch.object(qat_utils, "_fold_conv_bn_qat_helper", fold_only_what_can_match):
        yield


@_if_on(Speedup.CODE)
def deferred_code(untraced: Any = None) -> Iterator[None]:
    """Generate a graph's Python code only when it is needed.

    Passes regenerate a graph's Python code some 440 times per lowering, and hardly any of it is run.
    """
    from torch.fx import GraphModule
    from torch.fx.graph import _PyTreeCodeGen

    generate = GraphModule.recompile

    def run_fresh(module: Any, *args: Any, **kwargs: Any) -> Any:
        generate(module)
        return module.forward(*args, **kwargs)

    def recompile(module: Any) -> Any:
        # Export reads the signature of a module that it traces.
        if isinstance(module._graph._codegen, _PyTreeCodeGen) and module._graph is not untraced:
            return generate(module)
        type(module).forward = run_fresh  # each GraphModule has a class of its own
        return None

    def code(module: Any) -> Any:
        if type(module).forward is run_fresh:
            generate(module)
        return module._code

    with mock.patch.multiple(GraphModule, recompile=recompile, code=property(code)):
        yield


class SharedEdge:
    """Lowers one module for several SoCs, running the passes before the partitioner only once.

    The first SoC goes through ExecuTorch's own entry point, and the edge program is noted on the way.
    """

    def __init__(self, stock_lowering: Callable[[Any], Any], partitioner_options: dict[str, Any]) -> None:
        self._stock_lowering = stock_lowering
        self._partitioner_options = partitioner_options
        self._edge: Any = None
        self._annotations: dict[Any, dict[str, Any]] = {}
        self._weights: object = None

    def lower(self, specs: Any) -> Any:
        if not is_on(Speedup.SHARED_PASSES):
            return self._stock_lowering(specs)
        from executorch.backends.qualcomm.utils import utils
        from executorch.exir.program import _program

        if self._edge is None or self._weights != _weight_versions(self._edge):
            return self._lower_and_note(specs)
        for node, noted in self._annotations.items():  # BatchNorm's builder, for one, rewrites a scale in place
            node.meta.update({key: copy.copy(value) for key, value in noted.items()})
        methods = self._edge.methods
        ready = mock.patch.object(_program, "_gen_edge_manager_for_partitioners", lambda *_: self._edge)
        with ready, utils.QnnManagerContext(dict.fromkeys(methods, specs)):
            return _program.to_edge_transform_and_lower(
                {name: self._edge.exported_program(name) for name in methods},
                partitioner={name: [utils.QnnPartitioner(specs, **self._partitioner_options)] for name in methods},
                compile_config=utils.qnn_edge_config(),
            )

    def _lower_and_note(self, specs: Any) -> Any:
        from executorch.exir import EdgeProgramManager

        to_backend = EdgeProgramManager.to_backend

        def note(edge: Any, partitioner: Any) -> Any:
            if self._edge is None and not _a_pass_sees_the_soc():
                self._edge = edge
                self._weights = _weight_versions(edge)
                self._annotations = {
                    node: {key: copy.copy(value) for key, value in node.meta.items() if type(value) in (dict, list)}
                    for name in edge.methods
                    for node in edge.exported_program(name).graph.nodes
                }
            return to_backend(edge, partitioner)

        with mock.patch.object(EdgeProgramManager, "to_backend", note):
            return self._stock_lowering(specs)


def _weight_versions(edge: Any) -> object:
    """Return a value that stands for the state of the weights.

    It changes if a lowering writes to a weight or drops one, and then the edge program is of no more use.
    """
    programs = [edge.exported_program(name) for name in sorted(edge.methods)]
    return [
        (name, id(tensor), getattr(tensor, "_version", 0))
        for program in programs
        for name, tensor in (*program.state_dict.items(), *program.constants.items())
    ]


def _a_pass_sees_the_soc() -> bool:
    """Whether any pass depends on the SoC, which reaches a pass only through a `compiler_specs` argument."""
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls

    passes = get_qnn_pass_manager_cls().get_default_pass_activations()
    return any("compiler_specs" in inspect.signature(kind.__init__).parameters for kind, _ in passes)
