"""An op that converts between quantized and float tensors inside one HTP graph.

The backend folds every quantize and dequantize into the op beside it, so a float op next to a quantized one gets
operands of two types, and is refused. This op stands between them, and takes the encoding in the float op's place.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

NAMESPACE = "pytest_qnn"
OP = f"{NAMESPACE}.convert.default"


@functools.cache
def convert_op() -> Any:
    """Return the op, after registering it and its builder."""
    from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor, PyQnnManager
    from executorch.backends.qualcomm.builders.node_visitor_manager import register_node_visitor
    from executorch.backends.qualcomm.builders.qnn_constants import QNN_OP_PACKAGE_NAME_QTI_AISW
    from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS

    @torch.library.custom_op(f"{NAMESPACE}::convert", mutates_args=())
    def convert(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    convert.register_fake(lambda x: torch.empty_like(x))

    class Convert(NodeVisitor):  # type: ignore[misc]
        target = (OP,)

        def define_node(self, node: Any, wrappers: Any) -> Any:
            ends = self.get_node(node.args[0]), node
            native = PyQnnManager.Qnn_TensorType_t.QNN_TENSOR_TYPE_NATIVE
            given, made = (self.define_tensor(x, node, self.get_tensor(x, node), native, wrappers) for x in ends)
            kind = _KINDS[QCOM_QUANT_ATTRS in ends[0].meta, QCOM_QUANT_ATTRS in node.meta]
            op = PyQnnManager.PyQnnOpWrapper(node.name, QNN_OP_PACKAGE_NAME_QTI_AISW, kind)
            op.AddInputTensors([given])
            op.AddOutputTensors([made])
            return op

    register_node_visitor(Convert)
    return getattr(torch.ops, NAMESPACE).convert.default


# By whether the operand, and the result, are quantized.
_KINDS = {(True, False): "Dequantize", (False, True): "Quantize", (True, True): "Convert", (False, False): "Reshape"}
