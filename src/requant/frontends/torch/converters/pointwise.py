"""Functions of one tensor."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from requant.errors import Error
from requant.frontends.formulas import arithmetic
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.decompose import operator_names
from requant.frontends.value import NoCounterpartError, Operand, Value, number_in
from requant.ops.pointwise import FUNCTIONS, Function

_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{f"special_{name}": name for name in FUNCTIONS},
    **{f"prims::{name}": name for name in FUNCTIONS},
    "absolute": "abs",
    "fix": "trunc",
    "sgn": "sign",
    "special_expit": "sigmoid",
}


@converts(" ".join(name for name in [*FUNCTIONS, *_ALIASES] if not name.endswith(("pow", "fmod", "remainder"))))
def function(call: Call, x: Value, *arguments: Any) -> Value:
    return arithmetic.function(x, _ALIASES.get(call.name, call.name), *map(_scalar, arguments))


converts("polygamma special_polygamma")(lambda call, order, x: x.function("polygamma", order))
converts("angle")(lambda call, x: (x < 0).where(math.pi, 0.0))


def _scalar(argument: Any) -> Any:
    if isinstance(argument, Value) and (argument := number_in(argument)) is None:
        raise NoCounterpartError("a table takes one tensor, and this call has two")
    return tuple(argument) if isinstance(argument, list) else argument


def register_pointwise(operator: object) -> None:
    """Make a `torch.library` operator of one tensor, and of any numbers after it, a table."""
    if isinstance(operator, CustomOpDef):
        operator = operator._opoverload
    if isinstance(operator, OpOverloadPacket):
        operator = getattr(operator, "default", None) or getattr(operator, operator._overload_names[0])
    if not isinstance(operator, OpOverload):
        raise Error(
            f"{operator!r} is not a torch.library operator. Pass what torch.library.custom_op returns, or "
            "torch.ops.<library>.<name>. A plain Python function of PyTorch operators needs no registration."
        )
    overload, schema = operator, operator._schema
    tensors = ["Tensor" in str(argument.type) for argument in schema.arguments]
    if tensors[:1] != [True] or any(tensors[1:]) or [str(r.type) for r in schema.returns] != ["Tensor"]:
        raise Error(f"{schema} is not pointwise. A table takes one tensor, as its first argument, and returns one.")
    if schema.is_mutable:
        raise Error(f"{schema} writes to its argument. Register a form that returns a new tensor.")
    name = str(overload).removesuffix(".default")

    def apply(x: Tensor, *arguments: Any) -> Tensor:
        named = {argument.name: value for argument, value in zip(schema.arguments[1:], arguments, strict=True)}
        result: Tensor = overload(x.float(), **named)  # The user's kernel may take nothing but float32.
        return result.to(x.dtype)

    def convert(call: Call, x: Value, *arguments: Any) -> Value:
        scalars = tuple(map(_scalar, arguments))
        if call.shape != x.shape or not _acts_on_each_element(lambda probe: apply(probe, *scalars), x):
            raise NoCounterpartError("it is registered as pointwise, but an element's result depends on the others")
        return x.function(name, *scalars)

    FUNCTIONS[name] = Function(apply)
    converts(operator_names(overload)[0])(convert)


def _acts_on_each_element(apply: Any, x: Value) -> bool:
    shape = [size if isinstance(size, int) else 2 for size in x.shape]
    probe = torch.linspace(0.1, 0.9, math.prod(shape))
    some = slice(probe.numel() // 3, probe.numel() // 3 + 2)
    whole = apply(probe.reshape(shape)).flatten()
    try:
        return torch.allclose(whole[some], apply(probe[some]), rtol=1e-3, atol=1e-5, equal_nan=True)
    except (RuntimeError, IndexError):  # It needs its operand's own shape.
        return False


@converts("round.decimals special_round")
def round_decimals(call: Call, x: Value, decimals: int) -> Value:
    return (x * 10.0**decimals).function("round") / 10.0**decimals if x.is_real else x


@converts("log_sigmoid_forward")
def log_sigmoid_forward(call: Call, x: Value) -> Any:
    return [lambda: x.function("log_sigmoid")]


@converts("clamp clip hardtanh")
def clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    return arithmetic.clamp(x.cast(call.dtype), low, high)


converts("relu")(lambda call, x: clamp(call, x, 0, None))
converts("relu6")(lambda call, x: clamp(call, x, 0, 6))
converts("clamp_min")(lambda call, x, low: clamp(call, x, low, None))
converts("clamp_max")(lambda call, x, high: clamp(call, x, None, high))
converts("neg negative prims::neg")(lambda call, x: -x)
converts("square")(lambda call, x: x.function("pow", 2) if x.is_real else x * x)
converts("frac")(lambda call, x: x.function("fmod", 1))
converts("rrelu")(lambda call, x, low, high: x.function("leaky_relu", (low + high) / 2))
converts("softshrink")(lambda call, x, width: x - clamp(call, x, -width, width))
converts("hardshrink")(lambda call, x, width: (x.function("abs") > width).where(x, 0.0))

converts("isinf")(lambda call, x: x.equals(math.inf) | x.equals(-math.inf))
converts("isposinf")(lambda call, x: x.equals(math.inf))
converts("isneginf")(lambda call, x: x.equals(-math.inf))
converts("isfinite")(lambda call, x: ~(x.equals(math.inf) | x.equals(-math.inf)))


converts("isnan")(lambda call, x: arithmetic.is_nan(x))


@converts("nan_to_num")
def nan_to_num(call: Call, x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    matters = arithmetic.may_be_undefined(x) or high is not None or low is not None
    return x.function("nan_to_num", nan, high, low) if x.is_real and matters else x


@converts("threshold")
def threshold(call: Call, x: Value, limit: float, value: float) -> Value:
    return clamp(call, x, limit, None) if limit == value else (x > limit).where(x, value)


@converts("prelu _prelu_kernel")
def prelu(call: Call, x: Value, slopes: Value) -> Value:
    if call.name == "prelu" and x.rank > 1:
        slopes = slopes.reshape(-1, *(1,) * (x.rank - 2))
    return arithmetic.prelu(x, slopes)


@converts("glu")
def glu(call: Call, x: Value, axis: int) -> Value:
    half = x.shape[axis] // 2
    return x.slice(axis, 0, half) * x.slice(axis, half, 2 * half).function("sigmoid")
