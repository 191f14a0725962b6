"""The zoo's decoders, shrunk, each through its own cache on the target."""

import pytest
import torch

from benchmarks.architectures import DECODERS, ZOO
from pytest_qnn import InputError

pytestmark = pytest.mark.filterwarnings("ignore")  # transformers warns freely
PROJECTIONS = [f"model.layers.0.self_attn.{each}_proj" for each in "qkvo"]


@pytest.mark.parametrize("name", DECODERS)
def test_decoder(qnn_pipeline, name):
    model = DECODERS[name]()
    text, *others = torch.randint(3, 200, (49, 8))
    options = {"context": 8, "calibration": others, "precision": "16a8w"}
    if name == "Qwen3-MoE":  # 8-bit weights send one of its tokens to another expert, which leaves 20.5 dB
        options["layer_precision"] = dict.fromkeys(["lm_head", *PROJECTIONS], "16a16w")
    if "hybrid" in ZOO[name].kind or "state-space" in ZOO[name].kind:
        with pytest.raises(InputError, match=r"cannot handle.*keys and values"):
            qnn_pipeline.verify_decoder(model, text, **options)
    else:
        assert all(layer.checked for layer in qnn_pipeline.verify_decoder(model, text, **options).layers)
