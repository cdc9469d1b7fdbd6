"""Take a tensor apart where it was joined.

A boundary is an index along an axis at which a Concat joined two parts. They are followed through the operators
that only move elements. A slice that ends at boundaries reads the parts themselves, so each keeps its own range.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from requant import ops
from requant.ir import Builder, Node, Rule
from requant.ir.types import with_size
from requant.simplify.support.edit import remake
from requant.simplify.support.selection import read_after_write

# How many operators a boundary is followed through. It bounds the recursion.
_REACH = 6

# A join of a thousand steps is sliced a thousand times, so what is known of a node is kept while it lives.
_STARTS: WeakKeyDictionary[Node, tuple[int, ...]] = WeakKeyDictionary()
_BOUNDARIES: WeakKeyDictionary[Node, dict[tuple[int, int], tuple[int, ...]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Span:
    """The indices from `start` to `stop` along one axis of a node."""

    node: Node
    axis: int
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return (self.start, self.stop) == (0, self.node.shape[self.axis])

    def sources(self) -> list[Span] | None:
        """The spans of its operands that it is made of, if the node only moves them."""
        node, axis = self.node, self.axis
        if isinstance(node.op, ops.Concat) and node.op.axis == axis:
            starts = _starts(node, axis)
            reached = slice(bisect_right(starts, self.start) - 1, bisect_left(starts, self.stop))
            spans = (
                Span(x, axis, max(self.start - at, 0), min(self.stop - at, x.shape[axis]))
                for x, at in zip(node.inputs[reached], starts[reached], strict=True)
            )
            return [span for span in spans if span.start < span.stop]
        if isinstance(node.op, ops.Concat):
            return [replace(self, node=x) for x in node.inputs]
        if (found := _operand_axis(node, axis)) is None:
            return None
        start, stop = self.start * found[1], self.stop * found[1]
        if start.denominator != 1 or stop.denominator != 1 or stop > node.inputs[0].shape[found[0]]:
            return None
        return [Span(node.inputs[0], found[0], int(start), int(stop))]

    def leaves(self, reach: int = _REACH) -> Iterator[Span]:
        """The spans that `take` reads."""
        sources = self.sources() if reach and not self.is_whole else None
        if sources is None:
            yield self
        for source in sources or ():
            yield from source.leaves(reach - 1)

    def take(self, builder: Builder, reach: int = _REACH) -> Node:
        """The span as a node, sliced as early as it can be."""
        node = self.node
        sources = self.sources() if reach and not self.is_whole else None
        if sources is None:
            return builder.add(ops.Slice(self.axis, self.start, self.stop), node)
        return self.assemble(builder, [source.take(builder, reach - 1) for source in sources])

    def assemble(self, builder: Builder, sources: list[Node]) -> Node:
        """The span, given a node for each of its sources."""
        shape = with_size(self.node.shape, self.axis, self.stop - self.start)
        return remake(builder, self.node, *sources, op=self.node.op.resized(shape))


def _operand_axis(node: Node, axis: int) -> tuple[int, Fraction] | None:
    """The operand's axis that orders `axis`, and how many of its steps make one of `axis`."""
    if not isinstance(node.op, ops.Move) or len(node.inputs) != 1:
        return None
    if axes := node.operand_axes(axis):
        return axes[0], Fraction(1)
    if isinstance(node.op, ops.Reshape) and node.type.static:
        old, new = node.inputs[0].shape, node.shape
        for index, size in enumerate(old):
            if size != 1 and math.prod(old[:index]) == math.prod(new[:axis]):
                return index, Fraction(math.prod(new[axis + 1 :]), math.prod(old[index + 1 :]))
    return None


def _starts(join: Node, axis: int) -> tuple[int, ...]:
    if join not in _STARTS:
        _STARTS[join] = tuple(accumulate((x.shape[axis] for x in join.inputs[:-1]), initial=0))
    return _STARTS[join]


def boundaries(node: Node, axis: int, reach: int = _REACH) -> tuple[int, ...]:
    """The inner indices, in order, at which `node` comes apart without slicing anything."""
    known = _BOUNDARIES.setdefault(node, {})
    if (axis, reach) not in known:
        known[axis, reach] = tuple(sorted(_find_boundaries(node, axis, reach)))
    return known[axis, reach]


def _find_boundaries(node: Node, axis: int, reach: int) -> set[int]:
    if not reach or not isinstance(node.shape[axis], int):
        return set()
    if isinstance(node.op, ops.Concat):
        inner = [boundaries(x, axis, reach - 1) for x in node.inputs]
        if node.op.axis != axis:
            return set(inner[0]).intersection(*inner[1:])
        return {at + end for at, found in zip(_starts(node, axis), inner, strict=True) for end in (0, *found)} - {0}
    if (found := _operand_axis(node, axis)) is None:
        return set()
    moved = (boundary / found[1] for boundary in boundaries(node.inputs[0], found[0], reach - 1))
    return {int(boundary) for boundary in moved if boundary.denominator == 1 and boundary < node.shape[axis]}


def slice_of_concat(builder: Builder, node: Node) -> Node | None:
    op, x = node.op, node.inputs[0]
    if not (isinstance(op, ops.Slice) and isinstance(op.start, int) and isinstance(op.stop, int)):
        return None
    if not (found := boundaries(x, op.axis)):
        return None
    first, last = bisect_right(found, op.start), bisect_left(found, op.stop)  # These boundaries lie inside the slice.
    start, stop = found[first - 1] if first else 0, found[last] if last < len(found) else x.shape[op.axis]
    if (start, stop) != (op.start, op.stop) and first < last:
        # It cuts into several parts. That saves a copy only if the whole is then never made.
        direct = op.step == 1 and x.op == ops.Concat(op.axis) and builder.is_private(x)
        return Span(x, op.axis, op.start, op.stop).take(builder, 1) if direct else None
    if (part := Span(x, op.axis, start, stop)).is_whole:
        return None
    return builder.add(replace(op, start=op.start - start, stop=op.stop - start), part.take(builder))


def merge_slices(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if not (isinstance(outer := node.op, ops.Slice) and isinstance(inner := x.op, ops.Slice)):
        return None
    if outer.axis != inner.axis:
        return None
    start, last = (inner.start + index * inner.step for index in (outer.start, outer.stop - 1))
    return builder.add(ops.Slice(outer.axis, start, last + 1, outer.step * inner.step), x.inputs[0])


def gather_as_slice(builder: Builder, node: Node) -> Node | None:
    if not (isinstance(node.op, ops.Gather) and node.inputs[1].is_constant):
        return None
    indices = node.inputs[1].data
    if (np.diff(indices) != 1).any():
        return None
    return builder.add(ops.Slice(node.op.axis, int(indices[0]), int(indices[-1]) + 1), node.inputs[0])


def flatten_concat(builder: Builder, node: Node) -> Node | None:
    """Inner joins on the same axis are opened, and neighbouring slices of one tensor become one."""
    if not isinstance(node.op, ops.Concat):
        return None
    parts: list[Node] = []
    for x in node.inputs:
        for part in x.inputs if x.op == node.op and builder.is_private(x) else (x,):
            if parts and (joined := _joined(builder, parts[-1], part, node.op.axis)) is not None:
                parts[-1] = joined
            else:
                parts.append(part)
    return None if tuple(parts) == node.inputs else builder.add(node.op, *parts)


def _joined(builder: Builder, left: Node, right: Node, axis: int) -> Node | None:
    if not (isinstance(left.op, ops.Slice) and isinstance(right.op, ops.Slice) and left.inputs == right.inputs):
        return None
    if (left.op.axis, left.op.step, right.op.axis, right.op.step, right.op.start) != (axis, 1, axis, 1, left.op.stop):
        return None
    return builder.add(replace(left.op, stop=right.op.stop), left.inputs[0])


RULES: tuple[Rule, ...] = (merge_slices, gather_as_slice, slice_of_concat, read_after_write, flatten_concat)
