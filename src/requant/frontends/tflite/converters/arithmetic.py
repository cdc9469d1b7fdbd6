"""Operators that work on each element alone, and changes of type."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch

from requant import ops
from requant.frontends.formulas import arithmetic
from requant.frontends.formulas.fourier import Complex
from requant.frontends.formulas.quantized import fitting_codes, pinned, quantized
from requant.frontends.tflite.call import Call, converts, dtype_for
from requant.frontends.value import Value
from requant.ir import DType
from requant.numerics.encoding import Encoding

_SAME_NAME = "ABS CEIL COS ELU EXP FLOOR LOG ROUND RSQRT SIGN SIN SQRT TANH"
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME.split()} | {"LOGISTIC": "sigmoid", "HARD_SWISH": "hardswish"}
_BOUNDS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def _square(x: Value) -> Value:
    return arithmetic.power(x, 2)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "DIV": lambda x, y: x / y if x.is_real else arithmetic.truncated_quotient(x, y),
    "FLOOR_DIV": arithmetic.floor_divide,
    "FLOOR_MOD": partial(arithmetic.remainder, truncated=False),
    "POW": arithmetic.power,
    "SQUARED_DIFFERENCE": lambda x, y: _square(x - y),
    "PRELU": arithmetic.prelu,
    "ATAN2": arithmetic.arctangent,
    "RIGHT_SHIFT": lambda x, y: arithmetic.floor_divide(x, x.lift(2 ** y.tensor.long().clamp(0, x.dtype.bits - 1))),
    "EQUAL": Value.equals,
    "NOT_EQUAL": lambda x, y: ~x.equals(y),
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LOGICAL_AND": operator.and_,
    "LOGICAL_OR": operator.or_,
}


@converts(" ".join(_BINARY))
def binary(call: Call, x: Value, y: Value) -> Value:
    result = _BINARY[call.name](x, y)
    return call.activated(result.expand(*np.broadcast_shapes(x.shape, y.shape)))


converts(" ".join(_FUNCTIONS))(lambda call, x: arithmetic.function(x, _FUNCTIONS[call.name]))
converts(" ".join(_BOUNDS))(lambda call, x: arithmetic.clamp(x, *_BOUNDS[call.name]))
converts("MAXIMUM MINIMUM", copies_codes=True)(
    lambda call, x, y: arithmetic.extreme(x, y, largest=call.name == "MAXIMUM")
)
converts("LEAKY_RELU")(lambda call, x: x.function("leaky_relu", call.option("Alpha")))
converts("GELU")(lambda call, x: x.function("gelu", "tanh" if call.option("Approximate") else "none"))
converts("NEG")(lambda call, x: -x)
converts("SQUARE")(lambda call, x: _square(x))
converts("ADD_N")(lambda call, *terms: reduce(operator.add, terms))
converts("LOGICAL_NOT")(lambda call, x: ~x)
converts("SELECT_V2", copies_codes=True)(lambda call, condition, x, y: condition.where(x, y))

# The result's type does the work of these.
converts("QUANTIZE DEQUANTIZE DENSIFY")(lambda call, x: x)

converts("REAL")(lambda call, x: x.real)
converts("IMAG")(lambda call, x: x.imag)
converts("COMPLEX_ABS")(lambda call, x: x.magnitude())


@converts("SELECT", copies_codes=True)
def select(call: Call, condition: Value, x: Value, y: Value) -> Value:
    """A condition of one axis chooses whole rows."""
    return condition.reshape(*condition.shape, *(1,) * (x.rank - condition.rank)).where(x, y)


@converts("CAST")
def cast(call: Call, x: Value | Complex) -> Value | Complex:
    """It knows no scales: it reads and writes codes."""
    if call.result.type.startswith("complex"):
        return x if isinstance(x, Complex) else Complex(x.real(), call.filled(x.shape))
    x = x.real if isinstance(x, Complex) else x
    if (encoding := call.encoding(0)) is not None:
        x = quantized(x, encoding)
    return x.cast(DType.INT32 if call.result.encoding else dtype_for(call.result))


@converts("FAKE_QUANT")
def fake_quantize(call: Call, x: Value) -> Value:
    """The range is moved until it holds 0 exactly."""
    low, high, steps = call.option("Min"), call.option("Max"), 2 ** min(call.option("NumBits"), 16) - 1
    if not (steps >= 1 and 0 < high - low < np.inf):
        raise ValueError("its range is empty")
    scale = (high - low) / steps
    zero_point = int(np.clip(np.floor(0.5 - low / scale), 0, steps))
    return pinned(x, Encoding.per_tensor(fitting_codes(0, steps, 8), scale, zero_point))


@converts("BUCKETIZE")
def bucketize(call: Call, x: Value) -> Value:
    passed = x.unsqueeze(-1) >= call.lift(torch.tensor(call.option("Boundaries")))
    return passed.cast(DType.INT32).reduce(ops.Sum, [-1]).reshape(*x.shape)
