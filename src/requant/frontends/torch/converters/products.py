"""ATen's matrix products."""

from __future__ import annotations

from typing import Any

from requant.frontends.formulas.products import einsum, linear, matmul
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import Value

converts("linear")(lambda call, x, weight, bias: linear(x, weight, bias))
converts("matmul linalg_matmul mm bmm mv dot vdot")(lambda call, left, right: matmul(left, right))
converts("einsum")(lambda call, equation, operands: einsum(equation, operands) or NotImplemented)
converts("outer ger")(lambda call, left, right: left.unsqueeze(1) * right)


@converts("addmm baddbmm addmv")
def addmm(call: Call, bias: Value, left: Value, right: Value, beta: float, alpha: float) -> Value:
    if alpha == beta == 1 and right.rank == 2 and right.is_constant:
        return linear(left, right.transpose(), bias.reshape(-1) if bias.shape == (1, right.shape[1]) else bias)
    product = matmul(left, right) * alpha
    return product + bias * beta if beta else product


@converts("addbmm")
def add_summed_products(call: Call, bias: Value, left: Value, right: Value, beta: float, alpha: float) -> Value:
    return addmm(call, bias, left.transpose(0, 1).regroup(1, 3), right.regroup(0, 2), beta, alpha)


@converts("bilinear")
def bilinear(call: Call, left: Value, right: Value, weight: Value, bias: Value | None) -> Value:
    outputs, rows, _ = weight.shape
    halfway = linear(right, weight.regroup(0, 2)).regroup(right.rank - 1, right.rank, outputs, rows)
    y = matmul(halfway, left.unsqueeze(-1)).select(-1, 0)
    return y if bias is None else y + bias


@converts("_trilinear")
def trilinear(call: Call, left: Value, weight: Value, right: Value, *axes: list[int]) -> Any:
    return bilinear(call, left, right, weight, None) if axes[:4] == ([1, 3], [0], [1, 2], [2, 3]) else NotImplemented
