"""Keeping nodes out of the delegate, and out of quantization."""

import pytest
import torch

from pytest_qnn.cases.marks import known
from tests.htp.common import ADD, Residual, backend, image, layout, lower_and_note, quantized, skip_annotation

FIRST_ADD_ON_CPU = ["8a: convolution", "add", "8a: convolution add sigmoid"]
BOTH_ADDS_ON_CPU = ["8a: convolution", "add", "8a: convolution", "add", "8a: sigmoid"]


@pytest.mark.parametrize(
    ("skip", "expected"),
    [({"skip_node_id_set": {"aten_add_tensor"}}, FIRST_ADD_ON_CPU), ({"skip_node_op_set": {ADD}}, BOTH_ADDS_ON_CPU)],
    ids=["by_id", "by_op"],
)
def test_partitioner_skips(qnn_pipeline, tmp_path, skip, expected):
    model, inputs = Residual().eval(), image()
    graph = quantized(qnn_pipeline, model, inputs)

    def recipe(specs):
        manager = backend().to_edge_transform_and_lower_to_qnn(graph, inputs, specs, **skip)
        return manager, layout(manager)

    program, steps = lower_and_note(qnn_pipeline, tmp_path, recipe, allow_cpu=ADD)
    assert steps == expected
    assert qnn_pipeline.verify(program, model, inputs, quantized=graph).partitions == 1 + expected.count("add")


def discard_convolutions(quantizer):
    quantizer.add_discard_ops([torch.ops.aten.conv2d.default])


@pytest.mark.parametrize(
    ("discard", "per_channel", "in_float"),
    [
        pytest.param(lambda quantizer: quantizer.add_discard_nodes(["conv2d_1"]), True, ["conv2d_1"], id="by_id"),
        pytest.param(discard_convolutions, False, ["conv2d", "conv2d_1"], id="by_op"),
        pytest.param(
            *(discard_convolutions, True, ["conv2d", "conv2d_1"]),
            id="by_op_per_channel",
            marks=pytest.mark.qnn_xfail(**known("discard-per-channel-convolution", match="in float")),
        ),
    ],
)
def test_quantizer_skips(qnn_pipeline, discard, per_channel, in_float):
    model, inputs = Residual().eval(), image()
    graph = quantized(qnn_pipeline, model, inputs, quantizer=discard, per_channel=per_channel)
    convolutions = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    assert [node.name for node in convolutions if node.args[1].op == "get_attr"] == in_float, "others are in float"

    # v68 has no fp16, so what stays in float goes to the CPU.
    names = {"conv2d": "aten_convolution_default", "conv2d_1": "aten_convolution_default_1"}
    skip = {"skip_node_id_set": {names[name] for name in in_float}}
    program = qnn_pipeline.lower(graph, inputs, lowering_options=skip, allow_cpu="aten.convolution")
    result = qnn_pipeline.verify(program, model, inputs, quantized=graph)
    assert (result.partitions, result.cpu_ops) == (2, ("aten.convolution.default",))


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ({"fp_node_id_set": {"add"}}, FIRST_ADD_ON_CPU),
        ({"fp_node_op_set": {torch.ops.aten.add.Tensor}}, BOTH_ADDS_ON_CPU),
    ],
    ids=["by_id", "by_op"],
)
def test_skip_annotation_leaves_nodes_on_the_cpu(qnn_pipeline, qnn_soc, tmp_path, skip, expected):
    model, inputs = Residual().eval(), image()
    program, steps = skip_annotation(qnn_pipeline, tmp_path, qnn_soc, model, inputs, **skip)
    assert steps == expected
    qnn_pipeline.verify(program, model, inputs)
