"""A model that arrived quantized, as a float one. Its scales would not suit the layers once they are cut."""

from __future__ import annotations

from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.ops import Clamp, Edge, Join, Move, Pin
from requant.simplify import simplify

_CARRIES = Edge | Join | Move | Pin


def unpinned(graph: Graph) -> Graph:
    """Inputs and outputs keep their encodings. Another Pin leaves a clamp, since its range may stand for a ReLU."""
    first, last = set(graph.inputs.values()), set(graph.results)
    for node in graph.operations:
        if isinstance(node.op, _CARRIES) and first.issuperset(node.inputs):
            first.add(node)
    for node in reversed(graph.operations):
        if isinstance(node.op, _CARRIES) and node in last:
            last.update(node.inputs)
    boundary = {node.name for node in first | last}

    def in_float(builder: Builder, node: Node) -> Node | None:
        if isinstance(node.op, Pin) and node.name not in boundary:
            return builder.add(Clamp(*map(float, node.op.encoding.range)), *node.inputs)
        if node.op.role is Role.WEIGHTED and any(x.type.encoding for x in node.inputs[1:]):
            return builder.add(node.op, node.inputs[0], *(builder.constant(x.values) for x in node.inputs[1:]))
        return None

    return graph if (plain := rewrite(graph, in_float)) is graph else simplify(plain)
