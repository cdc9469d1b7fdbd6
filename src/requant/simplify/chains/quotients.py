"""A quotient of two sums with the same weights, as in linear attention.

Where a row's weights are all small, so are both sums, and their quotient is not. Dividing each row of weights by its
peak cancels in the quotient, and keeps both sums large. A tiny epsilon stays as it is: that is the one inexact step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, Role
from requant.numerics.encoding import Array
from requant.ops.signs import is_nonnegative
from requant.simplify.axes import along, is_view
from requant.simplify.chains.linear import applied, by_peak, carried, past_views, summed_axes
from requant.simplify.chains.softmax import LONG_ROW
from requant.simplify.chains.widths import split_weights
from requant.simplify.edit import remake_chain
from requant.simplify.norms import along_axes

_REACH = 8
_LARGEST_GUARD = 1.001e-5
_SHORT_ROW = 16  # A ReLU zeroes a whole row of n weights about once in 2**n.

# From a tensor on, each linear operator with the place at which it reads the one before.
Path = tuple[tuple[Node, int], ...]


@dataclass(frozen=True)
class _Quotient:
    weights: Node
    axes: tuple[int, ...]  # Of a row of weights.
    upper: Path
    lower: Path


def quotient_of_sums(builder: Builder, node: Node) -> Node | None:
    if (found := _quotient(node)) is None:
        return None
    unit = _rescaled(builder, found.weights, found.axes)
    top, bottom = (_followed(builder, unit, path) for path in (found.upper, found.lower))
    builder.at(node.name, node.source)
    return builder.add(ops.Div(), top, bottom)


def _rescaled(builder: Builder, weights: Node, axes: tuple[int, ...]) -> Node:
    """Exponentials are rescaled in their exponents, before they are rounded. A long row of them is a softmax."""
    powers, views = past_views(weights)
    if powers.op != ops.Pointwise("exp"):
        return by_peak(builder, weights, axes)[0]
    x = remake_chain(builder, powers.inputs[0], views)
    if math.prod(x.shape[axis] for axis in axes) >= LONG_ROW and (shares := along_axes(builder, x, axes, ops.Softmax)):
        return shares
    return builder.add(powers.op, builder.add(ops.Sub(), x, builder.add(ops.Amax(axes), x)))


def split_gating_layers(graph: Graph) -> Graph:
    """Finer weights for a layer whose ReLU gives short rows of weights.

    The quotient jumps from 0 to its full size when a row's first weight leaves 0, and that layer's rounding decides it.
    """
    layers = []
    for found in filter(None, map(_quotient, graph.operations)):
        x, rectified = found.weights, False
        length = math.prod(x.shape[axis] for axis in found.axes)
        while isinstance(x.op, ops.Reshape | ops.Permute | ops.Slice | ops.Clamp | ops.Scale):
            x, rectified = x.inputs[0], rectified or (isinstance(x.op, ops.Clamp) and x.op.low == 0)
        vanishes = rectified and length < _SHORT_ROW and not is_nonnegative(found.weights, strictly=True)
        if vanishes and isinstance(x.op, ops.Conv | ops.Linear):
            layers.append(x)
    return split_weights(graph, layers)


def _quotient(node: Node) -> _Quotient | None:
    if (sides := _sides(node)) is None:
        return None
    top, (bottom, guards) = sides[0], _unguarded(sides[1])
    lower = {x: path for x, path in _paths(bottom, (), _REACH) if is_nonnegative(x)}
    upper = {x: path for x, path in _paths(top, (), _REACH) if x in lower and any(summed_axes(*at) for at in path)}
    rows = {x: axes for x, path in upper.items() if (axes := _cancelling(x, path, lower[x], guards))}
    if not rows:
        return None
    # The more peaks the better: attention's queries have one each, and its keys one together.
    weights = max(rows, key=lambda x: x.type.size // math.prod(x.shape[axis] for axis in rows[x]))
    return _Quotient(weights, rows[weights], upper[weights], lower[weights] + guards)


def _sides(node: Node) -> tuple[Node, Node] | None:
    """Dividend and divisor. Views between a reciprocal and its product move before the reciprocal."""
    if isinstance(node.op, ops.Div):
        return node.inputs[0], node.inputs[1]
    for top, factor in (node.inputs, node.inputs[::-1]) if isinstance(node.op, ops.Mul) else ():
        if (bottom := _inverse(factor)) is not None:
            return top, bottom
    return None


def _inverse(factor: Node) -> Node | None:
    if is_view(factor) and (inner := _inverse(factor.inputs[0])) is not None:
        return Node(factor.op, (inner,), factor.type, factor.name)
    return factor.inputs[0] if factor.op == ops.Pointwise("reciprocal") else None


def _unguarded(divisor: Node) -> tuple[Node, Path]:
    """The sum, and the views and guards against 0 that follow it."""
    guards: Path = ()
    while True:
        match divisor.op:
            case ops.Scale(1, tiny) | ops.Clamp(tiny, math.inf) if 0 < tiny <= _LARGEST_GUARD:
                pass
            case _ if not is_view(divisor):
                return divisor, guards
        divisor, guards = divisor.inputs[0], ((divisor, 0), *guards)


def _paths(node: Node, path: Path, reach: int) -> Iterator[tuple[Node, Path]]:
    """Each tensor that `node` is a linear function of."""
    yield node, path
    if not reach or (node.op.role is Role.WEIGHTED and node.inputs[2].values.any()):
        return
    for index, x in enumerate(node.inputs):
        if not x.is_constant and summed_axes(node, index) is not None:
            yield from _paths(x, ((node, index), *path), reach - 1)


def _cancelling(weights: Node, upper: Path, lower: Path, guards: Path) -> tuple[int, ...]:
    """The axes that the divisor sums along, if each quotient has one row of them on both sides."""
    shape = weights.shape
    axes = tuple(
        axis for axis in range(weights.rank) if _rows_of(along(np.arange(shape[axis]), axis, len(shape)), lower) is None
    )
    if not axes:
        return ()
    rows = np.arange(math.prod(shape) // math.prod(shape[axis] for axis in axes))
    rows = rows.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])
    above, below = _rows_of(rows, upper), _rows_of(rows, lower + guards)
    return axes if above is not None and below is not None and (above == below).all() else ()


def _rows_of(labels: Array, path: Path) -> Array | None:
    """The label of each result. None if a sum has terms of different labels."""
    for node, index in path:
        if summed_axes(node, index) is not None:
            least, most = carried(node, index, labels), -carried(node, index, -labels)
            if (least != most).any():
                return None
            labels = least
    return labels


def _followed(builder: Builder, x: Node, path: Path) -> Node:
    for node, index in path:
        builder.at(node.name, node.source)
        x = applied(builder, node, index, x)
    return x
