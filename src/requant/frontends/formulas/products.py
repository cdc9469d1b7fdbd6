"""Matrix products, for every front end. One with a constant matrix is a Linear."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from requant import ops
from requant.frontends.value import Value, common_shape
from requant.ir import DType


def weighted(op: ops.Linear | ops.Conv | ops.ChannelAffine, x: Value, weight: Value, bias: Value | None) -> Value:
    """A missing bias is zero, and one that is computed at run time is added afterwards."""
    if bias is not None and bias.is_constant:
        return x.apply(op, weight, bias)
    y = x.apply(op, weight, x.lift(torch.zeros(weight.fixed(0))))
    axis = 1 if isinstance(op, ops.Conv) else op.axis if isinstance(op, ops.ChannelAffine) else y.rank - 1
    return y if bias is None else y + bias.reshape(-1, *(1,) * (y.rank - axis - 1))


def affine(x: Value, axis: int, weight: Value | None, bias: Value | None) -> Value:
    axis = x.axis(axis)
    if weight is None and bias is None:
        return x
    weight = x.lift(torch.ones(x.fixed(axis))) if weight is None else weight.reshape(-1)
    bias = None if bias is None else bias.reshape(-1)
    if weight.is_constant:
        return weighted(ops.ChannelAffine(axis), x, weight, bias)
    column = (-1, *(1,) * (x.rank - axis - 1))
    return x * weight.reshape(*column) if bias is None else x * weight.reshape(*column) + bias.reshape(*column)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.is_constant and weight.is_real and weight.rank == 2:
        if bias is None or bias.shape == weight.shape[:1]:
            return weighted(ops.Linear(), x, weight, bias)
        return weighted(ops.Linear(), x, weight, None) + bias
    y = matmul(x, weight.transpose() if weight.rank == 2 else weight)
    return y if bias is None else y + bias


def along(x: Value, axis: int, matrix: torch.Tensor) -> Value:
    """Multiply one axis by a matrix of [outputs, inputs]."""
    return linear(x.real().move(axis, -1), x.lift(matrix)).move(-1, axis)


def matmul(left: Value, right: Value) -> Value:
    if right.rank == 1:
        return matmul(left, right.unsqueeze(1)).reshape(*left.shape[:-1])
    if left.rank == 1:
        return matmul(left.unsqueeze(0), right).reshape(*right.shape[:-2], right.shape[-1])
    rank = max(left.rank, right.rank)
    if not left.is_real:
        products = left.with_rank(rank).unsqueeze(-1) * right.with_rank(rank).unsqueeze(-3)
        return products.reduce(ops.Sum, [-2]).select(-2, 0)
    if (matrix := _one_matrix(right, left)) is not None:
        return linear(left.with_rank(rank), matrix.transpose())
    if (matrix := _one_matrix(left, right)) is not None:
        return linear(right.with_rank(rank).transpose(), matrix).transpose()
    left, right = left.with_rank(rank), right.with_rank(rank)
    batch = common_shape(left, right)[:-2]
    return left.agreeing((*batch, 1, 1)).apply(ops.MatMul(), right.agreeing((*batch, left.shape[-1], 1)))


def _one_matrix(x: Value, other: Value) -> Value | None:
    """The constant matrix that `x` holds for every one of `other`'s."""
    if not x.is_constant:
        return None
    for axis in range(-x.rank, -2):
        if x.shape[axis] != 1:
            if other.rank < -axis or other.shape[axis] != x.shape[axis]:
                return None
            whole, x = x.tensor, x.slice(axis, 0, 1)
            if not torch.equal(whole, x.tensor.expand_as(whole)):
                return None
    return x.reshape(*x.shape[-2:])


def einsum(equation: str, operands: Sequence[Value]) -> Value | None:
    """Operands are contracted from left to right, each pair by one product. None if one repeats a label."""
    terms, result = _subscripts(equation, [operand.rank for operand in operands])
    if any(len(set(term)) != len(term) for term in terms):
        return None
    x, labels = operands[0], terms[0]
    for index in range(1, len(operands)):
        later = set(result).union(*terms[index + 1 :])
        x, labels = _contract(x, labels, operands[index], terms[index], later)
    x, labels = _sum_out(x, labels, set(result))
    return x.permute(*(labels.index(label) for label in result if label in labels))


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with digits for the axes of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = "9876543210"
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [term.replace("...", digits[10 - count :]) for term, count in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", digits[10 - max(hidden) :])


def _sum_out(x: Value, labels: str, needed: set[str]) -> tuple[Value, str]:
    """Sum the axes that nothing else names, and drop them and the axes of size 1."""
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    x = x.reduce(ops.Sum, axes) if axes and x.dtype is not DType.BOOL else x
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    return x.reshape(*(x.shape[axis] for axis in kept)), "".join(labels[axis] for axis in kept)


def _contract(x: Value, xs: str, y: Value, ys: str, later: set[str]) -> tuple[Value, str]:
    if x.is_constant and not y.is_constant:
        x, xs, y, ys = y, ys, x, xs
    x, xs = _sum_out(x, xs, later | {label for label, size in zip(ys, y.shape, strict=True) if size != 1})
    y, ys = _sum_out(y, ys, later | set(xs))
    sizes = dict(zip(xs + ys, x.shape + y.shape, strict=True))
    batch = [label for label in xs if label in ys and label in later]
    inner = [label for label in xs if label in ys and label not in later]
    rows, columns = [label for label in xs if label not in ys], [label for label in ys if label not in xs]

    def arranged(value: Value, labels: str, *groups: list[str]) -> Value:
        ordered = value.permute(*(labels.index(label) for group in groups for label in group))
        return ordered.reshape(*(math.prod(sizes[label] for label in group) for group in groups))

    leading = [[label] for label in batch]
    left, right = arranged(x, xs, *leading, rows, inner), arranged(y, ys, *leading, inner, columns)
    labels = "".join(batch + rows + columns)
    return (matmul(left, right) if inner else left * right).reshape(*(sizes[label] for label in labels)), labels
