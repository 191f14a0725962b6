"""DistilBERT, from `inspect` to a precision that passes. docs/examples.md explains this file."""

import pytest
import transformers

from pytest_qnn import Agreement, OutputMismatch
from tests.models.zoo import REVIEWS, SENTENCES

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def model():
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME).eval()


def sentences():
    """The first call, and the other arguments: half of the sentences are judged, and the others calibrate."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    options = {"max_length": 16, "truncation": True, "padding": "max_length", "return_tensors": "pt"}
    calls = [dict(tokenizer(text, return_token_type_ids=False, **options)) for text in (*REVIEWS, *SENTENCES)]
    return calls[0], {"more_inputs": calls[2::2], "calibration": calls[1::2], "check": Agreement(1)}


def test_what_stands_in_the_way(qnn_pipeline):
    found = qnn_pipeline.inspect(model(), sentences()[0], precision="16a8w")
    print(found)
    assert found.faults and all(fault.rewritable for fault in found.faults if not fault.may)


def test_at_16_bits(export_and_verify):
    first, others = sentences()
    result = export_and_verify(model(), first, **others, precision="16a8w", workarounds=True)
    assert result.workarounds and result.partitions == 1


def test_8_bits_are_too_few(export_and_verify):
    first, others = sentences()
    with pytest.raises(OutputMismatch, match="\ntry: precision='16a8w'\n") as caught:
        export_and_verify(model(), first, **others, precision="8a8w", workarounds=True)
    print(caught.value)
