"""For a process that only forks others: doing once what each fork's first test would do."""

from __future__ import annotations

import contextlib
import gc

import torch

from pytest_qnn.compat import speedups
from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import QnnError
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.precision import DEFAULT_PRECISION, PRECISIONS
from pytest_qnn.socs import DEFAULT_SOC
from pytest_qnn.toolchain.cache import toolchain_fingerprint
from pytest_qnn.toolchain.lower import CompilerConfig
from pytest_qnn.toolchain.quantize import QuantConfig, quantize


@mkldnn_off_on_amd()
def warm_up() -> None:
    """Do once, in a process that only forks others, what each fork's first test would do.

    The tensors are too small for torch to start its threads, which a fork would wait for in vain.
    """
    toolchain_fingerprint()
    speedups.warm_up()
    precision = PRECISIONS[DEFAULT_PRECISION]
    with quiet(), contextlib.suppress(QnnError):  # a test will meet it again, and report it
        quantize(Captured.unrun(torch.relu, Signature(torch.ones(2))), QuantConfig(DEFAULT_SOC, precision))
        speedups.decode_ahead(CompilerConfig(DEFAULT_SOC, precision).specs())
    gc.freeze()
