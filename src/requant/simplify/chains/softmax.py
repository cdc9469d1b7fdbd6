"""A long softmax before a weighted sum, as in a soft argmax.

Thousands of probabilities round to 0 at 16 bits, and together they count. So each is cut at 1 / sqrt(length) into a
head and a tail, which are summed apart. Rounding then moves at most about sqrt(length) / 2**15 of the mass.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node
from requant.numerics.encoding import Array
from requant.simplify.chains.linear import applied, carried, summed_axes
from requant.simplify.support.axes import along

LONG_ROW = 1024
_SHORT_ROW = 256  # Once so few partial sums are left, head and tail are added.
_MOST_QUERIES = 32  # With more it is attention, whose products are too dear to do twice.
_NEGLIGIBLE = 2.0**-16  # The mass that a floor under the probabilities may add.


@dataclass(frozen=True)
class _Parts:
    """head + cut * tail"""

    head: Node
    tail: Node
    cut: float
    places: Array  # In the softmax's row.


def split_long_softmax(graph: Graph) -> Graph:
    if not any(map(_is_long, graph.operations)):
        return graph
    builder = Builder(graph.stage)
    parts: dict[Node, _Parts] = {}

    def visit(old: Node, operands: list[Node]) -> Node:
        if _is_long(old):
            builder.keep_wide()
            parts[old] = _cut(builder, old, operands[0])
        elif len(split := [index for index, x in enumerate(old.inputs) if x in parts]) == 1:
            (index,) = split
            given = parts[old.inputs[index]]
            if summed_axes(old, index) is not None and not _is_attention(old, index):
                builder.keep_wide()
                node = Node(old.op, tuple(operands), old.type, old.name)
                head = applied(builder, node, index, given.head)
                tail = applied(builder, node, index, given.tail, biased=False)
                places = carried(old, index, given.places)
                if places.size > _SHORT_ROW:
                    parts[old] = _Parts(head, tail, given.cut, places)
                if places.size < given.places.size and summed_axes(old, index):
                    return builder.add(ops.Add(), head, builder.add(ops.Scale(given.cut), tail))
        builder.at(old.name, old.source)
        return builder.copy(old, operands)

    return builder.transform(graph, visit)


def _is_long(node: Node) -> bool:
    return isinstance(node.op, ops.Softmax) and len(node.inputs) == 1 and node.shape[node.op.axis] >= LONG_ROW


def _is_attention(node: Node, index: int) -> bool:
    if not isinstance(node.op, ops.MatMul) or node.inputs[1 - index].is_constant:
        return False
    return bool(node.shape[index - 2] > _MOST_QUERIES)


def _cut(builder: Builder, softmax: Node, x: Node) -> _Parts:
    assert isinstance(softmax.op, ops.Softmax)
    axis, add, exp = softmax.op.axis, builder.add, ops.Pointwise("exp")
    length = int(x.shape[axis])
    cut = length**-0.5
    logarithm = add(ops.Clamp(math.log(_NEGLIGIBLE / length)), add(ops.LogSoftmax(axis), x))
    head = add(ops.Clamp(0.0), add(ops.Scale(1.0, -cut), add(exp, logarithm)))
    tail = add(exp, add(ops.Clamp(high=0.0), add(ops.Scale(1.0, -math.log(cut)), logarithm)))
    return _Parts(head, tail, cut, along(np.arange(length), axis, x.rank))
