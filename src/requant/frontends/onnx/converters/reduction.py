"""Operators that combine or sort elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from requant import ops
from requant.frontends.formulas import reductions, scans
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.tensors import Numbers, integer, integers
from requant.frontends.value import Value, arange
from requant.ir import DType

# Each formula, and its result over no elements.
_REDUCTIONS: dict[str, tuple[Callable[[Value, Sequence[int]], Value], float]] = {
    "ReduceSum": (lambda x, axes: x.reduce(ops.Sum, axes), 0),
    "ReduceMean": (lambda x, axes: x.real().reduce(ops.Mean, axes), 0),
    "ReduceMax": (lambda x, axes: x.reduce(ops.Amax, axes), -math.inf),
    "ReduceMin": (lambda x, axes: x.reduce(ops.Amin, axes), math.inf),
    "ReduceProd": (reductions.product, 1),
    "ReduceL1": (lambda x, axes: reductions.length(x.real(), axes, 1), 0),
    "ReduceL2": (lambda x, axes: reductions.length(x.real(), axes, 2) if axes else x.function("abs"), 0),
    "ReduceSumSquare": (lambda x, axes: (x.function("pow", 2) if x.is_real else x * x).reduce(ops.Sum, axes), 0),
    "ReduceLogSum": (lambda x, axes: x.reduce(ops.Sum, axes).function("log"), -math.inf),
    "ReduceLogSumExp": (reductions.logsumexp, -math.inf),
}


def _without(x: Value, axes: Sequence[int], keep: int) -> Value:
    return x if keep else x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in axes))


@converts(" ".join(_REDUCTIONS))
def reduce_axes(
    call: Call, x: Value, axes: Numbers | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    formula, neutral = _REDUCTIONS[call.name]
    reduced = [x.axis(axis) for axis in integers(axes)] or ([] if noop_with_empty_axes else list(range(x.rank)))
    if 0 in x.shape:
        fill = neutral if x.is_real else min(max(neutral, x.dtype.bounds[0]), x.dtype.bounds[1])
        y = x.lift(fill, x.dtype).expand(*(1 if axis in reduced else size for axis, size in enumerate(x.shape)))
    else:
        y = formula(x, reduced).cast(x.dtype)
    return _without(y, reduced, keepdims)


@converts("ArgMax ArgMin")
def arg_extreme(call: Call, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = x.axis(axis)
    y = reductions.arg_extreme(x.apply(ops.Flip(axis)) if select_last_index else x, axis, largest=call.name == "ArgMax")
    return _without(-y + (x.fixed(axis) - 1) if select_last_index else y, [axis], keepdims)


@converts("Hardmax")
def hardmax(call: Call, x: Value, axis: int | None = None) -> Value:
    rows, axis = rows_of(call, x, axis)
    places = arange(x.builder, rows.shape[axis]).reshape(-1, *(1,) * (rows.rank - axis - 1))
    return rows.apply(ops.Argmax(axis)).equals(places).real().reshape(*x.shape)


def rows_of(call: Call, x: Value, axis: int | None) -> tuple[Value, int]:
    """Before opset 13, the softmax family works on all the axes from `axis` on."""
    axis = x.axis((-1 if call.opset >= 13 else 1) if axis is None else axis)
    return x if call.opset >= 13 else x.regroup(axis, x.rank), axis


@converts("TopK")
def top(call: Call, x: Value, k: Numbers, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    if (count := integer(k)) > x.fixed(axis):
        raise ValueError(f"it takes {count} of {x.fixed(axis)} elements")
    if count == 1:
        kind = ops.Amax if largest else ops.Amin
        return [lambda: x.reduce(kind, [axis]), lambda: reductions.arg_extreme(x, axis, largest=bool(largest))]
    values, indices = reductions.ordered(x, axis, count, bool(largest))
    return [lambda: values().cast(x.dtype), indices]


@converts("CumSum CumProd")
def cumulative(call: Call, x: Value, along: Value, exclusive: int = 0, reverse: int = 0) -> Value:
    axis = x.axis(integer(along))
    y, multiplies = x.apply(ops.Flip(axis)) if reverse else x, call.name == "CumProd"
    if exclusive:
        y = y.pad({axis: (1, 0)}, multiplies).slice(axis, 0, x.shape[axis])
    y = y.cast(x.dtype if x.is_real else DType.INT64)
    y = (scans.cumprod(y, axis) if multiplies else y.apply(ops.CumSum(axis))).cast(x.dtype)
    return y.apply(ops.Flip(axis)) if reverse else y
