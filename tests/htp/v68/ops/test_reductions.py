"""Reductions, scans and sorting."""

import torch
import torch.nn.functional as F

from pytest_qnn import OutputMismatch, QuantizeError
from pytest_qnn.cases import cases, distinct, fault, given, indices, integers, randn, refusal
from tests.htp.shared import QUANTIZED, X, aten

RANKED = distinct(2, 4, 6)


def values(op):
    return lambda *args, **kwargs: op(*args, **kwargs).values


@cases(main=given(X, 1), all_dims=X, two_dims=given(X, (-1, -2), keepdim=True))
def test_amax(case):
    case.verify(torch.amax)


@cases(main=given(X, 1), negative_dim=given(X, -1, keepdim=True))
def test_amin(case):
    case.verify(torch.amin)


@cases(
    main=given(RANKED, 1),
    flattened=RANKED,
    keepdim=given(RANKED, -1, keepdim=True),
    flattened_keepdim=given(RANKED, keepdim=True),
    integers=given(indices(90000, 4, 8), -1),
)
@fault("integers", "integer-argmax")
@fault("flattened_keepdim", "keepdim-without-dim", raises=QuantizeError, precision=QUANTIZED)
@fault("flattened_keepdim", "keepdim-without-dim", raises=OutputMismatch, precision="fp16")
def test_argmax(case):
    case.verify(torch.argmax)


@cases(main=given(RANKED, 1), flattened=RANKED, negative_dim=given(RANKED, -3))
def test_argmin(case):
    case.verify(torch.argmin)


@cases(
    main=given(randn(2, 5, 8), randn(2, 6, 8)),
    internal=given(randn(5, 8), randn(6, 8), 2.0, None).of(aten._cdist_forward.default),
    l1=given(randn(5, 8), randn(6, 8), 1.0).at("fp16"),
)
@fault("l1", "norm-of-another-order")
def test_cdist(case):
    case.verify(torch.cdist)


@cases(main=given(X, 1), int32=given(integers(0, 9, 4, 7), 1, dtype=torch.int32), negative_dim=given(X, -1))
@fault("main", "cumsum-inner-dim")
def test_cumsum(case):
    case.verify(torch.cumsum)


@cases(main=given(X, dim=-1), l1=given(X, ord=1, dim=1, keepdim=True), whole=X)
def test_linalg_vector_norm(case):
    case.verify(torch.linalg.vector_norm)


@cases(
    main=given(RANKED, 1),
    keepdim=given(RANKED, -1, keepdim=True),
    one_row=given(distinct(1, 24), 1),
    vector=given(distinct(24), 0),
)
@fault("vector", "max-of-a-vector")
@fault("main keepdim", "max-dim-of-two")
def test_max(case):
    case.verify(torch.max)


@cases(
    main=given(X, (2, 3), keepdim=True),
    all_dims=randn(2, 3, 4, shift=1),
    negative_dim=given(X, -1),
    rank5=given(randn(2, 1, 3, 5, 3), (0, 3)),
)
@refusal("all_dims", "aten.mean.default: No node visitor")
def test_mean(case):
    case.verify(torch.mean)


@cases(main=given(RANKED, 1), keepdim=given(RANKED, 0, keepdim=True))
@fault("main", "max-dim-of-two")
def test_min(case):
    case.verify(torch.min)


@cases(main=randn(6, 8), internal=given(randn(6, 8), 2.0).of(aten._pdist_forward.default))
def test_pdist(case):
    case.verify(F.pdist)


@cases(
    main=RANKED,
    descending=given(RANKED, descending=True),
    dim1=given(RANKED, 1),
    values_only=given(RANKED).of(values(torch.sort)),
)
@fault("main descending", "sort-indices")
@refusal("dim1", "only supports channel as dimension")
def test_sort(case):
    case.verify(torch.sort)


@cases(
    main=given(X, 1),
    all_dims=randn(2, 3, 4, shift=1),
    int32=given(integers(-9, 9, 4, 7), 1, dtype=torch.int32),
    two_dims=given(X, (0, -1), keepdim=True),
    int64=given(indices(99, 4, 7), 1),
    product=given(randn(16, 8), randn(8)).of(lambda m, v: (m * v).sum(-1)).at("16a8w"),
)
@fault("int64", "integer-sum")
@fault("product", "sum-of-a-product")
@fault("all_dims", "sum-of-everything")
@refusal("all_dims", "incorrect Rank 1", precision="fp16")
def test_sum(case):
    case.verify(torch.sum)


@cases(
    main=given(RANKED, 3),
    dim1=given(RANKED, 2, 1),
    smallest=given(RANKED, 2, largest=False),
    values_only=given(RANKED, 3).of(values(torch.topk)),
)
@fault("main smallest", "sort-indices")
@refusal("dim1", "only supports channel as dimension")
def test_topk(case):
    case.verify(torch.topk)


@cases(main=given(X, -1), biased=given(X, (1, 2), correction=0, keepdim=True), whole=X)
def test_var(case):
    case.verify(torch.var)
