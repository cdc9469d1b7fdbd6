"""Leave out the rows of a product that nothing reads, as where a classifier takes only a transformer's first token.

A slice moves up through the operators that treat the indices of its axis apart, and stops before the first product.
This suits a quantized graph: ranges and weights were then fitted to every row, and no encoding changes.
"""

from __future__ import annotations

from dataclasses import replace

from requant import ops
from requant.ir import Builder, Convert, Graph, Node
from requant.ir.types import same_axis, with_size
from requant.simplify.axes import channel_axis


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
        cut, op = read[node], node.op
        for index, axis in _operand_axes(node, cut.axis).items():
            if node.inputs[index] not in narrowed:
                inputs[index] = builder.add(replace(cut, axis=axis), inputs[index])
        if isinstance(op, ops.Reshape):
            op = ops.Reshape(with_size(op.shape, cut.axis, cut.infer(node.type).shape[cut.axis]))
        return builder.copy(replace(node, op=op), inputs)

    return builder.transform(graph, visit)


def _read_slices(graph: Graph) -> dict[Node, ops.Slice]:
    """For each node that could compute less, the one slice that all its readers need."""
    needs: dict[Node, set[ops.Slice | None]] = {node: {None} for node in graph.results}  # None is all of it.
    read: dict[Node, ops.Slice] = {}
    for node in reversed(graph.operations):
        cut = next(iter(needs[node])) if len(needs[node]) == 1 else None
        passed: dict[int, ops.Slice] = {}
        if cut is not None and (axes := _operand_axes(node, cut.axis)):
            read[node] = cut
            passed = {index: replace(cut, axis=axis) for index, axis in axes.items()}
        elif isinstance(node.op, ops.Slice) and _takes_few(node, node.op.axis):
            passed = {0: node.op}
        for index, operand in enumerate(node.inputs):
            needs.setdefault(operand, set()).add(passed.get(index))
    return read


def _takes_few(cut: Node, axis: int) -> bool:
    """Otherwise the copies that earlier slices make could cost more than they save."""
    taken, size = cut.shape[axis], cut.inputs[0].shape[axis]
    return isinstance(taken, int) and (not isinstance(size, int) or 2 * taken <= size)


def _operand_axes(node: Node, axis: int) -> dict[int, int]:
    """By operand, the axis to slice in place of the result's. Empty if the operator mixes that axis."""
    op, every = node.op, dict.fromkeys(range(len(node.inputs)), axis)
    match op:
        case ops.Elementwise() | Convert():
            axes = every
        case ops.AlongAxis(along) if along != axis:
            axes = every
        case ops.Reduce(reduced) if axis not in reduced:
            axes = every
        case ops.Linear() | ops.ChannelAffine() if channel_axis(node) != axis:
            axes = {0: axis}
        case ops.MatMul():
            axes = every if axis < node.rank - 2 else {axis - (node.rank - 2): axis}
        case ops.Permute(order):
            axes = {0: order[axis]}
        case ops.Reshape() if (same := same_axis(node.shape, node.inputs[0].shape, axis)) is not None:
            axes = {0: same}
        case _:
            axes = {}
    return {index: at for index, at in axes.items() if node.inputs[index].shape[at] != 1}
