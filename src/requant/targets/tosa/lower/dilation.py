"""A dilation past the chip's, as a window on the same memory under another shape.

Rows that are `d` apart are neighbours in [height / d, d * width, channels], which has the `d` phases side by side.
Columns that are `d` apart are neighbours in [height, width / d, d * channels], where each phase is a slice of the
channels. That is space-to-batch with no transpose. Left to itself, Vela makes one operation for each pair of phases,
and each reads all the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from requant.ir import Node
from requant.ops import Window
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import MAX_DILATION, MAX_KERNEL_HEIGHT
from requant.targets.tosa.lower.emitter import Emitter
from requant.targets.tosa.lower.movement import strided

# The convolution of a tensor under a window, whose kernel may be a row stood upright.
Apply = Callable[[Node, Window], Node]


def gains_from_phases(window: Window) -> bool:
    """Every position is computed and copied, so a strided layer gains only if Vela would split it into many."""
    gaps = [gap if taps > 1 else 1 for gap, taps in zip(window.dilation, window.kernel, strict=True)]
    pieces = math.prod(gap // math.gcd(gap, stride) for gap, stride in zip(gaps, window.stride, strict=True))
    return max(gaps) > MAX_DILATION and pieces >= 3 * math.prod(window.stride)


def by_phases(emit: Emitter, x: Node, zero_point: int, window: Window, apply: Apply) -> Node:
    """Apply a convolution under a dilation that the chip takes."""
    dense = replace(window, stride=(1, 1))
    line = x.shape[1] == window.kernel[0] == dense.positions(0, 1) == 1 and window.kernel[1] <= MAX_KERNEL_HEIGHT
    y = (_along_a_line if line else _over_a_plane)(emit, x, zero_point, dense, apply)
    for axis in (0, 1):
        y = strided(emit, y, 1 + axis, 0, window.positions(axis, x.shape[1 + axis]), window.stride[axis])
    return y


@dataclass(frozen=True)
class _Axis:
    """One axis of the input, in `groups` of `phases` neighbours. What follows `groups` counts in them."""

    phases: int
    written: tuple[int, int]  # The padding that must be in memory.
    groups: int
    padding: tuple[int, int]
    dilation: int
    results: int

    @classmethod
    def of(cls, window: Window, axis: int, size: int, dilation: int = 1, *, joined: bool = False) -> _Axis:
        """A `joined` line has another right behind it, so the padding between the two is written out."""
        taps, (before, after), positions = window.kernel[axis], window.padding[axis], window.positions(axis, size)
        phases = window.dilation[axis] // dilation if taps > 1 else 1
        lead = before % phases
        groups = -(-(max(size + max(before, after), positions) if joined else lead + size) // phases)
        results = groups if joined else -(-positions // phases)
        padding = before // phases, max(results + (taps - 1) * dilation - before // phases - groups, 0)
        return cls(phases, (lead, groups * phases - lead - size), groups, padding, dilation, results)


def _along_a_line(emit: Emitter, x: Node, zero_point: int, window: Window, apply: Apply) -> Node:
    """A single row is broken into rows of one group each, so all its phases share one operation."""
    batch, _, width, channels = x.shape
    line = _Axis.of(window, 1, width)
    x = emit.add(tosa.Pad(((0, 0), (0, 0), line.written, (0, 0)), zero_point), x)
    upright = Window((window.kernel[1], 1), padding=(line.padding, (0, 0)))
    y = apply(emit.reshape(x, (batch, line.groups, line.phases, channels)), upright)
    return emit.reshape(y, (batch, 1, y.shape[1] * line.phases, y.shape[3]))


def _over_a_plane(emit: Emitter, x: Node, zero_point: int, window: Window, apply: Apply) -> Node:
    """Every phase of the columns is an operation, so there the chip's own dilation does what it can."""
    batch, height, width, channels = x.shape
    rows = _Axis.of(window, 0, height, 1 if window.dilation[0] > MAX_DILATION else window.dilation[0])
    columns = _Axis.of(window, 1, width, math.gcd(window.dilation[1], MAX_DILATION), joined=rows.phases > 1)
    x = emit.add(tosa.Pad(((0, 0), rows.written, columns.written, (0, 0)), zero_point), x)
    x = emit.reshape(x, (batch, rows.groups, rows.phases * columns.groups, columns.phases * channels))

    near = Window(window.kernel, (1, 1), (rows.padding, columns.padding), (rows.dilation, columns.dilation))
    phases = [apply(emit.slice(x, 3, start, start + channels), near) for start in range(0, x.shape[3], channels)]
    y = emit.slice(emit.concat(phases, 3), 2, 0, rows.phases * columns.results)
    return emit.reshape(y, (batch, y.shape[1] * rows.phases, columns.results * columns.phases, phases[0].shape[3]))
