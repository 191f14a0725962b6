"""A way out for faults that the catalogue lacks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import InputError, QnnError, apply_workarounds
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.remedies import _SPELLINGS
from pytest_qnn.graph import queries
from tests.helpers import needs_qnn, on_sm8750_emulator, pasted

pytestmark = needs_qnn


@pytest.fixture
def no_catalogue():
    entries = dict(CATALOGUE)
    for name in entries.keys() - {"block-weights-dirty-heap", "log-of-small-values"}:
        del CATALOGUE[name]
    yield
    CATALOGUE.clear()
    CATALOGUE.update(entries)


def decomposed(function, *inputs, names):
    return apply_workarounds(function, inputs, soc="SM8750", precision="16a8w", workarounds=names)


def test_each_spelling_gives_the_ops_own_values(no_catalogue):
    """A rewrite that differs is declined with a warning, which fails the test."""
    del CATALOGUE["log-of-small-values"]
    unary = "abs ceil cos cosh exp2 expm1 neg relu sigmoid sin sinh tan tanh"
    of_positives = "log10 log1p log2 reciprocal rsqrt sqrt"
    binary = "bmm div ge gt hypot le logaddexp lt maximum minimum ne sub"
    along = "amax amin argmin cumsum log_softmax logsumexp max mean min sum"

    def every_op(x, y, positive):
        return (
            *(getattr(x, name)() for name in unary.split()),
            *(getattr(positive, name)() for name in of_positives.split()),
            *(getattr(x, name)(y) for name in binary.split()),
            *(getattr(x, name)(1) for name in along.split()),
            *(F.hardtanh(x), F.logsigmoid(x), F.mish(x), F.softplus(x, 2), x.clamp(-1, 0.5), x.flip(1), x[0].mm(y[0])),
            *(x**3, 2**x, positive**0.3),
        )

    inputs = torch.randn(2, 3, 3), torch.randn(2, 3, 3), torch.rand(2, 3, 3) + 0.1
    graph = decomposed(every_op, *inputs, names={f"aten.{name}" for name in _SPELLINGS})
    rewritten = {queries.replaced(node).op.split(".")[1] for node in graph.graph.nodes if queries.replaced(node).faults}
    assert rewritten == set(_SPELLINGS)


def test_an_op_is_decomposed_a_level_at_a_time(no_catalogue):
    x = torch.randn(4, 8)
    once = queries.op_names(decomposed(F.silu, x, names={"aten.silu.default"}))
    twice = queries.op_names(decomposed(F.silu, x, names={"aten.silu.default", torch.ops.aten.sigmoid.default}))
    assert "aten.sigmoid.default" in once and "aten.tanh.default" in twice and "aten.sigmoid.default" not in twice


def test_a_layer_is_decomposed_but_for_its_weights(no_catalogue):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.SiLU()), nn.SiLU())
    graph = decomposed(model, torch.randn(4, 8), names={"0"})
    left = [(queries.module_path(op), str(op.target)) for op in queries.varying_ops(graph)]
    assert [each for each in left if "silu" in each[1]] == [("1", "aten.silu.default")]
    assert ("0.0", "aten.linear.default") in left


@pytest.mark.parametrize(
    ("function", "name"),
    [(lambda x: x.softmax(2), "aten.softmax"), (lambda x: x * x[:, :1], "aten.mul"), (lambda x: x @ x, "aten.matmul")],
)
def test_an_op_on_five_dims_gets_fewer(no_catalogue, function, name):
    graph = decomposed(function, torch.randn(2, 3, 2, 4, 4), names={name})
    (op,) = [op for op in queries.varying_ops(graph) if str(op.target).startswith(name)]
    assert queries.values(op)[0].dim() == 3


def test_a_name_that_fits_nothing_is_reported():
    decomposed(torch.log10, torch.rand(4), names={"aten.log10"})  # a known fault's rewrite gets there first
    with pytest.warns(UserWarning, match="'aten.softpluss' is no op or layer"):
        decomposed(torch.relu, torch.randn(4), names={"aten.softpluss"})
    with pytest.raises(InputError, match="workarounds must be True, or ops"):
        decomposed(torch.relu, torch.randn(4), names={0.5})


@on_sm8750_emulator
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (F.softplus, "aten.softplus.default"),
        (lambda x: 2.0**x, "aten.pow.Scalar"),
        (lambda x: x.max(-1), "aten.max.dim"),
    ],
    ids=["stays in float", "is wrong", "kills the compiler"],
)
def test_the_try_line_leads_out_of_any_kind_of_failure(export_and_verify, no_catalogue, function, name):
    x = torch.randn(1, 6, 10)
    with pytest.raises(QnnError) as caught:
        export_and_verify(function, x, precision="16a8w")
    assert pasted(caught.value) == {"workarounds": {name}}
    assert export_and_verify(function, x, precision="16a8w", **pasted(caught.value)).workarounds[0].op == name


def test_attention_at_16_bits_on_v68_gets_tried_advice():
    from pytest_qnn import export_and_verify

    inputs = torch.randn(1, 8, 16), torch.randn(1, 16, 8), torch.randn(1, 8, 16)
    with pytest.raises(QnnError, match=r"(?s)\ntry: .*has passed on the emulator for QCM6490"):
        export_and_verify(lambda q, k, v: (q @ k / 4).softmax(-1) @ v, inputs, soc="QCM6490", precision="16a8w")


@pytest.mark.parametrize("size", [4, 8, 24, 0])
def test_a_block_size_that_htp_does_not_take_is_refused_by_name(export_and_verify, size):
    with pytest.raises(InputError, match=f"block_size={size} cannot work"):
        export_and_verify(nn.Linear(48, 8), torch.randn(4, 48), precision="16a4w_block", block_size=size)
