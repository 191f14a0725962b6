"""Every error names the user's op and line, the known fault, and only advice that was tried."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks import Op
from pytest_qnn import (
    ExecutionError,
    InputError,
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QuantizeError,
    apply_workarounds,
)
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import capture
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.repeats import without_repeats
from pytest_qnn.targets.emulator import Emulator
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator


class Around(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.function, self.layers = nn.Conv2d(3, 4, 1), function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(self.before(x), *self.layers).sigmoid()


def pooled():
    return Around(lambda x: F.max_pool2d(x, 2)).eval(), torch.randn(1, 3, 8, 8)


def raised(kind, call, *args, **options):
    with pytest.raises(kind) as caught:
        call(*args, **options)
    print(caught.value)
    return caught.value


def test_a_builder_that_raises_is_named_with_its_fault_and_a_reproducer(export_and_verify):
    error = raised(LoweringError, export_and_verify, *pooled(), precision="fp16")
    assert (error.culprit.op, [fault.id for fault in error.faults]) == (
        "aten.max_pool2d.default",
        ["pool-without-stride"],
    )
    assert "test_errors.py:" in error.culprit.location
    assert "`F.max_pool2d(x, 2, stride=2)`; or pass workarounds=True" in error.message
    assert "max_pool2d" in (error.artifacts / "reproducer.py").read_text()


def test_the_staged_lowering_names_it_too(qnn_pipeline):
    assert raised(LoweringError, qnn_pipeline.lower, *pooled(), precision="fp16").faults[0].id == "pool-without-stride"


def test_workarounds_are_listed_and_the_rewritten_module_can_be_had(export_and_verify):
    model, x = pooled()
    result = export_and_verify(model, x, precision="fp16", workarounds=True)
    assert [(fault.id, fault.op) for fault in result.workarounds] == [
        ("pool-without-stride", "aten.max_pool2d.default")
    ]
    rewritten = apply_workarounds(model, x, soc="SM8750", precision="fp16")
    assert torch.equal(rewritten(x)[0], model(x))
    assert torch.equal(export_and_verify(rewritten, x, precision="fp16").outputs[0], result.outputs[0])


def test_a_failed_run_of_no_known_cause_is_bisected(export_and_verify, monkeypatch):
    run = Emulator.run

    def crashes_with_an_exp(self, job, settings):
        if b"aten_exp" in job.pte:
            raise ExecutionError("the emulator failed: the process crashed with SIGSEGV")
        return run(self, job, settings)

    monkeypatch.setattr(Emulator, "run", crashes_with_an_exp)
    error = raised(
        ExecutionError, export_and_verify, lambda x: x.tanh().exp().sqrt(), torch.rand(4, 8), outputs_only=True
    )
    assert (error.culprit.op, error.faults) == ("aten.exp.default", ())


def test_an_op_in_float_and_an_op_that_gives_nan(export_and_verify):
    model = nn.Sequential(Op(lambda x: F.relu6(F.relu6(x))), nn.Linear(8, 8))
    error = raised(QuantizeError, export_and_verify, model, torch.randn(2, 8))
    assert (error.culprit.module, error.faults[0].id) == ("0", "relu6-function")
    error = raised(InputError, export_and_verify, lambda x: (x.relu().log() * 2).exp(), torch.randn(8))
    assert error.culprit.op == "aten.log.default"


def test_cpu_ops_are_the_users_and_are_reported_before_compiling(export_and_verify):
    def network(x):
        return (x * 2).repeat_interleave(3, 1) + 1

    error = raised(
        NotDelegated, export_and_verify, network, torch.randn(1, 3, 16, 64), precision="16a8w", no_cache=True
    )
    assert (
        "1 op did not reach HTP:\n  aten.repeat_interleave.self_int at tests/diagnosis/test_errors.py:" in error.message
    )
    assert not (error.artifacts / "model.pte").exists()
    assert "with which the test passes" in error.message


def test_allow_cpu_is_not_advised_for_an_op_that_has_no_cpu_kernel(export_and_verify):
    model = nn.Sequential(nn.EmbeddingBag(20, 8), nn.Linear(8, 4))
    error = raised(NotDelegated, export_and_verify, model, torch.randint(20, (3, 4)), precision="fp16")
    assert "test_errors.py:" in error.culprit.location  # no layer has a line of the user's, so it is the call's
    assert "allow_cpu={" not in error.message and "was tried, and failed" in error.message


@pytest.mark.qnn_extended
def test_a_reproducer_keeps_a_shared_parameter_shared(export_and_verify):
    norms = nn.Sequential(nn.BatchNorm2d(4), nn.BatchNorm2d(4)).eval()
    norms[1].bias = norms[0].bias
    for norm in norms:
        norm.running_mean += torch.rand(4) + 1
    error = raised(OutputMismatch, export_and_verify, norms, torch.randn(1, 4, 8, 8), precision="fp16")
    assert error.faults[0].id == "batch-norm-shared-bias"
    assert (error.artifacts / "reproducer.py").read_text().count("ops.aten.batch_norm") == 2


def test_inspect_lists_every_obstacle_at_once(qnn_pipeline):
    def obstacles(x):
        return F.interpolate(F.max_pool2d(x, 2), size=(7, 7)).softmax(0).erfinv()

    found = qnn_pipeline.inspect(Around(obstacles), torch.randn(2, 3, 8, 8), precision="fp16")
    assert [fault.id for fault in found.faults] == ["pool-without-stride", "nearest-uneven"]
    assert [op.op for op in found.cpu_ops] == ["aten.softmax.int", "aten.erfinv.default"]
    assert all("test_errors.py:" in each.location for each in (*found.faults, *found.cpu_ops))
    assert "stays on the CPU: aten.softmax.int" in str(found)


def test_inspect_surveys_a_repeated_layer_once_and_lists_it_each_time(qnn_pipeline):
    class Block(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.linear, self.function = nn.Linear(4, 4), function

        def forward(self, x):
            return x + self.function(self.linear(x))

    model = nn.Sequential(*map(Block, [torch.erf, torch.erf, torch.erf, torch.sigmoid, torch.erf]))
    graph, stand_ins = without_repeats(capture(model, Signature(torch.ones(2, 4))))
    assert {queries.module_path(node)[0] for node in graph.graph.nodes if queries.is_op(node)} == {"0", "3", "4"}
    assert stand_ins["erf_2"] == "erf"
    found = qnn_pipeline.inspect(model, torch.randn(2, 4), precision="fp16")
    assert [(op.op, op.module) for op in found.cpu_ops] == [("aten.erf.default", layer) for layer in "0124"]
