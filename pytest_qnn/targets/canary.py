"""A program that every healthy device runs. It tells a fault of the device from a fault of a test's program."""

from __future__ import annotations

import functools

import torch

from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Soc
from pytest_qnn.targets.base import Job
from pytest_qnn.toolchain.compile_pool import CompilePool, Lowering
from pytest_qnn.toolchain.compile_worker import Request
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import QuantConfig, quantize

_SECONDS_TO_LOWER = 600


@functools.cache
@mkldnn_off_on_amd()
def known_good(soc: Soc, speed_up: bool) -> Job:
    load_toolchain(speed_up)
    captured = Captured.unrun(torch.sigmoid, Signature(torch.linspace(-4, 4, 64)))
    precision = PRECISIONS["8a8w"]
    source = LoweringInput(quantize(captured, QuantConfig(soc, precision, speed_up=speed_up)).graph, captured.calls[0])
    pool = CompilePool(speed_up=speed_up, several_socs=False)
    lowering = Lowering(pool, source, Request(CompilerConfig(soc, precision)), None, _SECONDS_TO_LOWER)
    pool.submit(lowering)
    pte = lowering.result().pte
    return Job(pte, read_method(pte, "forward"), captured.calls, soc)
