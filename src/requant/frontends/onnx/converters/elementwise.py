"""Operators that work on each element alone."""

from __future__ import annotations

import math
import operator
from functools import partial, reduce
from typing import Any

from requant import ops
from requant.frontends.formulas import arithmetic
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.converters.integer_products import scaled_layer
from requant.frontends.onnx.tensors import Numbers, element_of, numbers, typed
from requant.frontends.value import NoCounterpartError, Operand, Value, aligned, combine
from requant.ir import DType, Input

converts(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish Log Mish Reciprocal Round Sigmoid Sign "
    "Sin Sinh Softplus Sqrt Tan Tanh"
)(lambda call, x: arithmetic.function(x, call.name.lower()))
converts("Identity")(lambda call, x: x)
converts("Neg")(lambda call, x: -x)
converts("Relu")(lambda call, x: arithmetic.clamp(x, 0, None))
converts("LeakyRelu")(lambda call, x, alpha=0.01: x.function("leaky_relu", alpha))
converts("PRelu")(lambda call, x, slopes: arithmetic.prelu(x, slopes))
converts("Elu")(lambda call, x, alpha=1.0: x.function("elu", alpha, 1, 1))
converts("Selu")(lambda call, x, alpha=1.6732632, gamma=1.050701: x.function("elu", alpha, gamma, 1))
converts("Celu")(lambda call, x, alpha=1.0: x.function("celu", alpha))
converts("Gelu")(lambda call, x, approximate="none": x.function("gelu", approximate))
converts("Softsign")(lambda call, x: x / (x.function("abs") + 1))
converts("ThresholdedRelu")(lambda call, x, alpha=1.0: (x > alpha).where(x, 0.0))


@converts("Swish")
def swish(call: Call, x: Value, alpha: float = 1.0) -> Value:
    return x.function("silu") if alpha == 1 else x * (x * alpha).function("sigmoid")


@converts("HardSigmoid")
def hard_sigmoid(call: Call, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return x.function("hardsigmoid")
    return arithmetic.clamp(x.scale(alpha, beta), 0, 1)


@converts("Clip")
def clip(call: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    def stated(bound: Operand | None) -> Operand | None:
        """Exporters write the largest float for no bound."""
        known = isinstance(bound, float) or (isinstance(bound, Value) and bound.is_constant)
        return None if known and bound is not None and abs(numbers(bound)[0]) > 3e38 else bound

    return arithmetic.clamp(x, stated(min), stated(max))


@converts("Dropout")
def dropout(call: Call, x: Value, ratio: Numbers | None = None, training: Value | None = None) -> Any:
    if training is not None and any(numbers(training)) and (ratio is None or any(numbers(ratio))):
        raise NoCounterpartError("it draws random numbers. Export the model in eval mode")
    return [x, lambda: x.lift(True, DType.BOOL if call.opset >= 10 else x.dtype).expand(*x.shape)]


converts("Add")(lambda call, x, y: x + y)
converts("Sub")(lambda call, x, y: x - y)
converts("Mul")(lambda call, x, y: scaled_layer(x, y) or scaled_layer(y, x) or x * y)
converts("Mod")(lambda call, x, y, fmod=0: arithmetic.remainder(x, y, truncated=bool(fmod)))
converts("Sum")(lambda call, *xs: reduce(operator.add, xs))
converts("Mean")(lambda call, *xs: reduce(operator.add, xs) / len(xs))
converts("Max Min")(lambda call, *xs: reduce(partial(arithmetic.extreme, largest=call.name == "Max"), xs))


@converts("Div")
def divide(call: Call, x: Value, y: Value) -> Value:
    if not x.is_real:
        return arithmetic.truncated_quotient(x, y)
    if (x.is_constant and y.is_constant) or call.read_only_by("Floor", "Ceil"):
        # A product with the reciprocal would leave some whole quotients, such as sizes, just below their value.
        x, y = aligned(x, y)
        return x.apply(ops.Div(), y)
    return x / y


@converts("Pow")
def power(call: Call, x: Value, y: Value) -> Value:
    if x.is_constant and y.is_constant:
        return x.lift(x.tensor.double() ** y.tensor, x.dtype)
    base, exponent = aligned(x.real() if y.is_real else x, y)
    return arithmetic.power(base, exponent).cast(x.dtype)


converts("Equal")(lambda call, x, y: x.equals(y))
converts("Greater")(lambda call, x, y: x > y)
converts("GreaterOrEqual")(lambda call, x, y: x >= y)
converts("Less")(lambda call, x, y: x < y)
converts("LessOrEqual")(lambda call, x, y: x <= y)
converts("And")(lambda call, x, y: x & y)
converts("Or")(lambda call, x, y: x | y)
converts("Xor")(lambda call, x, y: ~x.equals(y))
converts("Not")(lambda call, x: ~x)
converts("Where")(lambda call, condition, x, y: condition.where(x, y))


@converts("IsNaN")
def is_nan(call: Call, x: Value) -> Value:
    return ~x.equals(x) if x.is_constant or isinstance(x.node.op, Input) else arithmetic.is_nan(x)


@converts("IsInf")
def is_infinite(call: Call, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    sought = [-math.inf] * detect_negative + [math.inf] * detect_positive
    return reduce(operator.or_, map(x.equals, sought)) if sought else x.lift(False).expand(*x.shape)


@converts("BitShift")
def shift(call: Call, x: Value, places: Value, direction: str) -> Value:
    factor = x.lift(2 ** places.tensor.long(), x.dtype)
    return x * factor if direction == "LEFT" else arithmetic.floor_divide(x, factor)


@converts("BitwiseNot")
def bitwise_not(call: Call, x: Value) -> Value:
    element = element_of(x)
    if element.bitwidth == 64 and not element.is_signed():
        raise NoCounterpartError("its result does not fit int64")
    return combine(ops.Sub(), element.min + element.max, x)


@converts("Cast")
def cast(call: Call, x: Value, to: int) -> Value:
    """Every float type is computed as float32."""
    y = typed(x, to)
    if not y.is_real and y.dtype is not DType.BOOL and y.element.bitwidth < y.dtype.bits and x.dtype is not DType.BOOL:
        bits, source = y.element.bitwidth, element_of(x)
        fits = not x.is_real and y.element.min <= source.min and source.max <= y.element.max
        if bits < 32 and not fits:  # It wraps around.
            low = int(y.element.min)
            y = typed(arithmetic.remainder(x.cast(DType.INT64) - low, 1 << bits, truncated=False) + low, to)
    return y


converts("CastLike")(lambda call, x, like: cast(call, x, element_of(like)))
