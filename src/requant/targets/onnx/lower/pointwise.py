"""Functions of one tensor: as ONNX operators, or as a table. Each target chooses."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch

from requant.ir import Node
from requant.numerics.encoding import Array, Encoding
from requant.ops import Pointwise
from requant.targets.onnx.writer import QTensor, Writer

Apply = Callable[..., QTensor]  # `Writer.apply`
Formula = Callable[..., QTensor]  # Takes that, the tensor, and the function's scalar arguments.

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish Log Mish Reciprocal Round Selu "
    "Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)


def _operator(kind: str) -> Formula:
    return lambda f, x: f(kind, x)


def _times(f: Apply, x: QTensor, gain: float) -> QTensor:
    return x if gain == 1 else f("Mul", x, gain)


def _elu(f: Apply, x: QTensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> QTensor:
    negative = f("Elu", _times(f, x, input_scale), alpha=float(alpha))
    return _times(f, negative if input_scale == 1 else f("Where", f("Greater", x, 0.0), x, negative), scale)


def _softplus(f: Apply, x: QTensor, beta: float = 1.0, threshold: float = 20.0) -> QTensor:
    scaled = _times(f, x, beta)
    return f("Where", f("Greater", scaled, threshold), x, _times(f, f("Softplus", scaled), 1 / beta))


def _logit(f: Apply, x: QTensor, margin: float | None = None) -> QTensor:
    x = f("Clip", x, margin or 0.0, 1 - (margin or 0.0))
    return f("Log", f("Div", x, f("Sub", 1.0, x)))


def _log1p(f: Apply, x: QTensor) -> QTensor:
    """Near zero, 1 + x would lose x."""
    return f("Where", f("Less", f("Abs", x), 2.0**-12), x, f("Log", f("Add", x, 1.0)))


def _nan_to_num(
    f: Apply, x: QTensor, nan: float | None = None, high: float | None = None, low: float | None = None
) -> QTensor:
    largest = torch.finfo(torch.float32).max
    x = f("Where", f("Greater", x, largest), largest if high is None else high, x)
    x = f("Where", f("Less", x, -largest), -largest if low is None else low, x)
    return f("Where", f("IsNaN", x), nan or 0.0, x)


FORMULAS: dict[str, Formula] = {
    **{kind.lower(): _operator(kind) for kind in _SAME_NAME.split()},
    "celu": lambda f, x, alpha=1.0: f("Celu", x, alpha=float(alpha)),
    "elu": _elu,
    "erfc": lambda f, x: f("Sub", 1.0, f("Erf", x)),
    "exp2": lambda f, x: f("Exp", f("Mul", x, math.log(2))),
    "expm1": lambda f, x: f("Mul", f("Tanh", f("Mul", x, 0.5)), f("Add", f("Exp", x), 1.0)),
    "fmod": lambda f, x, divisor: f("Mod", x, divisor, fmod=1),
    "gelu": lambda f, x, approximate="none": f("Gelu", x, approximate=approximate),
    "hardsigmoid": lambda f, x: f("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "leaky_relu": lambda f, x, slope=0.01: f("LeakyRelu", x, alpha=float(slope)),
    "log10": lambda f, x: f("Div", f("Log", x), math.log(10)),
    "log1p": _log1p,
    "log2": lambda f, x: f("Div", f("Log", x), math.log(2)),
    "log_sigmoid": lambda f, x: f("Neg", f("Softplus", f("Neg", x))),
    "logit": _logit,
    "nan_to_num": _nan_to_num,
    "pow": lambda f, x, exponent: f("Pow", x, exponent),
    "remainder": lambda f, x, divisor: f("Sub", x, f("Mul", f("Floor", f("Div", x, divisor)), divisor)),
    "rsqrt": lambda f, x: f("Reciprocal", f("Sqrt", x)),
    "silu": lambda f, x: f("Mul", x, f("Sigmoid", x)),
    "softplus": _softplus,
    "trunc": lambda f, x: f("Mul", f("Sign", x), f("Floor", f("Abs", x))),
}

_POSITIVE = (0.0, math.inf)
_DOMAINS = {
    **dict.fromkeys(("acos", "asin", "atanh"), (-1.0, 1.0)),
    **dict.fromkeys(("log", "log10", "log2", "rsqrt", "sqrt"), _POSITIVE),
    "acosh": (1.0, math.inf),
    "log1p": (-1.0, math.inf),
}
_POLES = {"atanh", "log", "log10", "log1p", "log2", "logit", "reciprocal", "rsqrt", "tan"}


def has_pole(op: Pointwise) -> bool:
    return op.function in _POLES or (op.function == "pow" and float(op.arguments[0] or 0) < 0)


def domain_of(op: Pointwise) -> tuple[float, float] | None:
    """Rounding may carry an operand just out of it."""
    return _POSITIVE if op.function == "pow" and float(op.arguments[0] or 0) % 1 else _DOMAINS.get(op.function)


def look_up(w: Writer, x: QTensor, function: Callable[[Array], Array], encoding: Encoding | None) -> QTensor:
    """A Gather from a table that x's codes index.

    `function` gets every number that `x` can hold. Where it is undefined, it takes its neighbours' values.
    """
    index, grid = w.table_index(x)
    values = function(grid)
    if values.dtype.kind != "f":
        return w.select("Gather", w.constant(values), index)
    values = values.clip(*(encoding.range if encoding else (np.finfo(np.float32).min, np.finfo(np.float32).max)))
    order = np.argsort(grid, kind="stable")
    defined = order[~np.isnan(values[order])]
    filled = np.interp(grid, grid[defined], values[defined]) if len(defined) else 0.0
    return w.select("Gather", w.real(np.where(np.isnan(values), filled, values), encoding), index)


def tabulated(w: Writer, node: Node, op: Pointwise) -> QTensor:
    def function(grid: Array) -> Array:
        with torch.no_grad():  # In float32, which is all that a user's own operator need take.
            return op.evaluate(torch.from_numpy(grid).float()).double().numpy()

    return look_up(w, w[node.inputs[0]], function, node.type.encoding)
