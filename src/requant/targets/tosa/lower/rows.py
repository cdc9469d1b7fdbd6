"""Sums along the last axis that cannot overflow, and small tools for the figures that rows are scaled by."""

from __future__ import annotations

import math

from requant.ir import Node
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I16
from requant.targets.tosa.lower.emitter import Emitter
from requant.targets.tosa.lower.reduce import row_sums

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
    length = next((size for size in range(longest, longest // 8, -1) if count % size == 0), longest)
    blocks = -(-count // length)
    padded = emit.pad(x, x.rank - 1, 0, blocks * length - count, 0)
    sums = row_sums(emit, emit.reshape(padded, (x.type.size // count, blocks, length)))
    shift = (-(-blocks * length // longest) - 1).bit_length()
    sums = emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.reshape(sums, (*x.shape[:-1], blocks)), shift)
    return row_sums(emit, sums), 1 << shift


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
