"""The quotient of two tensors. Dividing by zero saturates, and 0 / 0 is 0."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Node
from requant.numerics.tables import HIGHEST, limit_steps, sample
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16
from requant.targets.tosa.lower import floating
from requant.targets.tosa.lower.emitter import Emitter, lowers
from requant.targets.tosa.lower.rows import leading_zeros, power_of_two


@lowers(ops.Div)
def divide(emit: Emitter, node: Node, op: ops.Div, a: Node, b: Node) -> Node:
    (top, bottom), to = (operand.encoding for operand in node.inputs), node.encoding
    step = top.scale / bottom.scale
    if a.dtype is b.dtype is I8 and to.bits == 8:
        # One table holds every divisor's reciprocal. It stops where one step of `a` spans the result's range.
        largest, codes = max(map(abs, to.range)), np.arange(-128, 128)
        with np.errstate(divide="ignore"):
            wanted = HIGHEST * np.clip(step / largest / (codes - bottom.zero_point), -1, 1)
        inverse = emit.lookup(emit.rescale(b, 256, I16), limit_steps(sample(256 * codes, wanted), 0))
        product = emit.mul(emit.rescale(a, 1, I16, input_zp=top.zero_point), inverse)
        return emit.encode(product, largest / HIGHEST, to, bound=255 * HIGHEST)

    # Both sides gain the power of two that brings |b| to from 2**15 to 2**16, and a table inverts half of that.
    a, b = (emit.rescale(x, 1, I16, input_zp=given.zero_point) for x, given in ((a, top), (b, bottom)))
    size = emit.add(tosa.Unary("ABS"), emit.widen(b))
    power = power_of_two(emit, emit.binary("SUB", leading_zeros(emit, size), 16))
    index = emit.rescale(emit.mul(b, power), 1 / 2, I16, bound=2**16)
    upper = floating.power_table(-1, 2**14)[256:]
    inverse = emit.lookup(index, np.concatenate([-upper[:1:-1], [0], upper]))

    # So far a divisor of 0 acts as one step. Where it is, `a` is first made far larger.
    boost = emit.rescale(emit.binary("SUB", emit.scalar(1, size), size), 2**14, I16, bound=HIGHEST)
    boosted = emit.mul(a, emit.clamp(boost, 1, 2**14 - 1))
    a = emit.rescale(boosted, 1, I16, bound=2**29 - 1)
    return floating.product(emit, a, power, inverse, step / 2**15 / HIGHEST, to)
