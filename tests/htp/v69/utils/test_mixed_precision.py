"""Fixed and floating point in one program, all on HTP."""

import pytest

from tests.htp.common import Residual, image, skip_annotation


@pytest.mark.qnn_requires(fp16=True)
def test_skip_annotation_keeps_a_node_in_fp16(qnn_pipeline, qnn_soc, tmp_path):
    model, inputs = Residual().eval(), image()
    how = {"fp_node_id_set": {"add"}, "fallback_to_cpu": False}
    program, steps = skip_annotation(qnn_pipeline, tmp_path, qnn_soc, model, inputs, **how)
    assert steps == ["8a: convolution", "fp16: add", "8a: convolution add sigmoid"]
    result = qnn_pipeline.verify(program, model, inputs)
    assert (result.partitions, result.cpu_ops) == (3, ())
