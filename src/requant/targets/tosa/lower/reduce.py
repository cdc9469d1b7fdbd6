"""Sums, means, extremes and their positions."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from requant import ops
from requant.ir import DType, Node
from requant.numerics.encoding import Codes, Encoding
from requant.ops import Window
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import MAX_KERNEL_HEIGHT, Chip
from requant.targets.tosa.dialect import I8, I16, I32
from requant.targets.tosa.lower.convolution import Filter, convolve
from requant.targets.tosa.lower.emitter import Emitter, lowers
from requant.targets.tosa.lower.short_means import short_mean

LARGEST_TOTAL = 2**30
_SMALLEST_POOLED_PLANE = 32
_FEWEST_ROWS = 16  # Transposed, fewer rows do not fill a brick of channels.
_LONGEST_SUM = 2**14  # Of int16 codes, this many stay within 2**29.
_LONGEST_AXIS = 2**16
_LONGEST_TRANSPOSED = 2**14  # Ethos-U55 refuses to transpose much longer axes.
_FOLDED_ROW = 64
_ARGMAX_DEPTH = 127  # Ethos-U55's.


@lowers(ops.Sum, ops.Mean)
def total(emit: Emitter, node: Node, op: ops.Sum | ops.Mean, x: Node) -> Node:
    axes = op.axes
    if not node.is_real:
        return emit.reshape(emit.add(tosa.Reduce("REDUCE_SUM", 1), emit.widen(_rows(emit, x, axes))), node.shape)
    given, count = node.inputs[0].encoding, math.prod(x.shape[axis] for axis in axes)
    step = given.scale / count if isinstance(op, ops.Mean) else given.scale
    if (image := _as_image(emit, x, axes)) is not None:
        return emit.reshape(_pooled(emit, image, given.zero_point, step, node.encoding), node.shape)
    # A pool rounds to its operand's step, which would drop the small terms of a 16-bit sum.
    pools = x.dtype is I8 or isinstance(op, ops.Mean)
    if pools and (mean := short_mean(emit, x, axes, given.zero_point, step, node.encoding)):
        return emit.reshape(mean, node.shape)

    rows, zero_point = _rows(emit, x, axes), given.zero_point
    while rows.shape[1] > _LONGEST_SUM:
        # Means of blocks, kept at 16 bits, which is 7 more than an int8 operand has.
        blocks = -(-rows.shape[1] // _LONGEST_SUM)
        length = -(-rows.shape[1] // blocks)
        padded = emit.reshape(
            emit.pad(rows, 1, 0, blocks * length - rows.shape[1], zero_point), (rows.shape[0] * blocks, length)
        )
        ratio = (128 if rows.dtype is I8 else 1) / length
        means = emit.rescale(row_sums(emit, padded, zero_point), ratio, I16, bound=length * 2**15)
        rows, zero_point, step = emit.reshape(means, (rows.shape[0], blocks)), 0, step / ratio
    bound = rows.shape[1] * (255 if rows.dtype is I8 else 2**15)
    return emit.reshape(emit.encode(row_sums(emit, rows, zero_point), step, node.encoding, bound=bound), node.shape)


def row_sums(emit: Emitter, x: Node, zero_point: int = 0) -> Node:
    """Along the last axis, in int32."""
    return emit.add(tosa.Reduce("REDUCE_SUM", x.rank - 1), emit.widen(x, zero_point))


def as_rows(emit: Emitter, x: Node) -> Node:
    """With a rank that the chip works on as it is. Many small matrices become one, which transposes faster."""
    if x.rank > 2 and 1 < x.shape[-2] < _FEWEST_ROWS <= math.prod(x.shape[:-2]):
        return emit.reshape(x, (x.type.size // x.shape[-1], x.shape[-1]))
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
    blocks = _in_blocks(emit, x, longest)
    shift = (-(-blocks.shape[1] * blocks.shape[2] // longest) - 1).bit_length()
    sums = emit.reshape(row_sums(emit, blocks), (*x.shape[:-1], blocks.shape[1]))
    return row_sums(emit, emit.binary("ARITHMETIC_RIGHT_SHIFT", sums, shift)), 1 << shift


def row_largest(emit: Emitter, x: Node) -> Node:
    return extremes(emit, x, (x.rank - 1,))


def _in_blocks(emit: Emitter, x: Node, longest: int) -> Node:
    """As [rows, blocks, length]. Padding costs a copy, so the length divides the row if it can."""
    count = x.shape[-1]
    blocks = -(-count // longest)
    blocks = next((number for number in range(blocks, 8 * blocks) if count % number == 0), blocks)
    padded = emit.pad(x, x.rank - 1, 0, -count % blocks, 0)
    return emit.reshape(padded, (x.type.size // count, blocks, padded.shape[-1] // blocks))


def _rows(emit: Emitter, x: Node, axes: tuple[int, ...]) -> Node:
    count = math.prod(x.shape[axis] for axis in axes)
    return emit.reshape(emit.move_last(x, axes), (x.type.size // count, count))


def _adjacent(x: Node, axes: tuple[int, ...]) -> tuple[int, int, int] | None:
    """x's shape as [before, reduced, after], if no kept axis lies between the reduced ones."""
    long = [axis for axis in axes if x.shape[axis] > 1]
    first, last = long[0], long[-1] + 1
    if any(x.shape[axis] > 1 and axis not in axes for axis in range(first, last)):
        return None
    return math.prod(x.shape[:first]), math.prod(x.shape[first:last]), math.prod(x.shape[last:])


def _as_image(emit: Emitter, x: Node, axes: tuple[int, ...]) -> Node | None:
    """x as NHWC whose plane is to be summed, where pooling beats a transpose and REDUCE_SUM."""
    sizes = _adjacent(x, axes)
    if sizes is None or sizes[0] > 1 or sizes[2] == 1 or sizes[1] > _LONGEST_AXIS:
        return None
    if x.rank == 4 and axes == (1, 2) and 1 < x.shape[1] <= MAX_KERNEL_HEIGHT and x.shape[2] > 1:
        return x
    return emit.reshape(x, (1, *sizes)) if x.dtype is I16 else None


def _pooled(emit: Emitter, x: Node, zero_point: int, step: float, result: Encoding) -> Node:
    """AVG_POOL2D rounds to its operand's step, which loses too much at 8 bits unless the result has that step.

    Otherwise a depthwise layer sums a small int8 plane. Of a large one it averages the columns, with 7 more bits.
    """
    _, height, width, channels = x.shape
    small = height * width < _SMALLEST_POOLED_PLANE
    # Ethos-U55 pools a large plane more slowly than it does both steps.
    if x.dtype is I8 and math.isclose(step * height * width, result.scale) and (small or not emit.chip.u55_backend):
        mean = emit.add(tosa.AvgPool2d((height, width), input_zp=zero_point, output_zp=zero_point), x)
        return emit.encode(mean, result.scale, result, input_zp=zero_point)
    if x.dtype is I8 and small:
        return convolve(emit, x, zero_point, Filter.summing(channels, Window((height, width)), step), result)
    if x.dtype is I8:
        finer = Encoding.per_tensor(Codes.full(16), 2**-7)
        x = convolve(emit, x, zero_point, Filter.summing(channels, Window((height, 1)), 1 / height), finer)
        step /= 128
    return emit.encode(emit.add(tosa.AvgPool2d((x.shape[1], width)), x), step * height * width, result)


def _wide_extreme(node: Node, bits: int, chip: Chip) -> str | None:
    plain = node.inputs[0].dtype not in (DType.FLOAT, DType.BOOL)
    if plain and not chip.wide_extremes:
        return f"{chip.name} cannot take the largest or smallest of 32-bit integers"
    return None


@lowers(ops.Amax, ops.Amin, limit=_wide_extreme)
def extreme(emit: Emitter, node: Node, op: ops.Amax | ops.Amin, x: Node) -> Node:
    name: Literal["REDUCE_MAX", "REDUCE_MIN"] = "REDUCE_MAX" if isinstance(op, ops.Amax) else "REDUCE_MIN"
    return emit.reshape(extremes(emit, x, op.axes, name), node.shape)


def extremes(
    emit: Emitter, x: Node, axes: tuple[int, ...], name: Literal["REDUCE_MAX", "REDUCE_MIN"] = "REDUCE_MAX"
) -> Node:
    """Over `axes`, which stay with size 1. The chip reduces the last axis five times slower than any other."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if list(x.shape) == shape:
        return x
    sizes = _adjacent(x, axes)
    if sizes is not None and sizes[2] == 1 and _folds(emit.chip, *sizes[:2]):
        return emit.reshape(extremes(emit, _folded(emit, emit.reshape(x, sizes[:2]), name), (1,), name), shape)
    axis = max(axes, key=lambda axis: x.shape[axis])
    if x.shape[axis] > _LONGEST_TRANSPOSED:
        starts = range(0, x.shape[axis], _LONGEST_TRANSPOSED)
        pieces = (emit.slice(x, axis, start, min(start + _LONGEST_TRANSPOSED, x.shape[axis])) for start in starts)
        return extremes(emit, emit.concat([extremes(emit, piece, axes, name) for piece in pieces], axis), axes, name)
    if math.prod(x.shape[other] for other in axes) > _LONGEST_TRANSPOSED:
        return extremes(emit, extremes(emit, x, (axis,), name), axes, name)
    if x.rank <= 4 and len(axes) == 1:
        # With no reshape, which Vela would copy for: x usually has another reader.
        if axis == x.rank - 1 and x.rank > 1 and x.shape[-2] > 1:
            swapped = emit.transpose(x, (*range(axis - 1), axis, axis - 1))
            return emit.reshape(emit.add(tosa.Reduce(name, axis - 1), swapped), shape)
        if axis == x.rank - 2 or x.type.size == x.shape[axis]:
            return emit.add(tosa.Reduce(name, axis), x)
    if sizes is not None and sizes[2] > 1:
        columns = emit.reshape(x, sizes)
    else:
        rows = _rows(emit, x, axes)
        columns = emit.reshape(emit.transpose(rows, (1, 0)), (1, rows.shape[1], rows.shape[0]))
    return emit.reshape(emit.add(tosa.Reduce(name, 1), columns), shape)


def _folds(chip: Chip, count: int, length: int) -> bool:
    """Whether so many rows of this length are too few or too long to transpose. Ethos-U85's cost is quadratic."""
    longest = 512 if count < _FEWEST_ROWS else _LONGEST_TRANSPOSED if chip.u55_backend else 1024
    return length > longest and count < _LONGEST_AXIS


def _folded(emit: Emitter, rows: Node, name: Literal["REDUCE_MAX", "REDUCE_MIN"]) -> Node:
    """Short rows with the same extremes, made with no transpose."""
    count, length = rows.shape
    whole = length - length % _FOLDED_ROW
    blocks = emit.reshape(emit.slice(rows, 1, 0, whole), (1, count, whole // _FOLDED_ROW, _FOLDED_ROW))
    short = emit.reshape(extremes(emit, blocks, (2,), name), (count, _FOLDED_ROW))
    return short if whole == length else emit.concat([short, emit.slice(rows, 1, whole, length)], 1)


def _argmax_limit(node: Node, bits: int, chip: Chip) -> str | None:
    assert isinstance(node.op, ops.Argmax)
    if not chip.wide_extremes and node.inputs[0].shape[node.op.axis] >= 2**15:
        return f"{chip.name} finds the largest of at most 32,767 elements"
    return _wide_extreme(node, bits, chip)


@lowers(ops.Argmax, limit=_argmax_limit)
def argmax(emit: Emitter, node: Node, op: ops.Argmax, x: Node) -> Node:
    rows = _rows(emit, x, (op.axis,))
    count = rows.shape[1]
    if x.dtype is not I32 and (emit.chip.wide_extremes or (x.dtype is I8 and count <= _ARGMAX_DEPTH)):
        return emit.reshape(emit.add(tosa.ArgMax(1), rows), node.shape)
    # Each largest element scores its distance from the end, and the highest score names the first of them.
    shortfall = emit.binary("SUB", emit.widen(rows), emit.widen(extremes(emit, rows, (1,))))
    largest = emit.binary("MAXIMUM", emit.binary("ADD", shortfall, 1), 0)
    scores = emit.mul(largest, emit.constant(np.arange(count, 0, -1)[None], dtype=I32))
    if not emit.chip.wide_extremes:
        scores = emit.rescale(scores, 1, I16, bound=count)
    best = emit.widen(extremes(emit, scores, (1,)))
    return emit.reshape(emit.binary("SUB", emit.scalar(count, best), best), node.shape)
