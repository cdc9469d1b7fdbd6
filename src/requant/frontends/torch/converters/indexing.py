"""Reading and writing at indices. A write is a new tensor, chosen from the old one and the update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from requant.frontends.indexing import gather_elements, put, put_at, take_at
from requant.frontends.movement import spliced, take, wrapped
from requant.frontends.scatter import scatter, scatter_slices, unpool
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.converters.movement import position
from requant.frontends.value import Operand, Value, arange
from requant.ir import DType

converts("embedding")(lambda call, table, ids: take(table, 0, ids.reshape(-1)))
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
    named = call.arguments.get("reduce", "sum" if call.name == "scatter_add" else None)
    return scatter(x, axis, indices, source, _REDUCTIONS.get(named, named), call.arguments.get("include_self", True))


@converts("index_reduce")
def index_reduce(call: Call, x: Value, axis: int, at: Value, update: Value, reduction: Any, with_self: bool) -> Value:
    return scatter_slices(x, axis, at, update, reduction, with_self)


@converts("max_unpool2d max_unpool3d")
def max_unpool(call: Call, values: Value, indices: Value, plane: Sequence[int]) -> Value:
    return unpool(values, indices, plane)
