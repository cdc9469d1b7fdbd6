"""One memory order for every value of a quantized graph, chosen to move the fewest bytes.

A value's order says which of its axes lie where in memory: the file holds `value.permute(order)`. A permutation in
the model only relabels that, and a reshape does too where the axes that it joins are neighbours in memory. A
backward pass finds the order that each value's readers wish for. A forward pass gives each operator the order that
costs least in transposed operands and an unwished result, and builds the graph with only those transposes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Input, Node, Op, Role, Shape
from requant.numerics.encoding import Array
from requant.ops.normalize import AlongAxis
from requant.ops.spatial import CHANNELS_LAST
from requant.targets.tosa.chip import MAX_KERNEL_HEIGHT

Order = tuple[int, ...]

_SIDEWAYS = (0, 3, 2, 1)  # Channels last, with height and width exchanged.
_SHORTEST_RUN = 16  # With fewer channels, a convolution leaves much of the MAC array idle.


def assign_layout(graph: Graph, boundary: Mapping[str, Order]) -> Graph:
    """`boundary` gives the order of the inputs and outputs that are not in PyTorch's."""
    builder = Builder(graph.stage)
    wishes = _wishes(graph, boundary)
    orders: dict[Node, Order] = {}
    made: dict[Node, Node] = {}

    def fetch(node: Node, order: Order) -> Node:
        if _equivalent(node.shape, orders[node], order):
            return builder.add(ops.Reshape(_permuted(node.shape, order)), made[node])
        return builder.add(ops.Permute(tuple(orders[node].index(axis) for axis in order)), made[node])

    def visit(node: Node, operands: list[Node]) -> Node:
        made.update(zip(node.inputs, operands, strict=True))
        orders[node] = _identity(node)
        match node.op:
            case Input(name):
                orders[node] = boundary.get(name, orders[node])
                return builder.input(name, node.type.shaped(_permuted(node.shape, orders[node])))
            case _ if node.is_constant:
                return builder.copy(node)
            case ops.Permute(permutation):
                orders[node] = tuple(permutation.index(axis) for axis in orders[node.inputs[0]])
                return operands[0]
            case ops.Reshape():
                (x,) = node.inputs
                wished = _through_reshape(node.shape, x.shape, wishes[node]) if node in wishes else None
                for source in (orders[x], wished or _identity(x)):
                    if (order := _through_reshape(x.shape, node.shape, source)) is not None:
                        orders[node] = order
                        return builder.add(ops.Reshape(_permuted(node.shape, order)), fetch(x, source))
            case ops.Linear() if (columns := _flattened_order(node.inputs[0], orders)) is not None:
                return _linear_in_place(builder, node, made[node.inputs[0].inputs[0]], columns, operands[2])
        orders[node] = order = _cheapest(node, orders, wishes.get(node))
        count = len(_tensors(node))
        operands[:count] = [fetch(x, order) for x in node.inputs[:count]]
        return builder.add(_transposed(node, order) or node.op, *operands, encoding=node.type.encoding)

    made.update(builder.replay(graph, visit))
    outputs = {}
    for name, node in graph.outputs.items():
        builder.at(node.name, node.source)
        outputs[name] = fetch(node, boundary.get(name, _identity(node)))
    return builder.finish(outputs, graph.state)


def _wishes(graph: Graph, boundary: Mapping[str, Order]) -> dict[Node, Order]:
    """The first reader's wish wins: its transposed copy is there for the later ones to share."""
    wishes = {node: boundary.get(name, _identity(node)) for name, node in graph.outputs.items()}
    for node in reversed(graph.operations):
        wish = wishes.get(node)
        if wish is None and (isinstance(node.op, ops.Spatial) or _innermost(node)):
            wish = _identity(node)
        if wish is None:
            continue
        if isinstance(node.op, ops.Permute):
            wish = tuple(node.op.order[axis] for axis in wish)
        elif isinstance(node.op, ops.Reshape):
            wish = _through_reshape(node.shape, node.inputs[0].shape, wish)
        else:
            wish = _nearest_legal(node, wish)
        if wish is not None:
            wishes.update(dict.fromkeys(_tensors(node), wish))
    return wishes


def _cheapest(node: Node, orders: Mapping[Node, Order], wish: Order | None) -> Order:
    held = [
        (x, orders[x]) for x in sorted(_tensors(node), key=lambda x: x.type.bytes, reverse=True) if not x.is_constant
    ]
    if wish is not None:
        held.append((node, wish))

    def moved(order: Order) -> int:
        return sum(x.type.bytes for x, other in held if not _equivalent(x.shape, order, other))

    return min((_nearest_legal(node, order) for _, order in held), key=moved, default=_identity(node))


def _nearest_legal(node: Node, order: Order) -> Order:
    if isinstance(node.op, ops.Spatial):
        return _SIDEWAYS if _is_pointwise(node) and order.index(3) < order.index(2) else CHANNELS_LAST
    last = _innermost(node) or ()
    order = (*(axis for axis in order if axis not in last), *last)
    return order if _transposed(node, order) else _identity(node)


def _transposed(node: Node, order: Order) -> Op | None:
    """Constant indices pick from any axis as it lies. Those of a lookup want the rows that the model gave it."""
    if isinstance(node.op, ops.Gather) and node.inputs[1].is_constant:
        return ops.Gather(order.index(node.op.axis))
    return node.op.transposed(CHANNELS_LAST if order == _SIDEWAYS and _is_pointwise(node) else order)


def _is_pointwise(node: Node) -> bool:
    """Whether it treats each pixel of a plane alone. A single row stays along the width, where Vela is fastest."""
    return isinstance(node.op, ops.Conv) and node.op.window == ops.Window((1, 1)) and min(node.shape[2:]) > 1


def _innermost(node: Node) -> Order | None:
    """The axes that a lowering needs last."""
    match node.op:
        case ops.MatMul():
            return _identity(node)[-2:]
        case ops.Linear():
            return _identity(node)[-1:]
        case ops.ChannelAffine(axis) | AlongAxis(axis):
            return (axis,)
    return None


def _tensors(node: Node) -> tuple[Node, ...]:
    """The operands that take the node's order: not weights, or a list of indices."""
    return node.inputs[:1] if node.op.role is Role.WEIGHTED or isinstance(node.op, ops.Gather) else node.inputs


def _through_reshape(before: Shape, after: Shape, order: Order) -> Order | None:
    """The order in which a tensor's memory already is that of its reshape, if there is one."""
    memory = [axis for axis in order if before[axis] != 1]
    sources, targets = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    blocks: list[tuple[int, list[int]]] = []
    while sources:
        joined, split = [sources.pop(0)], [targets.pop(0)]
        while difference := math.prod(before[axis] for axis in joined) - math.prod(after[axis] for axis in split):
            (split if difference > 0 else joined).append((targets if difference > 0 else sources).pop(0))
        start = memory.index(joined[0])
        if memory[start : start + len(joined)] != joined:
            return None
        blocks.append((start, split))
    units = [axis for axis, size in enumerate(after) if size == 1]
    return (*units, *(axis for _, split in sorted(blocks) for axis in split))


def _flattened_order(flat: Node, orders: Mapping[Node, Order]) -> Array | None:
    """If `flat` flattens axes that are shuffled in memory: which feature lies at each place of a row.

    That is [runs, length]. A row is one run, or several with the other rows' runs between them.
    """
    if not isinstance(flat.op, ops.Reshape):
        return None
    (x,), features = flat.inputs, flat.shape[-1]
    if _through_reshape(x.shape, flat.shape, orders[x]) is not None:
        return None
    places, rows = np.arange(x.type.size).reshape(x.shape).transpose(orders[x]).ravel(), x.type.size // features
    length = int(np.argmax(places >= features)) or features
    runs = features // length
    if features % length or (runs > 1 and (length < _SHORTEST_RUN or runs > MAX_KERNEL_HEIGHT)):
        return None
    places = places.reshape(runs, rows, length)
    in_rows = np.array_equal(places, places[:, :1] + features * np.arange(rows)[:, None])
    return places[:, 0] if in_rows and places[:, 0].max() < features else None


def _linear_in_place(builder: Builder, linear: Node, memory: Node, columns: Array, bias: Node) -> Node:
    """Its weights take the features' order. Over several runs it is a convolution with a kernel as tall as they are."""
    (flat, weight, _), (runs, length), encoding = linear.inputs, columns.shape, linear.type.encoding
    if runs == 1:
        rows = builder.add(ops.Reshape(flat.shape), memory)
        reordered = builder.constant(weight.data[:, columns[0]], weight.type.encoding)
        return builder.add(linear.op, rows, reordered, bias, encoding=encoding)
    image = builder.add(ops.Reshape((1, runs, math.prod(flat.shape[:-1]), length)), memory)
    kernel = builder.constant(weight.data[:, columns.T, None], weight.type.encoding)
    result = builder.add(ops.Conv(ops.Window((runs, 1)), channels_last=True), image, kernel, bias, encoding=encoding)
    return builder.add(ops.Reshape(linear.shape), result)


def _equivalent(shape: Shape, first: Order, second: Order) -> bool:
    return [axis for axis in first if shape[axis] != 1] == [axis for axis in second if shape[axis] != 1]


def _permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def _identity(node: Node) -> Order:
    return tuple(range(node.rank))
