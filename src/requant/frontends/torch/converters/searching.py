"""Operators that look for values, or count them. Each compares every pair."""

from __future__ import annotations

from typing import Any

import torch

from requant import ops
from requant.frontends.formulas.arithmetic import floor_divide
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import NoCounterpartError, Operand, Value, arange, concat
from requant.ir import DType


def _count(flags: Value, axis: int) -> Value:
    return flags.cast(DType.INT64).reduce(ops.Sum, [axis])


@converts("isin")
def is_in(call: Call, x: Operand, among: Operand) -> Value:
    found = call.lift(among).reshape(-1, 1).equals(call.lift(x).reshape(-1)).reduce(ops.Amax, [0])
    return ~found if call.arguments["invert"] else found


@converts("searchsorted")
def search_sorted(call: Call, bounds: Value, x: Operand) -> Value:
    """A count does not depend on the order of the bounds, so `sorter` is not read."""
    values, bounds = call.lift(x).reshape(*bounds.shape[:-1], 1, -1), bounds.unsqueeze(-1)
    right = call.arguments["right"] or call.arguments["side"] == "right"
    return _count(bounds <= values if right else bounds < values, -2)


@converts("nonzero_static")
def first_nonzeros(call: Call, x: Value) -> Value:
    """As many places come before the k-th that is set as have k or fewer set up to them."""
    so_far = x.cast(DType.BOOL).reshape(-1).cast(DType.INT64).apply(ops.CumSum(0))
    places = _count(so_far <= arange(call.builder, call.shape[0]).unsqueeze(1), 1)
    found = places < x.node.type.size
    coordinates: list[Value] = []
    for axis in reversed(range(1, x.rank)):
        above = floor_divide(places, x.fixed(axis))
        coordinates.insert(0, places - above * x.fixed(axis))
        places = above
    return found.where(concat([places, *coordinates], 1), call.arguments["fill_value"])


@converts("histc")
def histogram(call: Call, x: Value, bins: int, low: float, high: float) -> Value:
    if low == high:
        raise NoCounterpartError("its bins depend on the data; give min and max")
    row, starts = x.reshape(-1), call.lift(torch.linspace(low, high, bins + 1)[:-1, None])
    reached = _count((row >= starts) & (row <= high), 1)
    return reached - reached.pad({0: (0, 1)}).slice(0, 1, bins + 1)


@converts("mode")
def mode(call: Call, x: Value, axis: int) -> Any:
    """The smallest of the commonest values, and its last index."""
    rows = x.with_rank(max(x.rank, 1)).move(axis, -1)
    counts = _count(rows.unsqueeze(-1).equals(rows.unsqueeze(-2)), -1).reshape(*rows.shape)
    commonest = counts.equals(counts.reduce(ops.Amax, [-1]))
    candidates = commonest.where(rows, rows.reduce(ops.Amax, [-1]))
    smallest = commonest & ~(candidates.unsqueeze(-1) > candidates.unsqueeze(-2)).reduce(ops.Amax, [-1]).select(-1, 0)
    index = smallest.where(arange(call.builder, rows.shape[-1]), 0).reduce(ops.Amax, [-1])
    return [candidates.reduce(ops.Amin, [-1]), index]
