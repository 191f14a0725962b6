"""Two trained models get from a first test at 8a8w to a saved file, by pasting only what the failures print."""

import re

import pytest
import timm
import torch
import transformers

from pytest_qnn import Agreement, Metric, Pipeline, QnnError
from tests.helpers import pasted
from tests.models.test_image_classifier import pictures
from tests.models.zoo import REVIEWS, SENTENCES


def mobilenet_v3():
    first, *rest = pictures(24, seed=0)
    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).eval()
    return model, first, {"more_inputs": rest, "calibration": list(pictures(24, seed=1)), "check": Agreement(0.9)}


def minilm():
    def least_similarity(target_outputs, float_outputs):
        target, exact = (torch.cat([each[0].mean(1) for each in calls]) for calls in (target_outputs, float_outputs))
        return torch.cosine_similarity(target, exact).min()

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"max_length": 16, "truncation": True, "padding": "max_length", "return_tensors": "pt"}
    calls = [dict(tokenizer(text, **options)) for text in (*REVIEWS, *SENTENCES)]
    model = transformers.AutoModel.from_pretrained(name).eval()
    return (
        model,
        calls[0],
        {"more_inputs": calls[2::2], "calibration": calls[1::2], "check": Metric(least_similarity, 0.99)},
    )


@pytest.mark.parametrize("make", [mobilenet_v3, minilm])
def test_two_pastes_lead_to_a_saved_file(qnn_soc, tmp_path, make):
    model, first, options = make()
    pipeline = Pipeline(qnn_soc, save_programs=tmp_path)
    pastes = 0
    while not list(tmp_path.glob("*.pte")):
        try:
            result = pipeline.export_and_verify(model, first, **{"precision": "8a8w", **options})
        except QnnError as error:
            print(error)
            advised = re.search("^try: ", error.message, re.MULTILINE)
            assert advised or "pass workarounds=True" in error.message
            options |= pasted(error) if advised else {"workarounds": True}
            pastes += 1
            assert pastes <= 2
    pipeline.close()
    print(f"after {pastes} pastes:", *result.notes)
    assert all(layer.checked for layer in result.layers) and "calibrated" not in " ".join(result.notes)
