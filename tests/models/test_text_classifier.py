"""DistilBERT, from `inspect` to mixed precision. docs/example-text-classifier.md explains this file."""

import pytest
import torch
import transformers

from pytest_qnn import Agreement, OutputMismatch
from tests.models.zoo import REVIEWS, SENTENCES

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RAISED = {"distilbert.transformer.layer.4": "16a8w"}


def model():
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME).eval()


def sentences(make_mask):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    for text in [*REVIEWS, *SENTENCES]:
        tokens = tokenizer(text, max_length=16, truncation=True, padding="max_length", return_tensors="pt")
        yield {"input_ids": tokens.input_ids, "attention_mask": make_mask(tokens.attention_mask)}


def boolean(mask):
    """Given a mask with four dimensions, transformers does not build one."""
    return mask[:, None, None].bool()


def additive(mask):
    return torch.where(boolean(mask), 0.0, -50.0)


def test_what_stands_in_the_way(qnn_pipeline):
    found = qnn_pipeline.inspect(model(), next(sentences(lambda mask: mask)), precision="16a8w")
    print(found)
    assert "aten.index.Tensor" in [each.op for each in found.cpu_ops] and "mask[:, None, None].bool()" in str(found)

    found = qnn_pipeline.inspect(model(), next(sentences(boolean)), precision="16a8w")
    print(found)
    assert not found.cpu_ops and {fault.id for fault in found.faults} == {"attention-boolean-mask"}


def test_at_16_bits(export_and_verify):
    first, *rest = sentences(boolean)
    options = {"precision": "16a8w", "workarounds": True, "check": Agreement(1)}
    result = export_and_verify(model(), first, more_inputs=rest, **options)
    assert {fault.id for fault in result.workarounds} == {"attention-boolean-mask"}


def test_8_bits_are_too_few_for_one_layer(export_and_verify):
    first, *rest = sentences(additive)
    with pytest.raises(OutputMismatch, match="blame: quantization") as caught:
        export_and_verify(model(), first, more_inputs=rest, precision="8a8w")
    print(caught.value)
    assert f"try: layer_precision={RAISED!r}" in caught.value.message


def test_mixed_precision(export_and_verify):
    first, *rest = sentences(additive)
    result = export_and_verify(model(), first, more_inputs=rest, precision="8a8w", layer_precision=RAISED)
    assert all(layer.checked for layer in result.layers)
