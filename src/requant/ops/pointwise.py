"""Real functions of one tensor. A new one is one row of FUNCTIONS."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from requant.ir import Graph
from requant.ir.graph import tensor_of
from requant.ops.elementwise import Elementwise


@dataclass(frozen=True)
class Function:
    apply: Callable[..., Tensor]  # The tensor first, then the operator's scalar arguments.
    jumps: bool = False  # It is discontinuous, so a table must not interpolate it.


_SPECIAL = (
    "airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 erfcx i0e i1 i1e log_ndtr modified_bessel_i0 modified_bessel_i1 "
    "modified_bessel_k0 modified_bessel_k1 ndtri scaled_modified_bessel_k0 scaled_modified_bessel_k1 "
    "spherical_bessel_j0"
)
# These take their degree.
_POLYNOMIALS = (
    "chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w hermite_polynomial_h "
    "hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"
)

# Named as in ATen, with ATen's scalar arguments in ATen's order.
FUNCTIONS: dict[str, Function] = {
    "abs": Function(torch.abs),
    "acos": Function(torch.acos),
    "acosh": Function(torch.acosh),
    "asin": Function(torch.asin),
    "asinh": Function(torch.asinh),
    "atan": Function(torch.atan),
    "atanh": Function(torch.atanh),
    "ceil": Function(torch.ceil, jumps=True),
    "celu": Function(torch.celu),
    "cos": Function(torch.cos),
    "cosh": Function(torch.cosh),
    "digamma": Function(torch.digamma),
    "elu": Function(torch.ops.aten.elu),
    "erf": Function(torch.erf),
    "erfc": Function(torch.erfc),
    "erfinv": Function(torch.erfinv),
    "exp": Function(torch.exp),
    "exp2": Function(torch.exp2),
    "expm1": Function(torch.expm1),
    "floor": Function(torch.floor, jumps=True),
    "fmod": Function(torch.fmod, jumps=True),
    "gelu": Function(lambda x, approximate="none": functional.gelu(x, approximate=approximate)),
    "hardsigmoid": Function(functional.hardsigmoid),
    "hardswish": Function(functional.hardswish),
    "i0": Function(torch.i0),
    "leaky_relu": Function(functional.leaky_relu),
    "lgamma": Function(torch.lgamma),
    "log": Function(torch.log),
    "log10": Function(torch.log10),
    "log1p": Function(torch.log1p),
    "log2": Function(torch.log2),
    "log_sigmoid": Function(functional.logsigmoid),
    "logit": Function(torch.logit),
    "mish": Function(functional.mish),
    "nan_to_num": Function(torch.nan_to_num, jumps=True),
    "pow": Function(torch.pow),
    "reciprocal": Function(torch.reciprocal),
    "remainder": Function(torch.remainder, jumps=True),
    "round": Function(torch.round, jumps=True),
    "rsqrt": Function(torch.rsqrt),
    "selu": Function(torch.selu),
    "sigmoid": Function(torch.sigmoid),
    "sign": Function(torch.sign, jumps=True),
    "silu": Function(functional.silu),
    "sin": Function(torch.sin),
    "sinh": Function(torch.sinh),
    "softplus": Function(functional.softplus),
    "sqrt": Function(torch.sqrt),
    "tan": Function(torch.tan),
    "tanh": Function(torch.tanh),
    "trunc": Function(torch.trunc, jumps=True),
    "polygamma": Function(lambda x, order: torch.polygamma(order, x)),
    **{name: Function(getattr(torch.special, name)) for name in f"{_SPECIAL} {_POLYNOMIALS}".split()},
}


@dataclass(frozen=True)
class Pointwise(Elementwise):
    function: str
    arguments: tuple[float | str | None, ...] = ()

    @property
    def kind(self) -> str:
        return self.function

    def evaluate(self, *operands: Tensor) -> Tensor:
        return FUNCTIONS[self.function].apply(operands[0], *self.arguments)


@dataclass(frozen=True)
class Table(Elementwise):
    """A chain or diamond of elementwise operators on one real tensor, to be looked up as one function.

    `body` maps one rank-0 input to one output. Evaluating it keeps the operand's dtype, float64 included.
    `domain` is the calibrated range of the operand, once that is known.
    """

    body: Graph
    domain: tuple[float, float] | None = None

    def evaluate(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        values = dict.fromkeys(self.body.inputs.values(), x)
        for node in self.body.nodes:
            if node not in values:
                inputs = (values[operand] for operand in node.inputs)
                value = tensor_of(node) if node.is_constant else node.op.evaluate(*inputs)
                values[node] = value.to(x.dtype) if node.is_real else value
        (result,) = self.body.outputs.values()
        return values[result]
