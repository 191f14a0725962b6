"""Whether a speed-up is safe on the installed toolchain: the code that it patches or relies on must be unchanged.

So a source checkout keeps each speed-up until that code is edited. Files are read, and nothing is imported.
"""

from __future__ import annotations

import ast
import enum
import functools
import hashlib
import importlib.util
import re
from pathlib import Path

from pytest_qnn.compat import is_checked


class Speedup(enum.StrEnum):
    BATCH_NORM = "BatchNorm folding"
    CODE = "deferred code"
    CPU_VENDOR = "CPU vendor"
    EARLY_STOP = "early stop"
    EXPORT = "non-strict export"
    IDLE_PASSES = "idle passes"
    OPTIONS = "decoded options"
    REGISTRY = "op registry"
    SHARED_PASSES = "passes shared by SoCs"
    SIGNATURES = "signatures"
    TRACING = "quick tracing"


_QNN = "executorch/backends/qualcomm"
_MATCHES_ON_SOURCES = re.compile(rb"source_fn|get_source_partitions")
# For each, a file and the functions in it; or a folder, for its files that match on a node's source function.
# A name after "?" only has to exist. `digest_of` gives the digests, which a test holds to the checked releases.
NEEDS: dict[Speedup, dict[str, str]] = {
    Speedup.BATCH_NORM: {
        "torchao/quantization/pt2e/qat_utils.py _fold_conv_bn_qat_helper": "7d5d67184aa5",
        "torchao/quantization/pt2e/utils.py ?_is_bn_node": "b78c88a26a2b",
    },
    Speedup.CODE: {"torch/fx/graph_module.py recompile code": "576e2600e338"},
    Speedup.CPU_VENDOR: {f"{_QNN}/utils/qnn_sdk_setup.py _host_is_amd": "7e4bde8b88f1"},
    Speedup.EARLY_STOP: {f"{_QNN}/partition/qnn_partitioner.py ?partition ?is_node_supported": "d4a38ddf3e6f"},
    Speedup.EXPORT: {
        f"{_QNN}/_passes": "aade69d80340",
        f"{_QNN}/builders": "4f53cda18c2b",
        f"{_QNN}/quantizer": "957ce886ad5a",
        "torch/export/_trace.py _non_strict_export": "5c3be322830a",
    },
    Speedup.IDLE_PASSES: {
        "executorch/exir/pass_base.py call call_operator _fx": "fab02e4d6414",
        "executorch/exir/program/_program.py _gen_edge_manager_for_partitioners _generate_edge_program": "3fdbc49fe460",
        "torch/_export/pass_base.py call call_operator _fx": "ee47ea732d2b",
        "torch/export/exported_program.py run_decompositions": "99c61f4dcc95",
        f"{_QNN}/partition/qnn_partitioner.py ops_to_not_decompose": "fb18ebeacab8",
    },
    Speedup.OPTIONS: {
        f"{_QNN}/serialization/qc_schema_serialize.py _convert_to_object flatbuffer_to_option": "4f35ce9d3fbb"
    },
    Speedup.TRACING: {
        "executorch/exir/pass_base.py _fx set_metadata call_delegate": "859128e003a1",
        "torch/_export/pass_base.py _fx set_metadata": "ac63bd8c699c",
        "torch/fx/proxy.py create_node create_proxy": "1adeaee5a1c2",
        "torch/_subclasses/fake_tensor.py dispatch __new__": "3d1c40506280",
        "torch/ao/quantization/fx/_decomposed.py quantize_per_tensor_meta dequantize_per_tensor_meta": "1e205063f5d8",
    },
    Speedup.REGISTRY: {
        "torch/_ops.py py_impl": "0242b4afde12",
        "torch/_export/utils.py _is_preservable_cia_op _materialize_cpp_cia_ops": "982148129529",
        "torch/export/exported_program.py _split_decomp_table_to_cia_and_python_decomp": "eb34dc344020",
    },
    Speedup.SHARED_PASSES: {
        f"{_QNN}/utils/utils.py to_edge_transform_and_lower_to_qnn": "6a3fa826a171",
        f"{_QNN}/_passes/qnn_pass_manager.py get_to_edge_transform_passes ?get_default_pass_activations": (
            "47ca81ed543c"
        ),
        "executorch/exir/program/_program.py to_edge_transform_and_lower ?_gen_edge_manager_for_partitioners": (
            "cdf092feec0d"
        ),
    },
    Speedup.SIGNATURES: {
        "torch/export/graph_signature.py inputs_to_parameters inputs_to_buffers inputs_to_lifted_tensor_constants": (
            "9d36b2d4863f"
        ),
    },
}


@functools.cache
def is_on(speedup: Speedup) -> bool:
    return all(is_checked(need.partition("/")[0]) or digest_of(need) == known for need, known in NEEDS[speedup].items())


def describe_speedups(wanted: bool = True) -> str:
    if not wanted:
        return "speed-ups: none, as --qnn-no-speedups asks"
    off = [speedup for speedup in Speedup if not is_on(speedup)]
    text = f"speed-ups: {', '.join(speedup for speedup in Speedup if speedup not in off) or 'none'}"
    return f"{text}; off, since the code that they rely on has changed: {', '.join(off)}" if off else text


def package_folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def digest_of(need: str) -> str | None:
    (package, _, inside) = need.split()[0].partition("/")
    names = need.split()[1:]
    path = next((folder / inside for folder in package_folders(package) if (folder / inside).exists()), None)
    try:
        texts = path and (_functions(path, names) if names else _matching_files(path))
    except (OSError, SyntaxError, ValueError):
        return None
    return None if texts is None else hashlib.sha256(repr(texts).encode()).hexdigest()[:12]


def _functions(path: Path, names: list[str]) -> list[object]:
    source = path.read_bytes()
    lines = source.splitlines()
    found = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef)]
    return [
        any(node.name == name[1:] for node in found)
        if name.startswith("?")
        else [lines[node.lineno - 1 : node.end_lineno] for node in found if node.name == name]
        for name in names
    ]


def _matching_files(folder: Path) -> list[object]:
    sources = (path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return [source.splitlines() for source in sources if _MATCHES_ON_SOURCES.search(source)]
