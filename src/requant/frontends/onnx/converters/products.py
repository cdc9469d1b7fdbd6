"""Matrix products."""

from __future__ import annotations

import torch

from requant import ops
from requant.frontends.formulas.products import einsum, linear, matmul
from requant.frontends.onnx.call import MICROSOFT, Call, converts
from requant.frontends.value import NoCounterpartError, Value

converts("MatMul")(lambda call, left, right: matmul(left, right))
converts("Det")(lambda call, x: x.apply(ops.Determinant()).reshape(*x.shape[:-2]))
converts("Inverse", MICROSOFT)(lambda call, x: x.apply(ops.Inverse()))


@converts("Gemm")
def gemm(
    call: Call, left: Value, right: Value, bias: Value | None = None, alpha: float = 1, beta: float = 1, **flags: int
) -> Value:
    """`flags` has transA and transB."""
    left, weight = (
        left.transpose() if flags.get("transA") else left,
        right if flags.get("transB") else right.transpose(),
    )
    if bias is not None and bias.shape == (1, weight.shape[0]):
        bias = bias.reshape(-1)
    if alpha == beta == 1:
        return linear(left, weight, bias)
    product = linear(left, weight) * alpha
    return (product + bias * beta if bias is not None and beta else product).cast(left.dtype)


@converts("Einsum")
def contract(call: Call, *operands: Value, equation: str) -> Value:
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [_diagonals(x, term) for x, term in zip(operands, left.split(","), strict=True)]
    distinct = ",".join(term for _, term in terms) + "->" + result
    if (y := einsum(distinct, [x for x, _ in terms])) is None:
        raise NoCounterpartError(f"its equation is {equation}")
    # The shared formula drops axes of size 1.
    return y.reshape(*torch.einsum(distinct, *(torch.empty(x.shape, device="meta") for x, _ in terms)).shape)


def _diagonals(x: Value, term: str) -> tuple[Value, str]:
    """The operand without repeated labels."""
    for label in sorted(set(term) - {"."}):
        while term.count(label) > 1:
            places = term.index(label), term.rindex(label)
            first, last = (place + (x.rank - len(term) if "." in term[:place] else 0) for place in places)
            size = x.fixed(first)
            x = x.move(last, first + 1).regroup(first, first + 2).slice(first, 0, size * size, size + 1)
            term = term[: places[1]] + term[places[1] + 1 :]
    return x, term
