"""Break each utility and feature on purpose, and expect its test to fail. As a plugin, it keeps only those tests:

pytest tests/htp -p tests.htp.breakages --breakage=nothing --qnn-no-cache    # the utility does nothing
pytest tests/htp -p tests.htp.breakages --breakage=wrong --qnn-no-cache      # it acts on the wrong thing
"""

import functools
import pkgutil
import shutil

import pytest

from pytest_qnn import QnnError

QNN = "executorch.backends.qualcomm."
UTILS = QNN + "utils.utils."
LOWER = UTILS + "to_edge_transform_and_lower_to_qnn"
HTP_SPEC, QNN_SPEC = UTILS + "generate_htp_compiler_spec", UTILS + "generate_qnn_executorch_compiler_spec"
QUANTIZER = QNN + "quantizer.quantizer.QnnQuantizer."
VTCM = QNN + "partition.qnn_partitioner.warn_if_dilated_conv_may_not_fit_vtcm"


def returns(value):
    return lambda real, *args, **kwargs: value


def given(**instead):
    return lambda real, *args, **kwargs: real(*args, **kwargs | instead)


def repeat_the_first(real, *args):
    first, *others = files = real(*args)
    for other in others:
        shutil.copy(first, other)
    return files


def export_again(real, module, inputs, *args, **kwargs):
    return real(module.module(), module.example_inputs[0], *args, **kwargs)


def swap_methods(real, modules, inputs, *args, **kwargs):
    swapped = [dict(zip(reversed(by_name), by_name.values(), strict=True)) for by_name in (modules, inputs)]
    return real(*swapped, *args, **kwargs)


def rewrite_the_next(real, module, observers):
    real(module, {"activation_post_process_2": next(iter(observers.values()))})


def always_warn(real, *args):
    print("bytes of VTCM for its weights and the receptive field")


def with_a_wrong_size(real, program):
    return real(program) // 2


BREAKAGES = {
    "nothing": {
        "test_an_exported_program": (LOWER, export_again),
        "test_draw_graph[fx": (UTILS + "draw_graph", returns(None)),
        "test_draw_graph[qnn": (QNN + "debugger.utils.DrawGraph.dfs_add_edges", returns(None)),
        "test_dump_context": (UTILS + "dump_context_from_pte", returns([])),
        "test_dynamic_shapes_at": (LOWER, given(dynamic_shapes=None)),
        "test_graph_splitting": (HTP_SPEC, given(use_graph_splitting=False)),
        "test_intermediate_tensor_dump": (QNN_SPEC, given(dump_intermediate_outputs=False)),
        "test_it_warns_only_for_the_problem_shape[too_wide": (VTCM, returns(None)),
        "test_log_level": (QNN_SPEC, given(debug=False)),
        "test_lowered_modules_compose": (HTP_SPEC, given(use_multi_contexts=False)),
        "test_multi_soc_binary_holds": (QNN_SPEC, lambda real, socs, options: real(socs[:1], options[:1])),
        "test_online_prepare": (QNN_SPEC, given(online_prepare=False)),
        "test_partitioner_skips": (LOWER, given(skip_node_id_set=None, skip_node_op_set=None)),
        "test_performance_mode": (HTP_SPEC, lambda real, use_fp16, **_: real(use_fp16)),
        "test_profiling": (QNN_SPEC, given(profile_level=0)),
        "test_quantization_aware": (QUANTIZER + "set_default_quant_config", given(is_qat=False)),
        "test_quantize_compile_execute": (QNN + "export_utils.SimpleADB.execute", returns(None)),
        "test_quantizer_skips[by_id": (QUANTIZER + "add_discard_nodes", returns(None)),
        "test_quantizer_skips[by_op-": (QUANTIZER + "add_discard_ops", returns(None)),
        "test_rewrite_prepared_observer[no_bias": (UTILS + "rewrite_prepared_observer", returns(None)),
        "test_saver": (QNN_SPEC, given(saver=False)),
        "test_skip_annotation": (UTILS + "skip_annotation", given(fp_node_id_set=None, fp_node_op_set=None)),
        "test_spill_fill": (UTILS + "update_spill_fill_size", returns(0)),
        "test_state_carries_over_calls[on_the_cpu": (
            "executorch.exir.passes.init_mutable_pass.InitializedMutableBufferPass.__init__",
            lambda real, self, patterns: real(self, []),
        ),
        "test_weight_sharing_stores": (HTP_SPEC, given(use_weight_sharing=False)),
    },
    "wrong": {
        "test_draw_graph[qnn": ("graphviz.Digraph.edge", lambda real, dot, tail, head: real(dot, head, tail)),
        "test_dump_context": (UTILS + "dump_context_from_pte", repeat_the_first),
        "test_it_warns_only_for_the_problem_shape[fits": (VTCM, always_warn),
        "test_multi_graph": (LOWER, swap_methods),
        "test_partitioner_skips": (LOWER, given(skip_node_id_set={"aten_add_tensor_1"}, skip_node_op_set=None)),
        "test_quantizer_skips[by_id": (QUANTIZER + "add_discard_nodes", lambda real, self, _: real(self, ["conv2d"])),
        "test_rewrite_prepared_observer[no_bias": (UTILS + "rewrite_prepared_observer", rewrite_the_next),
        "test_skip_annotation": (UTILS + "skip_annotation", given(fp_node_id_set={"add_1"}, fp_node_op_set=None)),
        "test_spill_fill": (UTILS + "update_spill_fill_size", with_a_wrong_size),
    },
}


def pytest_addoption(parser):
    parser.addoption("--breakage", choices=BREAKAGES, default="nothing")


def _breakage(item):
    table = BREAKAGES[item.config.getoption("breakage")]
    return next((breakage for start, breakage in table.items() if item.name.startswith(start)), None)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("qnn_no_cache"):
        raise pytest.UsageError("pass --qnn-no-cache, or broken programs would be kept for later runs")
    items[:] = filter(_breakage, items)
    for item in items:
        noticed = (AssertionError, QnnError, pytest.fail.Exception)
        item.add_marker(pytest.mark.xfail(raises=noticed, strict=True, reason="broken on purpose"))


@pytest.fixture(autouse=True)
def _broken(request, qnn_pipeline, monkeypatch):
    target, instead = _breakage(request.node)
    real = pkgutil.resolve_name(target)
    monkeypatch.setattr(target, functools.wraps(real)(lambda *args, **kwargs: instead(real, *args, **kwargs)))
