"""Faults of options, of outputs, of control flow and of the backend's utilities."""

from __future__ import annotations

from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, QuantizeError
from pytest_qnn.faults.deferred import OpView, Tensor, kinds, queries, torch
from pytest_qnn.faults.entry import EIGHT_BITS, Entry
from pytest_qnn.faults.rewrite import Unsupported, replace_with
from pytest_qnn.faults.symptoms import CRASHED

_INDEXING = "embedding gather index index_add index_copy index_put index_select one_hot scatter scatter_add take"
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_A_UTILITY = "it comes from a utility, and not from the module"
_AN_OPTION = "it comes from an option, and not from the module"
BLOCK_WEIGHTS_DIRTY_HEAP = Entry(
    "block-weights-dirty-heap",
    "",
    "in your own export, a linear with block weights and more inputs than outputs may give 18 dB, or 0 dB",
    "ship the program from `--qnn-save-programs`, whose scales the plugin pads, or write it as a 1x1 convolution",
    when=None,
    precisions=("16a4w_block",),
    cause="the compiler reads `in_features` scales where there are `out_features`, and so reads stale memory",
    no_rewrite="it comes from the state of the process that compiles",
)


def _compute_both_branches(op: OpView, condition: Tensor, one: Any, other: Any, operands: Any) -> Any:
    for node in (*one.graph.nodes, *other.graph.nodes):
        name = kinds.short_name(node.target)
        if name in _INDEXING.split() or (name in _DIVISIONS and not queries.yields_float(node)):
            raise Unsupported(f"a branch has {name}, which can fail on the inputs that the condition keeps from it")
    return [torch.where(condition, *pair) for pair in zip(one(*operands), other(*operands), strict=True)]


COND = Entry(
    "cond",
    "cond",
    "torch.cond makes a pass raise",
    "compute both branches, and choose with `torch.where(condition, a, b)`",
    errors=(LoweringError, QuantizeError),
    says="KeyError|higher_order|cond",
    rewrite=replace_with(_compute_both_branches),
    example=lambda: (lambda x: torch.cond(x.sum((0, 1), True) > 0, torch.sigmoid, torch.tanh, (x,)), torch.randn(4, 5)),
)
DISCARD_PER_CHANNEL_CONVOLUTION = Entry(
    "discard-per-channel-convolution",
    "",
    "add_discard_ops should leave a convolution in float, and ignores one that is per channel",
    "name its node instead: `quantizer.add_discard_nodes(['conv2d'])`",
    when=None,
    errors=(),
    no_rewrite=_A_UTILITY,
)


def _has_calls_of_several_shapes(op: OpView) -> bool:
    captured = op.context.captured
    return captured.dims is not None and len({tuple(x.shape for x in call) for call in captured.calls}) > 1


DYNAMIC_SHAPE_BELOW_BOUND = Entry(
    "dynamic-shape-below-bound",
    "",
    "an input below its dynamic bound should run, and fails with QNN error 6004",
    "pad the input to the bound with `F.pad`, or lower a method for each size",
    when=_has_calls_of_several_shapes,
    errors=(ExecutionError,),
    no_rewrite=_AN_OPTION,
    says="6004",
)
MULTI_SOC_BINARY = Entry(
    "multi-soc-binary",
    "",
    "the emulator should load its SoC's context, but looks only for SM8350's, and crashes if that is there",
    "test each SoC's own program, without `more_socs`",
    when=lambda op: op.context.options.get("more_socs"),
    errors=(ExecutionError,),
    no_rewrite=_AN_OPTION,
)
REWRITTEN_OBSERVER_BEFORE_BIAS = Entry(
    "rewritten-observer-before-bias",
    "",
    "after rewrite_prepared_observer, a bias keeps the scale of the old observer: under 30 dB",
    "choose the observer before preparing, with `observer=` or `quantizer=`",
    when=None,
    no_rewrite=_A_UTILITY,
)
STATE_IN_THE_DELEGATE = Entry(
    "state-in-the-delegate",
    "",
    "a mutable buffer in the delegate starts from uninitialised memory, not from its value",
    "keep it outside, as by default: `lowering_options={'skip_mutable_buffer': True}`",
    when=lambda op: (
        op.context.options.get("skip_mutable_buffer") is False and queries.mutated_roots(op.context.captured.graph)
    ),
    no_rewrite=_AN_OPTION,
)
WEIGHT_SHARING = Entry(
    "weight-sharing",
    "",
    "a context with shared weights should run, and crashes the emulator",
    "on the emulator, test with `compiler_options={'use_weight_sharing': False}`",
    when=lambda op: op.context.options.get("use_weight_sharing"),
    errors=(ExecutionError,),
    no_rewrite=_AN_OPTION,
    says=CRASHED,
)
LARGE_8_BIT_OUTPUT = Entry(
    "large-8-bit-output",
    "",
    "an output of 8,192 values or more can have a quarter of them one step too high, as a layer norm's does",
    "return it flat, as `y.reshape(-1)`, and give it its shape on the host",
    when=None,
    precisions=EIGHT_BITS,
    errors=(),
    no_rewrite="it takes another output shape, which is the caller's to change",
)
