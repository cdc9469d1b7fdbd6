"""Cancel the permutes between convolutions and pools, by reordering the axes of what lies between them.

A value with an order is computed as `value.permute(order)`. A convolution's own order spreads from it through every
operator that works in any order, and a Permute only relabels it. Each connected set of reordered values is then kept
if no more elements are transposed than before.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from itertools import count

from requant import ops
from requant.ir import Builder, Graph, Input, Node, Op, Role, Shape
from requant.simplify.support.axes import groups, inverse, is_view

Order = tuple[int, ...]

_FREE_SIZE = 64  # What a free axis counts as, where costs are compared.


class _Reach(Enum):
    """How far an order spreads. A wider reach can save more, but is taken or left as a whole."""

    OPERANDS = auto()
    READERS = auto()
    RESHAPES = auto()  # Only where it saves something: past a reshape, the convolution's order is no better.

    def enters(self, reader: Node) -> bool:
        """A softmax is cheapest on the axis that it has, usually the last."""
        return self is _Reach.RESHAPES or (self is _Reach.READERS and not isinstance(reader.op, ops.Softmax))


def cancel_permutes(graph: Graph) -> Graph:
    """Returns `graph` itself if nothing is gained."""
    if any(isinstance(node.op, ops.Permute) for node in graph.operations):
        for reach in _Reach:
            orders: dict[Node, Order] = {}
            for region in _regions(graph, _spread(graph, reach)):
                saving = _transposed_elements(graph, region, {}) - _transposed_elements(graph, region, region)
                if saving > 0 or (saving == 0 and reach is not _Reach.RESHAPES and not all(map(is_view, region))):
                    orders |= region
            if orders:
                graph = _reordered(graph, orders)
    return graph


def _spread(graph: Graph, reach: _Reach) -> dict[Node, Order]:
    """The order that each value gets from its nearest convolution, where that is not the order that it has."""
    settled, arrivals = _settled(graph), count()
    # Ranked by the steps that leave the order in doubt, and then by the permutes passed.
    pending = [(0, 0, next(arrivals), x, _identity(x)) for x in graph.operations if isinstance(x.op, ops.Spatial)]
    orders: dict[Node, Order] = {}
    while pending:
        doubts, permutes, _, node, order = heapq.heappop(pending)
        if node in orders:
            continue
        orders[node] = order
        steps = [(node, x, _operand_order(node, order)) for x in _tensors(node)]
        for reader in graph.readers[node]:
            if node in _tensors(reader) and (reach.enters(reader) or not (permutes or is_view(reader))):
                steps.append((reader, reader, _result_order(reader, order)))
        for link, other, found in steps:
            if found is None or other in settled or not _takes(other, found):
                continue
            reshapes = isinstance(link.op, ops.Reshape)
            if reshapes and (reach is not _Reach.RESHAPES or _is_plain_order(other.shape, found)):
                continue
            doubt = reshapes or other.shape.count(1) < node.shape.count(1)
            passed = isinstance(link.op, ops.Permute)
            heapq.heappush(pending, (doubts + doubt, permutes + passed, next(arrivals), other, found))
    return {node: order for node, order in orders.items() if order != _identity(node)}


def _settled(graph: Graph) -> set[Node]:
    """What stays as it is: the steps that prepare an input, and a norm of the last axis with its gains."""
    settled: set[Node] = set()
    for node in graph.operations:
        x = node.inputs[0] if node.inputs else node
        if isinstance(node.op, ops.Sensor | ops.Pin | ops.Cast | ops.Scale | ops.ChannelAffine):
            stays = isinstance(x.op, Input) or x in settled
        else:
            stays = isinstance(node.op, ops.Normalize) and node.op.axis == node.rank - 1
        if stays:
            settled.add(node)
    return settled


def _takes(node: Node, order: Order) -> bool:
    if not node.inputs or isinstance(node.op, ops.Spatial | ops.Linear | ops.MatMul):
        return False
    if is_view(node):
        return _operand_order(node, order) is not None
    return _transposed(node.op, order) is not None and all(x.rank == node.rank for x in _tensors(node))


def _transposed(op: Op, order: Order) -> Op | None:
    if isinstance(op, ops.Gather):
        return replace(op, axis=order.index(op.axis))
    return op if isinstance(op, ops.Pin) else op.transposed(order)


def _tensors(node: Node) -> tuple[Node, ...]:
    """The operands that take the node's order: not weights, or a list of indices."""
    return node.inputs[:1] if node.op.role is Role.WEIGHTED or isinstance(node.op, ops.Gather) else node.inputs


def _operand_order(node: Node, order: Order) -> Order | None:
    """The order of its operands in which a node gives `order` with no transpose."""
    if isinstance(node.op, ops.Permute):
        return tuple(node.op.order[axis] for axis in order)
    return _reshaped(node.shape, node.inputs[0].shape, order) if isinstance(node.op, ops.Reshape) else order


def _result_order(node: Node, order: Order) -> Order | None:
    if isinstance(node.op, ops.Permute):
        return tuple(node.op.order.index(axis) for axis in order)
    return _reshaped(node.inputs[0].shape, node.shape, order) if isinstance(node.op, ops.Reshape) else order


def _reshaped(old: Shape, new: Shape, order: Order) -> Order | None:
    """The order that a reshape keeps, if the axes that it joins are neighbours. Axes of size 1 go first or last."""
    memory, blocks = _significant(old, order), {}
    for old_axes, new_axes in groups(old, new):
        if joined := _significant(old, range(len(old))[old_axes]):
            start = memory.index(joined[0])
            if memory[start : start + len(joined)] != joined:
                return None
            blocks[start] = _significant(new, range(len(new))[new_axes])
    axes = [axis for start in sorted(blocks) for axis in blocks[start]]
    units = [axis for axis, size in enumerate(new) if size == 1]
    leading = [axis for axis in units if axis == 0]
    return (*leading, *axes, *units[len(leading) :])


def _regions(graph: Graph, orders: Mapping[Node, Order]) -> Iterator[dict[Node, Order]]:
    """The sets of reordered values that read each other, or the same operand."""
    left = dict(orders)
    while left:
        region, pending = {}, [next(iter(left))]
        while pending:
            if (node := pending.pop()) in left:
                region[node] = left.pop(node)
                for x in (node, *_tensors(node)):
                    pending += () if x.is_constant else (x, *graph.readers[x])
        yield region


def _transposed_elements(graph: Graph, region: Iterable[Node], orders: Mapping[Node, Order]) -> int:
    """Of the values in and before `region`, when they have these `orders`."""
    total = 0
    for x in {x for node in region for x in (node, *_tensors(node)) if not x.is_constant}:
        wanted = [_wanted(reader, x, orders) for reader in graph.readers[x]] + [_identity(x)] * (x in graph.results)
        copies = {_significant(x.shape, order) for order in (orders.get(x, _identity(x)), *wanted)}
        total += (len(copies) - 1) * math.prod(size if isinstance(size, int) else _FREE_SIZE for size in x.shape)
    return total


def _wanted(reader: Node, x: Node, orders: Mapping[Node, Order]) -> Order:
    follows = x in _tensors(reader) and (reader in orders or isinstance(reader.op, ops.Permute))
    return (follows and _operand_order(reader, orders.get(reader, _identity(reader)))) or _identity(x)


def _reordered(graph: Graph, orders: Mapping[Node, Order]) -> Graph:
    builder = Builder(graph.stage)

    def fetch(old: Node, new: Node, order: Order) -> Node:
        held = orders.get(old, _identity(old))
        if old.is_constant and order != held:
            return _permuted_constant(builder, new, order)
        if _significant(old.shape, held) == _significant(old.shape, order):
            return new if held == order else builder.add(ops.Reshape(_permuted(old.shape, order)), new)
        return builder.add(ops.Permute(_permuted(inverse(held), order)), new)

    def visit(node: Node, operands: list[Node]) -> Node:
        if node not in orders and orders.keys().isdisjoint(node.inputs):
            return builder.copy(node, operands)
        operands = [fetch(x, new, _wanted(node, x, orders)) for x, new in zip(node.inputs, operands, strict=True)]
        order = orders.get(node, _identity(node))
        if isinstance(node.op, ops.Permute):
            return operands[0]
        if isinstance(node.op, ops.Reshape):
            return builder.add(ops.Reshape(_permuted(node.shape, order)), *operands)
        return builder.add((node in orders and _transposed(node.op, order)) or node.op, *operands)

    made, outputs = builder.replay(graph, visit), {}
    for name, node in graph.outputs.items():
        builder.at(node.name, node.source)
        outputs[name] = fetch(node, made[node], _identity(node))
    return builder.finish(outputs, graph.state)


def _permuted_constant(builder: Builder, constant: Node, order: Order) -> Node:
    """One that arrived quantized keeps its codes."""
    encoding = constant.type.encoding
    if encoding is not None and encoding.axis is not None:
        scales, zero_points = (
            x.transpose(order) if encoding.block else x for x in (encoding.scales, encoding.zero_points)
        )
        encoding = replace(encoding, scales=scales, zero_points=zero_points, axis=order.index(encoding.axis))
    return builder.constant(constant.data.transpose(order).copy(), encoding, constant.dtype)


def _significant(shape: Shape, order: Iterable[int]) -> Order:
    """Where an axis of size 1 lies changes nothing in memory."""
    return tuple(axis for axis in order if shape[axis] != 1)


def _is_plain_order(shape: Shape, order: Order) -> bool:
    return _significant(shape, order) == _significant(shape, sorted(order))


def _permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def _identity(node: Node) -> Order:
    return tuple(range(node.rank))
