"""Softmax and its logarithm, along the last axis.

Each element's distance below its row's largest indexes a 16-bit table of exp, which gives its weight. The largest
weighs 2**15 - 1, so the weights' sum is never small, whatever the scale of the input.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from requant import ops
from requant.ir import Node
from requant.numerics.encoding import Array
from requant.numerics.tables import CELL, HIGHEST, LOWEST, tabulate
from requant.targets.tosa.dialect import I16
from requant.targets.tosa.lower import floating
from requant.targets.tosa.lower.emitter import Emitter, lowers
from requant.targets.tosa.lower.logic import gate
from requant.targets.tosa.lower.reduce import as_rows, row_largest, row_sums, row_total

# One index of each table, in nats. At the lowest index both round to 0.
_STEP = 11.25 / 2**15
_TAIL_BITS = 7  # The tail is the weights below 2**-7 of the largest, and has that many bits more.
_TAIL_STEP = _TAIL_BITS * math.log(2) / (76 * CELL)  # It starts on a knot.

# Past this length, by the result's width, weights that round to 0 add up to a part of the sum that shows.
_LONG_ROW = {8: 4096, 16: 1024}
# Up to this length one table follows the reciprocal of the sum to a quarter of an 8-bit step.
_SHORT_ROW = 21


@cache
def _exp_table(step: float, gain: int) -> Array:
    entries = tabulate(lambda index: HIGHEST * np.minimum(gain * np.exp(step * index), 1), LOWEST, 0)
    entries[0], entries[256:] = 0, HIGHEST
    return entries


class _Row:
    """The distances below the largest element that `keep` leaves."""

    def __init__(self, emit: Emitter, node: Node, x: Node, keep: Node | None = None) -> None:
        self.emit, self.scale, self.length = emit, node.inputs[0].encoding.scale, x.shape[-1]
        self.long = self.length > _LONG_ROW[node.encoding.bits]
        # A mask broadcasts against the shape that it was made for.
        x, self.keep = as_rows(emit, x) if keep is None else x, keep
        if keep is not None:
            limits = gate(emit, keep, x.dtype)
            if limits.is_constant and emit.chip.u55_backend and limits.shape != x.shape:
                # The same values, but in SRAM: a broadcast constant is read from flash again for each repeat.
                limits = emit.rescale(limits, 2, x.dtype)
            x = emit.extreme("MINIMUM", x, limits)
        self.x, self.largest = x, row_largest(emit, x)

    def distances(self, step: float) -> Node:
        """In int16. Masked places have the lowest."""
        emit = self.emit
        below = emit.difference(self.x, self.largest, self.scale / step, apart=step != _STEP)
        if self.keep is None:
            return below
        # Limits of their own, or Vela would fuse neither use.
        return emit.extreme("MINIMUM", below, emit.clamp(gate(emit, self.keep, I16), LOWEST, 0))

    def weights(self) -> Node:
        return self.emit.lookup(self.distances(_STEP), _exp_table(_STEP, 1))

    def total(self) -> tuple[Node, int]:
        """Of the weights, and the power of two that it was divided by. It is at least the largest weight."""
        emit = self.emit
        if self.long:
            floor = 2**15 >> _TAIL_BITS
            head, step = row_total(emit, emit.clamp(self.weights(), floor, HIGHEST), HIGHEST)
            small = emit.lookup(self.distances(_TAIL_STEP), _exp_table(_TAIL_STEP, 1 << _TAIL_BITS))
            tail = emit.binary("ARITHMETIC_RIGHT_SHIFT", row_total(emit, small, HIGHEST)[0], _TAIL_BITS)
            total = emit.binary("ADD", emit.binary("SUB", head, floor * self.length // step), tail)
        else:
            total, step = row_total(emit, self.weights(), HIGHEST)
        return total if self.keep is None and not self.long else emit.binary("MAXIMUM", total, HIGHEST // step), step


@lowers(ops.Softmax)
def softmax(emit: Emitter, node: Node, op: ops.Softmax, x: Node, keep: Node | None = None) -> Node:
    row, to = _Row(emit, node, x, keep), node.encoding
    weights = row.weights()
    coarse = to.scale > 2**-16.1  # Then a reciprocal with 15 fraction bits is good to about a step.
    if coarse and to.bits == 8 and row.length <= _SHORT_ROW:
        one = 256 // row.length * CELL
        index = emit.rescale(row_sums(emit, weights), one / HIGHEST, I16, bound=row.length * HIGHEST)
        inverse = emit.lookup(index, floating.power_table(-1, min(one, HIGHEST)))
        return emit.reshape(emit.encode(emit.mul(weights, inverse), HIGHEST**-2, to, bound=HIGHEST**2), node.shape)
    total, step = row.total()
    factor = floating.reciprocal(emit, emit.along_depth(total), HIGHEST // step, (row.length + 1) * HIGHEST // step)
    if coarse:
        return emit.reshape(floating.times_rounded(emit, weights, 1 / step, factor, step / HIGHEST, to), node.shape)
    return emit.reshape(floating.times(emit, weights, 1 / step, factor, to), node.shape)


@lowers(ops.LogSoftmax)
def log_softmax(emit: Emitter, node: Node, op: ops.LogSoftmax, x: Node) -> Node:
    """The distance less the logarithm of the sum. Both lower the result, so either may saturate where it does."""
    row, to = _Row(emit, node, x), node.encoding
    total, divisor = row.total()
    step = to.scale / (128 if to.bits == 8 else 1)
    octaves = floating.log2(emit, total, HIGHEST / divisor)
    logarithm = emit.rescale(octaves, math.log(2) / 2**14 / step, I16, bound=2**20)
    result = emit.binary("SUB", emit.widen(row.distances(step)), emit.widen(logarithm))
    return emit.reshape(emit.encode(result, step, to, bound=2**16), node.shape)
