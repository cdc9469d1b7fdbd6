"""Softmax along the last axis."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Node
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I16
from requant.targets.tosa.lower.emitter import Emitter
from requant.targets.tosa.lower.logic import gate
from requant.targets.tosa.lower.reduce import extremes, row_sums
from requant.targets.tosa.lower.registry import lowers


@lowers(ops.Softmax)
def softmax(emit: Emitter, node: Node, x: Node, keep: Node | None = None) -> Node:
    if keep is not None:
        x = emit.extreme("MINIMUM", x, gate(emit, keep, x.dtype))
    below = emit.binary("SUB", emit.widen(x), emit.widen(extremes(emit, x, (x.rank - 1,))))
    index = emit.rescale(below, node.inputs[0].encoding.scale * 2**15 / 12, I16, bound=2**x.dtype.bits)
    knots = np.arange(-256, 257) / 256
    weights = emit.lookup(index, np.rint(32767 * np.exp(12 * np.minimum(knots, 0))))
    if keep is not None:
        weights = emit.extreme("MINIMUM", weights, emit.clamp(gate(emit, keep, I16), 0, 32767))
    sums = emit.binary("MAXIMUM", row_sums(emit, weights), 32767)
    zeros = emit.add(tosa.Unary("CLZ"), sums)
    mantissa = emit.binary("SUB", emit.binary("LOGICAL_LEFT_SHIFT", sums, emit.binary("SUB", zeros, 1)), 3 << 29)
    inverse = emit.lookup(emit.rescale(mantissa, 2**-14, I16, bound=2**29), np.rint(32767 / (1.5 + knots / 2)))
    inverse = emit.binary(
        "ARITHMETIC_RIGHT_SHIFT", emit.widen(inverse), emit.binary("SUB", emit.scalar(17, zeros), zeros)
    )
    product = emit.mul(weights, emit.rescale(inverse, 1, I16, bound=2**15))
    return emit.encode(product, 1 / (32767 * 2**14), node.encoding, bound=2**30)
