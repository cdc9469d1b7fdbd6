"""More bits for the steps of a chain: 16 for activations, and 15 for weights on a chip that takes 8."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Codes, Encoding
from requant.simplify.support.axes import along
from requant.simplify.support.edit import is_plain

_SMALLEST_SCALE = 2.0**-12  # Of the largest channel's. Every target holds that ratio.


def widen(graph: Graph, nodes: Iterable[Node]) -> Graph:
    names = {node.name for node in nodes}

    def widened(builder: Builder, node: Node) -> Node | None:
        if node.name not in names:
            return None
        builder.keep_wide()
        return builder.copy(node)

    return rewrite(graph, widened) if names else graph


def split_weights(graph: Graph, layers: Iterable[Node]) -> Graph:
    """Each becomes the sum of two layers: one with its weights rounded to 8 bits, and one with what that lost."""
    names = {node.name for node in layers if is_plain(node.inputs[1])}

    def split(builder: Builder, node: Node) -> Node | None:
        if node.name not in names:
            return None
        builder.keep_wide()
        x, weight, bias = node.inputs
        codes, peaks = Codes.symmetric(8), np.abs(weight.data).reshape(len(weight.data), -1).max(1)
        scales = (np.maximum(peaks, peaks.max() * _SMALLEST_SCALE or 1) / codes.high).astype(np.float32)
        rounded = np.rint(weight.data / along(scales, 0, weight.rank))
        coarse = builder.constant(rounded, Encoding.per_axis(codes, scales, 0))
        rest, zeros = builder.constant(weight.data - coarse.values), builder.constant(np.zeros_like(bias.values))
        return builder.add(ops.Add(), builder.add(node.op, x, coarse, bias), builder.add(node.op, x, rest, zeros))

    return rewrite(graph, split) if names else graph
