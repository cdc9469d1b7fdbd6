"""A detector decodes its boxes with the sizes of its anchors, which lie far apart.

Under one 8-bit scale, a step is then a large part of a small box. A pooled SQNR does not show that, since the large
boxes and the anchors' own positions fill it. So the way from those products to the outputs keeps 16 bits.
"""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Graph, Node, Role
from requant.ops.elementwise import Elementwise
from requant.simplify.chains.widths import widen
from requant.simplify.support.edit import is_plain

_FEWEST_ANCHORS = 64
_UNEVEN = 8.0  # Most of the products then lose three bits or more.


def widen_decoding(graph: Graph) -> Graph:
    tail: set[Node] = set()  # Only elementwise operators and selections lie between these and the outputs.
    for node in reversed(graph.operations):
        if (isinstance(node.op, Elementwise) or node.op.role is Role.SELECTS) and tail.issuperset(graph.readers[node]):
            tail.add(node)
    decoding: set[Node] = set()
    for node in filter(tail.__contains__, graph.operations):
        if node.is_real and (_scales_unevenly(node) or not decoding.isdisjoint(node.inputs)):
            decoding.add(node)
    return widen(graph, decoding)


def _scales_unevenly(node: Node) -> bool:
    sizes = [x.data for x in node.inputs if isinstance(node.op, ops.Mul) and is_plain(x)]
    return any(
        max(x.shape, default=0) >= _FEWEST_ANCHORS and x.min() > 0 and _UNEVEN * np.median(x) <= x.max() for x in sizes
    )
