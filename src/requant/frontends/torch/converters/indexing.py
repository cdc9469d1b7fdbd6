"""Reading and writing at indices. A write is a new tensor, chosen from the old one and the update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from requant import ops
from requant.frontends.products import matmul
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.converters.movement import position, take, wrapped
from requant.frontends.torch.sizes import DataDependentError
from requant.frontends.value import Operand, Value, arange, concat
from requant.ir import DType, Shape
from requant.ir.types import with_size

# Up to this many run-time positions are written one after another, which needs no Gather.
_MOST_SELECTS = 4


converts("embedding")(lambda call, table, ids: take(table, 0, ids.reshape(-1)))
converts("index_select")(lambda call, x, axis, indices: take(x.with_rank(max(x.rank, 1)), axis, indices.reshape(-1)))
converts("take")(lambda call, x, indices: take(x.reshape(-1), 0, wrapped(indices, x.node.type.size).reshape(-1)))
converts("one_hot")(lambda call, ids: ids.unsqueeze(-1).equals(arange(call.builder, call.shape[-1])))


@converts("gather")
def gather(call: Call, x: Value, axis: int, indices: Value) -> Value:
    x, indices = x.with_rank(max(x.rank, 1)), indices.with_rank(max(x.rank, 1))
    axis = x.axis(axis)
    for other in set(range(x.rank)) - {axis}:
        x = x.slice(other, 0, indices.shape[other])
    row = _unexpanded(indices)
    if row.node.type.size == row.shape[axis] == indices.shape[axis]:
        return take(x, axis, row.reshape(-1))
    return x.apply(ops.GatherElements(axis), indices)


def _unexpanded(x: Value) -> Value:
    """`x` with size 1 on the axes along which it is known to repeat."""
    if isinstance(x.node.op, ops.Expand):
        return Value(x.builder, x.node.inputs[0])
    for axis in range(x.rank) if x.is_constant else ():
        if (x.tensor == x.tensor.narrow(axis, 0, 1)).all():
            x = x.slice(axis, 0, 1)
    return x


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


@converts("index _unsafe_index")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    indexed = _indexed(x, indices)
    return take(indexed.flat, indexed.axis, indexed.positions).reshape(*indexed.shape)


def put(x: Value, axis: int, positions: Value, update: Value, accumulate: bool = False) -> Value:
    """Write `update`'s slices along `axis` at rank-1 `positions`. Of two writes to one place, the later stays."""
    axis, count = x.axis(axis), positions.shape[0]
    if count == 0:
        return x
    update = update.cast(x.dtype).with_rank(x.rank)
    column = with_size((1,) * x.rank, axis, x.shape[axis])
    places = arange(x.builder, x.shape[axis])
    if accumulate:
        hits = positions.unsqueeze(1).equals(places).cast(x.dtype)
        return x + matmul(update.expand(*with_size(x.shape, axis, count)).move(axis, -1), hits).move(-1, axis)
    if positions.is_constant and isinstance(size := x.shape[axis], int):
        sources = torch.arange(size)
        sources[positions.tensor.long()] = size + torch.arange(count)
        written = x.lift(sources >= size).reshape(*column)
        if update.shape[axis] == 1 and count > 1:
            return written.where(update, x)
        if (rising := positions.tensor.diff() == 1).all():
            return _spliced(
                x, axis, int(positions.tensor[0]), update.expand(*with_size(x.shape, axis, len(rising) + 1))
            )
        return written.where(take(update, axis, x.lift((sources - size).clamp(min=0))), x)
    if update.shape[axis] == 1:
        return places.unsqueeze(1).equals(positions).reduce(ops.Amax, [1]).reshape(*column).where(update, x)
    if isinstance(count, int) and count <= _MOST_SELECTS:
        for slot in range(count):
            hit = places.equals(positions.slice(0, slot, slot + 1)).reshape(*column)
            x = hit.where(update.slice(axis, slot, slot + 1), x)
        return x
    hits = places.unsqueeze(1).equals(positions)
    slots = hits.where(arange(x.builder, count), 0).reduce(ops.Amax, [1]).reshape(-1)
    return hits.reduce(ops.Amax, [1]).reshape(*column).where(take(update, axis, slots), x)


def _spliced(x: Value, axis: int, start: Any, update: Value) -> Value:
    stop, size = start + update.shape[axis], x.shape[axis]
    before, after = [x.slice(axis, 0, start)] if start != 0 else [], [x.slice(axis, stop, size)] if stop != size else []
    return concat([*before, update.cast(x.dtype), *after], axis)


@converts("index_put _unsafe_index_put _index_put_impl")
def index_put(call: Call, x: Value, indices: Sequence[Value | None], update: Value, accumulate: bool) -> Value:
    *skipped, mask = indices
    if mask is not None and mask.dtype is DType.BOOL and not any(skipped):
        trailing = x.rank - len(skipped) - mask.rank
        if math.prod(update.shape[: max(update.rank - trailing, 0)]) == 1:
            update = update.reshape(*update.shape[max(update.rank - trailing, 0) :])
            return mask.reshape(*mask.shape, *(1,) * trailing).where(x + update if accumulate else update, x, x.dtype)
    indexed = _indexed(x, indices)
    if update.node.type.size == 1:
        update = update.reshape()
    else:
        update = update.reshape(*update.shape[-len(indexed.shape) :]).expand(*indexed.shape)
        update = update.reshape(*with_size(indexed.flat.shape, indexed.axis, indexed.positions.shape[0]))
    y = put(indexed.flat, indexed.axis, indexed.positions, update, accumulate)
    return y.reshape(*(x.shape[axis] for axis in indexed.order)).permute(*map(indexed.order.index, range(x.rank)))


converts("index_copy")(lambda call, x, axis, positions, update: put(x, axis, positions.reshape(-1), update))
converts("index_add")(lambda call, x, axis, at, update, alpha: put(x, axis, at.reshape(-1), update * alpha, True))
converts("index_fill")(lambda call, x, axis, at, v: put(x, axis, wrapped(at, x.shape[axis]).reshape(-1), x.lift(v)))


@converts("slice_scatter")
def slice_scatter(call: Call, x: Value, update: Value, axis: int, start: Any, _: Any, step: int) -> Value:
    if 0 in update.shape:
        return x
    start = position(start or 0, x.shape[axis])
    if step == 1:
        return _spliced(x, axis, start, update)
    return put(x, axis, arange(call.builder, update.shape[axis]) * step + start, update)


@converts("select_scatter")
def select_scatter(call: Call, x: Value, update: Value, axis: int, at: Any) -> Value:
    update = update.unsqueeze(x.axis(axis))
    if isinstance(at, Value):
        return put(x, axis, wrapped(at, x.shape[axis]).reshape(1), update)
    return _spliced(x, axis, at + x.shape[axis] if isinstance(at, int) and at < 0 else at, update)


@converts("scatter.src scatter.value scatter_add")
def scatter(call: Call, x: Value, axis: int, indices: Value, source: Operand) -> Value:
    axis, update = x.axis(axis), x.lift(source, x.dtype)
    for other in range(update.rank):
        update = update.slice(other, 0, indices.shape[other])
    # Rows that the indices do not reach get one that matches no place.
    short = {other: (0, x.shape[other] - indices.shape[other]) for other in range(x.rank) if other != axis}
    indices, update = indices.pad(short, -1), update.pad(short) if update.rank else update
    places = arange(call.builder, x.shape[axis]).reshape(-1, *(1,) * (x.rank - axis))
    hits = indices.unsqueeze(axis).equals(places)

    def over_updates(value: Value, kind: type[ops.Reduce]) -> Value:
        return value.reduce(kind, [axis + 1]).reshape(*x.shape)

    if call.name == "scatter_add":
        return x + over_updates(hits.where(update.unsqueeze(axis), 0), ops.Sum)
    if update.rank and update.shape[axis] != 1:
        slots = arange(call.builder, indices.shape[axis]).reshape(-1, *(1,) * (x.rank - axis - 1))
        update = update.apply(ops.GatherElements(axis), over_updates(hits.where(slots, 0), ops.Amax))
    return over_updates(hits, ops.Amax).where(update, x)
