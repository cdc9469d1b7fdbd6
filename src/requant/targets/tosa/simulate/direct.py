"""Compiled convolutions that read int16 images in place, without unrolling their windows.

The dense one serves processors with no exact int8 matrix product, where it is about three times as fast as float32.
Its inner loop is written as portable LLVM vectors, since no loop that numba vectorizes keeps a tile of sums in
registers. Importing this module imports numba.
"""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils
from numba.extending import intrinsic

from requant.numerics.encoding import Array
from requant.targets.tosa.jit import compiled

# A tile's sums fill 12 of AVX2's 16 registers.
ROWS, COLUMNS, _WIDTH = 6, 16, 8
# 510 products of int16 and int8, each at most 2^22, cannot leave int32.
_PAIRS_PER_RUN = 255
# The rows that meet each panel of weights while both are in the second-level cache.
_TILES_PER_BAND = 36


def _generate_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    x, starts, offsets, panel, sums, row_bytes, first, last = arguments
    i8, i16, i32, i64 = map(ir.IntType, (8, 16, 32, 64))
    vector = ir.VectorType

    def at(address: Any, index: Any, size: Any, type: Any) -> Any:
        return builder.inttoptr(builder.add(address, builder.mul(index, size)), type.as_pointer())

    def shuffled(value: Any, indices: list[int]) -> Any:
        return builder.shuffle_vector(value, value, vector(i32, len(indices))(indices))

    halves = range(COLUMNS // _WIDTH)
    rows = [builder.load(at(starts, i64(row), i64(8), i64)) for row in range(ROWS)]
    rows = [at(x, start, i64(2), i16) for start in rows]
    totals = [[cgutils.alloca_once_value(builder, vector(i32, _WIDTH)(None)) for _ in halves] for _ in rows]
    with cgutils.for_range(builder, last, start=first) as loop:
        offset = builder.load(at(offsets, loop.index, i64(8), i64))
        place = at(panel, loop.index, i64(2 * COLUMNS), vector(i8, 2 * _WIDTH))
        weights = [builder.load(builder.gep(place, [i64(half)]), align=1) for half in halves]
        for row, row_totals in zip(rows, totals, strict=True):
            pair = builder.load(builder.bitcast(builder.gep(row, [offset]), vector(i32, 1).as_pointer()), align=2)
            seen = builder.bitcast(shuffled(pair, [0] * _WIDTH), vector(i16, 2 * _WIDTH))
            for weight, total in zip(weights, row_totals, strict=True):
                # Multiply, then add neighbours: x86 has this as one instruction, pmaddwd.
                products = builder.mul(*(builder.sext(each, vector(i32, 2 * _WIDTH)) for each in (seen, weight)))
                paired = builder.add(*(shuffled(products, list(range(odd, 2 * _WIDTH, 2))) for odd in (0, 1)))
                builder.store(builder.add(builder.load(total), paired), total)
    wide = vector(i64, _WIDTH)
    for index, row_totals in enumerate(totals):
        for half, total in enumerate(row_totals):
            place = builder.gep(at(sums, i64(index), row_bytes, wide), [i64(half)])
            earlier = builder.select(builder.icmp_signed("==", first, i64(0)), wide(None), builder.load(place, align=8))
            builder.store(builder.add(earlier, builder.sext(builder.load(total), wide)), place, align=8)
    return context.get_dummy_value()


def _type_tile(
    _: Any, x: Any, starts: Any, offsets: Any, panel: Any, sums: Any, row_bytes: Any, first: Any, last: Any
) -> Any:
    """Add the pairs of terms `first` to `last` to one tile of sums. The first five arguments are addresses."""
    return numba.void(*[numba.int64] * 8), _generate_tile


_tile = intrinsic(_type_tile)


@compiled
def dense(x: Array, starts: Array, offsets: Array, panels: Array, sums: Array, start: int, stop: int) -> None:
    """sums[m, n] = the sum over k and j in (0, 1) of x[starts[m] + offsets[k] + j] * weight[n, k, j].

    `x` is flat int16, `panels` is the int8 weight as [n / COLUMNS, k, COLUMNS, 2], and `sums` is int64.
    It fills the tiles of ROWS rows from `start` to `stop`.
    """
    pairs = len(offsets)
    for band in range(start, stop, _TILES_PER_BAND):
        for panel in range(len(panels)):
            for first in range(0, pairs, _PAIRS_PER_RUN):
                for row in range(band * ROWS, min(band + _TILES_PER_BAND, stop) * ROWS, ROWS):
                    _tile(
                        x.ctypes.data,
                        starts.ctypes.data + 8 * row,
                        offsets.ctypes.data,
                        panels.ctypes.data + panel * panels.strides[0],
                        sums.ctypes.data + row * sums.strides[0] + 8 * COLUMNS * panel,
                        sums.strides[0],
                        first,
                        min(first + _PAIRS_PER_RUN, pairs),
                    )


@compiled
def depthwise(x: Array, weight: Array, steps: Array, sums: Array, start: int, stop: int) -> None:
    """Add to int32 `sums` [n, h, w, c] the products of padded int16 `x` and `weight` [h, w, c], for some rows of n * h.

    `steps` is the two strides and the two dilations.
    """
    _, height, width, channels = sums.shape
    for line in range(start, stop):
        image, row = divmod(line, height)
        for column in range(width):
            total = sums[image, row, column]
            for y in range(weight.shape[0]):
                for z in range(weight.shape[1]):
                    seen, factors = (
                        x[image, row * steps[0] + y * steps[2], column * steps[1] + z * steps[3]],
                        weight[y, z],
                    )
                    for channel in range(channels):
                        total[channel] += seen[channel] * factors[channel]
