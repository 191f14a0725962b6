"""Matrix products and attention."""

import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import ExecutionError, LoweringError, NotDelegated, QuantizeError
from pytest_qnn.cases import Draw, among, cases, fault, given, randn, refusal, weights
from tests.htp.shared import QUANTIZED, X, needs_per_channel, needs_v73

LINEAR = given(randn(4, 32), in_features=32, out_features=16)
HEADS = randn(1, 2, 6, 8)
SHIFTED_HEADS = Draw(lambda: (torch.randn(2, 4, 8, 16) + 6).half().float())


class Hadamard(nn.Linear):
    """The backend recognizes this weight, and replaces the product with a transform."""

    def __init__(self):
        super().__init__(16, 16, bias=False)
        block = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
        self.weight.data = torch.kron(torch.kron(block, block), torch.kron(block, block)) / 4


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


class CrossAttention(nn.MultiheadAttention):
    def forward(self, x, memory):
        return super().forward(x, memory, memory, need_weights=False)[0]


class Gated(nn.Linear):
    def forward(self, x):
        return F.glu(super().forward(x), 3)


class UsedTwice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x))


@cases(
    main=given(randn(4, 6), randn(4, 8), randn(8, 6)),
    alpha_beta=given(randn(4, 6), randn(4, 8), randn(8, 6), alpha=0.5, beta=-2),
    broadcast_bias=given(randn(6), randn(4, 8), randn(8, 6)),
)
@fault("alpha_beta", "addmm-alpha-beta")
@needs_v73("main alpha_beta broadcast_bias")
def test_addmm(case):
    case.verify(torch.addmm)


@cases(
    main=given(randn(2, 4, 5), randn(2, 4, 8), randn(2, 8, 5), alpha=0.5).at("8a8w", "fp16"),
    addbmm=given(randn(4, 5), randn(2, 4, 8), randn(2, 8, 5)).of(torch.addbmm).at("8a8w", "fp16"),
    ignored_input=given(randn(2, 4, 5), randn(2, 4, 8), randn(2, 8, 5), beta=0).at("8a8w"),
)
@fault("main addbmm ignored_input", "compound-arithmetic", precision="8a8w")
@fault("addbmm", "compound-arithmetic", precision="fp16", raises=NotDelegated)
def test_baddbmm(case):
    case.verify(torch.baddbmm)


@cases(main=given(randn(2, 4, 8), randn(2, 8, 5)))
@needs_v73("main")
def test_bmm(case):
    case.verify(torch.bmm)


@cases(
    main=given("bij,bjk->bik", randn(2, 4, 8), randn(2, 8, 5)),
    outer=given("i,j->ij", randn(5), randn(7)),
    matrices=given("ij,kj->ik", randn(2, 3), randn(4, 3)).at("fp16"),
)
@fault("matrices", "einsum-without-a-batch")
@needs_v73("main")
def test_einsum(case):
    case.verify(torch.einsum)


@cases(main=randn(4, 16))
@fault("main", "hadamard-8-bits")
def test_hadamard(case):
    case.verify(Hadamard)


@cases(
    main=LINEAR,
    no_bias=given(randn(3, 5, 7), in_features=7, out_features=9, bias=False),
    rank1=given(randn(7), in_features=7, out_features=9),
    rank4=given(X, in_features=5, out_features=3),
    shared_weight=given(randn(4, 8), in_features=8, out_features=8).of(UsedTwice),
    weight_as_input=given(randn(4, 8), randn(6, 8), randn(6)).of(F.linear),
    rank5=given(randn(1, 2, 4, 6, 6), in_features=6, out_features=6),
    rank5_before_glu=given(randn(1, 2, 4, 6, 6), in_features=6, out_features=6).of(Gated).at("fp16"),
    **weights(LINEAR),
)
@fault("rank5", "linear-rank-5", precision=QUANTIZED)
@fault("rank5_before_glu", "linear-rank-5", raises=ExecutionError)
@fault("per_channel", "linear-2-bits-before-v73")
@fault("shared_weight", "linear-used-twice")
@fault("weight_as_input", "linear-computed-weight")
@needs_per_channel
def test_linear(case):
    case.verify(nn.Linear)


@cases(main=given(X, randn(2, 3, 5, 6)), broadcast=given(X, randn(5, 6)), vector=given(randn(4, 8), randn(8)))
@needs_v73("main broadcast")
@refusal("vector", "incorrect Rank 1")
def test_matmul(case):
    case.verify(torch.matmul)


@cases(main=given(randn(5, 8), randn(8, 7)))
@needs_v73("main")
def test_mm(case):
    case.verify(torch.mm)


@cases(
    main=given(randn(1, 6, 16), embed_dim=16, num_heads=2, batch_first=True),
    cross=given(randn(1, 4, 16), randn(1, 6, 16), embed_dim=16, num_heads=2, batch_first=True)
    .of(CrossAttention)
    .at("8a8w"),
)
@fault("cross", "linear-computed-weight", match="KeyError")
@needs_v73("main")
def test_multi_head_attention(case):
    case.verify(SelfAttention)


@cases(
    main=given(HEADS, HEADS, HEADS),
    additive_mask=given(HEADS, HEADS, HEADS, among([0.0, 0.0, -3.0], 6, 6)),
    boolean_mask=given(HEADS, HEADS, HEADS, Draw(lambda: torch.ones(6, 6).tril().bool(), False)).at("16a8w"),
    causal=given(HEADS, HEADS, HEADS, is_causal=True),
    scale=given(HEADS, HEADS, HEADS, scale=0.1),
    large_scores=given(SHIFTED_HEADS, SHIFTED_HEADS, randn(2, 4, 8, 16)).at("16a8w", "fp16"),
    without_heads=given(randn(4, 3, 8), randn(4, 6, 8), randn(4, 6, 8)).at("8a8w", "fp16"),
    blind_rows=given(HEADS, HEADS, HEADS, Draw(lambda: torch.ones(6, 6).tril(-2).bool(), False)).at("fp16"),
    small_scores=given(randn(2, 4, 6, 8, scale=0.1), randn(2, 4, 6, 8, scale=0.1), randn(2, 4, 6, 8)).at("16a8w"),
)
@fault("blind_rows", "attention-blind-rows")
@fault("small_scores", "softmax-small-scores", htp=">=v73")
@fault("causal", "attention-causal", precision=("8a8w", "fp16"))
@fault("causal", "attention-causal", precision="16a8w", htp=">=v73")
@fault("without_heads", "attention-without-heads", raises=QuantizeError, precision=QUANTIZED)
@fault("without_heads", "attention-without-heads", raises=LoweringError, precision="fp16")
@fault("boolean_mask", "attention-boolean-mask", htp=">=v73")
@fault("large_scores", "attention-large-scores")
@needs_v73("main additive_mask boolean_mask causal large_scores scale small_scores")
def test_scaled_dot_product_attention(case):
    case.verify(F.scaled_dot_product_attention)
