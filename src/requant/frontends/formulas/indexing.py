"""Reading and writing at indices, for every front end. A write chooses between the old tensor and the update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from requant import ops
from requant.frontends.formulas.movement import spliced, take, unexpanded, wrapped
from requant.frontends.formulas.scatter import scatter_slices
from requant.frontends.value import (
    DataDependentError,
    Value,
    arange,
)
from requant.ir import DType, Shape
from requant.ir.types import with_size

# Up to this many run-time positions are written one after another, which needs no Gather.
_MOST_SELECTS = 4


def gather_elements(x: Value, axis: int, indices: Value) -> Value:
    """`torch.gather`. No index is negative."""
    x, indices = x.with_rank(max(x.rank, 1)), indices.with_rank(max(x.rank, 1))
    axis = x.axis(axis)
    for other in set(range(x.rank)) - {axis}:
        x = x.slice(other, 0, indices.shape[other])
    row = unexpanded(indices)
    if row.node.type.size == row.shape[axis] == indices.shape[axis]:
        return take(x, axis, row.reshape(-1))
    return x.apply(ops.GatherElements(axis), indices)


@dataclass(frozen=True)
class _Indexed:
    """Advanced indexing as one list of positions on one axis of `flat`."""

    order: list[int]  # The permutation that brought the indexed axes together.
    flat: Value
    axis: int
    positions: Value
    shape: Shape  # That of the indexing's result.


def _indexed(x: Value, indices: Sequence[Value | None]) -> _Indexed:
    given: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype not in (DType.BOOL, DType.UINT8):
            given.append(index)
        elif index.is_constant:
            given += [x.lift(column) for column in index.tensor.nonzero(as_tuple=True)]
        else:
            raise DataDependentError
    used = {axis: index for axis, index in enumerate(given) if index is not None}
    others = [axis for axis in range(x.rank) if axis not in used]
    # As in NumPy, indices that are not neighbours put their axes first.
    start = min(used) if max(used) - min(used) == len(used) - 1 else 0
    order = [*others[:start], *used, *others[start:]]
    positions = None
    for axis, index in used.items():
        index = wrapped(index, x.shape[axis]).cast(DType.INT64)
        positions = index if positions is None else positions * x.shape[axis] + index
    assert positions is not None
    flat = x.permute(*order).regroup(start, start + len(used))
    shape = (*flat.shape[:start], *positions.shape, *flat.shape[start + 1 :])
    return _Indexed(order, flat, start, positions.reshape(-1), shape)


def put(x: Value, axis: int, positions: Value, update: Value, accumulate: bool = False) -> Value:
    """Write `update`'s slices along `axis` at rank-1 `positions`. Of two writes to one place, the later stays."""
    x = x.with_rank(max(x.rank, 1))
    axis, count = x.axis(axis), positions.shape[0]
    if count == 0:
        return x
    update = update.cast(x.dtype).with_rank(x.rank)
    column = with_size((1,) * x.rank, axis, x.shape[axis])
    places = arange(x.builder, x.shape[axis])
    if accumulate:
        return scatter_slices(x, axis, positions, update, "sum")
    if positions.is_constant and isinstance(size := x.shape[axis], int):
        sources = torch.arange(size)
        sources[positions.tensor.long()] = size + torch.arange(count)
        written = x.lift(sources >= size).reshape(*column)
        if update.shape[axis] == 1 and count > 1:
            return written.where(update, x)
        if (rising := positions.tensor.diff() == 1).all():
            return spliced(x, axis, int(positions.tensor[0]), update.expand(*with_size(x.shape, axis, len(rising) + 1)))
        return written.where(take(update, axis, x.lift((sources - size).clamp(min=0))), x)
    if update.shape[axis] == 1:
        return places.unsqueeze(1).equals(positions).reduce(ops.Amax, [1]).reshape(*column).where(update, x)
    if isinstance(count, int) and count <= _MOST_SELECTS:
        for slot in range(count):
            hit = places.equals(positions.slice(0, slot, slot + 1)).reshape(*column)
            x = hit.where(update.slice(axis, slot, slot + 1), x)
        return x
    return scatter_slices(x, axis, positions, update)


def put_at(x: Value, indices: Sequence[Value | None], update: Value, accumulate: bool = False) -> Value:
    """`x[indices] = update`, as in NumPy."""
    indexed = _indexed(x, indices)
    if update.node.type.size == 1:
        update = update.reshape()
    else:
        update = update.reshape(*update.shape[-len(indexed.shape) :]).expand(*indexed.shape)
        update = update.reshape(*with_size(indexed.flat.shape, indexed.axis, indexed.positions.shape[0]))
    y = put(indexed.flat, indexed.axis, indexed.positions, update, accumulate)
    return y.reshape(*(x.shape[axis] for axis in indexed.order)).permute(*map(indexed.order.index, range(x.rank)))


def take_at(x: Value, indices: Sequence[Value | None]) -> Value:
    """`x[indices]`, as in NumPy."""
    indexed = _indexed(x, indices)
    return take(indexed.flat, indexed.axis, indexed.positions).reshape(*indexed.shape)
