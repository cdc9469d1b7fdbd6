"""Which layers made a value's elements, seen through the operators that only select."""

from __future__ import annotations

from requant.ir import Graph, Node, Role
from requant.ops.boundary import parts_of
from requant.quantize.widths import activations


def follows(node: Node) -> bool:
    """Whether it only hands on its operands' codes, at whatever width its readers want."""
    return node.op.role is Role.SELECTS and any(not operand.is_constant for _, operand in activations(node))


def sources_of(graph: Graph) -> dict[Node, tuple[Node, ...]]:
    """For each value, the layers and inputs that made its elements."""
    sources: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        if follows(node):
            sources[node] = tuple(dict.fromkeys(x for _, operand in activations(node) for x in sources[operand]))
        else:
            sources[node] = () if node.is_constant else (node,)
    return sources


def returned(graph: Graph) -> list[Node]:
    """The real outputs, and the parts of those that are joined."""
    return list(dict.fromkeys(x for node in graph.outputs.values() for x in parts_of(node) if x.is_real))
