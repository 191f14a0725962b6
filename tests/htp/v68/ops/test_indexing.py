"""Reading and writing by index."""

import torch
from torch import nn

from pytest_qnn import (
    ExecutionError,
)
from pytest_qnn.cases import cases, distinct, fault, given, indices, integers, randn, refusal, tensor, uniform
from tests.htp.shared import QUANTIZED, X

# No element is written twice, which would leave the result undefined.
SLOTS = tensor([[0, 2], [1, 3], [2, 0]])
ROWS = tensor([3, 0])
# Whether a wider source is clipped has variants of its own, so the others' operands span the same range.
TARGET, SOURCE, NARROW = distinct(3, 4), distinct(3, 2), uniform(0, 0.1, 3, 4)


@cases(
    main=given(indices(20, 2, 7), num_embeddings=20, embedding_dim=8),
    int32=given(integers(0, 20, 9), num_embeddings=20, embedding_dim=5).at("8a8w", "16a8w", "fp16"),
    max_norm=given(indices(20, 2, 7), num_embeddings=20, embedding_dim=8, max_norm=1.0).at("8a8w", "fp16"),
    one_hot=given(indices(8, 4), 8).of(nn.functional.one_hot),
)
@fault("one_hot", "one-hot")
@fault("max_norm", "embedding-max-norm")
def test_embedding(case):
    case.verify(nn.Embedding)


@cases(
    main=given(randn(3, 6), 1, indices(6, 3, 4)),
    dim0=given(X, 0, indices(2, 2, 3, 4, 5)),
    negative_dim=given(randn(2, 3, 6), -1, indices(6, 2, 3, 2)),
    rank5=given(randn(1, 2, 4, 6, 6), 1, indices(2, 1, 2, 4, 6, 6)),
)
@fault("rank5", "gather-rank-5")
def test_gather(case):
    case.verify(torch.gather)


@cases(
    main=given(randn(6, 5), indices(6, 4)),
    dim1=given(X, indices(3, 2, 2)).of(lambda x, i: x[:, i]),
    negative_indices=given(randn(6, 5), tensor([-1, 2, -3])),
    two_indices=given(randn(6, 5), indices(6, 4), indices(5, 4)).of(lambda x, i, j: x[i, j]),
)
@fault("dim1", "index-inner-dim", precision=QUANTIZED)
@fault("dim1", "index-inner-dim", raises=ExecutionError, precision="fp16")
@fault("negative_indices", "index-negative")
@fault("two_indices", "index-with-several")
def test_index(case):
    case.verify(lambda x, i: x[i])


@cases(
    main=given(distinct(5, 8), 0, ROWS, distinct(2, 8)),
    dim2=given(distinct(2, 3, 4, 5), 2, ROWS, distinct(2, 3, 2, 5)),
    source_of_wider_range=given(NARROW, 0, tensor([2, 0]), distinct(2, 4)),
)
def test_index_copy(case):
    case.verify(torch.index_copy)


@cases(
    main=given(distinct(5, 8), (ROWS,), distinct(2, 8)),
    accumulate=given(distinct(5, 8), (ROWS,), distinct(2, 8), accumulate=True),
    source_of_wider_range=given(NARROW, (tensor([2, 0]),), distinct(2, 4)),
    two_indices=given(distinct(5, 8), (ROWS, ROWS), distinct(2)),
)
@fault("accumulate", "scatter-clips-result")
def test_index_put(case):
    case.verify(torch.index_put)


@cases(main=given(X, 1, indices(3, 4)), negative_dim=given(X, -1, indices(5, 2)))
def test_index_select(case):
    case.verify(torch.index_select)


@cases(
    main=given(TARGET, 1, SLOTS, SOURCE),
    negative_dim=given(TARGET, -1, SLOTS, SOURCE),
    source_of_wider_range=given(NARROW, 1, SLOTS, SOURCE),
)
@fault("source_of_wider_range", "scatter-clips-result")
def test_scatter(case):
    case.verify(torch.scatter)


@cases(
    main=given(TARGET, 1, SLOTS, SOURCE),
    repeated_indices=given(TARGET, 1, indices(2, 3, 4), TARGET),
    within_range=given(tensor([[0.0, 3.0, 0.5, -2.0]] * 3), 1, tensor([[0, 2]] * 3), uniform(-1, 1, 3, 2)),
)
@fault("main", "scatter-clips-result")
@fault("repeated_indices", "scatter-clips-result", precision="16a8w")
@refusal("main repeated_indices within_range", "expected < 1", precision="fp16")
def test_scatter_add(case):
    case.verify(torch.scatter_add)


@cases(main=given(TARGET, 1, SLOTS, SOURCE, "sum"), product=given(TARGET, 1, SLOTS, SOURCE, "prod"))
@fault("main product", "scatter-clips-result")
@refusal("main product", "expected < 1", precision="fp16")
def test_scatter_reduce(case):
    case.verify(torch.scatter_reduce)


@cases(main=given(randn(3, 4), 1, SLOTS, 0.5))
@fault("main", "scatter-value-into-input")
def test_scatter_value(case):
    case.verify(torch.scatter)


@cases(
    main=given(X, randn(2, 4, 5), 1, 1),
    negative_index=given(X, uniform(-2, 2, 2, 3, 4), -1, -1),
    source_of_wider_range=given(uniform(0, 0.1, 4, 4), randn(4), -1, -1),
)
@fault("source_of_wider_range", "join-clips-wider-operand")
def test_select_scatter(case):
    case.verify(torch.select_scatter)


@cases(
    main=given(distinct(8, 16), distinct(2, 16), 0, 1, 3),
    source_of_wider_range=given(uniform(0, 0.1, 4, 4), randn(2, 4), 0, 1, 3),
    step=given(distinct(8, 16), distinct(8, 8), 1, 0, 16, 2),
)
@fault("source_of_wider_range", "join-clips-wider-operand")
def test_slice_scatter(case):
    case.verify(torch.slice_scatter)
