"""Run the row-wise layers of a laid-out graph on a piece of the rows at a time, and attention on a few heads.

Vela reads a tensor that does not fit the SRAM from DRAM many times over, and never cuts tokens itself. It schedules
depth first, so each piece passes through a whole run of layers before the next starts. Slices and the joining
concatenation cost nothing there. Only operators that treat each row alone are cut, so no integer changes.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from requant import ops
from requant.ir import Builder, Convert, Graph, Node
from requant.ops.elementwise import Elementwise
from requant.ops.normalize import AlongAxis

# An axis, and the number of pieces along it.
Cut = tuple[int, int]

_TILED = Elementwise | Convert | AlongAxis | ops.ChannelAffine | ops.Linear | ops.MatMul


def tile_tokens(graph: Graph, most_bytes: int) -> Graph:
    """Runs with a linear layer, so that each such layer reads at most `most_bytes`.

    Each piece reads the weights again, which only 16-bit arithmetic is slow enough to hide. So 8-bit layers stay
    whole, unless one of them is too large itself.
    """
    narrow = [x for x in graph.operations if isinstance(x.op, ops.Linear) and x.inputs[0].encoding.bits == 8]
    whole = set(narrow) if all(x.inputs[0].type.bytes <= most_bytes for x in narrow) else set()

    def token_axis(node: Node) -> int | None:
        long = [axis for axis, size in enumerate(node.shape[:-1]) if size > 1]
        return long[0] if len(long) == 1 and not (isinstance(node.op, ops.MatMul) or node in whole) else None

    def needed(node: Node) -> int:
        return -(-node.inputs[0].type.bytes // most_bytes) if isinstance(node.op, ops.Linear) else 1

    return _in_pieces(graph, _plan(graph, token_axis, needed))


def tile_heads(graph: Graph, most_bytes: int) -> Graph:
    """Runs with a softmax between batched products, so that each softmax reads at most `most_bytes`, or one head."""

    def head_axis(node: Node) -> int | None:
        return next((axis for axis, size in enumerate(node.shape[:-2]) if size > 1), None)

    def needed(node: Node) -> int:
        axis = head_axis(node)
        if not isinstance(node.op, ops.Softmax) or axis is None:
            return 1
        together = max(most_bytes * node.shape[axis] // node.type.bytes, 1)
        return int(-(-node.shape[axis] // together))

    return _in_pieces(graph, _plan(graph, head_axis, needed))


def _plan(graph: Graph, axis_of: Callable[[Node], int | None], needed: Callable[[Node], int]) -> dict[Node, Cut]:
    """A run is a connected set of operators with the same rows. It takes the most pieces that any of them needs."""
    tiled = (node for node in graph.operations if node.is_real and isinstance(node.op, _TILED))
    axes = {node: axis for node in tiled if (axis := axis_of(node)) is not None and node.operand_axes(axis)}
    plan: dict[Node, Cut] = {}
    while axes:
        first, axis = axes.popitem()
        run = [first]
        for node in run:
            for other in (*node.inputs, *graph.readers[node]):
                if axes.get(other) == axis and other.shape[axis] == first.shape[axis]:
                    del axes[other]
                    run.append(other)
        if (count := min(max(map(needed, run)), first.shape[axis])) > 1:
            plan.update(dict.fromkeys(run, (axis, count)))
    return plan


def _in_pieces(graph: Graph, plan: dict[Node, Cut]) -> Graph:
    if not plan:
        return graph
    builder = Builder(graph.stage)
    pieces: dict[Node, list[Node]] = {}

    def visit(node: Node, operands: list[Node]) -> Node:
        if node not in plan:
            return builder.copy(node, operands)
        axis, count = plan[node]
        size, cut = node.shape[axis], [node.inputs[index] for index in node.operand_axes(axis) or ()]

        def piece(old: Node, whole: Node, index: int, start: int, stop: int) -> Node:
            if old not in cut:
                return whole
            if plan.get(old) == plan[node]:
                return pieces[old][index]
            return builder.add(ops.Slice(axis, start, stop), whole)

        bounds = pairwise(-(-size * index // count) for index in range(count + 1))
        pieces[node] = [
            builder.copy(node, [piece(*pair, index, *span) for pair in zip(node.inputs, operands, strict=True)])
            for index, span in enumerate(bounds)
        ]
        return builder.add(ops.Concat(axis), *pieces[node])

    return builder.transform(graph, visit)
