"""A quotient of two sums with the same weights, as in linear attention.

Where a row's weights are all small, so are both sums, and their quotient is not. Dividing each row of weights by its
peak cancels in the quotient, and keeps both sums large. The divisor's epsilon is rescaled with exponential weights.
With any others it stays as it is, so a quotient is left alone if the samples show that its epsilon counts.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from requant import ops
from requant.data.dataset import Dataset
from requant.ir import Builder, Graph, Node, Role, Shape
from requant.ir.evaluate import Interpreter
from requant.numerics.encoding import Array
from requant.ops.signs import is_nonnegative
from requant.simplify.chains.linear import applied, by_peak, carried, past_views, summed_axes
from requant.simplify.chains.softmax import LONG_ROW
from requant.simplify.chains.widths import split_weights
from requant.simplify.pieces.norms import along_axes
from requant.simplify.support.axes import along, inverse, is_view
from requant.simplify.support.edit import remake_chain

_EXP = ops.Pointwise("exp")
_REACH = 8
_LARGEST_GUARD = 1.001e-5
_SAMPLES = 8
_LARGEST_SHARE = 0.01  # Of an epsilon in its divisor, as a root mean square. Ignoring it leaves 40 dB.
_SHORT_ROW = 16  # A ReLU zeroes a whole row of n weights about once in 2**n.

# From a tensor on, each linear operator with the place at which it reads the one before.
Path = tuple[tuple[Node, int], ...]


@dataclass(frozen=True)
class _Quotient:
    weights: Node
    axes: tuple[int, ...]  # Of a row of weights.
    upper: Path
    lower: Path
    guards: Path  # After `lower`.

    @property
    def epsilons(self) -> list[float]:
        return [tiny for node, _ in self.guards if (tiny := _epsilon(node))]


def quotient_of_sums(builder: Builder, node: Node, damped: Container[str]) -> Node | None:
    """`damped` names the quotients whose epsilon counts."""
    if (found := _quotient(node)) is None:
        return None
    if (x := _exponents(builder, found.weights)) is None:
        unit = by_peak(builder, found.weights, found.axes)[0]
    else:
        long = math.prod(x.shape[axis] for axis in found.axes) >= LONG_ROW and node.name not in damped
        shares = along_axes(builder, x, found.axes, ops.Softmax) if long else None
        if shares is None and found.epsilons and (exact := _with_rescaled_epsilon(builder, node, found, x)):
            return exact
        unit = shares or builder.add(_EXP, builder.add(ops.Sub(), x, builder.add(ops.Amax(found.axes), x)))
    if node.name in damped:
        return None
    top, bottom = (_followed(builder, unit, path) for path in (found.upper, found.lower + found.guards))
    builder.at(node.name, node.source)
    return builder.add(ops.Div(), top, bottom)


def _exponents(builder: Builder, weights: Node) -> Node | None:
    """Exponentials are rescaled in their exponents, before they are rounded."""
    powers, views = past_views(weights)
    return remake_chain(builder, powers.inputs[0], views) if powers.op == _EXP else None


def _with_rescaled_epsilon(builder: Builder, node: Node, found: _Quotient, x: Node) -> Node | None:
    """Epsilon is one more exponential of each row. None unless the divisors are the rows, perhaps transposed."""
    rows = _rows_of(_rows(x.shape, found.axes), found.lower + found.guards)
    assert rows is not None
    order = tuple(sorted(range(rows.ndim), key=lambda axis: -np.ptp(rows, axis).max() / max(rows.shape[axis] - 1, 1)))
    peak = builder.add(ops.Clamp(math.log(max(found.epsilons))), builder.add(ops.Amax(found.axes), x))
    if not np.array_equal(rows.transpose(order).ravel(), np.arange(peak.type.size)):
        return None
    unit = builder.add(_EXP, builder.add(ops.Sub(), x, peak))
    views = tuple(step for step in found.guards if is_view(step[0]))
    top, bottom = (_followed(builder, unit, path) for path in (found.upper, found.lower + views))
    builder.at(node.name, node.source)
    peak = builder.add(ops.Permute(inverse(order)), builder.add(ops.Reshape(rows.transpose(order).shape), peak))
    for guard, _ in found.guards:
        if tiny := _epsilon(guard):
            rescaled = builder.add(_EXP, builder.add(ops.Scale(-1.0, math.log(tiny)), peak))
            if isinstance(guard.op, ops.Scale):
                bottom = builder.add(ops.Add(), builder.add(ops.Scale(guard.op.gain), bottom), rescaled)
            else:
                bottom = builder.add(ops.Maximum(), bottom, rescaled)
    return builder.add(ops.Div(), top, bottom)


def damped_quotients(graph: Graph, samples: Dataset) -> set[str]:
    """The names of the quotients whose sums come near their epsilon, and are small enough for 16 bits to hold it."""
    guarded = {node.name: found for node in graph.operations if (found := _quotient(node)) and found.epsilons}
    shares: dict[str, list[float]] = {}
    wide: set[str] = set()

    def observe(node: Node, value: Tensor) -> None:
        for name, found in guarded.items():
            if node is found.lower[-1][0]:
                gains = (x.op.gain for x, _ in found.guards if isinstance(x.op, ops.Scale))
                sums = value.abs().double() * math.prod(gains) / max(found.epsilons)  # In epsilons.
                share = (sums > 0) / (sums + 1)  # A sum of 0 gives 0 with any epsilon.
                shares.setdefault(name, []).append(float(share.square().mean()))
                if sums.max() > 2**15:
                    wide.add(name)

    if guarded:
        for _ in Interpreter(graph).stream(samples.spread(_SAMPLES), observe=observe):
            pass
    return {name for name, squares in shares.items() if np.mean(squares) > _LARGEST_SHARE**2} - wide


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
    return _Quotient(weights, rows[weights], upper[weights], lower[weights], guards)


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
    while _epsilon(divisor) or is_view(divisor):
        divisor, guards = divisor.inputs[0], ((divisor, 0), *guards)
    return divisor, guards


def _epsilon(node: Node) -> float | None:
    match node.op:
        case ops.Scale(gain, tiny) if gain > 0 and 0 < tiny <= _LARGEST_GUARD:  # A sum may have become a scaled mean.
            return tiny
        case ops.Clamp(tiny, math.inf) if 0 < tiny <= _LARGEST_GUARD:
            return tiny
    return None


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
    rows = _rows(shape, axes)
    above, below = _rows_of(rows, upper), _rows_of(rows, lower + guards)
    return axes if above is not None and below is not None and (above == below).all() else ()


def _rows(shape: Shape, axes: tuple[int, ...]) -> Array:
    """The number of each row along `axes`."""
    sizes = [1 if axis in axes else int(size) for axis, size in enumerate(shape)]
    return np.arange(math.prod(sizes)).reshape(sizes)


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
