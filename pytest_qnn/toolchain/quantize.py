"""Quantizing a captured graph with ExecuTorch's QNN quantizer, and checking that it really happened."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.errors import InputError, QnnError, QuantizeError, summarize
from pytest_qnn.precision import Precision
from pytest_qnn.socs import Soc
from pytest_qnn.tensors import Tensors, dense_copy
from pytest_qnn.toolchain import graphs, shortcuts
from pytest_qnn.toolchain.capture import restored, state_of
from pytest_qnn.toolchain.loading import quiet


@contextlib.contextmanager
def _stage(doing: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except QnnError:
        raise
    except Exception as error:
        raise QuantizeError(f"quantization failed while {doing}: {summarize(error)}") from error
    finally:
        shortcuts.release_models()


@dataclass(frozen=True)
class Scheme:
    """How to quantize. `quantizer` replaces ours; if it is a function, it is given ours to adjust."""

    precision: Precision
    per_channel: bool = True
    block_size: int = 32
    observer: Any = None
    quantizer: Any = None
    qat: bool = False

    def for_several_batches(self) -> Scheme:
        """The backend's default observer, a moving average, all but ignores every batch after the first."""
        from torchao.quantization.pt2e import MinMaxObserver

        return dataclasses.replace(self, observer=self.observer or MinMaxObserver)


def _make_quantizer(soc: Soc, scheme: Scheme) -> Any:
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

    if scheme.precision.weight_bits is None:
        raise InputError("fp16 is not quantized. Choose a quantized precision, or lower the module directly.")
    with _stage("making the quantizer"):
        quantizer = QnnQuantizer(soc_model=QcomChipset[soc.name])
        quantizer.set_default_quant_config(
            QuantDtype[f"use_{scheme.precision.name}"],
            is_qat=scheme.qat,
            is_conv_per_channel=scheme.per_channel,
            is_linear_per_channel=scheme.per_channel,
            act_observer=scheme.observer,
        )
    return quantizer


def _block_sizes(module: GraphModule, size: int) -> dict[str, tuple[int, ...]]:
    """Blocks of `size` input channels for each linear and 2-D convolution, as the quantizer wants them."""
    sizes = {}
    for node in module.graph.nodes:
        if graphs.op_name(node.target) in ("aten.linear.default", "aten.conv2d.default"):
            shape = graphs.values(node.args[1])[0].shape
            if size < 1 or shape[1] % size:
                raise InputError(
                    f"{graphs.module_path(node) or node.name} has {shape[1]} input channels, which do not split into "
                    f"blocks of {size}. Pass a block_size that divides them, or use 16a4w."
                )
            sizes[node.name] = (1, size, *[1] * (len(shape) - 2))
    return sizes


def prepare(module: GraphModule, soc: Soc, scheme: Scheme) -> GraphModule:
    """Insert observers, in place."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

    quantizer = scheme.quantizer
    if not hasattr(quantizer, "annotate"):
        quantizer = _make_quantizer(soc, scheme)
        if scheme.precision.blockwise:
            quantizer.set_block_size_map(_block_sizes(module, scheme.block_size))
        if scheme.quantizer is not None:
            with _stage("adjusting the quantizer"):
                quantizer = scheme.quantizer(quantizer) or quantizer
    with _stage("annotating the graph"):
        prepared: GraphModule = (prepare_qat_pt2e if scheme.qat else prepare_pt2e)(module, quantizer)
    return prepared


def convert(prepared: GraphModule, batches: Iterable[Tensors]) -> GraphModule:
    """Calibrate, leaving the module's own state as it was, and turn the observed ranges into a fake-quantized graph."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    with torch.no_grad(), restored(state_of(prepared)):
        for index, batch in enumerate(batches):
            with _stage(f"calibrating on batch {index}"):
                prepared(*map(dense_copy, batch))
    _refuse_unusable_ranges(prepared)
    with _stage("converting the graph"):
        converted: GraphModule = convert_pt2e(prepared)
    return converted


def weight_bits(module: GraphModule) -> dict[Node, int | None]:
    """For each convolution and linear with a constant weight: the weight's bits, or None if it is float."""
    varying = graphs.input_dependent(module)
    weighted = [node for node in module.graph.nodes if graphs.op_name(node.target).startswith(graphs.WEIGHTED)]
    return {
        node: graphs.quantized_bits(node.args[1]) if graphs.is_dequantize(node.args[1]) else None
        for node in weighted
        if node.args[1] not in varying
    }


def activation_bits(module: GraphModule) -> set[int]:
    varying = graphs.input_dependent(module)
    return {graphs.quantized_bits(node) for node in varying if graphs.is_quantize(node) and _is_activation(node)}


def check_quantized(module: GraphModule, precision: Precision, *, custom: bool, exempt: Collection[str]) -> None:
    """HTP runs whatever the quantizer passed over in fp16, and the test would be green for the wrong reason."""
    weights, activations = weight_bits(module), activation_bits(module)
    problems = []
    if precision.activation_bits is None:
        if not any(weights.values()):
            problems.append("it has no convolution or linear weight to quantize; use fp16")
    elif activations and precision.activation_bits not in activations:
        problems.append(f"its activations have {min(activations)} bits; pass the precision that the quantizer gives")
    elif (left := sorted(_float_ops(module) - set(exempt))) and not (custom and activations):
        problems.append(f"{', '.join(left)} stayed in float; test it at fp16, or name it in allow_float")
    if custom and (widths := set(filter(None, weights.values()))) and precision.weight_bits not in widths:
        problems.append(f"its weights have {min(widths)} bits; pass the precision that the quantizer gives")
    for node, bits in weights.items():
        if not custom and bits != precision.weight_bits and graphs.op_name(node.target) not in exempt:
            got = f"has {bits} bits" if bits else "stayed in float"
            problems.append(
                f"the weight of {graphs.op_name(node.target)} {got}; name the op in allow_float to accept it"
            )
    if problems:
        raise QuantizeError(f"the module was not quantized to {precision.name}: " + ". Also, ".join(problems[:4]) + ".")


def _is_activation(quantize: Node) -> bool:
    return not any(
        graphs.op_name(op.target).startswith(graphs.WEIGHTED) and dequantize in op.args[1:]
        for dequantize in quantize.users
        for op in dequantize.users
    )


def _float_ops(module: GraphModule) -> set[str]:
    """The ops that compute floats from the input and touch no quantized tensor."""

    def quantized_after(node: Node) -> bool:
        return any(
            graphs.is_quantize(user) or (not graphs.is_op(user) and quantized_after(user)) for user in node.users
        )

    return {
        graphs.op_name(node.target)
        for node in graphs.input_dependent(module)
        if graphs.is_op(node)
        and graphs.yields_float(node)
        and not any(map(graphs.is_dequantize, node.all_input_nodes))
        and not quantized_after(node)
    }


def _refuse_unusable_ranges(prepared: GraphModule) -> None:
    varying = graphs.input_dependent(prepared)
    seen = []
    for node in prepared.graph.nodes:
        observer = prepared.get_submodule(node.target) if node.op == "call_module" and node in varying else None
        low, high = getattr(observer, "min_val", None), getattr(observer, "max_val", None)
        if low is None or high is None or not graphs.yields_float(node.args[0]):
            continue
        seen.append(low.numel() > 0 and not (low > high).any())
        if seen[-1] and not (low.isfinite().all() and high.isfinite().all()):
            raise InputError(
                f"{graphs.op_name(node.args[0].target)} gives NaN or inf on the calibration data, which has no "
                "quantized range. Calibrate on inputs within the op's domain."
            )
    if seen and not any(seen):
        raise InputError("there was no calibration data. Pass at least one batch; a used-up generator has none.")
