"""Elementwise operators of several operands, on real numbers, integers and booleans."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from requant import ops
from requant.frontends.formulas import arithmetic
from requant.frontends.formulas.arithmetic import floor_divide, truncated_quotient
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.converters.quantized import scaled_codes
from requant.frontends.value import (
    DataDependentError,
    NoCounterpartError,
    Operand,
    Value,
    combine,
    lift,
    number_in,
)
from requant.ir import Builder, DType


def _times(x: Operand, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


@converts("add prims::add")
def add(call: Call, x: Value, y: Operand, alpha: float = 1) -> Value:
    return combine(ops.Maximum() if call.dtype is DType.BOOL else ops.Add(), x, _times(y, alpha), call.dtype)


@converts("sub subtract prims::sub")
def sub(call: Call, x: Operand, y: Operand, alpha: float = 1) -> Value:
    return combine(ops.Sub(), x, _times(y, alpha), call.dtype)


@converts("mul multiply prims::mul")
def mul(call: Call, x: Value, y: Operand) -> Value:
    if isinstance(x, Value) and isinstance(y, Value) and (layer := scaled_codes(x, y)) is not None:
        return layer
    return combine(ops.Minimum() if call.dtype is DType.BOOL else ops.Mul(), x, y, call.dtype)


@converts("div divide true_divide")
def div(call: Call, x: Operand, y: Operand, rounding: str | None = None) -> Value:
    dividend = call.lift(x, call.dtype)
    if rounding is None:
        return dividend / y
    return floor_divide(dividend, y) if rounding == "floor" else truncated_quotient(dividend, y)


@converts("remainder fmod")
def remainder(call: Call, x: Operand, y: Operand) -> Value:
    return arithmetic.remainder(call.lift(x, call.dtype), y, truncated=call.name == "fmod")


@converts("pow float_power prims::pow")
def power(call: Call, x: Operand, y: Operand) -> Value:
    return arithmetic.power(call.lift(x, call.dtype), y).expand(*call.shape)


@converts("maximum max.other fmax minimum min.other fmin prims::maximum prims::minimum")
def extreme(call: Call, x: Value, y: Value) -> Value:
    return arithmetic.extreme(x.cast(call.dtype), y.cast(call.dtype), largest="max" in call.name)


converts("rsub")(lambda call, x, y, alpha: sub(call, y, x, alpha))
converts("floor_divide")(lambda call, x, y: div(call, x, y, "floor"))
converts("prims::div")(lambda call, x, y: div(call, x, y, None if call.dtype is DType.FLOAT else "trunc"))
converts("signbit")(lambda call, x: x < 0)
converts("copysign")(lambda call, x, y: (call.lift(y) < 0).where(-x.function("abs"), x.function("abs")))
converts("addcmul")(lambda call, x, a, b, value: x + a * b * value)
converts("addcdiv")(lambda call, x, a, b, value: x + a / b * value)
converts("lerp")(lambda call, x, y, weight: x + (y - x) * weight)

converts("eq prims::eq")(lambda call, x, y: x.equals(y))
converts("ne not_equal prims::ne")(lambda call, x, y: ~x.equals(y))
converts("gt greater prims::gt")(lambda call, x, y: x > y)
converts("ge greater_equal prims::ge")(lambda call, x, y: x >= y)
converts("lt less prims::lt")(lambda call, x, y: x < y)
converts("le less_equal prims::le")(lambda call, x, y: x <= y)

converts("logical_and")(lambda call, x, y: x & y)
converts("logical_or")(lambda call, x, y: x | y)
converts("logical_not")(lambda call, x: ~x)
converts("logical_xor")(lambda call, x, y: ~x.cast(DType.BOOL).equals(call.lift(y, DType.BOOL)))
converts("lshift bitwise_left_shift")(lambda call, x, y: x * _power_of_two(call, y))
converts("rshift bitwise_right_shift")(lambda call, x, y: floor_divide(x, _power_of_two(call, y)))


def _power_of_two(call: Call, exponent: Operand) -> Value:
    return call.lift(2 ** call.lift(exponent).tensor.long())


@converts("bitwise_not prims::bitwise_not")
def bitwise_not(call: Call, x: Value) -> Value:
    return ~x if x.dtype is DType.BOOL else combine(ops.Sub(), sum(x.dtype.bounds), x)


@converts("and or xor bitwise_and bitwise_or bitwise_xor prims::bitwise_and prims::bitwise_or")
def bitwise(call: Call, x: Operand, y: Operand) -> Value:
    kind = call.name.rpartition("_")[2]
    first, second = call.lift(x, call.dtype), call.lift(y, call.dtype)
    if call.dtype is not DType.BOOL:
        mask = number_in(second)
        if kind == "and" and mask is not None and 0 <= mask < call.dtype.bounds[1] and not int(mask) & int(mask + 1):
            return first - floor_divide(first, mask + 1) * (mask + 1)
        if not all(_is_flag(operand) for operand in (first, second)):
            raise NoCounterpartError("bitwise operators take booleans; convert masks with .bool()")
    return first & second if kind == "and" else first | second if kind == "or" else ~first.equals(second)


def _is_flag(x: Value) -> bool:
    if x.is_constant:
        return bool(((x.tensor == 0) | (x.tensor == 1)).all())
    return isinstance(x.node.op, ops.Cast) and x.node.inputs[0].dtype is DType.BOOL


converts("where prims::where")(lambda call, condition, x, y: condition.where(x, y, call.dtype))
converts("masked_fill")(lambda call, x, mask, value: mask.where(value, x, call.dtype))


@converts("where.default nonzero nonzero_numpy argwhere masked_select")
def data_dependent(call: Call) -> Value:
    raise DataDependentError


_PYTHON: dict[object, Any] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    **{f: f for f in (operator.gt, operator.ge, operator.lt, operator.le, operator.and_, operator.or_)},
    operator.eq: Value.equals,
    operator.ne: lambda x, y: ~x.equals(y),
    operator.floordiv: floor_divide,
    operator.mod: lambda x, y: x - floor_divide(x, y) * y,
    operator.pow: lambda x, y: x.function("pow", y.tensor.item()),
    torch.sym_float: Value.real,
    torch.sym_not: operator.invert,
    torch.sym_max: lambda x, y: combine(ops.Maximum(), x, y),
    torch.sym_min: lambda x, y: combine(ops.Minimum(), x, y),
    torch._sym_sqrt: lambda x: x.function("sqrt"),  # type: ignore[attr-defined]
    math.trunc: lambda x: x.cast(DType.INT64),
}


def python_arithmetic(builder: Builder, function: object, arguments: Sequence[Any]) -> Any:
    """Python's operators on numbers that are known only at run time: free sizes, and results of `item`."""
    if function not in _PYTHON:
        return NotImplemented
    return _PYTHON[function](*(lift(builder, argument) for argument in arguments))
