"""Elementwise formulas on real numbers and integers, for every front end."""

from __future__ import annotations

import math

import torch

from requant import ops
from requant.frontends.value import (
    NoCounterpartError,
    Operand,
    Value,
    aligned,
    combine,
    common_shape,
    number_in,
    promoted,
)
from requant.ir import DType
from requant.ops.signs import is_nonnegative


def _exact_quotient(x: Value, y: Operand) -> Value:
    """For rounding. A product with the reciprocal would leave some whole quotients just below their value."""
    number = number_in(y)
    if number is not None and abs(math.frexp(number)[0]) == 0.5:
        return x / y
    divisor = x.lift(y, DType.FLOAT)
    x, divisor = x.real().with_rank(max(x.rank, divisor.rank)), divisor.with_rank(max(x.rank, divisor.rank))
    return x.apply(ops.Div(), divisor)


def _nearest_quotient(x: Value, y: Operand) -> tuple[Value, Value, Value]:
    """The nearest whole quotient, and whether the true one is below it, and above it.

    With a divisor near zero somewhere, the quotients have a wide range and a coarse step. The remainder's sign has not.
    """
    nearest, negative = (x / y).function("round"), x.lift(y) < 0
    rest = x - nearest * y
    return nearest, negative.where(rest > 0, rest < 0), negative.where(rest < 0, rest > 0)


def _varies(divisor: Operand) -> bool:
    return isinstance(divisor, Value) and divisor.is_real and not divisor.is_constant


def floor_divide(x: Value, y: Operand) -> Value:
    if _varies(y):
        nearest, below, _ = _nearest_quotient(x, y)
        return nearest - below.real()
    if promoted(x, y) is DType.FLOAT:
        return _exact_quotient(x, y).function("floor")
    return combine(ops.FloorDiv(), x, y)


def truncated_quotient(x: Value, y: Operand) -> Value:
    if _varies(y):
        nearest, below, above = _nearest_quotient(x, y)
        return nearest - (below & (nearest > 0)).real() + (above & (nearest < 0)).real()
    if x.is_real:
        return _exact_quotient(x, y).function("trunc")
    floor = floor_divide(x, y)
    return floor + ((floor < 0) & ~(floor * y).equals(x)).cast(floor.dtype)


def remainder(x: Value, y: Operand, *, truncated: bool) -> Value:
    """It has the sign of `x` if the quotient is `truncated`, and otherwise that of `y`."""
    if x.is_real and (number := number_in(y)) is not None:
        return x.function("fmod" if truncated else "remainder", number)
    return x - (truncated_quotient(x, y) if truncated else floor_divide(x, y)) * y


def _power_by_logarithm(base: Value, exponent: Value) -> Value:
    """exp(y * log|x|). A negative x has a power only for a whole y, and its sign is then cos(pi * y)."""
    signed = not is_nonnegative(base.node)
    size = base.function("abs") if signed else base
    if not is_nonnegative(size.node, strictly=True):
        size = size.apply(ops.Clamp(torch.finfo(torch.float32).tiny))  # 0 * log(0) would be NaN.
    if not base.is_constant:
        base.builder.keep_wide()
    result = (size.function("log") * exponent).function("exp")
    return result * (base < 0).where((exponent * math.pi).function("cos"), 1.0) if signed else result


def power(base: Value, y: Operand) -> Value:
    exponent = number_in(y)
    if exponent is None:
        if not base.is_real:
            raise NoCounterpartError("a power of integers takes one number as its exponent; convert with .float()")
        return _power_by_logarithm(base, base.lift(y, DType.FLOAT))
    if base.is_real:
        return base if exponent == 1 else base.function("pow", exponent)
    return math.prod([base] * int(exponent), start=base.lift(1, base.dtype)).expand(*base.shape)


def extreme(x: Value, y: Value, *, largest: bool) -> Value:
    x, y = aligned(x, y)
    for tensor, bound in (x, number_in(y)), (y, number_in(x)):
        if bound is not None and tensor.is_real:
            return tensor.apply(ops.Clamp(low=float(bound)) if largest else ops.Clamp(high=float(bound)))
    return combine(ops.Maximum() if largest else ops.Minimum(), x, y)


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    bounds = number_in(-math.inf if low is None else low), number_in(math.inf if high is None else high)
    if x.is_real and bounds[0] is not None and bounds[1] is not None:
        return x.apply(ops.Clamp(float(min(bounds[0], bounds[1])), float(bounds[1])))
    x = x if low is None else combine(ops.Maximum(), x, low)
    return x if high is None else combine(ops.Minimum(), x, high)


def prelu(x: Value, slopes: Value) -> Value:
    """`slopes` broadcasts against `x`."""
    if (slope := number_in(slopes)) is not None:
        return x.function("leaky_relu", slope)
    if slopes.is_constant and (slopes.tensor <= 1).all():
        return combine(ops.Maximum(), x, x * slopes)
    return clamp(x, 0, None) + clamp(x, None, 0) * slopes


def function(x: Value, name: str, *arguments: float | str | None) -> Value:
    """One of `FUNCTIONS`. Integers stay integers where the function allows."""
    if not x.is_real and name in ("ceil", "floor", "round", "trunc"):
        return x
    if not x.is_real and name == "abs":
        return combine(ops.Maximum(), x, -x) if x.dtype.bounds[0] else x
    if not x.is_real and name == "sign":
        return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype) if x.dtype.bounds[0] else (x > 0).cast(x.dtype)
    return x.function(name, *arguments)


def may_be_undefined(x: Value) -> bool:
    """Integers hold no NaN, so a guard against it matters only where a table can take it in with its cause."""
    return isinstance(x.node.op, ops.Pointwise | ops.Scale | ops.Div)


def is_nan(x: Value) -> Value:
    return ~x.equals(x) if may_be_undefined(x) else x.lift(False).expand(*x.shape)


def arctangent(y: Value, x: Value) -> Value:
    """From the smaller side over the larger, which stays within [0, 1] where y / x has a pole."""
    shape = common_shape(*aligned(y, x))
    y, x = y.real().expand(*shape), x.real().expand(*shape)
    rise, run = y.function("abs"), x.function("abs")
    larger = rise.apply(ops.Maximum(), run).apply(ops.Clamp(low=torch.finfo(torch.float32).tiny))
    octant = (rise.apply(ops.Minimum(), run) / larger).function("atan")
    quadrant = (rise > run).where(octant.scale(-1, math.pi / 2), octant)
    half = (x < 0).where(quadrant.scale(-1, math.pi), quadrant)
    return (y < 0).where(-half, half)
