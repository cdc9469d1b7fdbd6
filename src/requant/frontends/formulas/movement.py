"""Repeating, selecting and padding along an axis, for every front end."""

from __future__ import annotations

import math
from typing import Any

from requant import ops
from requant.frontends.value import (
    Operand,
    Value,
    arange,
    concat,
)
from requant.ir import Dim, DType
from requant.ir.types import with_size

# Beyond this many slices, one Gather is the smaller program.
_MOST_SLICES = 8


def repeated(x: Value, axis: int, count: Dim, *, each: bool) -> Value:
    """The whole axis `count` times over, or `each` of its elements that many times."""
    if count == 1:
        return x
    axis = x.axis(axis)
    if x.shape[axis] == 1:
        return x.expand(*with_size(x.shape, axis, count))
    before, size, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    rows, columns = (before * size, after) if each else (before, size * after)
    return x.reshape(rows, 1, columns).expand(rows, count, columns).reshape(*with_size(x.shape, axis, size * count))


def unexpanded(x: Value) -> Value:
    """`x` with size 1 on the axes along which it is known to repeat."""
    if isinstance(x.node.op, ops.Expand):
        return Value(x.builder, x.node.inputs[0])
    for axis in range(x.rank) if x.is_constant else ():
        if (x.tensor == x.tensor.narrow(axis, 0, 1)).all():
            x = x.slice(axis, 0, 1)
    return x


def wrapped(indices: Value, size: Dim) -> Value:
    """Indices that count from the end where they are negative."""
    source = indices.node
    while isinstance(source.op, ops.Reshape | ops.Expand | ops.Slice | ops.Permute):
        source = source.inputs[0]
    if isinstance(source.op, ops.Argmax | ops.PoolIndices) or (
        isinstance(source.op, ops.Range) and source.op.start == 0
    ):
        return indices
    return (indices < 0).where(indices + size, indices)


def take(x: Value, axis: int, indices: Value) -> Value:
    """`index_select`. Constant indices that form a few even runs are slices."""
    axis = x.axis(axis)
    runs = _runs(indices.tensor.tolist()) if indices.is_constant and not x.is_constant else None
    if runs is None:
        return x.apply(ops.Gather(axis), indices)
    parts = []
    for first, step, count in runs:
        last = first + step * (count - 1)
        part = x.slice(axis, min(first, last), max(first, last) + 1, abs(step) or 1)
        parts.append(
            part.apply(ops.Flip(axis)) if step < 0 else part if step else repeated(part, axis, count, each=True)
        )
    return concat(parts, axis)


def _runs(indices: list[int]) -> list[list[int]] | None:
    """[first, step, count] for each run, or None if there are too many."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][2] == 1:
            runs[-1][1:] = index - runs[-1][0], 2
        elif runs and index == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        elif len(runs) < _MOST_SLICES:
            runs.append([index, 1, 1])
        else:
            return None
    return runs


def padded(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """One axis, with reflected, replicated or circular edges."""
    if mode == "constant":
        return x.pad({axis: (before, after)})
    crop = {axis: (min(before, 0), min(after, 0))}
    x, crop = (x.pad(crop), {}) if mode == "circular" else (x, crop)
    size = x.shape[axis]

    def edge(count: int, at_start: bool) -> Value:
        if mode == "replicate":
            return repeated(x.slice(axis, *((0, 1) if at_start else (size - 1, size))), axis, count, each=True)
        if mode == "circular":
            return x.slice(axis, *((size - count, size) if at_start else (0, count)))
        inside = x.slice(axis, *((1, count + 1) if at_start else (size - 1 - count, size - 1)))
        return inside.apply(ops.Flip(x.axis(axis)))

    kept = x.pad(crop) if size + min(before, 0) + min(after, 0) != 0 else None
    parts = [edge(before, True) if before > 0 else None, kept, edge(after, False) if after > 0 else None]
    return concat([part for part in parts if part is not None], axis)


def spliced(x: Value, axis: int, start: Any, update: Value) -> Value:
    stop, size = start + update.shape[axis], x.shape[axis]
    before, after = [x.slice(axis, 0, start)] if start != 0 else [], [x.slice(axis, stop, size)] if stop != size else []
    return concat([*before, update.cast(x.dtype), *after], axis)


def triangle(x: Value, diagonal: Operand, *, upper: bool) -> Value:
    offsets = arange(x.builder, x.shape[-1]) - arange(x.builder, x.shape[-2]).unsqueeze(1)
    keep = offsets >= diagonal if upper else offsets <= diagonal
    return keep & x if x.dtype is DType.BOOL else keep.where(x, 0)
