"""Real numbers to plain integers, in fixed point. It needs no table, and is exact for every code."""

from __future__ import annotations

import math

from requant import ops
from requant.ir import Node
from requant.targets.tosa.dialect import I32
from requant.targets.tosa.lower.emitter import Emitter, lowers

_BITS = 28  # Of the fixed-point number, beside its sign.

# A float32 scale misses a whole number by up to 2**-23 of the range. So many units short of one count as reaching it.
_TOLERANCE = 1 << (_BITS - 22)


@lowers(ops.ToInteger)
def to_integer(emit: Emitter, node: Node, op: ops.ToInteger, x: Node) -> Node:
    given = node.inputs[0].encoding
    fraction = min(_BITS - math.ceil(math.log2(given.scale * 2**given.bits)), _BITS)
    if 1 << max(fraction, 0) <= 4 * _TOLERANCE:  # A step spans many whole numbers.
        return emit.rescale(x, min(given.scale, 2.0 ** (_BITS - given.bits)), I32, input_zp=given.zero_point)
    fixed, half = emit.widen(x, given.zero_point, given.scale * 2**fraction), 1 << (fraction - 1)

    def nearest(offset: Node | int, dropped: int = fraction) -> Node:
        return emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.binary("ADD", fixed, offset), dropped)

    floor, ceil = nearest(_TOLERANCE - half), nearest(half - _TOLERANCE)
    if op.rounding != "round":
        trunc = emit.binary("ADD", emit.binary("MAXIMUM", floor, 0), emit.binary("MINIMUM", ceil, 0))
        return {"floor": floor, "ceil": ceil, "trunc": trunc}[op.rounding]
    if not math.isclose(steps := 0.5 / given.scale, round(steps), rel_tol=1e-6):
        return emit.binary("ARITHMETIC_RIGHT_SHIFT", fixed, fraction)
    # Some codes are ties. They go up only from an odd number.
    pairs = nearest(_TOLERANCE - 2 * half, fraction + 1)
    odd = emit.binary("SUB", floor, emit.binary("LOGICAL_LEFT_SHIFT", pairs, 1))
    return nearest(emit.binary("SUB", emit.mul(odd, emit.scalar(2 * _TOLERANCE, odd)), _TOLERANCE))
