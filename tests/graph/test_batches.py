"""Calibration data and checkpoints as users have them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_qnn import InputError
from pytest_qnn.graph.inputs import Signature
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
X, LABELS = torch.arange(56.0).view(7, 2, 4), torch.arange(7)
FORMS = {
    "larger": DataLoader(X, batch_size=4),
    "labelled": DataLoader(TensorDataset(X, LABELS), batch_size=3),
    "by_name": DataLoader(
        [{"label": y, "input": x, "other": -x} for x, y in zip(X, LABELS, strict=True)], batch_size=2
    ),
    "by_name_before_labels": DataLoader([({"other": -x, "input": x}, y) for x, y in zip(X, LABELS, strict=True)]),
    "dicts": [{"input": x[None]} for x in X],
    "array": X.numpy(),
    "float64_arrays": [x[None].numpy().astype(np.float64) for x in X],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_sample_reaches_calibration(form):
    signature = Signature(X[:1])
    batches = signature.calibration(FORMS[form], signature.keywords(nn.Linear(4, 4)), same_shapes=True)
    assert torch.equal(torch.cat([batch[0] for batch in batches]), X)


@pytest.mark.parametrize("other", [X, LABELS], ids=["alike", "unlike"])
def test_a_dict_with_other_names_is_not_guessed_at(other):
    loader = DataLoader([{"image": x, "other": y} for x, y in zip(X, other, strict=True)])
    with pytest.raises(InputError, match="batch 0 has the keys image, other, and the module takes input"):
        list(Signature(X[:1]).calibration(loader, ("input",), same_shapes=True))


def test_a_dict_that_is_the_argument_is_read_by_name():
    loader = DataLoader([{"label": y, "b": -x, "a": x} for x, y in zip(X, LABELS, strict=True)])
    a, b = next(Signature(({"a": X[:1], "b": X[:1]},)).calibration(loader, (), same_shapes=True))
    assert torch.equal(a, X[:1]) and torch.equal(b, -X[:1])


def test_a_label_in_the_inputs_place_is_refused():
    loader = DataLoader(TensorDataset(LABELS, X))
    with pytest.raises(InputError, match=r"inputs\[0\] of calibration batch 0 is int64"):
        list(Signature(X[:1]).calibration(loader, ("input",), same_shapes=True))


def test_the_staged_quantize_takes_them_too(qnn_pipeline):
    model = nn.Linear(4, 4)
    plain, *others = (
        qnn_pipeline.quantize(qnn_pipeline.prepare(model, X[:1]), data)(X[:1])[0]
        for data in (X.split(1), FORMS["labelled"], FORMS["by_name"])
    )
    assert all(torch.equal(plain, other) for other in others)


def test_a_float16_checkpoint_works_on_float16_inputs(export_and_verify):
    assert export_and_verify(nn.Linear(8, 8).half(), torch.randn(2, 8).half()).outputs[0].dtype == torch.float16


@pytest.mark.parametrize(
    ("dtype", "converted_input"),
    [
        (torch.bfloat16, False),
        (torch.bfloat16, True),
        (torch.float64, False),
        (torch.float64, True),
        (torch.half, False),
    ],
    ids=str,
)
def test_a_checkpoint_in_another_float_type_names_the_fix(export_and_verify, dtype, converted_input):
    x = torch.randn(2, 8)
    with pytest.raises(InputError, match=rf"is {str(dtype).removeprefix('torch.')}.*\.float\(\)"):
        export_and_verify(nn.Linear(8, 8).to(dtype), x.to(dtype) if converted_input else x)
