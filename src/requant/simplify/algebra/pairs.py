"""Find the values that hold the squared distance from each of some points to each of some others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, Graph, Node
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array
from requant.simplify.folding.affine import Affine
from requant.simplify.support.axes import compact, inverse, is_view, unviewed
from requant.simplify.support.edit import is_plain

_SQUARE = ops.Pointwise("pow", (2.0,))
_POLYNOMIAL = ops.Add | ops.Sub | ops.Scale | ops.Sum | ops.Mean | ops.L2Norm | ops.MatMul | ops.Concat | ops.Expand
_FEWEST = 8  # Of the points that each point is compared with.
_MOST_FEATURES = 4096  # Following a product takes their square in memory.


@dataclass(frozen=True)
class Points:
    """`source.permute(order).reshape(shape)` is [batch, points, features]."""

    source: Node | Array
    order: tuple[int, ...]
    shape: tuple[int, ...]

    def arranged(self, value: Array) -> Array:
        return value.transpose(self.order).reshape(self.shape).astype(np.float64)

    def build(self, builder: Builder, x: Node) -> Node:
        return builder.add(ops.Reshape(self.shape), builder.add(ops.Permute(self.order), x))


@dataclass(frozen=True)
class Pairs:
    """`result.permute(order)` is `gain` times the squared distances as [batch, left, right], or the root of that."""

    result: Node
    order: tuple[int, ...]
    left: Points
    right: Points
    gain: float = 1.0
    subtracts: bool = True  # The model takes differences, which lose nothing to cancellation.

    def as_result(self, builder: Builder, distances: Node) -> Node:
        shape = tuple(self.result.shape[axis] for axis in self.order)
        return builder.add(ops.Permute(inverse(self.order)), builder.add(ops.Reshape(shape), distances))


def find_pairs(graph: Graph) -> Iterator[Pairs]:
    measured = set()  # The tensors whose squares are summed.
    for node in graph.operations:
        if isinstance(node.op, ops.Sum | ops.Mean | ops.L2Norm) and node.inputs[0].type.static:
            x = node.inputs[0]
            if isinstance(node.op, ops.L2Norm) or x.op == _SQUARE:
                x = x if isinstance(node.op, ops.L2Norm) else x.inputs[0]
                measured.add(unviewed(x))
                yield from _by_differences(node, node.op.axes, x)
                if node.op.axes == (x.rank - 1,) and x.shape[-1] <= _MOST_FEATURES:
                    yield from _by_layers(graph, node, x)
    for node in graph.operations:
        if isinstance(node.op, ops.MatMul) and node.type.static:
            left, right = (x.inputs[0] if isinstance(x.op, ops.Scale) else x for x in node.inputs)
            if measured >= {unviewed(left), unviewed(right)} and left.shape[:-2] == right.shape[:-2]:
                yield from _by_product(graph, left, right)


def _by_differences(total: Node, features: tuple[int, ...], difference: Node) -> Iterator[Pairs]:
    """The reduction of a difference whose operands broadcast against each other."""
    if not isinstance(difference.op, ops.Sub | ops.Add):
        return
    left, right = sorted(difference.inputs, key=lambda x: x.is_constant)
    if (isinstance(difference.op, ops.Add) or right.is_constant) and not is_plain(right):
        return
    kept = [axis for axis in range(total.rank) if axis not in features]
    batch = [axis for axis in kept if left.shape[axis] == right.shape[axis]]
    rows, columns = ([axis for axis in kept if x.shape[axis] > 1 and axis not in batch] for x in (left, right))

    def points(x: Node, source: Node | Array, own: list[int], other: list[int]) -> Points:
        shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in (batch, own, features))
        return Points(source, (*batch, *other, *own, *features), shape)

    bank = right.data * (1 if isinstance(difference.op, ops.Sub) else -1) if right.is_constant else right
    first, second = points(left, left, rows, columns), points(right, bank, columns, rows)
    many = second.shape[1] >= _FEWEST and (right.is_constant or first.shape[1] >= _FEWEST)
    if many and first.shape[2] == second.shape[2] == math.prod(difference.shape[axis] for axis in features) > 2:
        gain = 1 / first.shape[2] if isinstance(total.op, ops.Mean) else 1.0
        yield Pairs(total, (*batch, *rows, *columns, *features), first, second, gain)


def _by_product(graph: Graph, left: Node, right: Node) -> Iterator[Pairs]:
    """|a|² - 2 a·b + |b|² for the operands of a product. Polynomials that agree on random numbers are equal."""
    *batch, rows, features = left.shape
    count, columns, order = math.prod(batch), right.shape[-1], tuple(range(left.rank))
    first = Points(left, order, (count, rows, features))
    second = Points(right, (*order[:-2], order[-1], order[-2]), (count, columns, features))
    random = torch.Generator().manual_seed(0)
    values = {x: torch.randn(x.shape, generator=random, dtype=torch.float64) for x in map(unviewed, (left, right))}
    for node in graph.operations:
        if node in values or not (isinstance(node.op, _POLYNOMIAL) or node.op == _SQUARE or is_view(node)):
            continue
        if not all(x in values or is_plain(x) for x in node.inputs):
            continue
        values[node] = node.op.evaluate(*(values[x] if x in values else tensor_of(x).double() for x in node.inputs))
        if node.shape == (*batch, rows, columns) and left in values and right in values:
            squares = torch.cdist(values[left], values[right].mT).square()
            gain = float(values[node].sum() / squares.sum())
            if gain > 0 and torch.allclose(values[node], gain * squares, 1e-6, 1e-6 * gain):
                yield Pairs(node, order, first, second, gain, subtracts=False)
                return


def _by_layers(graph: Graph, total: Node, x: Node) -> Iterator[Pairs]:
    """|x|² - 2 x·b + |b|² for constant b, in any arrangement, given the reduction that makes |x|² or |x|."""
    while isinstance(x.op, ops.Reshape) and x.inputs[0].shape[-1:] == x.shape[-1:]:
        x = x.inputs[0]
    features, count = x.shape[-1], math.prod(x.shape[:-1])
    roots = graph.readers[total] if isinstance(total.op, ops.L2Norm) else ()
    squares = next((y for y in roots if y.op == _SQUARE), None if isinstance(total.op, ops.L2Norm) else total)
    if squares is None:
        return
    # The coefficients of x's features, of |x|² and of 1, for each index of a value's last axis.
    basis = np.eye(features + 2, dtype=np.float32)
    forms = {
        x: basis[:, :features],
        squares: basis[:, [features]] / (features if isinstance(total.op, ops.Mean) else 1),
    }
    for node in graph.operations:
        if (
            node in forms
            or node.type.size != count * math.prod(node.shape[-1:])
            or (form := _form(node, forms)) is None
        ):
            continue
        gain = float(form[features, 0])
        if gain > 0 and form.shape[1] >= _FEWEST and np.allclose(form[features], gain, 1e-6, 0):
            bank = form[:features].T / (-2 * gain)
            if np.allclose(form[-1], gain * np.square(bank).sum(1), 1e-5, 0):
                left, right = (
                    Points(x, tuple(range(x.rank)), (1, count, features)),
                    Points(bank, (0, 1), (1, *bank.shape)),
                )
                yield Pairs(node, tuple(range(node.rank)), left, right, gain, subtracts=False)
                continue
        forms[node] = form


def _form(node: Node, forms: dict[Node, Array]) -> Array | None:
    if forms.keys().isdisjoint(node.inputs) or not node.rank:
        return None
    last, unit = node.rank - 1, np.zeros((len(next(iter(forms.values()))), 1), np.float32)
    unit[-1] = 1
    if isinstance(node.op, ops.Linear) and all(map(is_plain, node.inputs[1:])):
        return np.asarray(forms[node.inputs[0]] @ node.inputs[1].data.T + unit * node.inputs[2].data)
    if (affine := Affine.of(node)) and affine.axes <= {last}:
        return np.asarray(forms[node.inputs[0]] * affine.gain.ravel() + unit * affine.shift.ravel())
    operands = []
    for x in node.inputs:
        if x in forms:
            operands.append(forms[x])
        elif is_plain(x) and (row := compact(x.data)).size == row.shape[-1]:
            operands.append(unit * np.broadcast_to(row.ravel(), x.shape[-1]))
        else:
            return None
    match node.op:
        case ops.Add() | ops.Sub():
            return np.asarray(operands[0] + operands[1] * (1 if isinstance(node.op, ops.Add) else -1))
        case ops.Concat(axis) if axis == last:
            return np.concatenate(operands, 1)
    return operands[0] if isinstance(node.op, ops.Reshape) else None
