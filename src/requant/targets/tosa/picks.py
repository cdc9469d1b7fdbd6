"""Pick scattered channels with a layer of ones and zeros. As slices, each run of them would be a copy of its own."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Codes, Encoding
from requant.simplify.algebra.shuffles import PRODUCTS_PER_RUN
from requant.simplify.support.selection import moved_indices

_FEWEST_RUNS = 3
_FEWEST_PIXELS = 16  # With fewer, reading the weights takes longer than the copies.


def pick_by_layer(laid_out: Graph) -> Graph:
    """The layer copies codes exactly: its weights' scale is 1, and its result has its operand's encoding."""
    return rewrite(laid_out, _as_layer)


def _as_layer(builder: Builder, node: Node) -> Node | None:
    if not (isinstance(node.op, ops.Gather | ops.Slice) and node.type.encoding and (moved := moved_indices(node))):
        return None
    (axis, indices), x, encoding = moved, node.inputs[0], node.encoding
    runs, channels = np.count_nonzero(np.diff(indices) != 1) + 1, x.shape[axis]
    if axis != x.rank - 1 or runs < _FEWEST_RUNS or x.type.size < _FEWEST_PIXELS * channels:
        return None
    if channels * len(indices) > PRODUCTS_PER_RUN * runs or x.type.encoding != encoding:
        return None
    ones = np.ones(len(indices), np.float32)
    weight = builder.constant(indices[:, None] == np.arange(channels), Encoding.per_axis(Codes.symmetric(8), ones, 0))
    sums = Encoding.per_axis(Codes.symmetric(32 if encoding.bits == 8 else 48), ones * encoding.scales, 0)
    return builder.add(ops.Linear(), x, weight, builder.constant(0 * ones, sums), encoding=encoding)
