"""Compute in plain integers what the model computes in floats that hold whole numbers, where it ends as an integer.

Rounded to an encoding, 24 * row + column lands beside its whole number, and a cast then reads the wrong element.
"""

from __future__ import annotations

import math
from functools import partial
from typing import cast, get_args

import numpy as np
from numpy.typing import ArrayLike

from requant import ops
from requant.ir import Builder, DType, Graph, Node, Op, rewrite
from requant.ops.rounding import Rounding
from requant.simplify.support.axes import along
from requant.simplify.support.edit import is_plain, scalar

_LARGEST = 2**24  # Up to here, float32 holds every whole number.
_MOST_WEIGHTS = 8  # Of a layer that weighs coordinates into a flat index.

# For each real value that holds only whole numbers, where those begin: at roundings, and at casts of integers.
Origins = dict[Node, frozenset[Node]]


def compute_in_integers(graph: Graph) -> Graph:
    """A rounding that is made an integer is read back by its other readers, so that all agree on it."""
    origins, casts = _find_origins(graph), list(filter(_cuts, graph.operations))
    sources = (_dividend(node.inputs[0], origins) or node.inputs[0] for node in casts)
    wanted = {origin for x in sources for origin in origins.get(x, ())}
    wanted |= {node for node in origins if isinstance(node.op, ops.Cast)}
    if not (wanted or casts):
        return graph
    builder, split = Builder(graph.stage), _index_and_fraction(graph)
    integers: dict[Node, Node] = {}

    def is_wanted(*nodes: Node) -> bool:
        found = [origin for x in nodes for origin in origins.get(x, ())]
        return all(x in origins for x in nodes) and bool(found) and wanted.issuperset(found)

    def exact(node: Node, inputs: list[Node]) -> Node | None:
        x = node.inputs[0]
        if isinstance(node.op, ops.Pointwise) and is_wanted(node):
            return builder.add(ops.Cast(DType.FLOAT), integers[node])
        if isinstance(node.op, ops.Compare) and is_wanted(*node.inputs):
            rounded = any(_rounding(origin) for operand in node.inputs for origin in origins[operand])
            return builder.add(node.op, *(integers[operand] for operand in node.inputs)) if rounded else None
        if not _cuts(node):
            return None
        if is_wanted(x):
            return builder.add(node.op, integers[x])
        if (dividend := _dividend(x, origins)) and is_wanted(dividend):
            return builder.add(node.op, _Integers(builder, node.rank).divided(integers[dividend], _divisor(x), "trunc"))
        return (
            builder.add(node.op, _Integers(builder, node.rank).rounded(inputs[0], "trunc")) if node in split else None
        )

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in origins and (not origins[node] or is_wanted(node)):  # The builder drops those that nothing reads.
            integers[node] = _Integers(builder, node.rank).of(node, inputs, integers, origins)
        if node.inputs and (made := exact(node, inputs)):
            changed.append(node)
            return made
        return builder.copy(node, inputs)

    changed: list[Node] = []
    result = builder.transform(graph, visit)
    return _bound_indices(result if changed else graph)


def _find_origins(graph: Graph) -> Origins:
    origins: Origins = {}
    for node in graph.operations:
        if not (node.is_real and node.inputs):
            continue
        x, reals = node.inputs[0], [x for x in node.inputs if x.is_real]
        if isinstance(node.op, ops.Cast):
            origins[node] = frozenset() if x.dtype is DType.BOOL else frozenset([node])
        elif _rounding(node):
            origins[node] = origins.get(_dividend(x, origins) or x) or frozenset([node])
        elif _keeps_whole(node) and all(x in origins or is_plain(x) for x in reals):
            constants = [x for x in reals if x not in origins]
            if len(constants) < len(reals) + isinstance(node.op, ops.Where) and all(
                _is_whole(x.data) for x in constants
            ):
                origins |= dict.fromkeys(constants, frozenset())
                origins[node] = frozenset().union(*(origins[x] for x in reals))
    for node in graph.operations:
        if isinstance(node.op, ops.Compare) and any(x in origins for x in node.inputs):
            origins |= {x: frozenset() for x in node.inputs if is_plain(x) and _is_whole(x.data)}
    return origins


def _keeps_whole(node: Node) -> bool:
    match node.op:
        case ops.Scale(gain, offset):
            return _is_whole([gain, offset])
        case ops.Clamp(low, high):
            return _is_whole([bound for bound in (low, high) if math.isfinite(bound)])
        case ops.Pad(value=value):
            return _is_whole(value)
        case ops.Pointwise("remainder" | "fmod", (int() | float() as divisor,)):
            return divisor > 0 and _is_whole(divisor)
        case ops.Linear():
            return node.inputs[1].type.size <= _MOST_WEIGHTS and node.shape[-1] == 1
    arithmetic = ops.Add | ops.Sub | ops.Mul | ops.Maximum | ops.Minimum | ops.Sum | ops.ChannelAffine
    return isinstance(node.op, arithmetic | ops.Where | ops.Move) or node.op == ops.Pointwise("abs")


def _is_whole(numbers: ArrayLike) -> bool:
    array = np.asarray(numbers)
    return bool(((array == np.rint(array)) & (np.abs(array) <= _LARGEST)).all())


def _cuts(node: Node) -> bool:
    """Whether it casts real numbers to integers."""
    return isinstance(node.op, ops.Cast) and node.inputs[0].is_real and node.dtype not in (DType.FLOAT, DType.BOOL)


def _rounding(node: Node) -> Rounding | None:
    is_one = isinstance(node.op, ops.Pointwise) and node.op.kind in get_args(Rounding) and not node.op.arguments
    return cast(Rounding, node.op.kind) if is_one else None


def _divisor(node: Node) -> int:
    """The whole number above 1 by which it divides, or 0."""
    if isinstance(node.op, ops.Scale) and not node.op.offset and 1 / _LARGEST < node.op.gain < 1:
        divisor = 1 / node.op.gain
    else:
        divisor = (scalar(node.inputs[1]) or 0) if isinstance(node.op, ops.Div) else 0
    return round(divisor) if 1 < divisor < _LARGEST and math.isclose(divisor, round(divisor), rel_tol=1e-7) else 0


def _dividend(node: Node, origins: Origins) -> Node | None:
    """For a quotient of whole numbers."""
    return node.inputs[0] if _divisor(node) and origins.get(node.inputs[0]) else None


class _Integers:
    """Integer arithmetic on values of one rank."""

    def __init__(self, builder: Builder, rank: int) -> None:
        self._builder, self._rank = builder, rank

    def apply(self, op: Op, *operands: Node | ArrayLike) -> Node:
        def lifted(numbers: ArrayLike) -> Node:
            array = np.asarray(numbers)
            return self._builder.constant(
                array.reshape((1,) * (self._rank - array.ndim) + array.shape), dtype=DType.INT64
            )

        return self._builder.add(op, *(x if isinstance(x, Node) else lifted(x) for x in operands))

    def of(self, node: Node, inputs: list[Node], integers: dict[Node, Node], origins: Origins) -> Node:
        """`inputs` are its real operands, and `integers` has those that are whole."""
        if node.is_constant:
            return self._builder.constant(node.data, dtype=DType.INT64)
        operand = node.inputs[0]
        if rounding := _rounding(node):
            if dividend := _dividend(operand, origins):
                return self.divided(integers[dividend], _divisor(operand), rounding)
            return integers[operand] if origins.get(operand) else self.rounded(inputs[0], rounding)
        x, *others = (integers.get(old, new) for old, new in zip(node.inputs, inputs, strict=True))
        match node.op:
            case ops.Cast():
                return self.apply(ops.Cast(DType.INT64), x)
            case ops.Scale(gain, offset):
                return self._affine(x, gain, offset)
            case ops.ChannelAffine(axis):
                return self._affine(x, *(along(vector.data, axis, node.rank) for vector in others))
            case ops.Linear():
                products = self._affine(x, others[0].data[0], 0)
                return self._affine(self.apply(ops.Sum((node.rank - 1,)), products), 1, others[1].data)
            case ops.Clamp(low, high):
                return self.clamped(x, low, high)
            case ops.Pointwise("abs"):
                return self.apply(ops.Maximum(), x, self.apply(ops.Sub(), 0, x))
            case ops.Pointwise(function, (int() | float() as divisor,)):
                quotient = self.divided(x, int(divisor), "trunc" if function == "fmod" else "floor")
                return self.apply(ops.Sub(), x, self._affine(quotient, divisor, 0))
        return self.apply(node.op, x, *others)

    def _affine(self, x: Node, gain: ArrayLike, offset: ArrayLike) -> Node:
        x = x if np.all(np.equal(gain, 1)) else self.apply(ops.Mul(), x, gain)
        return self.apply(ops.Add(), x, offset) if np.any(offset) else x

    def clamped(self, x: Node, low: float, high: float) -> Node:
        x = self.apply(ops.Maximum(), x, low) if math.isfinite(low) else x
        return self.apply(ops.Minimum(), x, high) if math.isfinite(high) else x

    def rounded(self, x: Node, rounding: Rounding) -> Node:
        """A clamp's bound falls between two codes. So the reals get room past it, and the integers are clamped."""
        if not (isinstance(x.op, ops.Clamp) and _keeps_whole(x)):
            return self.apply(ops.ToInteger(rounding), x)
        wider = self.apply(ops.Clamp(x.op.low - 1, x.op.high + 1), x.inputs[0])
        return self.clamped(self.apply(ops.ToInteger(rounding), wider), x.op.low, x.op.high)

    def divided(self, x: Node, divisor: int, rounding: Rounding) -> Node:
        def floor(dividend: Node, by: int = divisor) -> Node:
            return self.apply(ops.FloorDiv(), dividend, by)

        add = partial(self.apply, ops.Add())
        match rounding:
            case "floor":
                return floor(x)
            case "ceil":
                return floor(add(x, divisor - 1))
            case "trunc":  # A negative dividend is raised by all but one of a divisor.
                return floor(add(x, self._affine(self.clamped(x, -1, 0), 1 - divisor, 0)))
        # Ties go to the even quotient: up only from an odd one.
        odd = self.apply(ops.Sub(), floor(x), self._affine(floor(x, 2 * divisor), 2, 0))
        return floor(add(self._affine(x, 2, divisor - 1), odd), 2 * divisor)


def _index_and_fraction(graph: Graph) -> set[Node]:
    """The integers from which both an index and a real number are computed."""
    indexing, returning = set[Node](), set[Node]()
    for node in reversed(graph.operations):
        if (index := _index_of(node)) is not None:
            indexing.add(index)
        if node in indexing and not (node.is_real or _cuts(node)):
            indexing.update(node.inputs)
        if (node.is_real and isinstance(node.op, ops.Cast)) or (node in returning and not _cuts(node)):
            returning.update(x for x in node.inputs if not x.is_real and x.dtype is not DType.BOOL)
    return indexing & returning


def _index_of(node: Node) -> Node | None:
    return node.inputs[1] if isinstance(node.op, ops.Gather | ops.GatherElements | ops.Scatter) else None


def _bound_indices(graph: Graph) -> Graph:
    """An encoding can round a position over the last whole number before it. Such an index stays inside its axis."""
    rounded: set[Node] = set()
    for node in graph.operations:
        inherits = not (node.is_real or node.dtype is DType.BOOL or rounded.isdisjoint(node.inputs))
        if _cuts(node) or isinstance(node.op, ops.ToInteger) or (inherits and not _is_clamp(node)):
            rounded.add(node)
    names = {node.name for node in graph.operations if _index_of(node) in rounded}

    def bound(builder: Builder, node: Node) -> Node | None:
        if not (node.name in names and isinstance(node.op, ops.SingleAxis)):
            return None
        table, index, *others = node.inputs
        if not isinstance(size := table.shape[node.op.axis], int):
            return None
        inside = _Integers(builder, index.rank).clamped(builder.add(ops.Cast(DType.INT64), index), 0, size - 1)
        return builder.add(node.op, table, inside, *others)

    return rewrite(graph, bound) if names else graph


def _is_clamp(node: Node) -> bool:
    """Whether it bounds integers on both sides."""
    inner = node.inputs[0]
    both = {type(node.op), type(inner.op)} == {ops.Maximum, ops.Minimum}
    return both and node.inputs[1].is_constant and inner.inputs[1].is_constant
