"""Read a tensor that is computed at run time as a short sum of constants, each times a few small tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Builder, DType, Node
from requant.numerics.encoding import Array
from requant.simplify.folding.affine import Affine
from requant.simplify.support.axes import compact
from requant.simplify.support.edit import is_plain

_MOST_TERMS = 17  # Sixteen experts and a shared kernel. Each term costs a whole layer.
_REACH = 24


@dataclass(frozen=True)
class Factor:
    """The elements of `node` at the flat `indices`, or their reciprocals."""

    node: Node
    indices: Array
    divides: bool = False

    @classmethod
    def whole(cls, node: Node, divides: bool = False) -> Factor:
        return cls(node, np.arange(node.type.size).reshape(node.shape), divides)

    def build(self, builder: Builder, shape: tuple[int, ...]) -> Node:
        """With `shape`, which holds as many elements as `indices`."""
        x, indices = builder.add(ops.Reshape((self.node.type.size,)), self.node), self.indices.ravel()
        if not np.array_equal(indices, np.arange(x.type.size)):
            x = builder.add(ops.Gather(0), x, builder.constant(indices, dtype=DType.INT32))
        x = builder.add(ops.Reshape(shape), x)
        return builder.add(ops.Pointwise("reciprocal"), x) if self.divides else x


@dataclass(frozen=True)
class Term:
    """A product. Its arrays are compact, and broadcast against the tensor."""

    constant: Array
    factors: tuple[Factor, ...] = ()

    def moved(self, old: tuple[int, ...], move: Callable[[Array], Array]) -> Term:
        """Once the tensor, of shape `old`, is rearranged."""

        def carry(array: Array) -> Array:
            return compact(move(np.broadcast_to(array, old)))

        return Term(carry(self.constant), tuple(Factor(x.node, carry(x.indices), x.divides) for x in self.factors))

    def times(self, other: Term) -> Term:
        return Term(self.constant * other.constant, self.factors + other.factors)


def factored(node: Node, reach: int = _REACH) -> list[Term]:
    """The terms that add up to `node`. Empty if it has no such form."""
    if is_plain(node):
        return [Term(compact(node.data))]
    if not (reach and node.inputs and node.is_real and all(x.type.static for x in node.inputs)):
        return []
    terms = _expanded(node, reach - 1)
    return [term for term in terms if term.constant.any()] if len(terms) <= _MOST_TERMS else []


def _expanded(node: Node, reach: int) -> list[Term]:
    x, one = node.inputs[0], np.ones((1,) * node.rank, np.float32)
    match node.op:
        case ops.Mul() | ops.Div():
            divides = isinstance(node.op, ops.Div)
            small = [_small(operand, node) for operand in node.inputs]
            if not any(small) and not any(map(is_plain, node.inputs)):
                return []
            left = [Term(one, (Factor.whole(small[0]),))] if small[0] else factored(x, reach)
            if small[1]:
                right = [Term(one, (Factor.whole(small[1], divides),))]
            else:
                right = [] if divides else factored(node.inputs[1], reach)
            return [first.times(second) for first in left for second in right]
        case ops.Add() | ops.Sub():
            left = factored(x, reach)
            right = factored(node.inputs[1], reach) if left else []
            sign = Term(one if isinstance(node.op, ops.Add) else -one)
            return left + [term.times(sign) for term in right] if right else []
        case ops.Linear() if x.shape[-1] < _MOST_TERMS and all(map(is_plain, node.inputs[1:])):
            weight, bias = (part.data for part in node.inputs[1:])
            indices = Factor.whole(x).indices
            mixed = (Term(one * column, (Factor(x, indices[..., [at]]),)) for at, column in enumerate(weight.T))
            return [*mixed, Term(one * bias)]
        case ops.Sum((axis,)) | ops.Mean((axis,)) if x.shape[axis] < _MOST_TERMS:
            share = Term(one / (x.shape[axis] if isinstance(node.op, ops.Mean) else 1))
            return [
                term.moved(x.shape, lambda array, at=at: array.take([at], axis)).times(share)  # type: ignore[misc]
                for term in factored(x, reach)
                for at in range(x.shape[axis])
            ]
        case ops.Reshape(shape):
            return [term.moved(x.shape, lambda array: array.reshape(shape)) for term in factored(x, reach)]
        case ops.Permute(order):
            return [term.moved(x.shape, lambda array: array.transpose(order)) for term in factored(x, reach)]
        case ops.Expand():
            return factored(x, reach)
    if (affine := Affine.of(node)) is not None and (terms := factored(x, reach)):
        return [*(term.times(Term(affine.gain)) for term in terms), Term(affine.shift)]
    return []


def _small(operand: Node, product: Node) -> Node | None:
    """The operand, if it is computed at run time and broadcasts."""
    while isinstance(operand.op, ops.Expand):
        operand = operand.inputs[0]
    return operand if not operand.is_constant and operand.type.size < product.type.size else None
