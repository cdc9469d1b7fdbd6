"""A max pool's indices, and the unpooling that reads them, from comparing each window's taps in turn."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product

import torch

from requant import ops
from requant.frontends.formulas.movement import unexpanded
from requant.frontends.formulas.windows import Sweep
from requant.frontends.value import Value, combine, stack
from requant.ir import Builder, DType, Node
from requant.ir.graph import tensor_of

Tap = tuple[int, ...]  # Its offset in the window, along each pooled axis.


def expand_pool_indices(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.PoolIndices):
        return None
    sweeps, x = _sweeps(node), Value(builder, node.inputs[0])
    plane = x.shape[-len(sweeps) :]
    if node.op.kernel == plane and not any(map(any, node.op.padding)):
        rows = x.regroup(x.rank - len(plane), x.rank)
        return rows.apply(ops.Argmax(rows.rank - 1)).reshape(*node.shape).node

    def position(coordinates: Sequence[int | torch.Tensor]) -> Value:
        return x.lift(sum(at * math.prod(plane[axis + 1 :]) for axis, at in enumerate(coordinates)))

    offset = x.lift(0)
    for tap, leads in _leaders(builder, node).items():
        offset = leads.where(position(tap), offset)
    return (offset + position(_corners(node))).expand(*node.shape).node


def unpool_by_windows(builder: Builder, node: Node) -> Node | None:
    """A Scatter at a pool's own indices writes each update within its window, so no index is compared."""
    if not (isinstance(node.op, ops.Scatter) and node.op.reduction == "replace" and (pool := _pool_behind(node))):
        return None
    sweeps, shape = _sweeps(pool), pool.inputs[0].shape
    result = unexpanded(Value(builder, node.inputs[0]).reshape(*shape))
    updates = Value(builder, node.inputs[2]).expand(*node.inputs[1].shape).reshape(*pool.shape)
    wins, beaten = {}, None
    for tap, leads in reversed(_leaders(builder, pool).items()):
        wins[tap], beaten = (leads, leads) if beaten is None else (leads & ~beaten, leads | beaten)

    def spread(block: Tap, parts: Mapping[Tap, Value], fill: float) -> Value:
        """At the pool's input size, each tap's part in its place, for one stride of taps from `block` on."""
        taps = product(*(range(start, start + x.stride) for start, x in zip(block, sweeps, strict=True)))
        pieces = [parts.get(tap, updates.lift(fill, parts[min(parts)].dtype)).expand(*pool.shape) for tap in taps]
        for axis, start, sweep in reversed(list(zip(range(len(shape))[-len(sweeps) :], block, sweeps, strict=True))):
            runs = (pieces[first : first + sweep.stride] for first in range(0, len(pieces), sweep.stride))
            pieces = [stack(run, axis + 1).regroup(axis, axis + 2) for run in runs]
            before = start - sweep.before
            after = shape[axis] - pieces[0].shape[axis] - before
            pieces = [x.pad({axis: (max(before, 0), max(after, 0))}, fill) for x in pieces]
            pieces = [x.pad({axis: (min(before, 0), min(after, 0))}) for x in pieces]
        return pieces[0]

    # Where windows overlap, a place lies in an earlier block of a later window, whose update stays.
    for block in product(*(reversed(range(0, sweep.reach, sweep.stride)) for sweep in sweeps)):
        inside = (tap for tap in wins if all(0 <= a - b < x.stride for a, b, x in zip(tap, block, sweeps, strict=True)))
        hits = {tap: wins[tap] for tap in inside}
        if hits and result.is_constant and result.node.type.size == 1:
            fill = result.tensor.item()
            result = spread(block, {tap: hit.where(updates, fill, updates.dtype) for tap, hit in hits.items()}, fill)
        elif hits:
            result = spread(block, hits, 0).where(spread(block, dict.fromkeys(hits, updates), 0), result)
    return result.expand(*shape).reshape(*node.shape).node


def _pool_behind(scatter: Node) -> Node | None:
    """The pool whose indices put each update back into the plane that it came from, through any flattening."""
    assert isinstance(scatter.op, ops.Scatter)
    source, axis = scatter.inputs[1], scatter.op.axis
    rows = scatter.shape[:axis]
    if not scatter.type.static or math.prod(scatter.shape[axis + 1 :]) != 1 or source.shape[:axis] != rows:
        return None
    # What is added to the pool's index to give the place in the whole flat tensor.
    added = (torch.arange(math.prod(rows)) * scatter.shape[axis]).repeat_interleave(source.shape[axis])
    while not isinstance(source.op, ops.PoolIndices):
        match source:
            case Node(ops.Reshape() | ops.Cast(DType.INT32 | DType.INT64), (inner,)):
                pass
            case Node(ops.Where(), (Node(ops.Compare("gt"), (zero, tested)), _, inner)) if tested is inner:
                # It wraps negative indices. There are none, since the rest is checked to add no negative number.
                if not zero.is_constant or zero.data.any():
                    return None
            case Node(ops.Add(), (inner, shift)) if not source.is_real:
                inner, shift = (shift, inner) if inner.is_constant else (inner, shift)
                if not shift.is_constant or shift.data.min() < 0:
                    return None
                added = added + tensor_of(shift).expand(source.shape).flatten()
            case _:
                return None
        if inner.type.size != source.type.size:
            return None
        source = inner
    (x,), rank = source.inputs, len(source.op.kernel)
    planes = torch.arange(0, x.type.size, math.prod(x.shape[-rank:])).repeat_interleave(math.prod(source.shape[-rank:]))
    windows = math.prod(source.shape[-rank:])  # One alone is as cheap to compare with every place.
    return source if windows > 1 and x.type.size == scatter.type.size and torch.equal(added, planes) else None


def _sweeps(pool: Node) -> list[Sweep]:
    op = pool.op
    assert isinstance(op, ops.PoolIndices)
    axes = zip(op.kernel, op.stride, op.padding, op.dilation, strict=True)
    return [Sweep(kernel, stride, *ends, dilation) for kernel, stride, ends, dilation in axes]


def _corners(pool: Node) -> tuple[torch.Tensor, ...]:
    """Where each window starts, along each pooled axis."""
    sweeps = _sweeps(pool)
    axes = zip(pool.shape[-len(sweeps) :], sweeps, strict=True)
    return torch.meshgrid(*(torch.arange(count) * x.stride - x.before for count, x in axes), indexing="ij")


def _leaders(builder: Builder, pool: Node) -> dict[Tap, Value]:
    """For each tap in turn, whether it is larger than all before it. The last that is, wins."""
    x, sweeps, corners = Value(builder, pool.inputs[0]), _sweeps(pool), _corners(pool)
    plane, values = x.shape[-len(sweeps) :], [x]
    for axis, sweep in enumerate(sweeps, x.rank - len(sweeps)):
        unpadded = Sweep(sweep.kernel, sweep.stride, dilation=sweep.dilation)
        padded = (y.pad({axis: (sweep.before, sweep.after)}, -math.inf) for y in values)
        values = [tap for y in padded for tap in unpadded.taps(y, axis)]
    leaders, best, begun = {}, None, torch.tensor(False)
    for tap, value in zip(product(*(range(0, x.reach, x.dilation) for x in sweeps)), values, strict=True):
        # Once encoded, padding ties with the lowest code, so its places are named.
        ats = (corner + offset for corner, offset in zip(corners, tap, strict=True))
        inside = reduce(torch.logical_and, ((at >= 0) & (at < size) for at, size in zip(ats, plane, strict=True)))
        if not inside.any():
            continue
        leads = x.lift(inside) if best is None else value > best
        if best is not None and not inside.all():
            leads &= x.lift(inside)
        if best is not None and (inside & ~begun).any():
            leads |= x.lift(inside & ~begun)
        leaders[tap], begun = leads, begun | inside
        best = value if best is None else combine(ops.Maximum(), best, value)
    return leaders
