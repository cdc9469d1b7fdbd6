"""Where a max pool finds its maxima, for every front end. Positions count row by row within the pooled axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from requant import ops
from requant.frontends.formulas.movement import take
from requant.frontends.formulas.windows import Sweep
from requant.frontends.value import Value


def max_pool_indices(x: Value, axes: Sequence[Sweep]) -> Value:
    """The first of each window's largest elements. The windows move over the last axes."""
    op = ops.PoolIndices(
        tuple(axis.kernel for axis in axes),
        tuple(axis.stride for axis in axes),
        tuple((axis.before, axis.after) for axis in axes),
        tuple(axis.dilation for axis in axes),
    )
    plane = [x.fixed(axis) for axis in range(-len(axes), 0)]
    if math.prod(op.kernel) == 1:
        return x.lift(op.evaluate(torch.zeros(plane))).expand(*op.infer(x.node.type).shape)
    return x.real().apply(op)


def bin_indices(x: Value, bins: Sequence[Sequence[tuple[int, int]]]) -> Value:
    """The same, for windows that have a (start, stop) of their own along each of the last axes."""
    plane = [x.fixed(axis) for axis in range(-len(bins), 0)]
    positions, sweeps = torch.arange(math.prod(plane)).reshape(plane), []
    for axis, spans in enumerate(bins, -len(bins)):
        length = max(stop - start for start, stop in spans)
        # A short window repeats its last element, which cannot come first.
        picks = torch.tensor([min(start + tap, stop - 1) for start, stop in spans for tap in range(length)])
        x, positions = take(x, axis, x.lift(picks)), positions.index_select(axis, picks)
        sweeps.append(Sweep(length, length))
    found = max_pool_indices(x, sweeps)
    if list(positions.shape) == plane and (positions.flatten().diff() == 1).all():
        return found
    return take(x.lift(positions.flatten()), 0, found.reshape(-1)).reshape(*found.shape)
