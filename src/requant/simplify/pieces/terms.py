"""Multiply out a small expression, so that a rule can read it whatever the order of its steps."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from requant import ops
from requant.ir import Node
from requant.numerics.encoding import Array
from requant.simplify.folding.affine import Affine
from requant.simplify.support.edit import is_plain

# Values that are multiplied together, each with its power.
Product = frozenset[tuple[Node | None, int]]
# A sum of products, each with a coefficient that broadcasts against the result.
Terms = dict[Product, Array]


def multiplied_out(node: Node, atoms: Container[Node | None], reach: int) -> Terms | None:
    """`node` in terms of `atoms` and constants. None if it reads anything else, or multiplies an atom by itself."""
    one = np.ones((1,) * node.rank)
    if node in atoms:
        return {frozenset({(node, 1)}): one}
    if is_plain(node):
        return {frozenset(): node.data.astype(np.float64)}
    affine = Affine.of(node)
    if not reach or not (affine or isinstance(node.op, ops.Add | ops.Sub | ops.Mul | ops.Div)):
        return None
    if (left := multiplied_out(node.inputs[0], atoms, reach - 1)) is None:
        return None
    if affine:
        return _summed([*((key, value * affine.gain) for key, value in left.items()), (frozenset(), affine.shift)])
    other = node.inputs[1]
    if isinstance(node.op, ops.Div):
        right: Terms | None = {frozenset({(other, -1)}): one} if other in atoms else None
    else:
        right = multiplied_out(other, atoms, reach - 1)
    if right is None:
        return None
    if isinstance(node.op, ops.Add | ops.Sub):
        sign = 1 if isinstance(node.op, ops.Add) else -1
        return _summed([*left.items(), *((key, sign * value) for key, value in right.items())])
    if any(first & second for first in left for second in right):
        return None
    return _summed((first | second, a * b) for first, a in left.items() for second, b in right.items())


def _summed(terms: Iterable[tuple[Product, Array]]) -> Terms:
    total: Terms = {}
    for product, coefficient in terms:
        total[product] = total.get(product, 0) + coefficient
    return {product: coefficient for product, coefficient in total.items() if coefficient.any()}
