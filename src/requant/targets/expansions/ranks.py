"""One element of a sorted axis, such as a median, on a chip that cannot sort."""

from __future__ import annotations

import math
from collections.abc import Container

from requant import ops
from requant.frontends.value import Value, arange, combine, concat
from requant.ir import Builder, DType, Graph, Node

# The longest axes, for a value and for an index. Past these the host is many times faster.
_LONGEST = {False: 4096, True: 1024}


def read_one_rank_at_a_time(graph: Graph) -> set[str]:
    """The names of the short sorts of which only single elements are read."""

    def takes_one(reader: Node, axis: int) -> bool:
        return isinstance(reader.op, ops.Slice) and reader.op.axis == axis and reader.shape[axis] == 1

    return {
        node.name
        for node in graph.operations
        if isinstance(op := node.op, ops.TopK)
        and node.inputs[0].type.static
        and node.inputs[0].shape[op.axis] <= _LONGEST[op.indices]
        and (op.count == 1 or (node not in graph.results and all(takes_one(x, op.axis) for x in graph.readers[node])))
    }


def expand_one_rank(builder: Builder, node: Node, sorts: Container[str]) -> Node | None:
    """The work is on [the sorted axis, everything else]."""
    match node:
        case Node(ops.Slice(axis, rank), (Node(ops.TopK() as top, (source,), name=name),)) if name in sorts:
            pass
        case Node(ops.TopK(axis, 1) as top, (source,), name=name) if name in sorts:
            rank = 0
        case _:
            return None
    x = Value(builder, source).move(axis, 0)
    rows = x.reshape(x.shape[0], -1)
    found = (_index_of_rank if top.indices else _value_of_rank)(rows, rank, top.largest)
    return found.reshape(1, *x.shape[1:]).move(0, axis).node


def _value_of_rank(x: Value, rank: int, largest: bool) -> Value:
    """By a bitonic sorting network, which only selects. Copies of the largest element fill it to a power of two."""
    count, width = x.shape
    rank, size = count - 1 - rank if largest else rank, 1 << math.ceil(math.log2(count))
    if size > count:
        x = concat([x, x.reduce(ops.Amax, [0]).expand(size - count, width)], 0)
    for run in (2 << step for step in range(size.bit_length() - 1)):
        for half in (run >> step for step in range(1, run.bit_length())):
            blocks = x.reshape(-1, 2 * half, width)
            first, second = blocks.slice(1, 0, half), blocks.slice(1, half, 2 * half)
            second = second.apply(ops.Flip(1)) if 2 * half == run else second
            low, high = (combine(op, first, second) for op in (ops.Minimum(), ops.Maximum()))
            # The last merge follows only the half that holds the rank.
            x = concat([low, high], 1) if run < size else high if rank & half else low
    return x


def _index_of_rank(x: Value, rank: int, largest: bool) -> Value:
    """An element's rank is the number of those that come before it."""
    places, own, other = arange(x.builder, x.shape[0]).unsqueeze(1), x.unsqueeze(1), x.unsqueeze(0)
    own, other = (other, own) if largest else (own, other)
    before = (own > other) | ((own >= other) & (places.unsqueeze(1) > places))
    ranks = before.cast(DType.INT64).reduce(ops.Sum, [1]).select(1, 0)
    return (ranks.equals(rank).cast(DType.INT64) * places).reduce(ops.Sum, [0])
