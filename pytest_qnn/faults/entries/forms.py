"""Forms of an op that PyTorch takes, and on which the backend raises where it should decline them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import ANY_OP, EITHER, HIGHEST_RANK, NOT_STORED, Entry

if TYPE_CHECKING:
    from pytest_qnn.faults.site import Site

_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_NORMS = "batch_norm group_norm instance_norm layer_norm rms_norm"


def _has_a_computed_weight(site: Site) -> bool:
    is_computed = any(site.is_computed(name) and not site.varies(name) for name in ("weight", "bias"))
    return is_computed and not _stores_its_weight(site)


def _stores_its_weight(site: Site) -> bool:
    """Quantizing stores that of a convolution, even if it is computed."""
    return site.name.startswith("conv") and site.config.precision_at(site.node).weight_bits is not None


def _is_unshuffled(site: Site) -> bool:
    """A pass makes a pixel unshuffle of these three ops. It gets an oblong one wrong."""
    permutes = (each for each in (*site.before, site, *site.after) if each.name == "permute")
    return any(list(each["dims"]) == [0, 1, 3, 5, 2, 4] and each.shape()[2:4] == each.shape()[4:] for each in permutes)


def _is_computed_from_constants(site: Site) -> bool:
    """The last op of such a computation, if that does more than move values."""
    constants = site.scene.constants
    if site.node not in constants or constants.issuperset(site.node.users):
        return False
    return any(each.computes for each in site.constant_ancestors) and not all(map(_stores_its_weight, site.after))


def _yields_a_scalar(site: Site) -> bool:
    is_refused = site.kinds[1] == "int" if site.name == "copy" else site.shape() != (1,)
    return is_refused and not site.shape_out and site.node in site.scene.varying and not site.writes_state


ENTRIES = [
    Entry(
        "computed-constant",
        ANY_OP,
        "what depends on no input, such as positions or a causal mask, is quantized and lowered op by op, and may fail",
        "compute it once, in `__init__`: `self.register_buffer('mask', torch.ones(n, n).tril())`",
        when=_is_computed_from_constants,
        errors=(QuantizeError, NotDelegated, LoweringError, OutputMismatch),
        may=True,
        blames=EITHER,
    ),
    Entry(
        "rank-above-5",
        ANY_OP,
        "HTP takes no tensor of more than five dims, which the windows of an image have",
        "move one pair of dims at a time: `x.reshape(b * rows, size, columns, size * c).transpose(1, 2)`",
        when=lambda s: s.highest_rank > HIGHEST_RANK and s.node not in s.scene.constants and not _is_unshuffled(s),
        errors=(NotDelegated, LoweringError),
        limit=True,
        says="incorrect Rank [6-9]",
    ),
    Entry(
        "dim-of-a-scalar",
        "amax amin any argmax argmin gather index_select linalg_vector_norm log_softmax max mean min softmax sort sum",
        "on a tensor without dims, a builder or a pass raises",
        "give the tensor a dim first: `x.view(1)`",
        when=lambda s: not s.shape() and s.varies(),
        errors=(LoweringError,),
        may=True,
        no_rewrite="no model has been seen to need it",
        says="KeyError|IndexError|ZeroDivisionError|ValueError|0-d tensor",
    ),
    Entry(
        "result-without-dims",
        "select copy",
        "picking one value out of a row, or copying one integer, as a static cache does with its position, is refused",
        "keep a dim: `position[:1]`",
        when=_yields_a_scalar,
        errors=(NotDelegated,),
        says="incorrect Rank [01]",
    ),
    Entry(
        "input-only-for-its-shape",
        "full_like",
        "if nothing else uses the input, the compiled graph lacks it, and lowering raises",
        "drop the input, and write the shape out: `torch.full((4, 5), value)`",
        when=lambda s: s.before[0].is_input and len(s.before[0].after) == 1,
        errors=(LoweringError,),
        no_rewrite="it takes other inputs, which are the caller's to change",
        says="does not match the delegated program",
    ),
    Entry(
        "norm-returns-its-statistics",
        "native_group_norm native_layer_norm",
        "if the mean or the deviation is used as well, lowering raises or crashes",
        "call `F.group_norm` or `F.layer_norm`, and take `x.mean(-1)` yourself",
        when=lambda s: s.uses_result(1) or s.uses_result(2),
        errors=(LoweringError, ExecutionError, OutputMismatch, QuantizeError),
        no_rewrite="no model has been seen to need it",
    ),
    Entry(
        "norm-of-another-order",
        "cdist pdist linalg_vector_norm",
        "cdist or pdist with any p but 2, and a vector norm of order 0, make a pass raise",
        "spell it out: `(a[:, None] - b).abs().sum(-1)` for p=1, and `(x != 0).sum()` for order 0",
        when=lambda s: s["p"] not in (None, 2) or s["ord"] == 0,
        errors=(LoweringError, QuantizeError),
        no_rewrite="each order needs other ops",
        says="Decompose(CDist|PDist|LinalgVectorNorm)",
    ),
    Entry(
        "padding-without-a-batch",
        "max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices pad",
        "without a batch dim, a max pool with padding and a 3-D reflection pad make a pass raise",
        "add the dim: `layer(x[None])[0]`",
        when=lambda s: (
            s["mode"] == "reflect" and (len(s["pad"]), len(s.shape())) == (6, 4)
            if s.name == "pad"
            else any(s["padding"]) and len(s.shape()) == (2 if "1d" in s.name else 3)
        ),
        errors=(LoweringError,),
        says="in the pass",
    ),
    Entry(
        "embedding-max-norm",
        "embedding_renorm",
        "with max_norm, the table is rewritten at each call, and the builder fails an assertion",
        "rescale the table once, and drop `max_norm`: `layer.weight.data.renorm_(2, 0, max_norm)`",
        errors=(LoweringError, QuantizeError),
        no_rewrite="the module changes its own weight at each call, which a compiled table cannot follow",
        says=NOT_STORED,
    ),
    Entry(
        "weight-as-input",
        f"{_CONVOLUTIONS} {_NORMS} embedding prelu",
        "a weight that is an input fails an assertion",
        "keep the weight in the module: `self.weight = nn.Parameter(weight)`",
        when=lambda s: s.varies("weight"),
        errors=(LoweringError,),
        no_rewrite="HTP compiles the weight in, so it cannot vary",
        says=NOT_STORED,
    ),
    Entry(
        "weight-computed",
        f"{_CONVOLUTIONS} {_NORMS}",
        "a weight that is computed from parameters, as under weight_norm, fails an assertion",
        "compute it once, before the test: `torch.nn.utils.parametrize.remove_parametrizations(layer, 'weight')`",
        when=_has_a_computed_weight,
        errors=(LoweringError,),
        may=True,
        says=NOT_STORED,
    ),
]
