"""Which looked-up tables count as weights."""

from __future__ import annotations

import numpy as np

from requant.ir import Graph, Node
from requant.numerics.encoding import Array
from requant.ops import Gather
from requant.simplify.support.edit import is_plain

_FEWEST_ELEMENTS, _NARROWEST_ROW = 1 << 14, 16
_LEAST_SHARE = 0.02  # Of a model's constants. Tables of positions and attention's biases have less.


def large_tables(graph: Graph) -> dict[Node, list[Node]]:
    """The float matrices that are worth storing in fewer bits, each with the lookups of its rows."""
    least = max(_FEWEST_ELEMENTS, _LEAST_SHARE * sum(node.data.size for node in graph.nodes if node.is_constant))
    tables: dict[Node, list[Node]] = {}
    for node in graph.operations:
        rows = node.op == Gather(0) and node.is_real and node.rank == 2
        if rows and is_plain(table := node.inputs[0]) and table.data.size >= least and table.shape[1] >= _NARROWEST_ROW:
            tables.setdefault(table, []).append(node)
    return tables


def tied_layers(graph: Graph) -> list[Node]:
    """Those whose weight is a large table, or has become a multiple of one by taking in a scalar gain."""
    tables = large_tables(graph)
    return [
        layer
        for weight, layers in graph.layers_by_weight.items()
        if any(is_plain(weight) and x.shape == weight.shape and _parallel(x.data[-1], weight.data[-1]) for x in tables)
        for layer in layers
    ]


def _parallel(first: Array, second: Array) -> bool:
    return bool(np.allclose(first * np.abs(second).max(), second * np.abs(first).max(), rtol=1e-4, atol=0))
