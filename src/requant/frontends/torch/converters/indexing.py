"""Reading and writing at indices. A write is a new tensor, chosen from the old one and the update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from requant import ops
from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.indexing import gather_elements, put, put_at, take_at
from requant.frontends.formulas.movement import spliced, take, unexpanded, wrapped
from requant.frontends.formulas.scatter import scatter, scatter_slices, unpool
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.converters.movement import position, strided_places
from requant.frontends.value import Operand, Value, arange
from requant.ir import DType

converts("index_select")(lambda call, x, axis, indices: take(x.with_rank(max(x.rank, 1)), axis, indices.reshape(-1)))
converts("take")(lambda call, x, indices: take(x.reshape(-1), 0, wrapped(indices, x.node.type.size).reshape(-1)))
converts("one_hot")(lambda call, ids: ids.unsqueeze(-1).equals(arange(call.builder, call.shape[-1])))


@converts("gather")
def gather(call: Call, x: Value, axis: int, indices: Value) -> Value:
    return gather_elements(x, axis, indices)


@converts("index _unsafe_index")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    return take_at(x, indices)


@converts("index_put _unsafe_index_put _index_put_impl")
def index_put(call: Call, x: Value, indices: Sequence[Value | None], update: Value, accumulate: bool) -> Value:
    *skipped, mask = indices
    if mask is not None and mask.dtype is DType.BOOL and not any(skipped):
        trailing = x.rank - len(skipped) - mask.rank
        if math.prod(update.shape[: max(update.rank - trailing, 0)]) == 1:
            update = update.reshape(*update.shape[max(update.rank - trailing, 0) :])
            return mask.reshape(*mask.shape, *(1,) * trailing).where(x + update if accumulate else update, x, x.dtype)
    return put_at(x, indices, update, accumulate)


converts("index_copy")(lambda call, x, axis, positions, update: put(x, axis, positions.reshape(-1), update))
converts("index_add")(lambda call, x, axis, at, update, alpha: put(x, axis, at.reshape(-1), update * alpha, True))
converts("index_fill")(lambda call, x, axis, at, v: put(x, axis, wrapped(at, x.shape[axis]).reshape(-1), x.lift(v)))


@converts("put")
def put_flat(call: Call, x: Value, at: Value, update: Value, accumulate: bool) -> Value:
    return put(x.reshape(-1), 0, wrapped(at, x.node.type.size).reshape(-1), update.reshape(-1), accumulate)


@converts("masked_scatter")
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    """A mask that repeats along the last axis takes whole rows."""
    mask = unexpanded(mask.with_rank(len(call.shape)))
    by_rows = mask.shape[-1:] == (1,) and source.node.type.size % call.shape[-1] == 0
    width = call.shape[-1] if by_rows else 1
    mask = mask.expand(*call.shape[:-1], 1) if by_rows else mask.expand(*call.shape)
    taken = mask.reshape(-1).cast(DType.INT64).apply(ops.CumSum(0))
    return mask.where(take(source.reshape(-1, width), 0, clamp(taken - 1, 0, None)).reshape(*call.shape), x)


@converts("diagonal_scatter")
def diagonal_scatter(call: Call, x: Value, update: Value, offset: int, first: int, second: int) -> Value:
    shape = [x.fixed(axis) for axis in range(x.rank)]
    places = torch.arange(math.prod(shape)).reshape(shape).diagonal(offset, first, second)
    return put(x.reshape(-1), 0, x.lift(places.flatten()), update.reshape(-1))


@converts("as_strided_scatter")
def as_strided_scatter(call: Call, x: Value, update: Value, *view: Any) -> Value:
    order, places = strided_places(call, x, *view)
    memory = x.permute(*order)
    written = put(memory.reshape(-1), 0, places, update.reshape(-1))
    return written.reshape(*memory.shape).permute(*map(order.index, range(x.rank)))


@converts("fill_diagonal")
def fill_diagonal(call: Call, x: Value, value: float, wrap: bool) -> Value:
    filled = torch.zeros([x.fixed(axis) for axis in range(x.rank)], dtype=torch.bool).fill_diagonal_(True, wrap)
    return x.lift(filled).where(value, x, x.dtype)


@converts("slice_scatter")
def slice_scatter(call: Call, x: Value, update: Value, axis: int, start: Any, _: Any, step: int) -> Value:
    if 0 in update.shape:
        return x
    start = position(start or 0, x.shape[axis])
    if step == 1:
        return spliced(x, axis, start, update)
    return put(x, axis, arange(call.builder, update.shape[axis]) * step + start, update)


@converts("select_scatter")
def select_scatter(call: Call, x: Value, update: Value, axis: int, at: Any) -> Value:
    update = update.unsqueeze(x.axis(axis))
    if isinstance(at, Value):
        return put(x, axis, wrapped(at, x.shape[axis]).reshape(1), update)
    return spliced(x, axis, at + x.shape[axis] if isinstance(at, int) and at < 0 else at, update)


_REDUCTIONS: dict[str | None, Any] = {None: "replace", "add": "sum", "multiply": "prod"}


@converts("scatter scatter_add scatter_reduce")
def scatter_elements(call: Call, x: Value, axis: int, indices: Value, source: Operand) -> Value:
    named: Any = call.arguments.get("reduce", "sum" if call.name == "scatter_add" else None)
    return scatter(x, axis, indices, source, _REDUCTIONS.get(named, named), call.arguments.get("include_self", True))


@converts("index_reduce")
def index_reduce(call: Call, x: Value, axis: int, at: Value, update: Value, reduction: Any, with_self: bool) -> Value:
    return scatter_slices(x, axis, at, update, reduction, with_self)


@converts("max_unpool2d max_unpool3d")
def max_unpool(call: Call, values: Value, indices: Value, plane: Sequence[int]) -> Value:
    return unpool(values, indices, plane)
