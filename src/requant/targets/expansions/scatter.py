"""A Scatter on a chip that writes only at fixed places: each place finds the updates whose index names it.

The tensor is seen as [groups, width, places], the updates as [groups, updates, width], and the hits between them as
[groups, updates, places]. A group has indices of its own, which its whole width shares. Operands keep size 1 wherever
they repeat.
"""

from __future__ import annotations

import math

from requant import ops
from requant.frontends.formulas.movement import take, unexpanded
from requant.frontends.formulas.products import matmul
from requant.frontends.formulas.reductions import product
from requant.frontends.value import Value, arange, combine, concat
from requant.ir import Builder, DType, Node
from requant.ir.types import with_size

MOST_PAIRS = 1 << 26  # In one tensor. Each takes a few cycles and bytes.
_LINK_COST = 16  # Of comparing two indices, in selections of one element.

_JOINS = {"sum": ops.Add(), "prod": ops.Mul(), "amax": ops.Maximum(), "amin": ops.Minimum()}
_NEUTRAL = {"sum": 0, "prod": 1}


def expand_scatter(builder: Builder, node: Node, gathers: bool) -> Node | None:
    if not isinstance(op := node.op, ops.Scatter) or not all(x.type.static for x in node.inputs):
        return None
    x, indices, updates = (Value(builder, operand) for operand in node.inputs)
    others = [axis for axis in range(x.rank) if axis != op.axis]
    groups, width = ([axis for axis in others if (indices.shape[axis] == 1) == shared] for shared in (False, True))

    def arranged(y: Value) -> Value:
        """As [groups, the axis, width]."""
        whole = [axis for side in (groups, width) if any(y.shape[axis] != 1 for axis in side) for axis in side]
        y = y.expand(*(x.shape[axis] if axis in whole else size for axis, size in enumerate(y.shape)))
        sizes = (math.prod(y.shape[axis] for axis in side) for side in (groups, [op.axis], width))
        return y.permute(*groups, op.axis, *width).reshape(*sizes)

    result = _written(op, arranged(x).transpose(), arranged(indices), arranged(updates), gathers)
    if result is None:
        return None
    order = [*groups, *width, op.axis]
    return result.reshape(*(x.shape[axis] for axis in order)).permute(*map(order.index, range(x.rank))).node


def _written(op: ops.Scatter, x: Value, indices: Value, updates: Value, gathers: bool) -> Value | None:
    """None if there are too many pairs."""
    (groups, width, places), count, reduction = x.shape, indices.shape[1], op.reduction
    looks_up = gathers or (groups == 1 and indices.is_constant)
    alike = reduction == "replace" and updates.shape[1] == 1
    # Updates that share their index are combined by a product or along links, and not once for each place.
    multiplies = reduction == "sum" and x.is_real and width > 1
    worth_links = indices.is_constant or _LINK_COST * (count + places) < width * places
    links = reduction in ("prod", "amax", "amin") and looks_up and groups == 1 and worth_links
    picks = links or (reduction == "replace" and looks_up)
    met = places if alike or multiplies or picks else places * width  # By each index.
    if links or (reduction == "replace" and not (alike or picks)):
        met = max(met, count)
    if groups * count * met > MOST_PAIRS:
        return None

    hits, start = indices.equals(arange(x.builder, places)), unexpanded(x)
    updates = updates if alike else updates.expand(*with_size(updates.shape, 1, count))
    if alike:
        found = updates.transpose()
    elif multiplies:
        found = matmul(updates.transpose(), hits.real())
    elif picks:
        found = _looked_up(_along_links(reduction, indices, updates) if links else updates, _last(hits))
    elif reduction == "replace":
        overwritten = _twins(indices, later=False).reduce(ops.Amax, [1]).transpose()
        found = _reduced("amax", hits & ~overwritten, updates)
    else:
        found = _reduced(reduction, hits, updates)

    neutral = reduction in _NEUTRAL and not links  # That is what `found` holds where nothing is written.
    if neutral and start.is_constant and (start.tensor == _NEUTRAL[reduction]).all():
        return found.expand(*x.shape)
    if reduction != "replace" and op.include_self:
        found = combine(_JOINS[reduction], start, found)
    if not (neutral and op.include_self):
        found = hits.reduce(ops.Amax, [1]).where(found, start)
    return found.expand(*x.shape)


def _slots(x: Value) -> Value:
    return arange(x.builder, x.shape[1]).unsqueeze(1)


def _last(hits: Value) -> Value:
    """For each place, the last update that hits it, or 0."""
    return (hits.cast(DType.INT64) * _slots(hits)).reduce(ops.Amax, [1])


def _looked_up(updates: Value, slots: Value) -> Value:
    if slots.shape[0] == 1:
        return take(updates, 1, slots.reshape(-1)).transpose()
    rows, slots = (x.expand(slots.shape[0], updates.shape[2], x.shape[2]) for x in (updates.transpose(), slots))
    return rows.apply(ops.GatherElements(2), slots)


def _twins(indices: Value, *, later: bool) -> Value:
    """Whether the update on the last axis has the same index as that on axis 1, and comes later or earlier."""
    own, other = _slots(indices), _slots(indices).reshape(-1)
    return indices.equals(indices.transpose()) & (other > own if later else other < own)


def _along_links(reduction: str, indices: Value, updates: Value) -> Value:
    """Each update, joined with all the earlier ones of its index.

    It starts with a link to the one before it, and each step doubles the links' reach. The first of an index links to
    itself, or for a product to an added slice of ones, so that further steps change nothing.
    """
    count, twins = indices.shape[1], _twins(indices, later=True)
    ends = count if reduction == "prod" else arange(indices.builder, count)
    links = twins.reduce(ops.Amax, [1]).reshape(-1).where(_last(twins).reshape(-1), ends)
    if reduction == "prod":
        links, updates = concat([links, links.lift(count).reshape(1)], 0), updates.pad({1: (0, 1)}, 1)
    longest = int(indices.tensor.flatten().bincount().max()) if indices.is_constant else count
    for _ in range((longest - 1).bit_length()):
        updates, links = combine(_JOINS[reduction], updates, take(updates, 1, links)), take(links, 0, links)
    return updates


def _reduced(reduction: str, hits: Value, updates: Value) -> Value:
    """The updates that hit each place, reduced. Where none does, a sum is 0 and a product 1."""
    kind, opposite = (ops.Amax, ops.Amin) if reduction == "amax" else (ops.Amin, ops.Amax)
    if reduction not in _NEUTRAL:
        # One bound lets an update pass, and the other makes it lose. They are no infinities, which no encoding holds.
        passes, loses = (updates.reduce(end, [1]).reduce(end, [0, 2]) for end in (kind, opposite))
        hits = hits.where(passes, loses)
    if wide := updates.shape[2] > 1:
        hits, updates = hits.unsqueeze(2), updates.unsqueeze(3)
    if reduction in _NEUTRAL:
        chosen = hits.where(updates, _NEUTRAL[reduction], updates.dtype)
        found = chosen.reduce(ops.Sum, [1]) if reduction == "sum" else product(chosen, [1])
    else:
        found = combine(ops.Minimum() if reduction == "amax" else ops.Maximum(), updates, hits).reduce(kind, [1])
    return found.select(1, 0) if wide else found
