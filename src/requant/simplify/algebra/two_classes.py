"""A softmax over two classes is the sigmoid of each logit less the other: one table, and no 32-bit sums."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.simplify.support.axes import along, channel_axis, inverse, is_view, to_operand, varying
from requant.simplify.support.channels import is_free_layer
from requant.simplify.support.edit import remake
from requant.simplify.support.pins import pinned_encodings

# Past this, the sigmoid is within 6e-6 of 0 or 1. The bound spends the difference's codes where it is not.
_DECIDED = 12.0
_REACH = 6


def two_class_sigmoid(graph: Graph) -> Graph:
    """Logits with a fixed encoding stay: there may be no data to choose one for their difference."""
    pinned = {node.name for node in pinned_encodings(graph)}

    def as_sigmoid(builder: Builder, node: Node) -> Node | None:
        match node:
            case Node(op=ops.Softmax(axis), inputs=(x,)) if x.shape[axis] == 2 and x.name not in pinned:
                margins = _from_layers(builder, x, along(np.arange(2), axis, x.rank), _REACH)
                builder.at(node.name, node.source)
                margins = margins or _by_layer(builder, x, axis)
                bounded = builder.add(ops.Clamp(-_DECIDED, _DECIDED), margins)
                return builder.add(ops.Pointwise("sigmoid"), bounded)
        return None

    return rewrite(graph, as_sigmoid)


def _by_layer(builder: Builder, x: Node, axis: int) -> Node:
    """Slices of single channels would each be padded to a whole block of them."""
    order = (*(other for other in range(x.rank) if other != axis), axis)
    weights = builder.constant([[1.0, -1.0], [-1.0, 1.0]]), builder.constant(np.zeros(2))
    margins = builder.add(ops.Linear(), builder.add(ops.Permute(order), x), *weights)
    return builder.add(ops.Permute(inverse(order)), margins)


def _from_layers(builder: Builder, node: Node, classes: Array | None, reach: int) -> Node | None:
    """The differences, made by the layers that made the logits. `classes` holds each element's class."""
    if classes is None or len(axes := varying(classes)) != 1 or not reach or not builder.is_private(node):
        return None
    if isinstance(node.op, ops.Conv | ops.Linear):
        if axes != {channel_axis(node)} or not is_free_layer(node) or getattr(node.op, "groups", 1) > 1:
            return None
        first, second = (np.flatnonzero(classes == index) for index in (0, 1))
        other = np.empty(classes.size, np.intp)
        other[first], other[second] = second, first
        return remake(
            builder, node, node.inputs[0], *(builder.constant(x.data - x.data[other]) for x in node.inputs[1:])
        )
    if is_view(node):
        classes = to_operand(node, classes)
    elif not isinstance(node.op, ops.Concat) or node.op.axis in axes:
        return None
    parts = [part for x in node.inputs if (part := _from_layers(builder, x, classes, reach - 1))]
    return remake(builder, node, *parts) if len(parts) == len(node.inputs) else None
