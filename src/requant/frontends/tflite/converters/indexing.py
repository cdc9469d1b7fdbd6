"""Reading and writing at indices."""

from __future__ import annotations

import math

import torch

from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.indexing import put, put_at, take_at
from requant.frontends.formulas.movement import take
from requant.frontends.tflite.call import Call, converts, integers
from requant.frontends.tflite.converters.movement import checked_axis
from requant.frontends.value import Value, arange
from requant.ir import DType


def _within(indices: Value, size: int) -> Value:
    if indices.is_constant and not all(0 <= index < size for index in integers(indices)):
        raise ValueError(f"an index lies outside 0 to {size - 1}")
    return indices


def _columns(indices: Value, x: Value) -> list[Value]:
    """The last axis of `indices` names the first axes of `x`."""
    return [_within(indices.select(-1, axis), x.shape[axis]) for axis in range(indices.shape[-1])]


@converts("GATHER", copies_codes=True)
def gather(call: Call, x: Value, indices: Value) -> Value:
    axis, shared = checked_axis(x, call.option("Axis")), call.option("BatchDims")
    shared += indices.rank * (shared < 0)
    shape = (*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :])
    indices, batch = _within(indices, x.shape[axis]), math.prod(x.shape[:shared])
    if batch == 1:
        return take(x, axis, indices.reshape(-1)).reshape(*shape)
    # The batch joins the axis, and each row of indices points into its own part.
    rows = x.reshape(batch, math.prod(x.shape[shared:axis]), x.shape[axis], -1).transpose(0, 1).regroup(1, 3)
    places = indices.reshape(batch, -1) + call.lift(torch.arange(batch)[:, None] * x.shape[axis], indices.dtype)
    return take(rows, 1, places.reshape(-1)).regroup(1, 2, *places.shape).transpose(0, 1).reshape(*shape)


converts("GATHER_ND", copies_codes=True)(lambda call, x, indices: take_at(x, _columns(indices, x)))
converts("EMBEDDING_LOOKUP")(lambda call, ids, table: take(table, 0, _within(ids, table.shape[0])))
converts("WHERE")(lambda call, condition: call.lift(condition.tensor.nonzero()))


@converts("SCATTER_ND")
def scatter(call: Call, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = call.filled(integers(shape), updates.dtype)
    return put_at(zeros, _columns(indices, zeros), updates, accumulate=True)


@converts("SPARSE_TO_DENSE")
def sparse_to_dense(call: Call, indices: Value, shape: Value, updates: Value, default: Value) -> Value:
    dense = default.reshape().expand(*call.filled(integers(shape)).shape)
    return put_at(dense, _columns(indices if indices.rank == 2 else indices.reshape(-1, 1), dense), updates)


@converts("SEGMENT_SUM UNSORTED_SEGMENT_SUM")
def segment_sum(call: Call, x: Value, ids: Value, count: Value | None = None) -> Value:
    (size,) = [max(integers(ids)) + 1] if count is None else integers(count)
    rows = x.regroup(0, ids.rank)
    return put(call.filled((size, *rows.shape[1:]), x.dtype), 0, ids.reshape(-1), rows, accumulate=True)


@converts("DYNAMIC_UPDATE_SLICE", copies_codes=True)
def update_slice(call: Call, x: Value, update: Value, starts: Value, axis: int = 0) -> Value:
    """A start is moved back until the update fits."""
    if axis == x.rank:
        return update
    if (spare := x.shape[axis] - update.shape[axis]) == 0:
        return update_slice(call, x, update, starts, axis + 1)
    places = clamp(starts.select(0, axis), 0, spare) + arange(x.builder, update.shape[axis]).cast(starts.dtype)
    return put(x, axis, places, update_slice(call, take(x, axis, places), update, starts, axis + 1))


@converts("ONE_HOT")
def one_hot(call: Call, ids: Value, depth: Value, on: Value, off: Value) -> Value:
    (size,) = call.filled(integers(depth)).shape
    hits = ids.unsqueeze(-1).equals(arange(ids.builder, size).cast(ids.dtype))
    return hits.move(-1, checked_axis(hits, call.option("Axis"))).where(on.reshape(), off.reshape())


@converts("MATRIX_SET_DIAG", copies_codes=True)
def set_diagonal(call: Call, x: Value, diagonal: Value) -> Value:
    rows, columns = x.shape[-2:]
    spread = diagonal.unsqueeze(-1) if rows <= columns else diagonal.unsqueeze(-2)
    return call.lift(torch.eye(rows, columns), DType.BOOL).where(spread, x)


@converts("MATRIX_DIAG", copies_codes=True)
def diagonal_matrix(call: Call, x: Value) -> Value:
    return set_diagonal(call, call.filled((x.shape[-1],) * 2, x.dtype), x)
