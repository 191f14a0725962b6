"""Each part of a concatenated output is judged by itself too."""

import pytest
import torch

from pytest_qnn import OutputMismatch, Steps
from pytest_qnn.accuracy.parts import label_parts
from pytest_qnn.graph.capture import capture
from pytest_qnn.graph.inputs import Signature
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator


def test_scores_that_are_lost_beside_coordinates(export_and_verify):
    def head(boxes, scores):
        return torch.cat([boxes.sigmoid() * 640, scores.sigmoid()], 1)

    inputs = (torch.randn(1, 4, 50), torch.randn(1, 80, 50))
    with pytest.raises(
        OutputMismatch, match=r"(?s)blame: quantization.*within \[0, 4:84, 0:50\].*precision='16a8w'"
    ) as caught:
        export_and_verify(head, inputs)
    assert (caught.value.culprit.op, "operand 1" in caught.value.culprit.reason) == ("aten.cat.default", True)
    export_and_verify(head, inputs, precision="16a8w")


@pytest.mark.parametrize(
    ("join", "check"),
    [
        pytest.param(lambda boxes, scores: torch.concat([boxes, scores], 1), None, id="concat"),
        pytest.param(lambda boxes, scores: torch.stack([boxes, scores], -1).flatten(1), None, id="stack"),
        pytest.param(lambda boxes, scores: torch.cat([boxes, scores], 1).permute(0, 2, 1), None, id="permuted"),
        pytest.param(lambda boxes, scores: torch.cat([torch.cat([boxes, scores]), boxes]), None, id="nested"),
        pytest.param(lambda boxes, scores: torch.cat([boxes, scores], 1).float()[:, 2:].relu(), None, id="sliced"),
        pytest.param(lambda boxes, scores: torch.cat([boxes, scores], 1), Steps(1), id="explicit_check"),
    ],
)
def test_a_lost_part_is_found_however_it_was_joined(export_and_verify, join, check):
    boxes, scores = torch.rand(2, 1, 4, 50)
    with pytest.raises(OutputMismatch, match="this part of a concatenation is lost"):
        export_and_verify(join, (boxes * 640, scores * 0.9), check=check, no_diagnosis=True)
    export_and_verify(join, (boxes, scores), check=check)


def test_parts_follow_a_dynamic_size(export_and_verify):
    def join(boxes, scores):
        return torch.cat([boxes, scores], 1).view(boxes.shape[0], 2, 4)

    batch = {0: torch.export.Dim("batch", max=8)}
    inputs, fewer = ((torch.rand(n, 4) * 640, torch.rand(n, 4)) for n in (8, 3))
    graph, _ = capture(join, Signature(inputs), (batch, batch))
    assert [labels[0].tolist() for labels in label_parts(graph, [inputs, fewer])] == [
        [[[1] * 4, [2] * 4]] * n for n in (8, 3)
    ]


def test_one_value_near_zero_is_no_lost_part_until_it_is_so_in_every_call(export_and_verify):
    def join(boxes, score):
        return torch.cat([boxes, score])

    def call(score):
        return torch.linspace(0, 640, 8), torch.tensor([score])

    assert "under four values is rounded away" in export_and_verify(join, call(0.5)).notes[0]
    export_and_verify(join, call(0.5), more_inputs=[call(score) for score in (300.0, 0.1, 500.0)])
    with pytest.raises(OutputMismatch, match=r"(?s)of call 2.*this part of a concatenation is lost"):
        export_and_verify(join, call(0.5), more_inputs=[call(score) for score in (0.3, 0.9, 0.1)])


def test_a_tiny_constant_is_no_lost_part(export_and_verify):
    token = torch.randn(1, 16) * 1e-6
    assert export_and_verify(lambda x: torch.cat([token, x]), torch.randn(8, 16)).accuracy.sqnr_db > 35


def test_a_part_needs_its_own_sqnr_and_a_nearly_constant_one_has_it(export_and_verify):
    def join(boxes, scores):
        return torch.cat([boxes, scores], 1) * 2

    boxes, scores = torch.rand(2, 1, 4, 50)
    with pytest.raises(OutputMismatch, match="this part of a concatenation is lost"):
        export_and_verify(join, (boxes * 160, scores), no_diagnosis=True)
    export_and_verify(join, (boxes * 160, scores * 1e-3 + 40))


def test_a_constant_part_that_matters_can_be_lost(export_and_verify):
    strides = torch.linspace(0.1, 0.9, 8)
    with pytest.raises(OutputMismatch, match="this part of a concatenation is lost"):
        export_and_verify(lambda boxes: torch.cat([boxes, strides]), torch.rand(64) * 640, no_diagnosis=True)
