"""The outputs and intermediate values that a dump's debug events point at."""

from __future__ import annotations

import math
from typing import Any

from pytest_qnn.toolchain.pte import SCALAR_TYPES
from pytest_qnn.util.flatbuffer import Damaged, Table

# ValueType: the field of Value that holds it, and that field's format.
_SCALARS = {1: (3, "q"), 2: (6, "?"), 3: (4, "f"), 4: (5, "d")}
_TENSOR = 5
_TENSOR_LIST = 6
# Quantized and opaque types, as the integers that they are stored in.
_STORED_AS = {12: ("int8", 1), 13: ("uint8", 1), 14: ("int32", 4), 22: ("uint16", 2)}


def read_value(value: Table, buffer: bytes) -> Any:
    """A Python scalar, a read-only numpy array over the debug buffer, a list of those, or None."""
    kind = value.number(0, "b")
    if kind in _SCALARS:
        field, code = _SCALARS[kind]
        return holder.number(0, code) if (holder := value.table(field)) else None
    if kind == _TENSOR and (tensor := value.table(1)):
        return _array(tensor, buffer)
    if kind == _TENSOR_LIST and (tensors := value.table(2)):
        return [_array(tensor, buffer) for tensor in tensors.tables(0)]
    return None


def _array(tensor: Table, buffer: bytes) -> Any:
    import numpy as np

    scalar_type = tensor.number(0, "b")
    shape = tensor.numbers(1, "q")
    offset = tensor.number(3, "q")
    dtype, itemsize = (SCALAR_TYPES | _STORED_AS).get(scalar_type, (None, 0))
    if dtype is None or len(shape) > 16 or not all(0 <= size < 2**31 for size in shape):
        raise Damaged(f"a tensor has type {scalar_type} and shape {list(shape[:17])}")
    count = math.prod(shape)
    if count and not 0 <= offset <= len(buffer) - count * itemsize:
        raise Damaged("a tensor lies outside the debug buffer, which is cut short or from another run")
    flat = np.frombuffer(buffer, "uint16" if dtype == "bfloat16" else dtype, count, offset if count else 0)
    if dtype == "bfloat16":  # numpy has none; it is the upper half of a float32
        flat = (flat.astype("uint32") << 16).view("float32")
    strides = tensor.numbers(2, "q")
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis] if len(strides) == len(shape) else axis)
    try:
        return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    except ValueError as error:
        raise Damaged(f"a tensor has the shape {list(shape)}") from error
