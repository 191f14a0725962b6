"""A module as Python source: a test to paste into the suite, or a script that needs only ExecuTorch."""

from __future__ import annotations

import re
import textwrap

import torch
from torch.fx import Graph, Node

from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.tensors import dtype_name
from pytest_qnn.toolchain.quantize import QuantConfig

_SPELLED_OUT = 2048
_TEST = """from math import inf  # noqa: F401

import torch
import torch.nn.functional as F  # noqa: F401
from torch import device, nn  # noqa: F401

from pytest_qnn.cases import *  # noqa: F403


{module}

@cases(main={arguments}.at("{precision}"))
def test_found(case):
    case.verify(Found)
"""
_SCRIPT = '''"""{title}

It needs ExecuTorch with its Qualcomm backend, and QNN_SDK_ROOT. It runs on the x86 HTP emulator.
"""

from math import inf  # noqa: F401

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype  # noqa: F401
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils
from executorch.runtime import Runtime
from torch import device, nn  # noqa: F401
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e  # noqa: F401

torch.manual_seed(0)


{module}

model, inputs = Found().eval(), ({inputs},)
expected = model(*(x.clone() for x in inputs))
{quantizing}
htp = utils.generate_htp_compiler_spec(use_fp16={fp16})
specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.{soc}, htp)
edge = utils.to_edge_transform_and_lower_to_qnn(model, inputs, specs)
print("after partitioning:", [node.name for node in edge.exported_program().graph.nodes if node.op == "call_function"])
outputs = Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward").execute(inputs)
for got, want in zip(outputs, expected):
    print("PyTorch:", want.dtype, list(want.shape), want.detach().flatten()[:8])
    print("HTP:    ", got.dtype, list(got.shape), got.flatten()[:8])
    print(f"SQNR: {{20 * (want.double().norm() / (got.double() - want.double()).norm()).log10():.1f}} dB")
'''
_QUANTIZING = """quantizer = QnnQuantizer(soc_model=QcomChipset.{soc})
quantizer.set_default_quant_config(
    QuantDtype.use_{precision}, is_conv_per_channel={per_channel}, is_linear_per_channel={per_channel}
){blocks}
prepared = prepare_pt2e(torch.export.export(model, inputs, strict=True).module(), quantizer)
prepared(*(x.clone() for x in inputs))
model = convert_pt2e(prepared)
print("after quantizing:", model.code)"""


def as_test(module: str, arguments: str, precision: str) -> str:
    return _TEST.format(module=module, arguments=arguments, precision=precision)


def captured_as_test(captured: Captured, precision: str) -> str:
    draws = (f"Draw(lambda: {_tensor(x)})" for x in captured.signature.example)
    return as_test(_module(captured), f"given({', '.join(draws)})", precision)


def as_script(captured: Captured, config: QuantConfig, title: str) -> str:
    blocks = '\nquantizer.set_block_size_map({"conv2d": (1, 32, 1, 1), "linear": (1, 32)})' * config.precision.blockwise
    settings = {"soc": config.soc, "precision": config.precision.name, "per_channel": config.per_channel}
    return _SCRIPT.format(
        title=textwrap.fill(title, 116),
        module=_module(captured),
        inputs=", ".join(map(_tensor, captured.signature.example)),
        quantizing=_QUANTIZING.format(**settings, blocks=blocks) if config.precision.weight_bits else "",
        fp16=config.precision.activation_bits is None,
        soc=config.soc,
    )


def _module(captured: Captured) -> str:
    graph = Graph()
    copies = dict[Node, Node]()
    names = dict[int, str]()
    attributes = []
    for node in captured.graph.graph.nodes:
        if node.op == "placeholder":
            copies[node] = graph.placeholder(f"x{len(copies)}")
        elif node.op == "get_attr":
            value = queries.attribute(captured.graph, node)
            if id(value) not in names:  # so that what is shared stays so
                names[id(value)] = f"weight{len(names)}"
                attributes.append(f"self.{names[id(value)]} = nn.Parameter({_tensor(value)}, requires_grad=False)")
            copies[node] = graph.get_attr(names[id(value)])
        elif node.op != "output" and "_assert" not in str(node.target):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    graph.output(tuple(copies[node] for node in queries.outputs(captured.graph)))
    forward = re.sub(r";  [\w =]+ = None", "", graph.python_code("self").src.strip())
    body = "\n".join(
        ["def __init__(self):", *(f"    {line}" for line in ("super().__init__()", *attributes)), "", forward]
    )
    return f"class Found(nn.Module):\n{textwrap.indent(body, '    ')}\n"


def _tensor(value: torch.Tensor) -> str:
    """Write a tensor as source code. A large one is drawn anew, with the same mean and spread."""
    if value.numel() > _SPELLED_OUT and value.is_floating_point():
        return f"torch.randn({list(value.shape)}) * {value.std():.4g} + {value.mean():.4g}"
    numbers = [float(f"{x:.6g}") if isinstance(x, float) else x for x in value.flatten().tolist()]
    return f"torch.tensor({numbers}, dtype=torch.{dtype_name(value)}).view({list(value.shape)})"
