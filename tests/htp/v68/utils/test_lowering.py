"""Other ways into a program, and out of one."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.htp.common import (
    ADD,
    Residual,
    backend,
    delegates,
    htp_options,
    image,
    layout,
    lower_and_note,
    quantized,
)


def dumped_contexts(pipeline, folder):
    """A verified program of three partitions, and the files that `dump_context_from_pte` makes of it."""
    skip = {"skip_node_op_set": {ADD}}
    program = pipeline.export_and_verify(Residual().eval(), image(), lowering_options=skip, allow_cpu=ADD).program
    (folder / "model.pte").write_bytes(program.pte)
    return program, [Path(name) for name in backend().dump_context_from_pte(folder / "model.pte", folder / "out")]


def test_dump_context_from_pte(qnn_pipeline, tmp_path):
    program, files = dumped_contexts(qnn_pipeline, tmp_path)
    assert [file.name for file in files] == ["forward_0.bin", "forward_1.bin", "forward_2.bin"]
    for file, (_, stored) in zip(files, delegates(program.pte), strict=True):
        header = stored.find(file.read_bytes())  # ExecuTorch's own header comes first, and is padded
        assert 0 < header <= 256 and len(stored) == header + file.stat().st_size


@pytest.mark.qnn_requires(program="qnn-context-binary-utility", reason="only a full QNN SDK has it; set QNN_SDK_ROOT")
def test_the_sdk_reads_a_dumped_context(qnn_pipeline, qnn_soc, tmp_path):
    search = os.pathsep.join([os.environ["PATH"], f"{os.environ['QNN_SDK_ROOT']}/bin/x86_64-linux-clang"])
    utility, described = shutil.which("qnn-context-binary-utility", path=search), tmp_path / "context.json"
    for file in dumped_contexts(qnn_pipeline, tmp_path)[1]:
        subprocess.run([utility, "--context_binary", file, "--json_file", described], check=True)
        (graph,) = json.loads(described.read_text())["info"]["graphs"]
        assert graph["info"]["graphName"] == "forward"
        assert [tensor["info"]["dimensions"] for tensor in graph["info"]["graphOutputs"]] == [[1, 4, 8, 8]]


def test_an_exported_program_is_not_exported_again(qnn_pipeline, monkeypatch):
    model, inputs = Residual().eval(), image()
    graph = quantized(qnn_pipeline, model, inputs)
    exported = torch.export.export(graph, inputs)

    def recipe(specs):
        monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("it was exported again"))
        return backend().to_edge_transform_and_lower_to_qnn(exported, None, specs)

    assert qnn_pipeline.verify(qnn_pipeline.lower_with(recipe), model, inputs, quantized=graph).partitions == 1
    assert qnn_pipeline.verify(qnn_pipeline.lower(exported), model, inputs, quantized=graph).partitions == 1


class Chain(nn.Sequential):
    """Modules that each return a tuple, one after another."""

    def forward(self, *tensors):
        for stage in self:
            tensors = stage(*tensors)
        return tensors


def test_lowered_modules_compose_into_one_program(qnn_pipeline, tmp_path):
    stages, inputs = [Residual().eval(), nn.Conv2d(4, 2, 3), nn.AvgPool2d(2)], image()
    examples = [(nn.Sequential(*stages[:index])(*inputs).detach(),) for index in range(3)]
    graphs = [quantized(qnn_pipeline, stage, example) for stage, example in zip(stages, examples, strict=True)]

    def recipe(specs):
        from executorch.exir import to_edge

        lower = backend().to_edge_transform_and_lower_to_qnn
        lowered = [lower(*pair, specs).exported_program().graph_module for pair in zip(graphs, examples, strict=True)]
        manager = to_edge(torch.export.export(Chain(*lowered), inputs), compile_config=backend().qnn_edge_config())
        return manager, layout(manager)

    program, steps = lower_and_note(qnn_pipeline, tmp_path, recipe, compiler_options={"use_multi_contexts": True})
    assert steps == ["8a: convolution add convolution add sigmoid", "8a: convolution", "8a: avg_pool2d"]
    assert [options.use_multi_contexts for options in htp_options(program.pte)] == [True] * 3
    (path := tmp_path / "composed.pte").write_bytes(program.pte)
    assert qnn_pipeline.verify(path, nn.Sequential(*stages), inputs).partitions == 3
