"""Quantizing a captured graph with ExecuTorch's QNN quantizer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Graph, GraphModule, Node

from pytest_qnn.compat import speedups
from pytest_qnn.compat.conversions import convert_op
from pytest_qnn.compat.internals import op_builders, release_models, root_cause
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import InputError, QnnError, QuantizeError
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.interpreter import restored, state_of
from pytest_qnn.graph.layers import LayerPrecisions
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import RawTensor, Tensors, dense_copy
from pytest_qnn.precision import DEFAULT_PRECISION, PRECISIONS, Precision
from pytest_qnn.records import Soc
from pytest_qnn.toolchain import quantized_io
from pytest_qnn.toolchain.quantized_io import Boundary, Range

_BATCHES_KEPT = 4
_BLOCKWISE = ("aten.linear.default", "aten.conv2d.default")
_SCALE_STEPS = 16
_SMALLEST_BLOCK = 16  # blocks of 4 give noise, and those of 8 crash the emulator
_IN_FP16 = "qnn_fp16"
_unknown: dict[object, bool] = {}


@contextlib.contextmanager
def _stage(doing: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except QnnError:
        raise
    except Exception as error:
        root, node = root_cause(error)
        raise QuantizeError(f"quantization failed while {doing}: {root}").blaming(node) from error
    finally:
        release_models()


@dataclass(frozen=True)
class QuantConfig:
    """How to quantize. `quantizer` replaces ours; if it is a function, it is given ours to adjust."""

    soc: Soc
    precision: Precision
    per_channel: bool = True
    block_size: int = 32
    observer: Any = None
    quantizer: Any = None
    qat: bool = False
    calibration: Iterable[Any] | None = dataclasses.field(default=None, repr=False)  # None: the calls themselves
    speed_up: bool = True
    layers: LayerPrecisions = dataclasses.field(default_factory=LayerPrecisions)
    quantized_io: bool | frozenset[str | int] = False
    # Those of another method of the program, whose caches this one must read and write alike.
    cache_ranges: Mapping[Boundary, Range] = dataclasses.field(default_factory=dict)

    @property
    def custom(self) -> bool:
        return self.quantizer is not None

    def precision_at(self, node: Node) -> Precision:
        return self.layers.at(node) or self.precision

    def for_several_batches(self) -> QuantConfig:
        """The backend's default observer, a moving average, all but ignores every batch after the first."""
        from torchao.quantization.pt2e import MinMaxObserver

        return dataclasses.replace(self, observer=self.observer or MinMaxObserver)


@dataclass(frozen=True)
class Calibration:
    """What the quantizer's ranges come from."""

    source: Literal["calibration", "the verified calls", "the module's own runs"]
    batches: int
    observer: str


@dataclass(frozen=True, repr=False)
class Quantized:
    """The graph to lower: fake-quantized, or at fp16 the captured one."""

    captured: Captured
    config: QuantConfig
    graph: GraphModule
    calibration: Calibration | None = None
    batches: Iterable[Tensors] = ()  # a few of the calibration data, should the test's inputs not exercise the ops
    seen: Collection[int] = ()  # a hash of each batch of the calibration data
    # The weights before they were rounded, by their op's name and their place among its operands.
    float_weights: Mapping[tuple[str, int], torch.Tensor] = dataclasses.field(default_factory=dict)
    boundary: Boundary = dataclasses.field(default_factory=Boundary)  # what is to cross it as integers
    cache_ranges: Mapping[Boundary, Range] = dataclasses.field(default_factory=dict)

    def calibrated_on(self, calls: Sequence[Tensors]) -> int:
        """How many of the calls are among the calibration data."""
        if self.calibration and self.calibration.source == "the verified calls":
            return len(calls)
        return sum(hash_of(call) in self.seen for call in calls) if self.seen else 0


def quantize(captured: Captured, config: QuantConfig) -> Quantized:
    signature = captured.signature
    batches: Iterable[Tensors] = (signature.finite(call, "the calibration data") for call in captured.calls)
    if config.calibration is not None:
        batches = calibration_batches(captured, config.calibration)
    if config.precision.weight_bits is None:
        if config.custom:
            raise InputError("a quantizer was given with precision fp16. Pass the precision that it produces.")
        some = itertools.islice(batches, 0 if config.calibration is None else _BATCHES_KEPT)
        return Quantized(captured, config, captured.graph, None, list(some))
    graph = copy_graph(captured.graph)
    quick = config.speed_up and not config.custom
    with speedups.quick_quantization(graph.graph) if quick else contextlib.nullcontext():
        quantized = calibrate(Quantized(captured, config, prepare(graph, config)), batches)
    for part in quantized.graph.modules():
        if isinstance(part, GraphModule):
            part.recompile()
    return quantized


def calibration_batches(captured: Captured, batches: Iterable[Any]) -> Iterator[Tensors]:
    if isinstance(batches, DiskBackedCalls):
        return iter(batches)
    signature = captured.signature
    return signature.calibration(batches, signature.keywords(captured.model), same_shapes=captured.dims is None)


def calibrate(prepared: Quantized, batches: Iterable[Tensors]) -> Quantized:
    config = prepared.config
    liveliest: list[Tensors] = []
    seen: list[int] = []

    def sampled() -> Iterator[Tensors]:
        for batch in batches:
            seen.append(hash_of(batch))
            if config.calibration is not None:
                liveliest[:] = sorted([*liveliest, batch], key=_variety, reverse=True)[:_BATCHES_KEPT]
            yield batch

    weights = {} if config.qat else _observed_weights(prepared.graph)  # training folds its norms in later
    captured = prepared.captured
    boundary = quantized_io.asked_for(config.quantized_io, captured)
    caches = quantized_io.caches_in(captured, boundary)
    observe(prepared.graph, sampled())
    ranges = quantized_io.share_ranges(prepared.graph, caches, config.cache_ranges)
    graph = convert(prepared.graph)
    if config.quantized_io:
        named = config.quantized_io is not True
        boundary = quantized_io.quantized_among(graph, captured, boundary, caches, all_of_them=named)
    if config.layers:
        _chain_widths(graph)
        for op in (op for op in queries.varying_ops(graph) if not config.precision_at(op).weight_bits):
            op.meta["custom"] = {**op.meta.get("custom", {}), _IN_FP16: True}  # copies of the graph keep this part
        graph.recompile()
    observer = getattr(config.observer, "__name__", "the backend's" if config.observer is None else "your own")
    source: Any = "the verified calls" if config.calibration is None else "calibration"
    calibration = Calibration(source if seen else "the module's own runs", len(seen), observer)
    return Quantized(captured, config, graph, calibration, liveliest, set(seen), weights, boundary, ranges)


def hash_of(batch: Tensors) -> int:
    return hash(tuple(map(RawTensor.of, batch)))


def _observed_weights(prepared: GraphModule) -> dict[tuple[str, int], torch.Tensor]:
    return {
        (op.name, op.all_input_nodes.index(observer)): queries.attribute(prepared, stored).detach()
        for stored in prepared.graph.find_nodes(op="get_attr")
        for observer in stored.users
        if observer.op == "call_module"
        for op in observer.users
    }


def _variety(batch: Tensors) -> float:
    """The share of values that differ from the next one. Silence has none."""
    return sum(float((x.flatten() != x.flatten().roll(1)).float().mean()) for x in batch)


def _chain_widths(module: GraphModule) -> None:
    """The backend gives a tensor one encoding. An input of layers of two widths gets the finer, and is converted."""
    for node in list(module.graph.nodes):
        quantizers = sorted(filter(queries.is_quantize, node.users), key=queries.quantized_bits, reverse=True)
        if coarser := [q for q in quantizers if queries.quantized_bits(q) < queries.quantized_bits(quantizers[0])]:
            min(quantizers).prepend(quantizers[0])
            for quantizer in coarser:
                with module.graph.inserting_before(quantizer):
                    quantizer.replace_input_with(node, module.graph.node_copy(next(iter(quantizers[0].users))))


def _make_quantizer(config: QuantConfig) -> Any:
    from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

    if config.precision.weight_bits is None:
        raise InputError("fp16 is not quantized. Choose a quantized precision, or lower the module directly.")
    with _stage("making the quantizer"):
        quantizer = QnnQuantizer(soc_model=QcomChipset[config.soc.name])
        options = {"is_qat": config.qat, "act_observer": config.observer}
        options |= {"is_conv_per_channel": config.per_channel, "is_linear_per_channel": config.per_channel}
        quantizer.set_default_quant_config(QuantDtype[f"use_{config.precision.name}"], **options)
        others = dict.fromkeys(precision for _, precision in config.layers.by_path if precision.weight_bits)
        quantizer.set_submodule_qconfig_list(
            [
                (
                    lambda node, its=each: config.layers.at(node) == its,
                    ModuleQConfig(QuantDtype[f"use_{each.name}"], **options),
                )
                for each in others
            ]
        )
    annotate = quantizer.annotate

    def annotate_all_but_fp16(module: GraphModule) -> Any:
        """The nodes are known only now, since the backend's passes have replaced some."""
        in_fp16 = [node.name for node in module.graph.nodes if not config.precision_at(node).weight_bits]
        quantizer.add_discard_nodes([*quantizer.discard_nodes, *in_fp16])
        return annotate(module)

    if config.layers:
        quantizer.annotate = annotate_all_but_fp16
    return quantizer


def _block_sizes(module: GraphModule, config: QuantConfig) -> dict[str, tuple[int, ...]]:
    """Blocks of input channels for each linear and 2-D convolution, as the quantizer wants them."""
    sizes = {}
    size = config.block_size
    for node in (node for node in module.graph.nodes if config.precision_at(node).blockwise):
        if not (isinstance(size, int) and size > 0 and size % _SMALLEST_BLOCK == 0):
            raise InputError(
                f"block_size={size!r} cannot work: HTP takes only blocks of a multiple of {_SMALLEST_BLOCK} channels. "
                "Pass block_size=16 or 32, or use 16a4w."
            )
        if queries.op_name(node.target) in _BLOCKWISE:
            shape = queries.values(node.args[1])[0].shape
            if shape[1] % size:
                raise InputError(
                    f"{queries.module_path(node) or node.name} has {shape[1]} input channels, which do not split into "
                    f"blocks of {size}. Pass a block_size that divides them, or use 16a4w."
                ).blaming(node)
            sizes[node.name] = (1, size, *[1] * (len(shape) - 2))
    return sizes


def prepare(module: GraphModule, config: QuantConfig) -> GraphModule:
    """Insert observers, in place."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

    quantizer = config.quantizer
    if hasattr(quantizer, "annotate") and config.layers:
        raise InputError("layer_precision cannot change a quantizer of your own. Drop one of the two.")
    if not hasattr(quantizer, "annotate"):
        quantizer = _make_quantizer(config)
        quantizer.set_block_size_map(_block_sizes(module, config))
        if config.quantizer is not None:
            with _stage("adjusting the quantizer"):
                quantizer = config.quantizer(quantizer) or quantizer
    with _stage("annotating the graph"):
        prepared: GraphModule = (prepare_qat_pt2e if config.qat else prepare_pt2e)(module, quantizer)
    return prepared


def is_unknown(op: Node, soc: Soc) -> bool:
    """Whether the backend has no builder for the op, and its quantizer neither a rule nor a decomposition."""
    if op.target not in _unknown:
        with quiet():
            is_known = queries.op_name(op.target) in op_builders() or op.target in _default_quantizer(soc).supported_ops
            _unknown[op.target] = not is_known and _survives_the_passes(op, soc)
    return _unknown[op.target]


@functools.cache
def _default_quantizer(soc: Soc) -> Any:
    return _make_quantizer(QuantConfig(soc, PRECISIONS[DEFAULT_PRECISION]))


def _survives_the_passes(op: Node, soc: Soc) -> bool:
    """Whether the op is still there after the passes that come before the annotation."""
    graph = Graph()
    operands = {node: graph.placeholder(node.name) for node in op.all_input_nodes}
    graph.output(graph.node_copy(op, operands.__getitem__))
    try:
        examples = tuple(torch.ones(x.shape, dtype=x.dtype) for node in operands for x in queries.values(node))
        alone = torch.export.export(GraphModule({}, graph), examples, strict=False).module(check_guards=False)
        alone = _default_quantizer(soc).transform_for_annotation(alone)
    except Exception:  # a pass that fails on the op knows it
        return False
    return bool(alone.graph.find_nodes(op="call_function", target=op.target))


def observe(prepared: GraphModule, batches: Iterable[Tensors]) -> None:
    """Calibrate, and leave the module's own state as it was."""
    with torch.no_grad(), restored(state_of(prepared)), contextlib.ExitStack() as stack:
        for index, batch in enumerate(batches):
            if index == 1:
                stack.enter_context(_passing_over_weights(prepared))
            with _stage(f"calibrating on batch {index}"):
                prepared(*map(dense_copy, batch))
    _refuse_unusable_ranges(prepared)


@contextlib.contextmanager
def _passing_over_weights(prepared: GraphModule) -> Iterator[None]:
    """Spare each min-max observer the weights that it has seen. In a language model, they take most of its time."""
    from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver

    constants = set(prepared.graph.find_nodes(op="get_attr")) - queries.mutated_roots(prepared)
    weights = {id(queries.attribute(prepared, node)) for node in constants}
    observers = {
        prepared.get_submodule(str(x.target)) for node in constants for x in node.users if x.op == "call_module"
    }
    observers = {each for each in observers if type(each) in (MinMaxObserver, PerChannelMinMaxObserver)}
    for each in observers:
        vars(each)["forward"] = lambda x, forward=each.forward: x if id(x) in weights else forward(x)
    try:
        yield
    finally:
        for each in observers:
            del each.forward


def convert(prepared: GraphModule) -> GraphModule:
    """Turn the observed ranges into a fake-quantized graph."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    with _stage("converting the graph"):
        converted: GraphModule = convert_pt2e(prepared)
    _refuse_quantized_integers(converted)
    _round_block_scales(converted)
    for node in filter(queries.is_op, converted.graph.nodes):
        # An op without a stack trace is taken for one that lowering has made, and for a part of its neighbour.
        node.meta.setdefault("stack_trace", "made by a pass of the quantizer")
    return converted


def _round_block_scales(module: GraphModule) -> None:
    """Lowering keeps each in sixteenths of its channel's largest, so the reference must have them so too."""
    for node in filter(queries.has_exact_block_scales, module.graph.nodes):
        weight, scale, *_ = node.all_input_nodes
        if weight.op == scale.op == "get_attr" and all(
            queries.op_name(user.target) in _BLOCKWISE for user in node.users
        ):
            scales = queries.attribute(module, scale)
            unit = scales.amax(tuple(range(1, scales.dim())), keepdim=True) / _SCALE_STEPS
            scales.data = (scales / unit).round().clamp(1, _SCALE_STEPS) * unit
            node.meta[queries.SCALES_ROUNDED] = True


def _refuse_quantized_integers(module: GraphModule) -> None:
    """Some of the quantizer's rules do not look at the type, and the graph that they leave cannot run."""
    for node in filter(queries.is_quantize, module.graph.nodes):
        if queries.values(source := node.all_input_nodes[0]) and not queries.yields_float(source):
            op = next(user for dequantize in node.users for user in dequantize.users)
            message = f"the quantizer takes the integers that {queries.op_name(op.target)} is given for floats."
            raise QuantizeError(f"{message} Rewrite the op, or test the module at fp16.").blaming(op)


def _refuse_unusable_ranges(prepared: GraphModule) -> None:
    varying = queries.input_dependent(prepared)
    seen = []
    for node in prepared.graph.nodes:
        observer = prepared.get_submodule(node.target) if node.op == "call_module" and node in varying else None
        low = getattr(observer, "min_val", None)
        high = getattr(observer, "max_val", None)
        if low is None or high is None or not queries.yields_float(node.args[0]):
            continue
        seen.append(low.numel() > 0 and not (low > high).any())
        if seen[-1] and not (low.isfinite().all() and high.isfinite().all()):
            raise InputError(
                f"{queries.op_name(node.args[0].target)} gives NaN or inf on the calibration data, which has no "
                "quantized range. Calibrate on inputs within the op's domain."
            ).blaming(node.args[0])
    if seen and not any(seen):
        raise InputError("there was no calibration data. Pass at least one batch; a used-up generator has none.")


def with_conversions(module: Any) -> Any:
    """What is lowered in the module's place: itself, unless `layer_precision` has left some of its layers in fp16."""
    if isinstance(module, Mapping):
        return {name: with_conversions(each) for name, each in module.items()}
    if not (isinstance(module, GraphModule) and any(map(_is_left_in_fp16, module.graph.nodes))):
        return module
    module = copy_graph(module)
    varying = queries.input_dependent(module, state=True)
    in_float: set[Node] = set()
    for node in list(module.graph.nodes):
        if queries.is_quantize(node) or node.op == "output":
            continue
        # The quantizer has no rule for some ops, and these hand a float result on.
        if _is_left_in_fp16(node) or any(source in in_float and _is_float(source) for source in node.all_input_nodes):
            in_float.add(node)
    held_in_float = in_float | {x for op in in_float for x in op.all_input_nodes if x.op != "call_function"}
    for node in list(module.graph.nodes):
        for source in (x for x in node.all_input_nodes if x in varying and _is_float(x)):
            enters = node in in_float and source not in in_float and source.op == "call_function"
            if enters or (queries.is_quantize(node) and source in held_in_float):
                with module.graph.inserting_before(node):
                    converted = module.graph.call_function(convert_op(), (source,))
                converted.meta = {key: source.meta[key] for key in ("val", "nn_module_stack") if key in source.meta}
                node.replace_input_with(source, converted)
    module.recompile()
    return module


def _is_left_in_fp16(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(_IN_FP16))


def _is_float(node: Node) -> bool:
    return queries.is_dequantize(node) or queries.yields_float(node)
