"""The faulty cases of each entry, and the scene that they are matched in."""

from torch import nn

from pytest_qnn.cases import given, indices, randn
from pytest_qnn.cases.suite import marked_cases
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.capture import Captured
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.socs import FLAGSHIPS
from pytest_qnn.toolchain.quantize import QuantConfig

CASES = marked_cases()
CASES["lstm-quantized"].append((given(randn(3, 1, 8), input_size=8, hidden_size=4), nn.LSTM, ["8a8w"]))
CASES["lstm-quantized"].append(
    (given(randn(3, 1, 8), input_size=8, hidden_size=4, num_layers=2, bidirectional=True), nn.GRU, ["8a8w"])
)
CASES["integer-product"].append((given(indices(9, 4), 6), lambda i, factor: i * factor, ["8a8w"]))


def scene_of(
    module, signature, soc="v79", precision="8a8w", per_channel=True, calls=(), dims=None, calibration=None, **options
):
    captured = Captured.unrun(module, signature, [signature.example, *calls], dims)
    config = QuantConfig(FLAGSHIPS[soc], PRECISIONS[precision], per_channel, calibration=calibration)
    return Scene(captured, config, options)
