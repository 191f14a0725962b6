"""Each model must fail, with the layer named, if one layer is wrong on the target's side."""

import contextlib
import functools

import pytest

from pytest_qnn import OutputMismatch, Pipeline
from pytest_qnn.graph import queries
from pytest_qnn.toolchain.lower import LoweringInput
from tests.models import test_image_classifier, test_language_model, test_pretrained, test_text_classifier, zoo


@pytest.fixture
def fails_at(export_and_verify, monkeypatch):
    """The references stay healthy: only the graph that is lowered gets one layer's weights out of order."""

    def check(layer, test):
        def corrupt(graph):
            ops = [node for node in graph.graph.nodes if queries.is_op(node) and queries.module_path(node) == layer]
            stored = [x.args[0] if queries.is_dequantize(x) else x for op in ops for x in op.all_input_nodes]
            (weight,) = [w for x in stored if x.op == "get_attr" and (w := queries.attribute(graph, x)).dim() > 1]
            weight.data = weight.data.roll(1, 0)

        def corrupted(source, specs):  # this runs in the forked child that lowers it
            for graph in source.module.values() if isinstance(source.module, dict) else [source.module]:
                corrupt(graph)
            return healthy(source, specs)

        healthy = LoweringInput.lower
        monkeypatch.setattr(LoweringInput, "lower", corrupted)
        with pytest.raises(OutputMismatch) as caught:
            test(functools.partial(export_and_verify, no_cache=True, no_diagnosis=True))
        print(caught.value)
        assert (caught.value.blame, caught.value.culprit.module) == ("backend", layer)

    return check


def test_the_image_classifier(fails_at):
    fails_at("resnet.encoder.stages.2.layers.1.layer.1.convolution", test_image_classifier.test_resnet18)


def test_the_text_classifier(fails_at):
    fails_at("distilbert.transformer.layer.3.attention.v_lin", test_text_classifier.test_at_16_bits)


def test_the_language_model(fails_at, qnn_soc):
    def test(_):
        with contextlib.closing(Pipeline(qnn_soc, no_cache=True, no_diagnosis=True)) as pipeline:
            test_language_model.test_smollm2(pipeline)

    fails_at("model.model.layers.1.mlp.down_proj", test)


@test_pretrained.at("fp16", "8a8w")
def test_resnet50(fails_at, qnn_precision):
    layer = "resnet.encoder.stages.2.layers.1.layer.1.convolution"
    # A ReLU is fused into this convolution, and only the diagnosis tells the two apart.
    fails_at(layer, lambda run: test_pretrained.verify(functools.partial(run, no_diagnosis=False), zoo.resnet50))


@test_pretrained.at("fp16", "16a8w")
def test_minilm(fails_at, qnn_precision):
    fails_at("encoder.layer.3.attention.self.value", lambda run: test_pretrained.verify(run, zoo.minilm))
