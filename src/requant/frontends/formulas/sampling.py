"""Read a picture at positions that are computed at run time.

Each position is rounded once, to a plain integer. Its neighbours' indices are integer arithmetic, and their weights
come from what that rounding left. A lookup takes all the channels of a pixel together.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Literal

from requant import ops
from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.movement import take
from requant.frontends.value import Value, arange, combine

Mode = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]

_CUBIC = -0.75  # The kernel's slope at a distance of 1.


@dataclass(frozen=True)
class _Taps:
    """Along one axis: the indices that each position reads, and how far it lies past the one before it."""

    indices: list[Value]
    fraction: Value | None = None

    def blend(self, values: list[Value]) -> Value:
        if self.fraction is None:
            return values[0]
        t = self.fraction.unsqueeze(-1)
        if len(values) == 2:
            return values[0] + (values[1] - values[0]) * t
        s = t.scale(-1, 1)
        near = (x.scale(_CUBIC + 2, -_CUBIC - 3) * x * x + 1 for x in (t, s))
        weights = t * s * s * _CUBIC, *near, t * t * s * _CUBIC
        return reduce(add, (value * weight for value, weight in zip(values, weights, strict=True)))


def grid_sample(x: Value, grid: Value, mode: Mode, padding: Padding, align_corners: bool) -> Value:
    """`x` is [batch, channels, ...]. `grid` is [batch, ..., coordinate], from -1 to 1, with the last axis's first."""
    batch, channels, sizes = x.shape[0], x.shape[1], [x.fixed(axis) for axis in range(2, x.rank)]
    # A ring of zeros takes the place of every mask.
    ring = int(padding == "zeros")
    pixels = x.move(1, -1).pad(dict.fromkeys(range(1, x.rank - 1), (ring, ring)))
    rows, extents = pixels.reshape(-1, channels), pixels.shape[1:-1]
    points = grid.real().reshape(batch, -1, len(sizes))
    axes = [
        _taps(points.select(2, len(sizes) - 1 - axis), size, mode, padding, align_corners)
        for axis, size in enumerate(sizes)
    ]

    def sample(axis: int, flat: Value) -> Value:
        if axis == len(axes):
            return take(rows, 0, flat.reshape(-1)).reshape(*flat.shape, channels)
        steps = (index * math.prod(extents[axis + 1 :]) for index in axes[axis].indices)
        return axes[axis].blend([sample(axis + 1, step + flat) for step in steps])

    origin = sum(ring * math.prod(extents[axis + 1 :]) for axis in range(len(sizes)))
    first = arange(x.builder, batch).unsqueeze(1) * math.prod(extents) + origin
    return sample(0, first).reshape(*grid.shape[:-1], channels).move(-1, 1)


def _taps(coordinate: Value, size: int, mode: Mode, padding: Padding, align_corners: bool) -> _Taps:
    """With zeros for padding, an index may be -1 or `size`."""
    position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    low, high = (-1, size) if padding == "zeros" else (0, size - 1)
    mirror = 0.0 if align_corners else -0.5  # Before the first pixel; the other lies as far past the last.
    if padding == "reflection" and (span := size - 1 - 2 * mirror):
        position = ((position - (mirror + span)).function("remainder", 2 * span) - span).function("abs") + mirror
    # Further out, nothing changes.
    margin = int(mode == "cubic")
    position = clamp(position, low - margin, high + margin)
    if mode == "nearest" or low == high:
        return _Taps([clamp(position.apply(ops.ToInteger("round")), low, high)])
    before = clamp(position.apply(ops.ToInteger("floor")), low - margin, high + margin - 1)
    fraction = position - before.real()
    if mode == "linear":
        return _Taps([before, before + 1], fraction)
    indices = [before + offset for offset in range(-1, 3)]
    if padding == "reflection":
        indices = [combine(ops.Maximum(), index, -index + int(2 * mirror)) for index in indices]
        indices = [combine(ops.Minimum(), index, -index + int(2 * (size - 1 - mirror))) for index in indices]
    return _Taps([clamp(index, low, high) for index in indices], fraction)
