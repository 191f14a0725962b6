"""Each pass that the backend runs by default changes the graph as stated, and leaves the numbers alone."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn.cases import among, distinct, given, indices, integers, randn, uniform
from pytest_qnn.cases.values import build
from tests.htp.shared import IMAGE, VOLUME, X

M, UNIT, POSITIVE = randn(4, 8), uniform(-0.9, 0.9, 4, 8), uniform(0.5, 3, 4, 8)
ENCODED = "quant_attrs"


class Stated(NamedTuple):
    op: object
    case: object
    removes: str = ""
    adds: str = ""
    marks: str = ""
    precision: str = "8a8w"


def layers(*makers):
    return type(
        "Layers", (nn.Sequential,), {"__init__": lambda self: nn.Sequential.__init__(self, *(m() for m in makers))}
    )


def conv():
    return nn.Conv2d(4, 4, 1)


def autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x.sigmoid()


def unshuffle(x):
    return x.view(1, 4, 4, 2, 4, 2).permute(0, 1, 3, 5, 2, 4).reshape(1, 16, 4, 4)


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * self.weight


class Hadamard(nn.Linear):
    def __init__(self):
        super().__init__(8, 8, bias=False)
        self.weight.data = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(8)] for i in range(8)]) / 8**0.5


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, x):
        return torch.stft(x, 16, window=self.window, center=False, return_complex=True).abs()


class Permuted(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


PASSES = {
    "AnnotateAvgPool1D": Stated(F.avg_pool1d, given(randn(1, 4, 12), 2), marks=ENCODED),
    "AnnotateGetAttr": Stated(layers(lambda: nn.Conv1d(4, 4, 1)), given(randn(1, 4, 12)), marks=ENCODED),
    "AnnotateQuantAttrs": Stated(torch.sigmoid, given(M), marks=ENCODED),
    "AnnotateStack": Stated(lambda x: torch.stack([x, x]), given(M), marks=ENCODED),
    "AnnotateUnbind": Stated(torch.unbind, given(M), marks=ENCODED),
    "CanonicalizeConv": Stated(layers(lambda: nn.Conv1d(4, 4, 3)), given(randn(1, 4, 12)), adds="unsqueeze squeeze"),
    "ConvertComplexStft": Stated(Spectrum, given(randn(1, 64)), "abs", "sqrt"),
    "ConvertSquareToPow": Stated(torch.square, given(M), "square", "pow"),
    "DecomposeAcos": Stated(torch.acos, given(UNIT), "acos", "asin"),
    "DecomposeAddmm": Stated(torch.addmm, given(randn(4, 3), M, randn(8, 3), beta=2, alpha=3), "addmm", "mm"),
    "DecomposeAny": Stated(lambda x: (x > 0).any(1), given(among([-1.0, -2.0, -3.0, 1.0], 8, 3)), "any", "sum"),
    "DecomposeAsStrided": Stated(torch.as_strided, given(M, (3, 3), (8, 2)), "as_strided"),
    "DecomposeAtan2": Stated(torch.atan2, given(M, M), "atan2", "atan"),
    "DecomposeBinaryAlpha": Stated(torch.sub, given(M, M, alpha=3), adds="mul"),
    "DecomposeCDist": Stated(torch.cdist, given(M, randn(3, 8)), "cdist", "sqrt"),
    "DecomposeColIm": Stated(F.unfold, given(IMAGE, 2, stride=2), "im2col"),
    "DecomposeDiagonal": Stated(torch.diagonal, given(M), "diagonal"),
    "DecomposeDivMode": Stated(torch.div, given(M, POSITIVE, rounding_mode="floor"), adds="floor"),
    "DecomposeEinsum": Stated(torch.einsum, given("ij,kj->ik", M, M), "einsum"),
    "DecomposeEmpty": Stated(lambda x: torch.empty(4, 8).copy_(x), given(M), "empty", "full"),
    "DecomposeExpM1": Stated(torch.special.expm1, given(M), "special_expm1", "exp"),
    "DecomposeFill": Stated(lambda x: x + torch.fill(x, 2.5), given(M), "fill", "full"),
    "DecomposeFloorDivide": Stated(torch.floor_divide, given(integers(-9, 9, 8), integers(1, 4, 8)), "floor_divide"),
    "DecomposeGlu": Stated(F.glu, given(M), "glu", "sigmoid"),
    "DecomposeHyperbolicVariants": Stated(torch.sinh, given(M), "sinh", "exp"),
    "DecomposeLinalgVectorNorm": Stated(torch.linalg.vector_norm, given(M, dim=1), "linalg_vector_norm", "sum"),
    "DecomposeLogVariants": Stated(torch.log2, given(POSITIVE), "log2", "log"),
    "DecomposeMaxPool3d": Stated(F.max_pool3d, given(VOLUME, 2, 2), "max_pool3d", "max_pool2d"),
    "DecomposeMinMaxDim": Stated(torch.max, given(distinct(4, 8), 1), adds="argmax"),
    "DecomposePDist": Stated(F.pdist, given(M), "pdist"),
    "DecomposePad": Stated(F.pad, given(IMAGE, (1, 2, 1, 0), "reflect"), "pad", "reflection_pad2d"),
    "DecomposeReciprocal": Stated(torch.reciprocal, given(POSITIVE), "reciprocal", "div"),
    "DecomposeRemainder": Stated(torch.remainder, given(M, POSITIVE), "remainder", "floor"),
    "DecomposeRoll": Stated(torch.roll, given(M, 3, 1), "roll", "cat"),
    "DecomposeScaledDotProductAttention": Stated(
        F.scaled_dot_product_attention, given(X, X, X), "scaled_dot_product_attention"
    ),
    "DecomposeSelectScatter": Stated(torch.select_scatter, given(M, randn(8), 0, 1), "select_scatter", "slice_scatter"),
    "DecomposeSilu": Stated(F.silu, given(M), "silu", "sigmoid mul"),
    "DecomposeTan": Stated(torch.tan, given(UNIT), "tan", "sin cos"),
    "DecomposeThreshold": Stated(F.threshold, given(M, 0.5, -1.0), "threshold", "where"),
    "DecomposeTriu": Stated(torch.triu, given(M, 1), "triu"),
    "DecomposeTrunc": Stated(torch.trunc, given(randn(4, 8, scale=3)), "trunc", "floor"),
    "DecomposeVar": Stated(torch.var, given(M, 1), "var", "mean"),
    "DecomposeWrapWithAutocast": Stated(autocast, given(M), "wrap_with_autocast", "sigmoid"),
    "ExpandBroadcastTensorShape": Stated(torch.add, given(X, randn(5)), adds="view"),
    "FixedLinearKeepDim": Stated(layers(lambda: nn.Linear(5, 3)), given(X), adds="view"),
    "FoldQDQ": Stated(torch.sigmoid, given(M), "quantize_per_tensor dequantize_per_tensor"),
    "FuseBatchNormWithConv": Stated(
        layers(conv, lambda: nn.BatchNorm2d(4)), given(IMAGE), "_native_batch_norm_legit_no_training", precision="fp16"
    ),
    "FuseConsecutiveCast": Stated(lambda x: x.gather(1, x.argmax(1, True)), given(distinct(4, 8)), "_to_copy"),
    "FuseConsecutiveReshape": Stated(lambda x: x.view(8, 4).view(2, 16).sigmoid(), given(M), "view"),
    "FuseConsecutiveTranspose": Stated(layers(conv, Permuted), given(IMAGE), "permute"),
    "I64toI32": Stated(torch.gather, given(M, 1, indices(8, 4, 2)), adds="_to_copy"),
    "InsertCastForFpActQuantizedWeight": Stated(
        layers(lambda: nn.Linear(8, 4, bias=False)), given(M), adds="_to_copy", precision="fp16a8w"
    ),
    "InsertIOQDQ": Stated(torch.sigmoid, given(M), adds="quantize_per_tensor"),
    "InsertReshapeForReduceOps": Stated(torch.argmax, given(M), adds="reshape"),
    "LayoutTransform": Stated(layers(conv), given(IMAGE), adds="permute"),
    "LiftConstantScalarOperands": Stated(lambda x: x * 3, given(M), marks="val"),
    "RecomposeHadamard": Stated(Hadamard, given(M), "linear", "hadamard_transform"),
    "RecomposePadMaxPool2d": Stated(F.max_pool2d, given(IMAGE, 3, 2, 1), adds="constant_pad_nd"),
    "RecomposePixelUnshuffle": Stated(unshuffle, given(IMAGE), "permute", "pixel_unshuffle"),
    "RecomposeRmsNorm": Stated(RmsNorm, given(M), "rsqrt", "rms_norm"),
    "Remove0DTensor": Stated(lambda x, y: x + y[0], given(M, uniform(1, 2, 1)), "select", precision="fp16"),
    "RemoveRedundancy": Stated(lambda x: x.to(torch.float32).sigmoid(), given(M), "_assert_tensor_metadata"),
}


@pytest.mark.parametrize("name", PASSES)
def test_pass(qnn_pipeline, qnn_golden, name):
    op, case, *changes, precision = PASSES[name]
    module, args, kwargs = build(case, op)
    stated = dict(zip(("removes", "adds", "marks"), map(str.split, changes), strict=True))
    bound = (lambda *args: module(*args, **kwargs)) if kwargs else module
    qnn_golden(qnn_pipeline.verify_pass(name, bound, args, **stated, precision=precision))
