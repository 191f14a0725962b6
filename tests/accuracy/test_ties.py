"""A decision may differ where the values behind it lie within rounding of each other, and nowhere else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pytest_qnn import OutputMismatch
from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.accuracy.near_ties import decision_of, is_tie
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import capture
from pytest_qnn.graph.inputs import Signature
from tests.accuracy.test_ops import spoil_runs
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
DECISIONS = {
    "argmax": lambda x: x.argmax(0),
    "argmin": lambda x: x.argmin(),
    "argsort": lambda x: x.argsort(descending=True),
    "greater": lambda x: x > 0.3,
    "min": lambda x: x.min(1, keepdim=True).indices,
    "smallest": lambda x: x.topk(2, 0, largest=False).indices,
    "sort": lambda x: x.sort().indices,
    "topk": lambda x: x.topk(3).indices,
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_is_a_tie_only_within_the_slack(name):
    decide = DECISIONS[name]
    decision = decision_of(*queries.outputs(capture(decide, Signature(torch.zeros(4, 6)))))
    (operand,) = decision.operands

    @given(st.integers(0, 2**31))
    def holds(seed):
        generator = torch.Generator().manual_seed(seed)
        values = torch.randperm(24, generator=generator).view(4, 6) / 10 - 1.25
        chosen = decide(values + torch.rand(4, 6, generator=generator) - 0.5)
        assert is_tie(decision, chosen, {operand: values}, {operand: torch.full((4, 6), 0.5)})
        narrow = is_tie(decision, chosen, {operand: values}, {operand: torch.full((4, 6), 0.04)})
        assert narrow == torch.equal(chosen, decide(values))

    holds()


def scores():
    torch.manual_seed(0)
    return nn.Conv2d(3, 6, 3).eval(), torch.randn(1, 3, 32, 32)


@pytest.mark.parametrize("outputs_only", [False, True])
def test_a_label_map_passes_with_its_ties_and_fails_with_one_other_label(export_and_verify, monkeypatch, outputs_only):
    net, x = scores()

    def labels(x):
        return net(x).argmax(1).transpose(1, 2)

    assert "lie within rounding" in export_and_verify(labels, x, outputs_only=outputs_only).notes[-1]
    best = net(x).transpose(2, 3).flatten(2)[0].topk(2, 0)
    at = (best.values[0] - best.values[1] - 0.3).abs().argmin()  # about twenty steps apart
    spoil_runs(monkeypatch, lambda call: (call[0].put(at, best.indices[1, at]), *call[1:]))
    with pytest.raises(OutputMismatch, match="blame: backend"):
        export_and_verify(labels, x, outputs_only=outputs_only, no_diagnosis=True)


def test_what_follows_a_tie_is_judged_on_the_targets_choice(export_and_verify):
    net, x = scores()
    result = export_and_verify(lambda x: torch.where(net(x) > 0, x[:, :1, 1:-1, 1:-1], -x[:, 1:2, 1:-1, 1:-1]), x)
    assert "lie within rounding" in result.notes[0]
    exact = torch.where(net(x) > 0, x[:, :1, 1:-1, 1:-1], -x[:, 1:2, 1:-1, 1:-1])
    assert (
        result.accuracy.sqnr_db == pytest.approx(sqnr_db(result.outputs[0], exact.detach()))
        and result.accuracy.sqnr_db < 20
    )


def test_values_that_quantization_has_merged_are_no_ties(export_and_verify):
    with pytest.raises(OutputMismatch, match="blame: quantization"):
        export_and_verify(lambda x: x.argmax(1), torch.rand(64, 8) + 500, no_diagnosis=True)


def banned(pick, rows):
    """The fill makes one step wider than all the other scores."""
    torch.manual_seed(0)
    layer, mask = nn.Linear(16, 50), torch.arange(50) >= 45
    return lambda x: pick((layer(x) * 4).masked_fill(mask, -1e4)), torch.randn(rows, 16)


def events():
    x = (torch.arange(4096) % 800 == 1) * 0.1
    x[0] = 100
    return lambda x: x > 0.01, x


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: banned(lambda y: y.argmax(-1), 8), id="argmax"),
        pytest.param(lambda: banned(lambda y: y.argmax(-1), 1), id="one_row"),
        pytest.param(lambda: banned(lambda y: y.topk(3).indices.int() + 0, 8), id="topk"),
        pytest.param(events, id="five_events_of_six"),
    ],
)
def test_decisions_that_the_precision_has_destroyed_are_no_ties(export_and_verify, make):
    with pytest.raises(OutputMismatch, match="blame: quantization"):
        export_and_verify(*make(), no_diagnosis=True)


@pytest.mark.parametrize(
    ("decide", "wrongly"),
    [(lambda x: x > 0, lambda x: x >= 0), (lambda x: x.argmax(-1), lambda x: 5 - x.flip(-1).argmax(-1))],
    ids=["greater", "argmax"],
)
def test_values_that_are_exactly_equal_are_no_tie(decide, wrongly):
    decision = decision_of(*queries.outputs(capture(decide, Signature(torch.zeros(4, 6)))))
    (operand,) = decision.operands
    values, slack = {operand: torch.zeros(4, 6)}, {operand: torch.ones(4, 6)}
    assert is_tie(decision, decide(values[operand]), values, slack)
    assert not is_tie(decision, wrongly(values[operand]), values, slack)
