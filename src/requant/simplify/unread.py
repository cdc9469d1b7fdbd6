"""Leave out the rows of a product that nothing reads, as where a classifier takes only a transformer's first token.

A slice moves up through the operators that treat the indices of its axis apart, and stops before the first product.
This suits a quantized graph: ranges and weights were then fitted to every row, and no encoding changes.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from requant import ops
from requant.ir import Builder, Graph, Node, Role


def drop_unread_rows(graph: Graph) -> Graph:
    read = _read_slices(graph)
    narrowed: set[Node] = set()
    for node in filter(read.__contains__, graph.operations):
        if isinstance(node.op, ops.Linear | ops.MatMul) or not narrowed.isdisjoint(node.inputs):
            narrowed.add(node)
    if not narrowed:
        return graph
    builder = Builder(graph.stage)

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in narrowed:
            return builder.copy(node, inputs) if narrowed.isdisjoint(node.inputs) else inputs[0]  # Or the slice itself.
        cut = read[node]
        for index, axis in (node.operand_axes(cut.axis) or {}).items():
            if node.inputs[index] not in narrowed:
                inputs[index] = builder.add(replace(cut, axis=axis), inputs[index])
        return builder.copy(replace(node, op=node.op.resized(cut.infer(node.type).shape)), inputs)

    return drop_unread_rows(builder.transform(graph, visit))  # A slice of another axis may have waited behind one.


def _read_slices(graph: Graph) -> dict[Node, ops.Slice]:
    """For each node that could compute less, the one slice that all its readers need."""
    needs: dict[Node, set[ops.Slice | None]] = {node: {None} for node in graph.results}  # None is all of it.
    read: dict[Node, ops.Slice] = {}
    for node in reversed(graph.operations):
        cut = next(iter(needs[node])) if len(needs[node]) == 1 else None
        passed: dict[int, ops.Slice] = {}
        if isinstance(node.op, ops.Slice) and _takes_few(node, node.op.axis):
            passed = {0: node.op}
        elif cut is not None and (axes := node.operand_axes(cut.axis)) and not _slices_weights(node, axes):
            read[node] = cut
            passed = {index: replace(cut, axis=axis) for index, axis in axes.items()}
        for index, operand in enumerate(node.inputs):
            needs.setdefault(operand, set()).add(passed.get(index))
    return read


def _slices_weights(node: Node, axes: Container[int]) -> bool:
    return node.op.role is Role.WEIGHTED and 1 in axes


def _takes_few(cut: Node, axis: int) -> bool:
    """Otherwise the copies that earlier slices make could cost more than they save."""
    taken, size = cut.shape[axis], cut.inputs[0].shape[axis]
    return isinstance(taken, int) and (not isinstance(size, int) or 2 * taken <= size)
