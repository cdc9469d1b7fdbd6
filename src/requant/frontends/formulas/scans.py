"""Running products, extremes and log-sums along an axis, for every front end."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from requant import ops
from requant.frontends.value import Value, arange, combine, concat


def scan(x: Value, axis: int, join: Callable[[Value, Value], Value]) -> Value:
    """An associative `join(earlier, later)` in log2(size) steps, each of which reaches twice as far back."""
    size = x.fixed(axis) if x.rank else 1
    for reach in (1 << step for step in range((size - 1).bit_length())):
        x = concat([x.slice(axis, 0, reach), join(x.slice(axis, 0, size - reach), x.slice(axis, reach, size))], axis)
    return x


def cumprod(x: Value, axis: int) -> Value:
    return scan(x, axis, Value.__mul__)


def running_extreme(x: Value, axis: int, largest: bool) -> Value:
    return scan(x, axis, partial(combine, ops.Maximum() if largest else ops.Minimum()))


def running_extreme_indices(x: Value, axis: int, largest: bool) -> Value:
    """Of equal elements, the last."""
    if not x.rank or (size := x.fixed(axis)) == 1:
        return x.lift(0).expand(*x.shape)
    # Each element meets only those before it: against its own copy, a change of encoding could break the tie.
    before, own = running_extreme(x, axis, largest).slice(axis, 0, size - 1), x.slice(axis, 1, size)
    places = (arange(x.builder, size - 1) + 1).reshape(-1, *(1,) * (x.rank - x.axis(axis) - 1))
    records = (own >= before if largest else own <= before).where(places, 0)
    return running_extreme(records.pad({axis: (1, 0)}), axis, largest=True)


def logaddexp(x: Value, y: Value) -> Value:
    """The larger, and a table of the difference that gives at most log 2. No exponential has to fit an encoding."""
    return combine(ops.Maximum(), x, y) + (-(x - y).function("abs")).function("softplus")


def logcumsumexp(x: Value, axis: int) -> Value:
    return scan(x.real(), axis, logaddexp)
