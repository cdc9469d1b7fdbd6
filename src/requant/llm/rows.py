"""Drop the batch axis outside attention.

The HTP's linear layers take two axes, so each would sit between reshapes. Its compiler's time goes with their number.
"""

from __future__ import annotations

from dataclasses import replace

from requant.ir import Builder, Graph, Node
from requant.ops import Linear, Move, Permute, Reshape, SingleAxis
from requant.ops.elementwise import Elementwise
from requant.ops.spatial import CHANNELS_LAST


def as_rows(graph: Graph) -> Graph:
    builder = Builder(graph.stage)

    def restored(old: Node, new: Node) -> Node:
        return builder.add(Reshape(old.shape), new)

    def visit(node: Node, operands: list[Node]) -> Node:
        op = node.op
        if op == Permute(CHANNELS_LAST) and node.shape[0] == 1:
            # Keys with no rotary embedding. onnxruntime takes this order for an image's, and moves it out of its Q/DQ.
            keys = builder.add(Reshape((node.shape[3], node.shape[1] * node.shape[2])), *operands)
            return builder.add(Permute((1, 0)), keys)
        if not (node.rank == 3 and node.shape[0] == 1 and _takes_rows(node)):
            return builder.copy(node, list(map(restored, node.inputs, operands)))
        rows = (builder.add(Reshape(x.shape[1:]), x) if x.rank == 3 else x for x in operands)
        return builder.add(replace(op, axis=op.axis - 1) if isinstance(op, SingleAxis) else op, *rows)

    made = builder.replay(graph, visit)
    return builder.finish({name: restored(node, made[node]) for name, node in graph.outputs.items()})


def _takes_rows(node: Node) -> bool:
    """Whether it computes, and only carries the batch axis along."""
    batch = node.operand_axes(0) or {}
    computes = isinstance(node.op, Linear | Elementwise | SingleAxis) and not isinstance(node.op, Move)
    return computes and {node.inputs[index].rank for index in batch} == {3}
