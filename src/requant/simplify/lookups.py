"""Which looked-up tables count as weights."""

from __future__ import annotations

from requant.ir import Graph, Node
from requant.ops import Gather
from requant.simplify.edit import is_plain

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
