"""Comparisons of a value with a selection of itself, such as its own max pool. They need the very same codes."""

from __future__ import annotations

from requant.ir import Graph, Node, Role
from requant.ops import Compare, TopK


def compared_with_itself(graph: Graph) -> dict[Node, list[Node]]:
    """Each such Compare, and the selections on the way to it. With each, the operands whose codes it must keep."""
    kept: dict[Node, list[Node]] = {}
    for compare in graph.operations:
        if not (isinstance(compare.op, Compare) and all(x.is_real and not x.is_constant for x in compare.inputs)):
            continue
        left, right = map(_selected_from, compare.inputs)
        if family := left & right:
            for node in filter(((left ^ right) | {compare}).__contains__, graph.operations):
                if operands := [x for x in node.inputs if x in family]:
                    kept.setdefault(node, []).extend(operands)
                    family.add(node)
    return kept


def _selected_from(node: Node) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        if (last := pending.pop()).op.role is Role.SELECTS or isinstance(last.op, TopK):
            pending += (new := {x for x in last.inputs if x.is_real and not x.is_constant} - found)
            found |= new
    return found
