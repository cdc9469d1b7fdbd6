"""A deep graph with its repeated blocks left out, on which schedules are compared at a fraction of the cost.

A block lies between two places where only one real tensor is live. One that keeps its input's shape, and has the
operators and shapes of an earlier one, is skipped. The result computes nothing useful: only its cycles matter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator

from requant.ir import Builder, Graph, Node, Role


def proxy_graph(graph: Graph) -> tuple[Graph, dict[str, int]]:
    """The shorter graph, and by name how many operators of the whole each of its own stands for."""
    alike: dict[Hashable, list[list[Node]]] = {}
    skipped: dict[Node, Node] = {}
    before = None
    for block in _blocks(graph):
        if before is not None and _form(before) == _form(block[-1]):
            group = alike.setdefault(tuple(map(_outline, block)), [])
            if group:
                skipped[block[-1]] = before
            group.append(block)
        before = block[-1]

    builder = Builder(graph.stage)
    made: dict[Node, Node] = {}

    def visit(node: Node, operands: list[Node]) -> Node:
        made.update(zip(node.inputs, operands, strict=True))
        if skipped.get(node) in made:
            return made[skipped[node]]
        if node.op.role in (Role.WEIGHTED, Role.SELECTS):  # Its bias, or its result, is for the skipped encoding.
            operands = [builder.convert(new, old.type.encoding) for old, new in zip(node.inputs, operands, strict=True)]
        return builder.copy(node, operands)

    return builder.transform(graph, visit), {node.name: len(group) for group in alike.values() for node in group[0]}


def _blocks(graph: Graph) -> Iterator[list[Node]]:
    unread: Counter[Node] = Counter()
    block = []
    for node in graph.operations:
        block.append(node)
        unread.subtract(node.inputs)
        if node.is_real:
            unread[node] = graph.uses(node)
        unread = +unread
        if node.is_real and len(unread) == 1:
            yield block
            block = []


def _outline(node: Node) -> Hashable:
    return node.op.kind, getattr(node.op, "window", None), *map(_form, (node, *node.inputs))


def _form(node: Node) -> Hashable:
    return node.shape, node.type.encoding and node.encoding.bits
