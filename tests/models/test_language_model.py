"""Whole language models, as they come. docs/examples.md explains this file."""

from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_qnn import Perplexity

TEXT = Path(__file__).with_name("text.txt").read_text()


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"], ids=["SmolLM2", "distilgpt2"]
)
def test_language_model(qnn_pipeline, name):
    model = AutoModelForCausalLM.from_pretrained(name)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    qnn_pipeline.verify_decoder(
        model, tokens[:64], context=64, calibration=tokens[64:], precision="16a8w", check=Perplexity(0.05)
    )
