"""The product of two tensors."""

from __future__ import annotations

import math

from requant import ops
from requant.ir import Node
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8
from requant.targets.tosa.lower.emitter import Emitter, lowers
from requant.targets.tosa.lower.movement import expanded

_DEEPEST = 2**15  # So many products of two bytes fill an int32.


def _depth(node: Node, bits: int, chip: Chip) -> str | None:
    if node.inputs[0].shape[-1] > _DEEPEST and (bits == 8 or not chip.wide_matmul):
        return f"a sum of over {_DEEPEST:,} products could overflow its 32 bits"
    return None


@lowers(ops.MatMul, limit=_depth)
def matmul(emit: Emitter, node: Node, op: ops.MatMul, a: Node, b: Node) -> Node:
    left, right = (operand.encoding for operand in node.inputs)
    batch, depth = node.shape[:-2], a.shape[-1]
    # Where the right side is shared by the last batch axes, as by grouped query heads, those join the left's rows.
    kept = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if size != 1), default=0)
    a = expanded(emit, a, (*batch, *a.shape[-2:]))
    b = expanded(emit, b, (*batch[:kept], *b.shape[kept:]))
    count = math.prod(batch[:kept])
    a, b = emit.reshape(a, (count, a.type.size // count // depth, depth)), emit.reshape(b, (count, *b.shape[-2:]))
    step, bound = left.scale * right.scale, depth * (255**2 if a.dtype is I8 else 2**30)
    if a.dtype is I8 or emit.chip.wide_matmul:
        total = emit.add(tosa.MatMul(left.zero_point, right.zero_point), a, b)
    else:
        dropped = max((depth - 1).bit_length() + 1, 8)
        total, step, bound = _by_bytes(emit, a, b, dropped), step * 2**dropped, 2**30
    return emit.reshape(emit.encode(total, step, node.encoding, bound=bound), node.shape)


def _by_bytes(emit: Emitter, a: Node, b: Node, dropped: int) -> Node:
    """An int16 product from four of int8. It is shifted right by `dropped`, to fit 30 bits."""
    total = None
    for left, left_zp, left_shift in _bytes(emit, a):
        for right, right_zp, right_shift in _bytes(emit, b):
            part = emit.add(tosa.MatMul(left_zp, right_zp), left, right)
            if shift := left_shift + right_shift - dropped:
                part = emit.binary("LOGICAL_LEFT_SHIFT" if shift > 0 else "ARITHMETIC_RIGHT_SHIFT", part, abs(shift))
            total = part if total is None else emit.binary("ADD", total, part)
    assert total is not None
    return total


def _bytes(emit: Emitter, x: Node) -> list[tuple[Node, int, int]]:
    """The signed high byte and the unsigned low one, each as (int8 codes, zero point, place)."""
    centred = emit.binary("SUB", emit.widen(x), 128)
    high = emit.rescale(centred, 2**-8, I8, bound=2**16)  # Rounding to nearest, so this is x >> 8.
    low = emit.rescale(emit.binary("SUB", centred, emit.widen(high, factor=256)), 1, I8, bound=128)
    return [(high, 0, 8), (low, -128, 0)]
