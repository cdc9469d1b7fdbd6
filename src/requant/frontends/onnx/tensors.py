"""ONNX's element types and constant tensors, as the IR's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.frontends.value import NoCounterpartError, Value
from requant.ir import Builder, DType
from requant.numerics.encoding import Array

_HELD_AS = {
    **dict.fromkeys(("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE"), DType.FLOAT),
    **dict.fromkeys(("INT2", "INT4", "INT8"), DType.INT8),
    **dict.fromkeys(("UINT2", "UINT4", "UINT8"), DType.UINT8),
    **dict.fromkeys(("UINT16", "INT32"), DType.INT32),  # PyTorch has no arithmetic on uint16.
    **dict.fromkeys(("UINT32", "UINT64", "INT64"), DType.INT64),
    "INT16": DType.INT16,
    "BOOL": DType.BOOL,
}


@dataclass(frozen=True, eq=False)
class Typed(Value):
    """A value that knows its type in the file, which the IR may hold in a wider one."""

    element: ir.DataType


def dtype_for(element: int) -> DType:
    name = ir.DataType(element).name
    if name not in _HELD_AS:
        raise NoCounterpartError(f"it needs a tensor of {name.lower()}, a type that requant does not have")
    return _HELD_AS[name]


def element_of(x: Value) -> ir.DataType:
    return x.element if isinstance(x, Typed) else ir.DataType.from_numpy(x.dtype.numpy)


def typed(x: Value, element: int) -> Typed:
    return Typed(x.builder, x.cast(dtype_for(element)).node, ir.DataType(element))


def constant(builder: Builder, array: Array) -> Typed:
    element = ir.DataType.from_numpy(array.dtype)
    # A copy that can be written to is one that PyTorch views in place, so that the weight stays shared.
    with np.errstate(over="ignore", invalid="ignore"):
        return Typed(builder, builder.constant(array.astype(dtype_for(element).numpy)), element)


def empty(like: Value, shape: list[int]) -> Value:
    """The IR has tensors without elements only as constants."""
    return Value(like.builder, like.builder.constant(np.zeros(shape, like.dtype.numpy)))


def sizes(x: Value) -> list[int]:
    return [x.fixed(axis) for axis in range(x.rank)]


Numbers = Value | list[int] | list[float] | int | float


def numbers(x: Numbers) -> list[float]:
    """An attribute, or the constant operand that later opsets have in its place."""
    if isinstance(x, Value) and not x.is_constant:
        raise NoCounterpartError(
            "a size, an axis or another setting of it is computed at run time. If that comes from an input, give the "
            "input as a Python number, which fixes it"
        )
    return list(np.ravel(x.node.values if isinstance(x, Value) else x).tolist())


def integers(x: Numbers | None) -> list[int]:
    return [] if x is None else [int(number) for number in numbers(x)]


def integer(x: Numbers) -> int:
    (number,) = integers(x)
    return number
