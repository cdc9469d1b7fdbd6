"""A transpose of four or more axes, as the cheapest exchanges of two neighbouring groups of axes. No integer changes.

The chip permutes three axes in a pass. Vela sorts more than that one swap at a time, in five to eleven passes for a
pixel shuffle. But [A, B, C, D] to [A, C, B, D] is one pass if A or D is 1, and also as slices of B or C that a
concatenation puts in their places.
"""

from __future__ import annotations

import heapq
import math
from functools import lru_cache
from itertools import combinations

from requant.ir import Graph, Node
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.lower.emitter import Emitter, rewritten

Sizes = tuple[int, int, int, int]

_BRICK = 16  # A shallower tensor takes as long as one with this many channels.
_MOST_SLICES = 32
_START = 1000  # What an operation costs before its first element, in elements.
_LONGEST_TRANSPOSED = 2**14  # Ethos-U55 refuses much longer axes.
_LONGEST_AXIS = 2**16 - 1


def transpose_by_exchanges(graph: Graph, chip: Chip) -> Graph:
    return rewritten(graph, chip, _by_exchanges)


def _by_exchanges(emit: Emitter, node: Node) -> Node | None:
    if not isinstance(node.op, tosa.Transpose):
        return None
    (x,) = node.inputs
    if sum(size > 1 for size in x.shape) < 4 or not (steps := _cheapest(x.shape, node.op.order)):
        return None
    for sizes in steps:
        x = _exchanged(emit, x, sizes)
    return emit.reshape(x, node.shape)


def _exchanged(emit: Emitter, x: Node, sizes: Sizes) -> Node:
    a, b, c, d = sizes
    if a == 1:
        return emit.transpose(emit.reshape(x, (1, b, c, d)), (0, 2, 1, 3))
    if d == 1:
        return emit.transpose(emit.reshape(x, (1, a, b, c)), (0, 1, 3, 2))
    if b <= c:
        rows = emit.reshape(x, (1, a, b * c, d))
        return emit.concat([emit.slice(rows, 2, start, start + c) for start in range(0, b * c, c)], 3)
    rows = emit.reshape(x, (1, a, b, c * d))
    return emit.concat([emit.slice(rows, 3, start, start + d) for start in range(0, c * d, d)], 2)


def _cost(sizes: Sizes) -> float | None:
    """In elements of a plain copy. None where it is not one pass."""
    a, b, c, d = sizes
    count = 1 if 1 in (a, d) else min(b, c)
    if count > _MOST_SLICES or max(b, c) > _LONGEST_TRANSPOSED or max(a, d, count * max(b, c, d)) > _LONGEST_AXIS:
        return None
    waste = [-(-depth // _BRICK) * _BRICK / depth for depth in ((d,) if d > 1 else (b, c))]
    return count * _START + math.prod(sizes) * sum(waste)


@lru_cache
def _cheapest(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[Sizes, ...] | None:
    """Dijkstra's search over the orders of the axes."""
    goal = tuple(axis for axis in order if shape[axis] > 1)
    queue: list[tuple[float, tuple[int, ...], tuple[Sizes, ...]]] = [(0, tuple(sorted(goal)), ())]
    seen = set()
    while queue:
        spent, axes, steps = heapq.heappop(queue)
        if axes == goal:
            return steps
        if axes in seen:
            continue
        seen.add(axes)
        for first, middle, last in combinations(range(len(axes) + 1), 3):
            groups = axes[:first], axes[first:middle], axes[middle:last], axes[last:]
            a, b, c, d = (math.prod(shape[axis] for axis in group) for group in groups)
            if cost := _cost((a, b, c, d)):
                after = groups[0] + groups[2] + groups[1] + groups[3]
                heapq.heappush(queue, (spent + cost, after, (*steps, (a, b, c, d))))
    return None
