"""Operators that combine or sort elements along axes. The translator drops the reduced axes where PyTorch does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from requant import ops
from requant.frontends.formulas import reductions, scans
from requant.frontends.formulas.movement import take
from requant.frontends.formulas.products import matmul
from requant.frontends.formulas.reductions import at_rank, length, ordered
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import Value, stack
from requant.ir import Dim, DType
from requant.ir.limits import MOST_ELEMENTS


def _axes(call: Call, x: Value) -> list[int]:
    """The operator's `dim`, wherever its overload has it. None or none mean all."""
    axes = call.arguments.get("dim", call.arguments.get("dims"))
    return [axes] if isinstance(axes, int) else list(axes or range(x.rank))


def _count(x: Value, axes: Sequence[int]) -> Dim:
    return math.prod(x.shape[axis] for axis in axes) if x.rank else 1


converts("sum nansum prims::sum")(lambda call, x: x.cast(call.dtype).reduce(ops.Sum, _axes(call, x)))
converts("mean nanmean")(lambda call, x: x.real().reduce(ops.Mean, _axes(call, x)))
converts("amax max.default prims::amax")(lambda call, x: x.reduce(ops.Amax, _axes(call, x)))
converts("amin min.default prims::amin")(lambda call, x: x.reduce(ops.Amin, _axes(call, x)))
converts("any")(lambda call, x: x.cast(DType.BOOL).reduce(ops.Amax, _axes(call, x)))
converts("all")(lambda call, x: x.cast(DType.BOOL).reduce(ops.Amin, _axes(call, x)))
converts("count_nonzero")(lambda call, x: x.cast(DType.BOOL).cast(DType.INT64).reduce(ops.Sum, _axes(call, x)))
converts("aminmax")(lambda call, x: [lambda k=kind: x.reduce(k, _axes(call, x)) for kind in (ops.Amin, ops.Amax)])


@converts("cumsum")
def cumsum(call: Call, x: Value, axis: int) -> Value:
    return x.cast(call.dtype).apply(ops.CumSum(x.axis(axis))) if x.rank else x


converts("cumprod")(lambda call, x, axis: scans.cumprod(x.cast(call.dtype), axis))
converts("logcumsumexp _logcumsumexp")(lambda call, x, axis: scans.logcumsumexp(x, axis))
converts("logaddexp")(lambda call, x, y: scans.logaddexp(x, y))


@converts("cummax cummin")
def running_extreme(call: Call, x: Value, axis: int) -> Any:
    parts = scans.running_extreme, scans.running_extreme_indices
    return [partial(part, x, axis, call.name == "cummax") for part in parts]


@converts("argmax argmin")
def arg_extreme(call: Call, x: Value, axis: int | None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None or not x.rank else (x, axis)
    return reductions.arg_extreme(x, axis, largest="min" not in call.name)


@converts("max.dim min.dim")
def extreme_with_index(call: Call, x: Value, axis: int) -> Any:
    kind = ops.Amax if call.name == "max" else ops.Amin
    return [lambda: x.reduce(kind, [axis]), lambda: arg_extreme(call, x, axis)]


@converts("var std var_mean std_mean")
def spread(call: Call, x: Value) -> Any:
    axes = _axes(call, x)
    correction = call.arguments.get("correction", call.arguments.get("unbiased"))
    correction = 1 if correction is None else correction
    mean, count = x.reduce(ops.Mean, axes), _count(x, axes)

    def result() -> Value:
        if call.name.startswith("std"):
            return (x - mean).reduce(ops.L2Norm, axes) * x.lift(count - correction).function("rsqrt")
        variance = (x - mean).function("pow", 2).reduce(ops.Mean, axes)
        return variance * (x.lift(count) / (count - correction)) if correction else variance

    return [result, mean] if call.name.endswith("mean") else result()


@converts("linalg_vector_norm norm")
def vector_norm(call: Call, x: Value, order: float | None = 2) -> Value:
    return length(x.real(), _axes(call, x), order)


@converts("logsumexp special_logsumexp")
def logsumexp(call: Call, x: Value) -> Value:
    return reductions.logsumexp(x, _axes(call, x))


@converts("prod")
def product(call: Call, x: Value) -> Value:
    return reductions.product(x.cast(call.dtype), _axes(call, x))


@converts("hypot")
def hypot(call: Call, x: Value, y: Value) -> Value:
    return stack([side.expand(*call.shape) for side in (x, y)], -1).reduce(ops.L2Norm, [-1])


@converts("cdist _cdist_forward")
def distances(call: Call, x: Value, y: Value, order: float) -> Value:
    differences = math.prod(call.shape) * x.shape[-1]
    if order == 2 and isinstance(differences, int) and differences > MOST_ELEMENTS:
        first, second = (points.function("pow", 2).reduce(ops.Sum, [-1]) for points in (x, y))
        return (first - matmul(x, y.transpose()) * 2 + second.transpose()).apply(ops.Clamp(0.0)).function("sqrt")
    return length(x.unsqueeze(-2) - y.unsqueeze(-3), [-1], order)


@converts("pdist _pdist_forward")
def distances_within(call: Call, x: Value, order: float) -> Value:
    first, second = (take(x, 0, x.lift(rows)) for rows in torch.triu_indices(x.fixed(0), x.fixed(0), 1))
    return length(first - second, [1], order)


@converts("topk")
def top(call: Call, x: Value, count: int, axis: int, largest: bool) -> Any:
    if count != 1:
        return ordered(x, axis, count, largest)
    return extreme_with_index(replace(call, name="max" if largest else "min"), x, axis)


@converts("sort argsort")
def sort(call: Call, x: Value) -> Any:
    results = ordered(x, call.arguments["dim"], None, call.arguments["descending"])
    return results[1]() if call.name == "argsort" else results


@converts("kthvalue")
def kth_value(call: Call, x: Value, k: int, axis: int) -> Any:
    return at_rank(x, axis, k - 1)


@converts("median nanmedian")
def median(call: Call, x: Value, axis: int | None = None) -> Any:
    """Of an even number of elements, the lower of the middle two."""
    rows, along = (x.reshape(-1), 0) if axis is None or not x.rank else (x, axis)
    results = at_rank(rows, along, (rows.fixed(along) - 1) // 2)
    return results[0]() if axis is None else results


@converts("quantile nanquantile")
def quantile(call: Call, x: Value, shares: Value | float, axis: int | None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None or not x.rank else (x, axis)
    wanted = shares.tensor.flatten().tolist() if isinstance(shares, Value) else [shares]
    return stack([reductions.quantile(x, axis, share, call.arguments["interpolation"]) for share in wanted], 0)
