"""What a tensor's operators prove about its sign."""

from __future__ import annotations

from requant import ops
from requant.ir import Node, Role

_REACH = 12  # It bounds the recursion.
_POSITIVE = "cosh", "exp", "exp2", "sigmoid", "softplus"


def is_nonnegative(node: Node, *, strictly: bool = False, reach: int = _REACH) -> bool:
    def above(number: float) -> bool:
        return bool(number > 0 if strictly else number >= 0)

    def operands(*, strictly: bool = strictly) -> bool:
        return reach > 0 and all(
            is_nonnegative(x, strictly=strictly, reach=reach - 1) for x in node.inputs if x.is_real
        )

    if node.is_constant:
        return above(node.values.min(initial=1))
    match node.op:
        case ops.Clamp(low, high):
            return above(low) or (above(high) and operands())
        case ops.Pointwise(name) if name in _POSITIVE:
            return True
        case ops.Pointwise("pow", (int() | float() as exponent,)) if exponent % 2:
            return operands()
        case ops.Pointwise("abs" | "pow" | "sqrt") | ops.L2Norm() | ops.Softmax():
            return not strictly
        case ops.Scale(gain, offset):
            return gain > 0 and offset >= 0 and operands(strictly=strictly and not offset)
        case ops.Pad(_, fill):
            return above(fill) and operands()
        case ops.Add() | ops.Mul() | ops.Sum() | ops.Mean() | ops.AvgPool():
            return operands()
    return node.op.role is Role.SELECTS and operands()
