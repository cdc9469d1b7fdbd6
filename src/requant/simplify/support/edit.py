"""Small steps that many rules share."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from weakref import WeakKeyDictionary

import numpy as np

from requant.ir import Builder, Node, Op
from requant.numerics.encoding import Array
from requant.ops import Conv
from requant.simplify.support.axes import along, compact

# Models mask with -10,000 or less. Half precision rounds that to -9,984.
MASK_THRESHOLD = 9984.0

_products: WeakKeyDictionary[Node, dict[Hashable, Array]] = WeakKeyDictionary()


def is_plain(node: Node) -> bool:
    """Whether it is a constant that may be changed: one that did not arrive quantized."""
    return node.is_constant and node.type.encoding is None


def scalar(node: Node) -> float | None:
    """The one number that fills a plain constant."""
    if not is_plain(node) or (array := compact(node.data)).size != 1:
        return None
    return float(array.item())


def remake(builder: Builder, old: Node, *inputs: Node, op: Op | None = None) -> Node:
    """`old` on other operands. It stays with the module and line that it came from."""
    builder.at(old.name, old.source)
    return builder.add(op or old.op, *inputs)


def remake_chain(builder: Builder, x: Node, chain: Iterable[Node]) -> Node:
    """Apply each node of `chain` in turn, to `x` in place of its first operand."""
    for link in chain:
        x = remake(builder, link, x, *link.inputs[1:])
    return x


def times(builder: Builder, constant: Node, factor: Array) -> Node:
    """`constant` times `factor`. Readers that share a constant and a factor share the product too."""
    if (factor == 1).all():
        return constant
    products = _products.setdefault(constant, {})
    key = factor.shape, factor.tobytes()
    if key not in products:
        products[key] = constant.data * factor.astype(np.float32)
    return builder.constant(products[key])


def per_input(layer: Node, vector: Array) -> Array:
    """One number for each input channel of a weighted layer, laid out to broadcast against its weight."""
    weight = layer.inputs[1]
    if weight.rank == 1:
        return vector
    groups = layer.op.groups if isinstance(layer.op, Conv) else 1
    if groups == 1:
        return along(vector, 1, weight.rank)
    return np.repeat(vector.reshape(groups, -1, 1, 1), weight.data.shape[0] // groups, axis=0)


def response(layer: Node, vector: Array) -> Array:
    """What a weighted layer adds to each output channel when each input channel holds one number everywhere."""
    weight = layer.inputs[1].values
    groups = layer.op.groups if isinstance(layer.op, Conv) else 1
    if weight.ndim == 1:
        return np.asarray(weight * vector)
    grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    return np.asarray(np.einsum("goik,gi->go", grouped, vector.reshape(groups, -1), dtype=np.float64)).reshape(-1)
