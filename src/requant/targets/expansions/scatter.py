"""A Scatter on a chip that writes only at fixed places: each place finds the updates whose index names it."""

from __future__ import annotations

import math

from requant import ops
from requant.frontends.movement import take, unexpanded
from requant.frontends.products import matmul
from requant.frontends.reductions import product
from requant.frontends.value import Value, arange, combine, concat
from requant.ir import Builder, DType, Node
from requant.ir.types import with_size

MOST_PAIRS = 1 << 26  # In one tensor. Each takes a few cycles and bytes.

_JOINS = {"sum": ops.Add(), "prod": ops.Mul(), "amax": ops.Maximum(), "amin": ops.Minimum()}


def expand_scatter(builder: Builder, node: Node, gathers: bool) -> Node | None:
    """The work is on [before, places, updates, after], and operands keep size 1 wherever they repeat."""
    if not isinstance(op := node.op, ops.Scatter) or not all(x.type.static for x in node.inputs):
        return None
    x, indices, updates = (_around(Value(builder, operand), op.axis, node) for operand in node.inputs)
    (before, places, after), count = x.shape, indices.shape[1]
    indices = indices.expand(*with_size(indices.shape, 1, count))
    shared = indices.node.type.size == count  # One index serves a whole slice.
    looks_up = gathers or (shared and indices.is_constant)
    # Updates that share their index are combined by a product or along links, and not once for each place.
    multiplies = op.reduction == "sum" and x.is_real and indices.shape[2] == 1
    links = op.reduction in ("prod", "amax", "amin") and looks_up and shared and count < places * before * after // 4
    picks = op.reduction == "replace" and (looks_up or updates.shape[1] == 1)
    pairs = places * indices.node.type.size if multiplies or links or picks else count * node.type.size
    if max(pairs, count * indices.node.type.size * (links or (op.reduction == "replace" and not picks))) > MOST_PAIRS:
        return None

    hits = indices.unsqueeze(1).equals(arange(builder, places).reshape(-1, 1, 1))
    small_x = unexpanded(x)
    if not (picks and updates.shape[1] == 1):
        updates = updates.expand(*with_size(updates.shape, 1, count))
    if multiplies and shared and after == 1:
        found = matmul(updates.select(2, 0), hits.reshape(places, count).real().transpose()).unsqueeze(2)
    elif multiplies:
        found = matmul(hits.select(3, 0).real(), updates)
    elif links or picks:
        updates = _along_links(op, indices, updates) if links else updates
        found = updates if updates.shape[1] == 1 else _looked_up(updates, _last(hits))
    elif op.reduction == "replace":
        found = _reduced("amax", hits & ~_overwritten(indices).unsqueeze(1), updates)
    else:
        found = _reduced(op.reduction, hits, updates)

    neutral = op.reduction in ("sum", "prod") and not links  # What `found` holds where nothing is written.
    start = {"sum": 0, "prod": 1}.get(op.reduction)
    if neutral and small_x.is_constant and (small_x.tensor == start).all():
        return found.expand(*x.shape).reshape(*node.shape).node
    if op.reduction != "replace" and op.include_self:
        found = combine(_JOINS[op.reduction], small_x, found)
    if not (neutral and op.include_self):
        found = hits.reduce(ops.Amax, [2]).select(2, 0).where(found, small_x)
    return found.expand(*x.shape).reshape(*node.shape).node


def _around(x: Value, axis: int, node: Node) -> Value:
    """As [before, the axis, after]. A side stays 1 only if the operand repeats along all of its axes."""
    sides = slice(0, axis), slice(axis + 1, None)
    before, after = (x.shape[side] if math.prod(x.shape[side]) == 1 else node.shape[side] for side in sides)
    return x.expand(*before, x.shape[axis], *after).reshape(math.prod(before), x.shape[axis], math.prod(after))


def _slots(hits: Value) -> Value:
    return arange(hits.builder, hits.shape[2]).unsqueeze(1)


def _last(hits: Value) -> Value:
    """For each place, the last update that hits it, or 0."""
    return (hits.cast(DType.INT64) * _slots(hits)).reduce(ops.Amax, [2]).select(2, 0)


def _looked_up(updates: Value, slots: Value) -> Value:
    if slots.node.type.size == slots.shape[1]:
        return take(updates, 1, slots.reshape(-1))
    before, after = (max(updates.shape[side], slots.shape[side]) for side in (0, 2))
    updates, slots = (x.expand(before, x.shape[1], after) for x in (updates, slots))
    return updates.apply(ops.GatherElements(1), slots)


def _twins(indices: Value, *, later: bool) -> Value:
    """For each update, the later or the earlier ones that have its index."""
    same = indices.unsqueeze(2).equals(indices.unsqueeze(1))
    own, other = _slots(same).unsqueeze(1), _slots(same)
    return same & (other > own if later else other < own)


def _overwritten(indices: Value) -> Value:
    return _twins(indices, later=True).reduce(ops.Amax, [2]).select(2, 0)


def _along_links(op: ops.Scatter, indices: Value, updates: Value) -> Value:
    """Each update, joined with all the earlier ones of its index.

    It starts with a link to the one before it, and each step doubles the links' reach. The first of an index links to
    itself, or for a product to an added slice of ones, so that further steps change nothing.
    """
    count, twins = indices.shape[1], _twins(indices, later=False)
    ends = count if op.reduction == "prod" else arange(indices.builder, count)
    links = twins.reduce(ops.Amax, [2]).reshape(-1).where(_last(twins).reshape(-1), ends)
    if op.reduction == "prod":
        links, updates = concat([links, links.lift(count).reshape(1)], 0), updates.pad({1: (0, 1)}, 1)
    longest = int(indices.tensor.flatten().bincount().max()) if indices.is_constant else count
    for _ in range((longest - 1).bit_length()):
        updates, links = combine(_JOINS[op.reduction], updates, take(updates, 1, links)), take(links, 0, links)
    return updates


def _reduced(reduction: str, hits: Value, updates: Value) -> Value:
    """The updates that hit each place, reduced. Where none does, a sum is 0 and a product 1."""
    updates = updates.unsqueeze(1)
    if reduction == "sum":
        return hits.where(updates, 0, updates.dtype).reduce(ops.Sum, [2]).select(2, 0)
    if reduction == "prod":
        return product(hits.where(updates, 1, updates.dtype), [2]).select(2, 0)
    # The others get the opposite extreme, and not an infinity, which no encoding holds.
    kind, opposite = (ops.Amax, ops.Amin) if reduction == "amax" else (ops.Amin, ops.Amax)
    return hits.where(updates, updates.reduce(opposite, [2])).reduce(kind, [2]).select(2, 0)
