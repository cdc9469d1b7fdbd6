"""Reductions along a last axis of any length, and small steps written so that Vela fuses them."""

from __future__ import annotations

import math

from requant.ir import Node
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I16
from requant.targets.tosa.lower.emitter import Emitter
from requant.targets.tosa.lower.reduce import LONGEST_TRANSPOSED, extremes, row_sums

LARGEST_TOTAL = 2**30


def as_rows(emit: Emitter, x: Node) -> Node:
    """With a rank that the chip works on as it is."""
    if 2 <= x.rank <= 3 or (x.rank == 4 and x.shape[0] == 1):
        return x
    return emit.reshape(x, (math.prod(x.shape[:-2]), math.prod(x.shape[-2:-1]), x.shape[-1]))


def row_total(emit: Emitter, x: Node, peak: int) -> tuple[Node, int]:
    """The sums of terms no larger than `peak`, within LARGEST_TOTAL, and the power of two that they were divided by.

    Longer rows are summed in blocks, and only the blocks' sums are rounded.
    """
    count, longest = x.shape[-1], LARGEST_TOTAL // peak
    if count <= longest:
        return row_sums(emit, x), 1
    blocks = _in_blocks(emit, x, longest, 0)
    shift = (-(-blocks.shape[1] * blocks.shape[2] // longest) - 1).bit_length()
    sums = emit.reshape(row_sums(emit, blocks), (*x.shape[:-1], blocks.shape[1]))
    return row_sums(emit, emit.binary("ARITHMETIC_RIGHT_SHIFT", sums, shift)), 1 << shift


def row_largest(emit: Emitter, x: Node) -> Node:
    """Of int8 or int16. Ethos-U55 cannot transpose a very long row, so that is taken in blocks."""
    if x.shape[-1] > LONGEST_TRANSPOSED:
        blocks = _in_blocks(emit, x, LONGEST_TRANSPOSED, x.dtype.bounds[0])
        x = emit.reshape(extremes(emit, blocks, (2,)), (*x.shape[:-1], blocks.shape[1]))
    return extremes(emit, x, (x.rank - 1,))


def _in_blocks(emit: Emitter, x: Node, longest: int, fill: int) -> Node:
    """As [rows, blocks, length]. Padding costs a copy, so the length divides the row if it can."""
    count = x.shape[-1]
    blocks = -(-count // longest)
    blocks = next((number for number in range(blocks, 8 * blocks) if count % number == 0), blocks)
    padded = emit.pad(x, x.rank - 1, 0, -count % blocks, fill)
    return emit.reshape(padded, (x.type.size // count, blocks, padded.shape[-1] // blocks))


def leading_zeros(emit: Emitter, x: Node) -> Node:
    return emit.add(tosa.Unary("CLZ"), x)


def power_of_two(emit: Emitter, exponent: Node) -> Node:
    """In int16, where 2**15 saturates."""
    return emit.rescale(emit.binary("LOGICAL_LEFT_SHIFT", emit.scalar(1, exponent), exponent), 1, I16, bound=2**16)


def widened(emit: Emitter, x: Node, factor: int = 1) -> Node:
    """A table's int16 result times `factor`, in int32. A RESCALE here would cost Ethos-U55 its table unit."""
    return emit.mul(x, emit.scalar(factor, x, I16))


def difference(emit: Emitter, a: Node, b: Node, ratio: float, *, apart: bool = False) -> Node:
    """(a - b) * ratio in int16, as one pass.

    Vela fuses no step that has two readers. `apart` doubles both sides, so that it shares none with a plain one.
    """
    factor = 2 if apart else 1
    wide = emit.binary("SUB", emit.widen(a, factor=factor), emit.widen(b, factor=factor))
    return emit.rescale(wide, ratio / factor, I16, bound=factor * 2**a.dtype.bits)


def along_depth(emit: Emitter, figures: Node) -> Node:
    """One figure a row, side by side. The chip takes as long for one channel as for eight."""
    return emit.reshape(figures, (1, figures.type.size))
