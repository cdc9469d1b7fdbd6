"""Reading and writing at indices, which count from the end where they are negative."""

from __future__ import annotations

import math

import numpy as np

from requant.frontends.formulas.arithmetic import remainder
from requant.frontends.formulas.indexing import gather_elements, put, put_at, take_at
from requant.frontends.formulas.movement import take, wrapped
from requant.frontends.formulas.scatter import AnyReduction, scatter, scatter_slices
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.tensors import empty, integer, sizes
from requant.frontends.value import DataDependentError, Value, arange
from requant.ir import DType, Input
from requant.ops import Cast, Reshape

_REDUCTIONS: dict[str, AnyReduction] = {"none": "replace", "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Value, size: int) -> Value:
    indices = wrapped(indices, size)
    if indices.is_constant and not ((indices.tensor >= 0) & (indices.tensor < size)).all():
        raise IndexError(f"an index lies outside an axis of {size}")
    return indices


def _is_given(ids: Value) -> bool:
    source = ids.node
    while isinstance(source.op, Reshape | Cast):
        source = source.inputs[0]
    return isinstance(source.op, Input)


@converts("Gather")
def gather(call: Call, x: Value, indices: Value, axis: int = 0) -> Value:
    axis = x.axis(axis)
    shape = [*sizes(x)[:axis], *sizes(indices), *sizes(x)[axis + 1 :]]
    if 0 in shape:
        return empty(x, shape)
    # Token ids are checked against their table when the program is called, so a negative one is refused there.
    is_embedding = x.is_constant and x.rank == 2 and axis == 0 and _is_given(indices)
    return take(x, axis, (indices if is_embedding else _from_start(indices, x.fixed(axis))).reshape(-1)).reshape(*shape)


converts("GatherElements")(lambda call, x, at, axis=0: gather_elements(x, axis, _from_start(at, x.fixed(axis))))


def _columns(indices: Value) -> list[Value]:
    return [indices.select(-1, column) for column in range(indices.fixed(-1))]


def _positions(x: Value, axis: int, rank: int) -> Value:
    """Each index of `axis`, shaped to broadcast at `rank`."""
    return arange(x.builder, x.shape[axis]).reshape(-1, *(1,) * (rank - axis - 1))


@converts("GatherND")
def gather_nd(call: Call, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    return take_at(x, [*(_positions(x, axis, indices.rank - 1) for axis in range(batch_dims)), *_columns(indices)])


@converts("ScatterElements Scatter")
def scatter_elements(
    call: Call, x: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    return scatter(x, axis, _from_start(indices, x.fixed(axis)), updates, _REDUCTIONS[reduction])


@converts("ScatterND")
def scatter_nd(call: Call, x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    if 0 in updates.shape:
        return x
    columns = [_from_start(column, x.fixed(axis)) for axis, column in enumerate(_columns(indices))]
    if indices.is_constant and reduction == "none" and (written := _put_grid(x, columns, updates)) is not None:
        return written
    if reduction == "none":
        return put_at(x, columns, updates)
    places = columns[0].cast(DType.INT64)
    for axis, column in enumerate(columns[1:], 1):
        places = places * x.fixed(axis) + column
    rows = x.regroup(0, len(columns))
    return scatter_slices(rows, 0, places, updates.reshape(-1, *rows.shape[1:]), _REDUCTIONS[reduction]).reshape(
        *x.shape
    )


def _put_grid(x: Value, columns: list[Value], updates: Value) -> Value | None:
    """An assignment to slices is exported with the index of every element. This finds the slices again."""
    flat = [column.node.data.ravel() for column in columns]
    rows = [np.unique(column) for column in flat]
    if math.prod(map(len, rows)) != len(flat[0]):
        return None
    if not all(map(np.array_equal, (grid.ravel() for grid in np.meshgrid(*rows, indexing="ij")), flat)):
        return None

    def written(region: Value, axis: int) -> Value:
        if axis == len(rows):
            return updates.reshape(*region.shape)
        positions = Value(x.builder, x.builder.constant(rows[axis]))
        return put(region, axis, positions, written(take(region, axis, positions), axis + 1))

    return written(x, 0)


@converts("TensorScatter")
def write_cache(
    call: Call, cache: Value, update: Value, starts: Value | None = None, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = cache.axis(axis)
    positions = _positions(update, axis, cache.rank)
    if starts is not None:
        positions = positions + starts.reshape(-1, *(1,) * (cache.rank - 1))
    if mode == "circular":
        positions = remainder(positions, cache.fixed(axis), truncated=False)
    if cache.shape[0] == 1 or starts is None:
        return put(cache, axis, positions.reshape(-1), update)
    return scatter(cache, axis, positions.expand(*update.shape), update)


@converts("OneHot")
def one_hot(call: Call, indices: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    count, ids = integer(depth), indices.cast(DType.INT64).unsqueeze(axis)
    places = arange(ids.builder, count).reshape(-1, *(1,) * (ids.rank - ids.axis(axis) - 1))
    return wrapped(ids, count).equals(places).where(values.select(0, 1), values.select(0, 0))


@converts("Compress")
def compress(call: Call, x: Value, condition: Value, axis: int | None = None) -> Value:
    if not condition.is_constant:
        raise DataDependentError
    kept = call.constant(np.flatnonzero(condition.node.data))
    return gather(call, x.reshape(-1) if axis is None else x, kept, axis or 0)


@converts("ReverseSequence")
def reverse_sequence(call: Call, x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0) -> Value:
    times, ends = _positions(x, time_axis, x.rank), lengths.reshape(-1, *(1,) * (x.rank - batch_axis - 1))
    return gather_elements(x, time_axis, (times < ends).where(ends - times - 1, times).expand(*x.shape))
