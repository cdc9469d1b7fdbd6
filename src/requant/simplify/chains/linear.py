"""Operators that are linear in one operand: a factor passes them, and so does each part of a sum."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Builder, Node, Role
from requant.numerics.encoding import Array
from requant.simplify.support.axes import compact, is_view, to_result

# A row of zeros stays zeros. In integers this floor rounds to 0, and 0 / 0 is 0.
_SMALLEST_PEAK = 2.0**-60


def summed_axes(node: Node, index: int) -> tuple[int, ...] | None:
    """The axes of an operand that `node` sums along. None unless it is linear in that operand, but for a bias."""
    match node.op:
        case ops.Reshape() | ops.Permute() | ops.Slice() | ops.Expand() | ops.Scale(_, 0) | ops.Mul():
            return ()
        case ops.Sum() | ops.Mean() | ops.MatMul() | ops.Linear() | ops.Conv() | ops.AvgPool() | ops.ChannelAffine():
            return tuple(axis for axis in range(node.rank) if node.result_axis(axis, index) is None)
    return None


def carried(node: Node, index: int, labels: Array) -> Array:
    """Labels of a linear operator's operand, for its result: a sum has the least of its terms'. Both broadcast."""
    if is_view(node):
        moved = to_result(node, labels)
        assert moved is not None, "only a target with floats has free sizes"
        return moved
    if isinstance(op := node.op, ops.Slice) and labels.shape[op.axis] > 1:
        return compact(labels[(slice(None),) * op.axis + (slice(op.start, op.stop, op.step),)])
    return np.asarray(labels.min(summed_axes(node, index), keepdims=True))


def applied(builder: Builder, node: Node, index: int, x: Node, *, biased: bool = True) -> Node:
    """`node` on `x` in place of one operand."""
    operands = [x if place == index else operand for place, operand in enumerate(node.inputs)]
    if node.op.role is Role.WEIGHTED and not biased:
        operands[2] = builder.constant(np.zeros(operands[2].data.shape))
    return builder.add(node.op, *operands)


def by_peak(builder: Builder, x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """x >= 0 as a fraction of its largest along `axes`, and that peak."""
    peak = builder.add(ops.Clamp(_SMALLEST_PEAK), builder.add(ops.Amax(axes), x))
    return builder.add(ops.Div(), x, peak), peak


def past_views(node: Node) -> tuple[Node, list[Node]]:
    """What `node` is a view of, and the views from there on."""
    views: list[Node] = []
    while is_view(node):
        views.insert(0, node)
        node = node.inputs[0]
    return node, views
