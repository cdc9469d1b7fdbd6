"""Functions of one tensor: an ONNX operator where the target has one, a float formula on a CPU, or else a table."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from requant.ir import Node
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Add, Pointwise, Sub
from requant.precision import DYNAMIC, Precision
from requant.targets.htp.chips import Chip
from requant.targets.onnx.lower.lookup import look_up
from requant.targets.onnx.lower.table import spells
from requant.targets.onnx.writer import Tensor, Writer

Apply = Callable[..., Tensor]  # `Writer.apply`
Formula = Callable[..., Tensor]  # Takes that, the tensor, and the function's scalar arguments.

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish Log Mish Reciprocal Round Selu "
    "Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)


def _operator(kind: str) -> Formula:
    return lambda f, x: f(kind, x)


def _times(f: Apply, x: Tensor, gain: float) -> Tensor:
    return x if gain == 1 else f("Mul", x, gain)


def _elu(f: Apply, x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    negative = f("Elu", _times(f, x, input_scale), alpha=float(alpha))
    return _times(f, negative if input_scale == 1 else f("Where", f("Greater", x, 0.0), x, negative), scale)


def _softplus(f: Apply, x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = _times(f, x, beta)
    return f("Where", f("Greater", scaled, threshold), x, _times(f, f("Softplus", scaled), 1 / beta))


def _logit(f: Apply, x: Tensor, margin: float | None = None) -> Tensor:
    x = f("Clip", x, margin or 0.0, 1 - (margin or 0.0))
    return f("Log", f("Div", x, f("Sub", 1.0, x)))


def _log1p(f: Apply, x: Tensor) -> Tensor:
    """Near zero, 1 + x would lose x."""
    return f("Where", f("Less", f("Abs", x), 2.0**-12), x, f("Log", f("Add", x, 1.0)))


def _nan_to_num(
    f: Apply, x: Tensor, nan: float | None = None, high: float | None = None, low: float | None = None
) -> Tensor:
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

# One operator that the HTP runs in integers. It has Log, Reciprocal and Ceil too, but they fail for some ranges.
_ON_HTP = "abs atan cos elu exp gelu hardsigmoid hardswish leaky_relu sigmoid sin sqrt tanh"

# Its error does not shrink with the results, so results that span less than this are more exact from a table.
_SMALLEST_NATIVE_SPAN = 1 / 4

# At 16 bits the provider gives these results its own encodings, whatever the file says.
_IMPOSED = {
    **dict.fromkeys(("sigmoid", "hardsigmoid"), Encoding.per_tensor(Codes.full(16, signed=False), 2.0**-16)),
    "tanh": Encoding.per_tensor(Codes.full(16, signed=False), 2.0**-15, 1 << 15),
}


def has_pole(op: Pointwise) -> bool:
    return op.function in _POLES or (op.function == "pow" and float(op.arguments[0] or 0) < 0)


def _domain(op: Pointwise) -> tuple[float, float] | None:
    """Rounding may carry an operand just out of it."""
    return _POSITIVE if op.function == "pow" and float(op.arguments[0] or 0) % 1 else _DOMAINS.get(op.function)


def _on_htp(node: Node, op: Pointwise) -> bool:
    low, high = node.encoding.range
    domain = _domain(op)
    # After a layer with 16 positions, the 16-bit Tanh puts rows in the wrong places.
    scrambles = op.function == "tanh" and node.encoding.bits == 16 and node.type.size in (16 * x for x in node.shape)
    return (
        op.function in _ON_HTP.split()
        and not scrambles
        and not (op.function == "elu" and any(scale != 1 for scale in op.arguments[1:]))
        and (domain is None or node.inputs[0].encoding.range[0] >= domain[0])
        and high - low >= _SMALLEST_NATIVE_SPAN
    )


def _objection(node: Node, precision: Precision, chip: Chip | None) -> str | None:
    if node.op.kind not in FORMULAS and precision == DYNAMIC:
        return "ONNX has no such function, and a table needs calibrated ranges: use precision a8w8"
    return None


@spells(Pointwise, why_unsupported=_objection)
def _pointwise(w: Writer, node: Node, op: Pointwise) -> Tensor:
    x = w[node.inputs[0]]
    if _on_htp(node, op) if w.chip else op.function in FORMULAS:
        if w.chip is None and (domain := _domain(op)):
            x = w.clip(w.dequantize(x), *domain)
        y = FORMULAS[op.function](w.apply, x, *op.arguments)
        if w.chip and node.encoding.bits == 16 and op.function in _IMPOSED:
            y = w.quantize(y, _IMPOSED[op.function])
            # Not Mul: with no conversion between them, the HTP fuses x * f(x) into a kernel that can give garbage.
            if node not in w.graph.results and all(isinstance(x.op, Add | Sub) for x in w.graph.readers[node]):
                return y  # These take any encoding, which saves the conversion.
        return w.convert(y, node.type.encoding)

    def function(grid: Array) -> Array:
        with torch.no_grad():  # In float32, which is all that a user's own operator need take.
            return op.evaluate(torch.from_numpy(grid).float()).double().numpy()

    return look_up(w, x, function, node.type.encoding)
