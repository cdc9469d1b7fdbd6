"""Writes at indices that may combine with what is there, for every front end. No index is negative."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from requant import ops
from requant.frontends.formulas.movement import spliced, unexpanded
from requant.frontends.value import Operand, Value, combine
from requant.ir import Dim, DType
from requant.ir.types import with_size
from requant.ops.indexed import Reduction

AnyReduction = Reduction | Literal["mean"]


def scatter(
    x: Value, axis: int, indices: Value, update: Operand, reduction: AnyReduction = "replace", include_self: bool = True
) -> Value:
    """`torch.scatter_reduce`. On the other axes the indices may reach only the first part of `x`."""
    if 0 in indices.shape:
        return x
    x, indices = x.with_rank(max(x.rank, 1)), indices.with_rank(max(x.rank, 1))
    axis, update = x.axis(axis), x.lift(update, x.dtype)
    for other, size in enumerate(indices.shape):
        if other != axis and size != x.shape[other]:
            return spliced(
                x, other, 0, scatter(x.slice(other, 0, size), axis, indices, update, reduction, include_self)
            )
    for other in range(update.rank):
        update = update.slice(other, 0, indices.shape[other])
    return _written(x, axis, indices, update, reduction, include_self)


def scatter_slices(
    x: Value, axis: int, places: Value, update: Operand, reduction: AnyReduction = "replace", include_self: bool = True
) -> Value:
    """`torch.index_reduce`: each of the `places` takes one of `update`'s slices along `axis`, which broadcast."""
    if 0 in places.shape:
        return x
    x = x.with_rank(max(x.rank, 1))
    indices = places.reshape(*with_size((1,) * x.rank, x.axis(axis), places.node.type.size))
    return _written(x, x.axis(axis), indices, x.lift(update, x.dtype), reduction, include_self)


def unpool(values: Value, indices: Value, plane: Sequence[Dim]) -> Value:
    """Zeros, with each value at its index in the last axes, whose sizes become `plane`."""
    first = values.rank - len(plane)
    values, indices = (operand.regroup(first, operand.rank) for operand in (values, indices))
    zeros = values.lift(0, values.dtype).expand(*values.shape[:first], math.prod(plane))
    return scatter(zeros, -1, indices, values).regroup(first, first + 1, *plane)


def _written(x: Value, axis: int, indices: Value, update: Value, reduction: AnyReduction, include_self: bool) -> Value:
    count = indices.shape[axis]
    indices, update = unexpanded(indices), unexpanded(update.with_rank(x.rank))
    indices = indices.expand(*with_size(indices.shape, axis, count))
    if x.dtype is DType.BOOL and reduction != "replace":
        reduction = "amin" if reduction in ("amin", "prod") else "amax"
    if reduction != "mean":
        written = with_size(x.shape, axis, count)
        op = ops.Scatter(axis, reduction, include_self or reduction == "replace")
        return x.apply(op, indices.agreeing(written), update.agreeing(written))
    zeros = x.lift(0, x.dtype).expand(*with_size(indices.shape, axis, x.shape[axis]))
    counts = _written(zeros, axis, indices, x.lift(1, x.dtype), "sum", True)
    counts = counts + 1 if include_self else combine(ops.Maximum(), counts, 1)
    total = _written(x, axis, indices, update, "sum", include_self)
    return total / counts if x.is_real else combine(ops.FloorDiv(), total, counts)
