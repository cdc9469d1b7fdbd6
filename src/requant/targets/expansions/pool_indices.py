"""A max pool's indices, and the unpooling that reads them, from the number of the tap that wins each window."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch

from requant import ops
from requant.frontends.movement import unexpanded
from requant.frontends.value import Value, combine, concat, stack
from requant.frontends.windows import Sweep
from requant.ir import Builder, DType, Node
from requant.ir.graph import tensor_of

_MOST_TAPS = 64  # Unpooling takes a comparison for each.


def expand_pool_indices(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.PoolIndices):
        return None
    winner, sweeps = _winning_tap(builder, node), _sweeps(node.op)
    plane = node.inputs[0].shape[-len(sweeps) :]
    pitches = [math.prod(plane[axis + 1 :]) for axis in range(len(plane))]
    starts = [torch.arange(count) * sweep.stride - sweep.before for count, sweep in _axes(node)]
    corners = sum(start * pitch for start, pitch in zip(torch.meshgrid(*starts, indexing="ij"), pitches, strict=True))
    # A tap's number has one digit for each axis.
    positions, rest = winner.lift(corners), winner
    for axis, sweep in enumerate(sweeps):
        if sweep.kernel > 1:
            unit = math.prod(node.op.kernel[axis + 1 :])
            digit = combine(ops.FloorDiv(), rest, unit)
            positions, rest = positions + digit * (sweep.dilation * pitches[axis]), rest - digit * unit
    return positions.node


def unpool_by_windows(builder: Builder, node: Node) -> Node | None:
    """A Scatter at a pool's own indices writes each update within its window, so only those places are compared."""
    if not (isinstance(node.op, ops.Scatter) and node.op.reduction == "replace" and (pool := _pool_behind(node))):
        return None
    assert isinstance(pool.op, ops.PoolIndices)
    sweeps, shape = _sweeps(pool.op), pool.inputs[0].shape
    winner, first = _winning_tap(builder, pool), len(shape) - len(sweeps)
    result = unexpanded(Value(builder, node.inputs[0]).reshape(*shape))
    updates = Value(builder, node.inputs[2]).expand(*node.inputs[1].shape).reshape(*pool.shape)
    numbers = {taps: number for number, taps in enumerate(product(*(range(0, x.reach, x.dilation) for x in sweeps)))}

    def spread(block: Sequence[int], part: Callable[[tuple[int, ...]], Value]) -> Value:
        """At the pool's input size, `part(offsets)` at those offsets within each window."""
        y = _interleaved(part, [range(start, start + x.stride) for start, x in zip(block, sweeps, strict=True)], first)
        for axis, (start, sweep) in enumerate(zip(block, sweeps, strict=True), first):
            y = y.pad({axis: (max(start - sweep.before, 0), 0)})
            y = y.pad({axis: (0, max(shape[axis] + max(sweep.before - start, 0) - y.shape[axis], 0))})
            y = y.slice(axis, max(sweep.before - start, 0), max(sweep.before - start, 0) + shape[axis])
        return y

    def hit(offsets: tuple[int, ...]) -> Value:
        return winner.equals(numbers[offsets]) if offsets in numbers else winner.lift(False).expand(*winner.shape)

    # Where windows overlap, a place lies in an earlier block of a later window, whose update stays.
    for block in product(*(reversed(range(0, sweep.reach, sweep.stride)) for sweep in sweeps)):
        if not (hits := spread(block, hit)).is_constant:
            result = hits.where(spread(block, lambda _: updates), result)
    return result.expand(*shape).reshape(*node.shape).node


def _interleaved(part: Callable[[tuple[int, ...]], Value], phases: Sequence[range], axis: int) -> Value:
    if not phases:
        return part(())
    parts = [_interleaved(lambda rest, own=own: part((own, *rest)), phases[1:], axis + 1) for own in phases[0]]  # type: ignore[misc]
    return stack(parts, axis + 1).regroup(axis, axis + 2)


def _pool_behind(scatter: Node) -> Node | None:
    """The pool whose indices put each update back into the plane that it came from, through any flattening."""
    assert isinstance(scatter.op, ops.Scatter)
    source, axis = scatter.inputs[1], scatter.op.axis
    if (
        not scatter.type.static
        or math.prod(scatter.shape[axis + 1 :]) != 1
        or source.shape[:axis] != scatter.shape[:axis]
    ):
        return None
    # What is added to the pool's index to give the place in the whole flat tensor.
    rows = torch.arange(math.prod(scatter.shape[:axis])) * scatter.shape[axis]
    added = rows.repeat_interleave(source.shape[axis])
    while not isinstance(source.op, ops.PoolIndices):
        match source:
            case Node(ops.Reshape() | ops.Cast(DType.INT32 | DType.INT64), (inner,)):
                pass
            case Node(ops.Where(), (Node(ops.Compare("gt"), (zero, tested)), _, inner)) if tested is inner:
                if not zero.is_constant or zero.data.any():  # Otherwise it wraps negative indices, and there are none.
                    return None
            case Node(ops.Add() | ops.Sub(), (inner, shift)) if shift.is_constant and not source.is_real:
                added = (
                    added
                    + (1 if isinstance(source.op, ops.Add) else -1) * tensor_of(shift).expand(source.shape).flatten()
                )
            case Node(ops.Add(), (shift, inner)) if shift.is_constant and not source.is_real:
                added = added + tensor_of(shift).expand(source.shape).flatten()
            case _:
                return None
        if inner.type.size != source.type.size:
            return None
        source = inner
    (x,), rank = source.inputs, len(source.op.kernel)
    planes = torch.arange(0, x.type.size, math.prod(x.shape[-rank:])).repeat_interleave(math.prod(source.shape[-rank:]))
    small = max(math.prod(source.op.kernel), math.prod(source.op.stride)) <= _MOST_TAPS
    return source if small and x.type.size == scatter.type.size and torch.equal(added, planes) else None


def _sweeps(op: ops.PoolIndices) -> list[Sweep]:
    axes = zip(op.kernel, op.stride, op.padding, op.dilation, strict=True)
    return [Sweep(kernel, stride, *ends, dilation) for kernel, stride, ends, dilation in axes]


def _axes(pool: Node) -> list[tuple[int, Sweep]]:
    """The number of windows along each pooled axis, with its sweep."""
    assert isinstance(pool.op, ops.PoolIndices)
    return list(zip(pool.shape[-len(pool.op.kernel) :], _sweeps(pool.op), strict=True))


def _winning_tap(builder: Builder, pool: Node) -> Value:
    """Taps are numbered row by row."""
    axes, x = _axes(pool), Value(builder, pool.inputs[0])
    taps = x.regroup(0, x.rank - len(axes)).unsqueeze(0)
    for axis, (_, sweep) in reversed(list(enumerate(axes, 2))):
        padded = taps.pad({axis: (sweep.before, sweep.after)}, -math.inf)
        taps = concat(Sweep(sweep.kernel, sweep.stride, dilation=sweep.dilation).taps(padded, axis), 0)
    winner = taps.apply(ops.Argmax(0)).reshape(*pool.shape)
    # Once encoded, padding ties with a window of lowest codes. Its first tap inside the plane is then the winner.
    inside = torch.zeros((), dtype=torch.int64)
    for count, sweep in axes:
        skipped = (sweep.before - torch.arange(count) * sweep.stride).clamp(min=0)
        inside = inside[..., None] * sweep.kernel - (-skipped // sweep.dilation)
    return combine(ops.Maximum(), winner, winner.lift(inside)) if inside.any() else winner
