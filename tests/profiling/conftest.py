"""Real dumps from three backends."""

import contextlib

import pytest
import torch

from pytest_qnn.toolchain.isolate import Child
from tests.helpers import conv_relu

RUNS = 4
X = (torch.linspace(-2, 2, 192).view(1, 3, 8, 8),)


def _record(backend, model, qnn_pte, folder):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    if backend == "qnn":
        pte = qnn_pte
    else:
        partitioners = [XnnpackPartitioner()] if backend == "xnnpack" else None
        pte = (
            to_edge_transform_and_lower(torch.export.export(model, X), partitioner=partitioners).to_executorch().buffer
        )
    program = Runtime.get().load_program(pte, enable_etdump=True, debug_buffer_size=100_000)
    method = program.load_method("forward")
    for _ in range(RUNS):
        method.execute(X)
    program.write_etdump_result_to_file(str(folder / f"{backend}.etdp"), str(folder / f"{backend}.bin"))


@pytest.fixture(scope="session")
def dumps(toolchain, tmp_path_factory):
    """A folder with qnn, xnnpack and portable `.etdp` and `.bin` files, `qnn.pte`, and the float `output.pt`."""
    from pytest_qnn import Pipeline

    folder = tmp_path_factory.mktemp("dumps")
    torch.manual_seed(0)
    model = torch.nn.Sequential(conv_relu(), torch.nn.Softsign(), torch.nn.Conv2d(4, 2, 1))
    torch.save(model(*X).detach(), folder / "output.pt")
    with contextlib.closing(Pipeline("SM8750", device=())) as pipeline:
        options = {
            "compiler_options": {"profile_level": 2},
            "lowering_options": {"skip_node_op_set": {"aten.abs.default"}},
        }
        pte = pipeline.lower(model, X, precision="fp16", allow_cpu="aten.abs", **options).pte
    (folder / "qnn.pte").write_bytes(pte)
    with contextlib.closing(Child(lambda backend: _record(backend, model, pte, folder))) as child:
        for backend in ("qnn", "xnnpack", "portable"):
            child.call(backend, 300)
    return folder
