"""Forms of an op that PyTorch takes, and on which the backend raises where it should decline them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import (
    F,
    Kind,
    MatchContext,
    OpView,
    Tensor,
    capture,
    constants,
    copies,
    kinds,
    queries,
    torch,
)
from pytest_qnn.faults.entry import ANY_OP, FP16, HIGHEST_RANK, SIXTEEN_BITS, Entry
from pytest_qnn.faults.remedies import runs_broadcast_alike
from pytest_qnn.faults.rewrite import GraphRewrite, Replacement, Unsupported, applied_to, same_op
from pytest_qnn.faults.symptoms import EITHER, NOT_STORED

_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_NORMS = "batch_norm group_norm instance_norm layer_norm rms_norm"


def _store_the_constants(context: MatchContext, _: list[OpView]) -> capture.Captured:
    return capture.recapture(context.captured, constants.folded(context.captured))


ARANGE_FRACTIONAL_STEP = Entry(
    "arange-fractional-step",
    "arange",
    "with a fractional step, the last element comes out as the first: -1 for 1",
    "make the range once, in `__init__`: `self.register_buffer('steps', torch.arange(-1, 1.5, 0.5))`",
    when=lambda op: op["step"] is not None and op["step"] % 1,
    precisions=SIXTEEN_BITS,
    rewrite=GraphRewrite(_store_the_constants, order=1),
    example=lambda: (lambda x: x + torch.arange(-1, 1.5, 0.5), torch.randn(2, 3, 4, 5)),
)


def _spectrum(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.stft(x, 16, window=torch.hann_window(16), return_complex=True))


STFT_COMPUTED_WINDOW = Entry(
    "stft-computed-window",
    "stft",
    "a window that is made in forward() fails an assertion, where it should be folded or refused",
    "make it in `__init__`: `self.register_buffer('window', torch.hann_window(n_fft))`",
    when=lambda op: op.is_computed("window"),
    precisions=FP16,
    errors=(LoweringError,),
    says=NOT_STORED,
    rewrite=GraphRewrite(_store_the_constants, order=1),
    example=lambda: (_spectrum, torch.randn(1, 64)),
)


def _stores_its_weight(op: OpView) -> bool:
    """Quantizing stores that of a convolution, even if it is computed."""
    return op.name.startswith("conv") and op.config.precision_at(op.node).weight_bits is not None


def _computes(op: OpView) -> bool:
    """Whether the op does more than move values, or make them from nothing."""
    makes = not op.before or op.node in Kind.TAKES_A_SHAPE or op.name in ("fill", "lift_fresh_copy")
    return queries.is_op(op.node) and not (makes or op.only_moves or op.name == "detach")


def _is_computed_from_constants(op: OpView) -> bool:
    """The last op of such a computation, if that does more than move values."""
    constants = op.context.constants
    becomes_a_number = any(kinds.short_name(user.target) == "item" for user in op.node.users)
    if op.node not in constants or (constants.issuperset(op.node.users) and not becomes_a_number):
        return False
    ancestors = [OpView(op.context, node) for node in queries.ancestors(op.node) if node in constants]
    return becomes_a_number or (any(map(_computes, ancestors)) and not all(map(_stores_its_weight, op.after)))


COMPUTED_CONSTANT = Entry(
    "computed-constant",
    ANY_OP,
    "what depends on no input, such as positions or a causal mask, is quantized and lowered op by op, and may fail",
    "compute it once, in `__init__`: `self.register_buffer('mask', torch.ones(n, n).tril())`",
    when=_is_computed_from_constants,
    errors=(QuantizeError, NotDelegated, LoweringError, OutputMismatch),
    may=True,
    blames=EITHER,
    rewrite=GraphRewrite(_store_the_constants, order=1),
    example=lambda: (lambda x: x.index_select(3, -torch.arange(-4, 1)), torch.randn(2, 3, 4, 5)),
)


def _has_too_many_dims(op: OpView) -> bool:
    return max(map(len, op.shapes)) > HIGHEST_RANK


def _is_unshuffled(op: OpView) -> bool:
    """A pass makes a pixel unshuffle of these three ops. It gets an oblong one wrong."""
    permutes = (each for each in (*op.before, op, *op.after) if each.name == "permute")
    return any(list(each["dims"]) == [0, 1, 3, 5, 2, 4] and each.shape()[2:4] == each.shape()[4:] for each in permutes)


def _permuted(x: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """Each step brings one run of dims to its place, and takes four dims."""
    now = [dim for dim in range(len(shape)) if shape[dim] > 1]
    wanted = [dim for dim in order if shape[dim] > 1]
    for place in range(len(now)):
        if (start := now.index(wanted[place])) > place:
            pairs = zip(now[start:], wanted[place:], strict=False)
            end = start + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            done, passed, run, rest = now[:place], now[place:start], now[start:end], now[end:]
            x = x.reshape([math.prod(shape[dim] for dim in dims) for dims in (done, passed, run, rest)]).transpose(1, 2)
            now = done + run + passed + rest
    return x


def _broadcasting(op: OpView) -> Callable[..., Tensor]:
    out = op.shape_out
    shapes = {each.node: (*[1] * (len(out) - len(each.shape_out)), *each.shape_out) for each in op.before}
    runs = runs_broadcast_alike(op, range(len(out)))
    if len(runs) > HIGHEST_RANK:
        raise Unsupported(f"{op.name} broadcasts along too many dims")

    def merged(shape: Sequence[int]) -> list[int]:
        return [math.prod(shape[dim] for dim in run) for run in runs]

    def compute(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip([*op.node.args, *op.node.kwargs.values()], [*args, *kwargs.values()], strict=True))
        lower = {node: given[node].reshape(merged(shapes[node])) for node in op.node.all_input_nodes}
        if op.name == "expand":
            return lower[op["input"]].expand(merged(out))
        args, kwargs = torch.fx.map_arg((op.node.args, op.node.kwargs), lower.__getitem__)
        return op.target(*args, **kwargs)

    return compute


def _in_any_shape(op: OpView) -> Callable[..., Tensor]:
    node = op.node
    shape = op.shape()
    compute: Callable[..., Tensor]
    if queries.is_reshape(node) or op.name == "alias":
        compute = lambda x, *_, **__: x  # noqa: E731
    elif node in Kind.TRANSPOSE:
        # Dim n of the stand-in has the size n, so its shape afterwards is the order of the dims.
        order = node.target(torch.empty(*range(len(shape)), device="meta"), *node.args[1:]).shape  # type: ignore[operator]
        compute = lambda x, *_: _permuted(x, shape, order)  # noqa: E731
    elif op.name in ("select", "slice", "narrow"):
        dim = op["dim"]
        around = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
        compute = lambda x, *_: node.target(x.reshape(around), 1, *node.args[2:])  # type: ignore[operator]  # noqa: E731
    elif op.name == "expand" or op.is_pointwise:
        compute = _broadcasting(op)
    else:
        raise Unsupported(f"{op.name} works on such a tensor")
    if len(op.shape_out) > HIGHEST_RANK:
        return compute
    return lambda *args, **kwargs: compute(*args, **kwargs).reshape(op.shape_out)


def _lower_the_rank(context: MatchContext, _: list[OpView]) -> capture.Captured:
    """A tensor of too many dims is held with the same order of elements in any other shape, until it has few again."""
    graph = copies.copy_graph(context.captured.graph)
    for old, node in zip(context.captured.graph.graph.nodes, graph.graph.nodes, strict=True):
        op = OpView(context, old)
        if not _has_too_many_dims(op):
            continue
        if old.op != "call_function" or context.captured.dims or queries.writes_to(old):
            raise Unsupported("such a tensor is an input, an output or a weight, is written to, or has a dynamic size")
        queries.replace(node, _in_any_shape(op) if queries.is_op(old) else lambda *_, **__: None, "rank-above-5")
    return capture.recapture(context.captured, graph)


RANK_ABOVE_5 = Entry(
    "rank-above-5",
    ANY_OP,
    "HTP takes no tensor of more than five dims, which the windows of an image have",
    "move one pair of dims at a time: `x.reshape(b * rows, size, columns, size * c).transpose(1, 2)`",
    when=lambda op: _has_too_many_dims(op) and op.node not in op.context.constants and not _is_unshuffled(op),
    errors=(NotDelegated, LoweringError),
    limit=True,
    says="incorrect Rank [6-9]",
    rewrite=GraphRewrite(_lower_the_rank, order=5),
    example=lambda: (lambda x: x.view(2, 2, 4, 2, 4, 3).transpose(2, 3).reshape(8, 16, 3), torch.randn(2, 8, 8, 3)),
)
DIM_OF_A_SCALAR = Entry(
    "dim-of-a-scalar",
    "amax amin any argmax argmin gather index_select linalg_vector_norm log_softmax max mean min softmax sort sum",
    "on a tensor without dims, a builder or a pass raises",
    "give the tensor a dim first: `x.view(1)`",
    when=lambda op: not op.shape() and op.varies(),
    errors=(LoweringError,),
    may=True,
    no_rewrite="such an op does nothing, and can be left out",
    says="KeyError|IndexError|ZeroDivisionError|ValueError|0-d tensor",
    example=lambda: (torch.softmax, torch.randn(()), 0),
)


def _yields_a_scalar(op: OpView) -> bool:
    is_refused = op.kinds[1] == "int" if op.name == "copy" else op.shape() != (1,)
    return is_refused and not op.shape_out and op.node in op.context.varying and not op.writes_state


def _keep_one_dim(op: OpView) -> Replacement:
    if op.name == "copy":
        return lambda input, src, **_: src.to(input.dtype)
    return lambda input, dim, index: input.narrow(0, index, 1).view(())


RESULT_WITHOUT_DIMS = Entry(
    "result-without-dims",
    "select copy",
    "picking one value out of a row, or copying one integer, as a static cache does with its position, is refused",
    "keep a dim: `position[:1]`",
    when=_yields_a_scalar,
    errors=(NotDelegated,),
    says="incorrect Rank [01]",
    rewrite=_keep_one_dim,
    example=lambda: (torch.select, torch.randn(7), 0, 3),
)
INPUT_ONLY_FOR_ITS_SHAPE = Entry(
    "input-only-for-its-shape",
    "full_like",
    "if nothing else uses the input, the compiled graph lacks it, and lowering raises",
    "drop the input, and write the shape out: `torch.full((4, 5), value)`",
    when=lambda op: op.before[0].is_input and len(op.before[0].after) == 1,
    errors=(LoweringError,),
    no_rewrite="it takes other inputs, which are the caller's to change",
    says="does not match the delegated program",
    example=lambda: (torch.full_like, torch.randn(2, 3, 4, 5), 3.0),
)
NORM_RETURNS_ITS_STATISTICS = Entry(
    "norm-returns-its-statistics",
    "native_group_norm native_layer_norm",
    "if the mean or the deviation is used as well, lowering raises or crashes",
    "call `F.group_norm` or `F.layer_norm`, and take `x.mean(-1)` yourself",
    when=lambda op: op.uses_result(1) or op.uses_result(2),
    errors=(LoweringError, ExecutionError, OutputMismatch, QuantizeError, NotDelegated),
    no_rewrite="only PyTorch's internal forms of the norms return them",
    example=lambda: (torch.native_layer_norm, torch.randn(2, 16), [16], None, None, 1e-5),
)
NORM_OF_ANOTHER_ORDER = Entry(
    "norm-of-another-order",
    "cdist pdist linalg_vector_norm",
    "cdist or pdist with any p but 2, and a vector norm of order 0, make a pass raise",
    "spell it out: `(a[:, None] - b).abs().sum(-1)` for p=1, and `(x != 0).sum()` for order 0",
    when=lambda op: op["p"] not in (None, 2) or op["ord"] == 0,
    errors=(LoweringError, QuantizeError),
    no_rewrite="each order needs other ops",
    says="Decompose(CDist|PDist|LinalgVectorNorm)",
    example=lambda: (torch.cdist, torch.randn(5, 8), torch.randn(6, 8), 1.0),
)


def _add_a_batch(op: OpView) -> Replacement:
    if op.name.endswith("_with_indices"):
        raise Unsupported("it returns indices")
    return lambda input, **_: applied_to(op, input.unsqueeze(0)).squeeze(0)


PADDING_WITHOUT_A_BATCH = Entry(
    "padding-without-a-batch",
    "max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices pad",
    "without a batch dim, a max pool with padding and a 3-D reflection pad make a pass raise",
    "add the dim: `layer(x[None])[0]`",
    when=lambda op: (
        op["mode"] == "reflect" and (len(op["pad"]), len(op.shape())) == (6, 4)
        if op.name == "pad"
        else any(op["padding"]) and len(op.shape()) == (2 if "1d" in op.name else 3)
    ),
    errors=(LoweringError,),
    says="in the pass",
    rewrite=_add_a_batch,
    example=lambda: (F.max_pool2d, torch.randn(4, 8, 8), 3, 2, 1),
)
EMBEDDING_MAX_NORM = Entry(
    "embedding-max-norm",
    "embedding_renorm",
    "with max_norm, the table is rewritten at each call, and the builder fails an assertion",
    "rescale the table once, and drop `max_norm`: `layer.weight.data.renorm_(2, 0, max_norm)`",
    errors=(LoweringError, QuantizeError),
    no_rewrite="the module changes its own weight at each call, which a compiled table cannot follow",
    says=NOT_STORED,
    example=lambda: (torch.nn.Embedding(20, 8, max_norm=1.0), torch.randint(20, (2, 7))),
)
WEIGHT_AS_INPUT = Entry(
    "weight-as-input",
    f"{_CONVOLUTIONS} {_NORMS} embedding prelu",
    "a weight that is an input fails an assertion",
    "keep the weight in the module: `self.weight = nn.Parameter(weight)`",
    when=lambda op: op.varies("weight"),
    errors=(LoweringError,),
    no_rewrite="HTP compiles the weight in, so it cannot vary",
    says=f"{NOT_STORED}|KeyError: 'scale'",
    example=lambda: (F.conv2d, torch.randn(1, 4, 8, 8), torch.randn(6, 4, 3, 3)),
)


def _has_a_computed_weight(op: OpView) -> bool:
    is_computed = any(op.is_computed(name) and not op.varies(name) for name in ("weight", "bias"))
    return is_computed and not _stores_its_weight(op)


WEIGHT_COMPUTED = Entry(
    "weight-computed",
    f"{_CONVOLUTIONS} {_NORMS}",
    "a weight that is computed from parameters, as under weight_norm, fails an assertion",
    "compute it once, before the test: `torch.nn.utils.parametrize.remove_parametrizations(layer, 'weight')`",
    when=_has_a_computed_weight,
    errors=(LoweringError,),
    may=True,
    says=NOT_STORED,
    rewrite=GraphRewrite(_store_the_constants, order=1),
    example=lambda: (torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv2d(4, 6, 3)), torch.randn(1, 4, 8, 8)),
    example_at="fp16",
)

# The quantizer, or a pass before it, knows these.
_KNOWN_SPELLINGS = (
    "add_ concat copy_ detach_ divide dropout_ fill_ hardsigmoid_ hardswish_ hardtanh_ index_copy_ index_put_ "
    "leaky_relu_ masked_fill_.Scalar mul_ relu_ silu_ special_expm1 threshold_"
)


def _is_spelled_otherwise(op: OpView) -> bool:
    spelled = kinds.spelled_name(op.node.target)
    if op.is_plain or not {spelled, f"{spelled}.{op.overload}"}.isdisjoint(_KNOWN_SPELLINGS.split()):
        return False
    is_missed = op.is_quantized or op.name == "triu"  # at fp16, only the pass that takes triu apart needs its name
    return is_missed and op.node in op.context.varying and any("float" in x.dtype() for x in (op, *op.before))


OTHER_SPELLING = Entry(
    "other-spelling",
    ANY_OP,
    "most ops in place, such as x.sub_(y) or ELU(inplace=True), and aliases, such as torch.clip, are not quantized",
    "write the op's plain form: `x = x - y`, `nn.ELU()` or `torch.clamp`",
    when=_is_spelled_otherwise,
    errors=(NotDelegated, QuantizeError),
    cause="the quantizer has a rule for each spelling, and lacks most",
    may=True,
    rewrite=same_op,
    example=lambda: (lambda x, y: (x * 2).sub_(y).clip(-1, 1), torch.randn(4, 8), torch.randn(4, 8)),
)
ALPHA_IN_PLACE = Entry(
    "alpha-in-place",
    "add sub",
    "x.add_(y, alpha=3) ignores its alpha",
    "write `x = x + 3 * y`",
    when=lambda op: not op.is_plain and op["alpha"] not in (None, 1) and op.node in op.context.varying,
    cause="_passes/decompose_binary_alpha.py knows only the plain form",
    rewrite=same_op,
    example=lambda: (lambda x, y: (x * 2).add_(y, alpha=3), torch.randn(4, 8), torch.randn(4, 8)),
)
