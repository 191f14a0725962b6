"""Faults of options, of control flow and of the backend's utilities."""

from pytest_qnn.errors import ExecutionError, LoweringError, QuantizeError
from pytest_qnn.faults.entry import CRASHED, Entry

_AN_OPTION = "it comes from an option, and not from the module"
_A_UTILITY = "it comes from a utility, and not from the module"

ENTRIES = [
    Entry(
        "block-weights-dirty-heap",
        "",
        "in your own export, a linear with block weights and more inputs than outputs may give 18 dB, or 0 dB",
        "ship the program from `--qnn-save-programs`, whose scales the plugin pads, or write it as a 1x1 convolution",
        when=None,
        precisions=("16a4w_block",),
        cause="the compiler reads `in_features` scales where there are `out_features`, and so reads stale memory",
        no_rewrite="it comes from the state of the process that compiles",
    ),
    Entry(
        "cond",
        "cond",
        "torch.cond makes a pass raise",
        "compute both branches, and choose with `torch.where(condition, a, b)`",
        errors=(LoweringError, QuantizeError),
        says="KeyError|higher_order|cond",
    ),
    Entry(
        "discard-per-channel-convolution",
        "",
        "add_discard_ops should leave a convolution in float, and ignores one that is per channel",
        "name its node instead: `quantizer.add_discard_nodes(['conv2d'])`",
        when=None,
        errors=(),
        no_rewrite=_A_UTILITY,
    ),
    Entry(
        "dynamic-shape-below-bound",
        "",
        "an input below its dynamic bound should run, and fails with QNN error 6004",
        "pad the input to the bound with `F.pad`, or lower a method for each size",
        when=lambda s: s.captured.dims is not None and len({tuple(x.shape for x in c) for c in s.captured.calls}) > 1,
        errors=(ExecutionError,),
        no_rewrite=_AN_OPTION,
        says="6004",
    ),
    Entry(
        "multi-soc-binary",
        "",
        "the emulator should load its SoC's context, but looks only for SM8350's, and crashes if that is there",
        "test each SoC's own program, without `more_socs`",
        when=lambda s: s.options.get("more_socs"),
        errors=(ExecutionError,),
        no_rewrite=_AN_OPTION,
    ),
    Entry(
        "rewritten-observer-before-bias",
        "",
        "after rewrite_prepared_observer, a bias keeps the scale of the old observer: under 30 dB",
        "choose the observer before preparing, with `observer=` or `quantizer=`",
        when=None,
        no_rewrite=_A_UTILITY,
    ),
    Entry(
        "state-in-the-delegate",
        "",
        "a mutable buffer in the delegate starts from uninitialised memory, not from its value",
        "keep it outside, as by default: `lowering_options={'skip_mutable_buffer': True}`",
        when=lambda s: s.options.get("skip_mutable_buffer") is False and s.has_state,
        no_rewrite=_AN_OPTION,
    ),
    Entry(
        "weight-sharing",
        "",
        "a context with shared weights should run, and crashes the emulator",
        "on the emulator, test with `compiler_options={'use_weight_sharing': False}`",
        when=lambda s: s.options.get("use_weight_sharing"),
        errors=(ExecutionError,),
        no_rewrite=_AN_OPTION,
        says=CRASHED,
    ),
]
