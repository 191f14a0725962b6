"""verify_pass notices a pass that does nothing, and one that changes the numbers."""

import pytest
import torch
import torch.nn.functional as F

from pytest_qnn import InputError, LoweringError, OutputMismatch
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
X = torch.linspace(-2, 2, 32).view(4, 8)


def replacing_square(replacement):
    def rewrite(graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.square.default):
            node.target, node.args = replacement, node.args * 2

    return rewrite


def test_a_users_pass_is_held_to_the_numbers(qnn_pipeline):
    right, wrong = (replacing_square(op) for op in (torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor))
    assert qnn_pipeline.verify_pass(right, torch.square, X, removes="aten.square.default", adds="mul") == "pass rewrite"
    with pytest.raises(OutputMismatch, match="rewrite changes the numbers"):
        qnn_pipeline.verify_pass(wrong, torch.square, X, removes=["square"])
    with pytest.raises(InputError, match="say what the pass changes"):
        qnn_pipeline.verify_pass(right, torch.square, X)


@pytest.mark.parametrize(
    ("name", "op", "removed"),
    [("DecomposeSilu", F.silu, "silu"), ("FuseConsecutiveReshape", lambda x: x.view(8, 4).view(2, 16).exp(), "view")],
    ids=["alone", "within_a_lowering"],
)
def test_a_pass_that_does_nothing_fails(qnn_pipeline, monkeypatch, name, op, removed):
    from executorch.exir.pass_base import PassResult

    from pytest_qnn.compat.internals import backend_passes

    monkeypatch.setattr(backend_passes()[0][name], "call", lambda _, graph: PassResult(graph, False))
    with pytest.raises(LoweringError, match=f"Expected: fewer {removed}. Found: no op was added or removed"):
        qnn_pipeline.verify_pass(name, op, X, removes=[removed])
