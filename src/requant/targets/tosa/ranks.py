"""Give the tensors of a TOSA graph four axes, by leading ones.

Vela copies a tensor that is reshaped while another operator reads it too, even from [tokens, features] to the
[1, 1, tokens, features] of a convolution. With one rank throughout, most such reshapes are identities and vanish.
"""

from __future__ import annotations

from dataclasses import replace

from requant.ir import Builder, Graph, Node, Op, rewrite
from requant.targets.tosa import dialect as tosa

_RANK = 4


def unify_ranks(graph: Graph) -> Graph:
    return rewrite(graph, _promoted)


def _promoted(builder: Builder, node: Node) -> Node | None:
    missing = _RANK - node.rank
    # 48 bits cannot be reshaped.
    wide = isinstance(node.op, tosa.Rescale) and node.inputs[0].dtype is tosa.I48
    op = _with_leading_axes(node.op, missing) if missing > 0 and not wide else None
    if op is None:
        return None
    count = 1 if isinstance(op, tosa.Table) else len(node.inputs)
    operands = [builder.add(tosa.Reshape((1,) * missing + x.shape), x) for x in node.inputs[:count]]
    return builder.add(tosa.Reshape(node.shape), builder.add(op, *operands, *node.inputs[count:]))


def _with_leading_axes(op: Op, count: int) -> Op | None:
    match op:
        case tosa.Rescale() | tosa.Cast() | tosa.Clamp() | tosa.Table() | tosa.Unary() | tosa.Binary() | tosa.Mul():
            return op
        case tosa.Reduce() | tosa.Concat() | tosa.Reverse():
            return replace(op, axis=op.axis + count)
        case tosa.Transpose(order):
            return tosa.Transpose((*range(count), *(axis + count for axis in order)))
        case tosa.Slice(start, size):
            return tosa.Slice((0,) * count + start, (1,) * count + size)
        case tosa.Pad(amounts, value):
            return tosa.Pad(((0, 0),) * count + amounts, value)
        case tosa.Tile(multiples):
            return tosa.Tile((1,) * count + multiples)
    return None
