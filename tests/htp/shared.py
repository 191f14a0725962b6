"""The inputs and refusals that several of the suite's ops share."""

import torch

from pytest_qnn import LoweringError
from pytest_qnn.cases import randn, refusal

aten = torch.ops.aten
X = randn(2, 3, 4, 5)
IMAGE = randn(1, 4, 8, 8)
VOLUME = randn(1, 2, 6, 6, 6)
QUANTIZED = ("8a8w", "16a8w")
NO_SUCH_TYPES = "Unsupported input/output datatypes"


def needs_v73(variants, precision="16a8w"):
    return refusal(variants, "expected >= 73", precision=precision, htp="<v73")


def needs_per_channel(test):
    """Weights per tensor are refused at 2 bits, and beside fp16 activations."""
    test = refusal("per_tensor", "does not support per-tensor", raises=LoweringError, precision="16a2w")(test)
    return refusal("per_tensor", NO_SUCH_TYPES, precision="fp16a8w")(test)
