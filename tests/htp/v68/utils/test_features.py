"""The compiler's and the runtime's options, one at a time."""

import io
import re
import zipfile

import pytest
import torch
from torch import nn

from pytest_qnn import LoweringError
from pytest_qnn.cases.marks import known
from pytest_qnn.etdump import ETDump
from tests.htp.common import Residual, backend, delegates, htp_options, image, lower_and_note, quantized


def test_graph_splitting(export_and_verify):
    model = nn.Sequential(*(Residual(16) for _ in range(6))).eval()
    result = export_and_verify(model, image(16, 32), compiler_options={"use_graph_splitting": True, "debug": True})
    splits = re.search(r"for (\d+) split\(s\)", result.program.log)
    assert splits and int(splits[1]) > 1
    assert result.partitions == 1


def test_intermediate_tensor_dump(qnn_pipeline):
    model, inputs = Residual().eval(), image()
    options = {"dump_intermediate_outputs": True}
    program = qnn_pipeline.export_and_verify(model, inputs, compiler_options=options).program
    run = qnn_pipeline.run(program, inputs, debug_buffer_size=2**20)
    dumped = dict(ETDump(run.etdump, run.debug_buffer).executions()[0].intermediates)

    first = model.first(*inputs)
    second = model.second(first + inputs[0])
    expected = {"convolution_default": first, "add_tensor": first + inputs[0], "convolution_default_1": second}
    for name, floats in expected.items():
        assert f"aten_{name}@0" in dumped
        # They are 8-bit codes, channels last, so they must follow the floats up to a scale and an offset.
        codes = torch.tensor(dumped[f"aten_{name}@0"]).permute(0, 3, 1, 2)
        assert torch.corrcoef(torch.stack([codes.flatten().float(), floats.flatten()]))[0, 1] > 0.999


def test_log_level(export_and_verify):
    model, inputs = Residual().eval(), image()
    plain, debug = (export_and_verify(model, inputs, compiler_options={"debug": on}) for on in (False, True))
    assert ("<V>" in plain.program.log, "<V>" in debug.program.log) == (False, True)


def lower_for_two_socs(pipeline, soc):
    model, inputs = Residual().eval(), image()
    graph, other = quantized(pipeline, model, inputs), "SM8550" if soc != "SM8550" else "SM8650"
    return pipeline.lower(graph, inputs, compiler_options={"more_socs": [other]}), other, model, inputs, graph


def test_multi_soc_binary_holds_a_context_for_each(qnn_pipeline, qnn_soc):
    program, other, *_ = lower_for_two_socs(qnn_pipeline, qnn_soc)
    ((_, stored),) = delegates(program.pte)
    assert zipfile.is_zipfile(io.BytesIO(stored))
    contexts = {name for name in zipfile.ZipFile(io.BytesIO(stored)).namelist() if name.startswith("htp.cache.")}
    assert contexts == {f"htp.cache.{soc.lower()}.0" for soc in (qnn_soc, other)}


@pytest.mark.qnn_xfail(**known("multi-soc-binary"))
def test_multi_soc_binary_runs(qnn_pipeline, qnn_soc):
    program, _, model, inputs, graph = lower_for_two_socs(qnn_pipeline, qnn_soc)
    assert qnn_pipeline.verify(program, model, inputs, quantized=graph).partitions == 1


def test_online_prepare(export_and_verify):
    program = export_and_verify(Residual().eval(), image(), compiler_options={"online_prepare": True}).program
    ((options, stored),) = delegates(program.pte)
    assert options.online_prepare
    assert stored.startswith(b"PK")  # a DLC archive of the graph, for the target to compile


@pytest.mark.parametrize("mode", ["kHtpBalanced", "kHtpLowPowerSaver", "kHtpSustainedHighPerformance"])
def test_performance_mode(export_and_verify, mode):
    model, inputs = Residual().eval(), image()
    wanted = backend("serialization.qc_schema").QnnExecuTorchHtpPerformanceMode[mode]
    compiled_in = export_and_verify(model, inputs, compiler_options={"htp_performance_mode": wanted})
    at_run_time = export_and_verify(model, inputs, performance_mode=re.sub("(?<!^)(?=[A-Z])", "_", mode[4:]))
    assert [options.performance_mode for options in htp_options(compiled_in.program.pte)] == [wanted]
    assert torch.equal(*compiled_in.outputs, *at_run_time.outputs)


def test_profiling(qnn_pipeline):
    model, inputs = Residual().eval(), image()
    result = qnn_pipeline.export_and_verify(model, inputs, compiler_options={"profile_level": 2})
    dump = ETDump(qnn_pipeline.run(result.program, inputs, debug_buffer_size=2**16).etdump)  # no level is asked for
    cycles = {row.name: row.stats.mean for row in dump.ops() if row.unit == "cycles"}
    assert {"aten_convolution_default", "aten_add_tensor_1", "aten_sigmoid_default"} <= set(cycles)
    assert [row.stats.mean for row in dump.partitions() if row.unit == "cycles"] == [sum(cycles.values())]


def test_saver(qnn_pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs = Residual().eval(), image()
    with pytest.raises(LoweringError, match="Record all QNN API calls"):  # it records, and makes no program
        qnn_pipeline.export_and_verify(model, inputs, compiler_options={"saver": True})
    calls = (tmp_path / "saver_output/saver_output.c").read_text()
    added = re.findall(r"graphAddNode\(context_0_forward, context_0_forward_aten_([a-z]+)_", calls)
    assert added == ["permute", "convolution", "add", "convolution", "add", "sigmoid", "permute"]
    assert (tmp_path / "saver_output/params.bin").stat().st_size >= 2 * model.first.weight.numel()
    qnn_pipeline.export_and_verify(model, inputs)  # the saver's library stayed in its own process


@pytest.mark.qnn_requires(device=True, reason="only hardware has shared buffers")
def test_shared_buffers(qnn_pipeline, qnn_device):
    if not qnn_device.shell("ls /vendor/lib64/libcdsprpc.so /usr/lib/libcdsprpc.so 2>/dev/null")[1].strip():
        pytest.skip(f"only hardware has shared buffers, and {qnn_device.serial} has no libcdsprpc.so")
    model, inputs = Residual().eval(), image()
    graph = quantized(qnn_pipeline, model, inputs)

    def recipe(specs):
        from executorch.exir import ExecutorchBackendConfig
        from executorch.exir.passes.memory_planning_pass import MemoryPlanningPass

        unplanned = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
        manager = backend().to_edge_transform_and_lower_to_qnn(graph, inputs, specs)
        return manager.to_executorch(ExecutorchBackendConfig(memory_planning_pass=unplanned))

    program = qnn_pipeline.lower_with(recipe, compiler_options={"shared_buffer": True})
    assert [options.shared_buffer for options, _ in delegates(program.pte)] == [True]
    shared = qnn_pipeline.verify(program, model, inputs, quantized=graph, shared_buffer=True)
    copied = qnn_pipeline.verify(qnn_pipeline.lower(graph, inputs), model, inputs, quantized=graph)
    assert torch.equal(*shared.outputs, *copied.outputs)


class Spilling(nn.Module):
    """A tensor stays alive while its transpose is made, and the two do not fit in VTCM together."""

    def forward(self, x):
        x = x.relu()
        return x + x.transpose(1, 2).sigmoid()


def test_spill_fill(qnn_pipeline, qnn_soc, tmp_path):
    model, inputs = Spilling(), (torch.randn(1, 256, 256, max(96, 12 * qnn_soc.vtcm_mb)),)
    graph = quantized(qnn_pipeline, model, inputs)

    def recipe(specs):
        manager = backend().to_edge_transform_and_lower_to_qnn(graph, inputs, specs)
        return manager, backend().update_spill_fill_size(manager.exported_program())

    program, size = lower_and_note(qnn_pipeline, tmp_path, recipe, compiler_options={"use_multi_contexts": True})
    assert 0 < size <= 3 * inputs[0].numel()
    assert [options.max_sf_buf_size for options in htp_options(program.pte)] == [size]
    qnn_pipeline.verify(program, model, inputs, quantized=graph)
