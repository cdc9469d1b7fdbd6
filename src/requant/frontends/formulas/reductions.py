"""Formulas that combine or sort elements along axes, for every front end. Reduced axes stay, with size 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from requant import ops
from requant.frontends.value import (
    Value,
    combine,
)
from requant.ir import DType


def arg_extreme(x: Value, axis: int, *, largest: bool) -> Value:
    """The first index of the largest or the smallest element."""
    if x.dtype in (DType.BOOL, DType.UINT8):
        x = x.cast(DType.INT32)
    if not largest:
        x = -x if x.is_real else combine(ops.Sub(), -1, x)  # The lowest integer has no negative.
    return x.apply(ops.Argmax(x.axis(axis)))


def length(x: Value, axes: Sequence[int], order: float | None) -> Value:
    if order is None or order == 2:
        return x.reduce(ops.L2Norm, axes)
    if order == 0:
        return (~x.equals(0)).real().reduce(ops.Sum, axes)
    x = x.function("abs")
    if math.isinf(order):
        return x.reduce(ops.Amax if order > 0 else ops.Amin, axes)
    if order == 1:
        return x.reduce(ops.Sum, axes)
    return x.function("pow", order).reduce(ops.Sum, axes).function("pow", 1 / order)


def logsumexp(x: Value, axes: Sequence[int]) -> Value:
    peak = x.real().reduce(ops.Amax, axes)
    return (x - peak).function("exp").reduce(ops.Sum, axes).function("log") + peak


def product(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        while (size := x.fixed(axis)) > 1:
            x = x.pad({axis: (0, size % 2)}, 1)
            half = (size + 1) // 2
            x = x.slice(axis, 0, half) * x.slice(axis, half, 2 * half)
    return x


def ordered(x: Value, axis: int, count: int | None, largest: bool) -> list[Callable[[], Value]]:
    """The values and the indices."""
    x = x.with_rank(max(x.rank, 1))
    x = x if x.dtype in (DType.FLOAT, DType.INT64) else x.cast(DType.INT32)
    axis, count = x.axis(axis), x.shape[axis] if count is None else count
    return [partial(x.apply, ops.TopK(axis, count, bool(largest), flag)) for flag in (False, True)]


def at_rank(x: Value, axis: int, rank: int) -> list[Callable[[], Value]]:
    """The element that has `rank` others before it in ascending order, and its index."""
    return [lambda part=part: part().slice(axis, rank, rank + 1) for part in ordered(x, axis, rank + 1, False)]  # type: ignore[misc]


def quantile(x: Value, axis: int, share: float, interpolation: str) -> Value:
    position = share * (x.fixed(axis) - 1)
    below, above = math.floor(position), math.ceil(position)
    weights = {"linear": position - below, "lower": 0, "higher": 1, "midpoint": 0.5, "nearest": round(position) - below}
    low, high = (at_rank(x, axis, rank)[0]() for rank in (below, above))
    weight = weights[interpolation] * (above - below)
    return low if weight == 0 else high if weight == 1 else low * (1 - weight) + high * weight
