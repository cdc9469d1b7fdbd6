"""Norms of rows, and rows divided by their norm.

Rows differ in size by more than a 32-bit sum of squares can hold. So each is first lifted towards 16 full bits: int8
by a constant, and int16 by a power of two of its own, which the division cancels.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Input, Node
from requant.numerics.tables import CELL, HIGHEST, KNOTS
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16, I32
from requant.targets.tosa.lower import floating
from requant.targets.tosa.lower.emitter import Emitter, lowers
from requant.targets.tosa.lower.reduce import LARGEST_TOTAL, as_rows, row_largest, row_total

_LIFT = 7  # The most bits that a row gains.
_SQUARES_IN_BLOCK = 1024
# x * x / 2**15, rounded up, and saturated where x is.
_ROUGH_SQUARES = np.where(KNOTS < HIGHEST - CELL, -(-(KNOTS**2) >> 15), HIGHEST).clip(max=HIGHEST)


@lowers(ops.Normalize)
def normalize(emit: Emitter, node: Node, op: ops.Normalize, x: Node) -> Node:
    given, to, count = node.inputs[0].encoding, node.encoding, x.shape[-1]
    x, epsilon = as_rows(emit, x), op.epsilon / given.scale**2
    # Epsilon is lifted with the row, and must fit too.
    lift = _LIFT if x.dtype is I8 else min(max(15 - math.ceil(math.log2(max(epsilon, 1)) / 2), 0), _LIFT)
    shortfall = None
    if x.dtype is I8 and op.centred:
        lifted, total, step = _centred_bytes(emit, x)
    else:
        if x.dtype is I8:
            lifted = emit.rescale(x, 2**lift, I16, input_zp=given.zero_point)
        else:
            lifted, shortfall = (_centred if op.centred else _lifted)(emit, x, lift)
        total, step = _sum_of_squares(emit, lifted)

    floor = count * epsilon * 4**lift / step
    excess = max(floor / (LARGEST_TOTAL - 1), 1)
    if excess > 1:  # The inputs are tiny beside epsilon.
        total = emit.rescale(total, 1 / (excess := max(excess, 4)), I32, bound=LARGEST_TOTAL)
    if round(floor / excess):
        term = emit.scalar(round(floor / excess), total)
        if shortfall is not None:
            term = emit.binary("ARITHMETIC_RIGHT_SHIFT", term, emit.binary("ADD", shortfall, shortfall))
        total = emit.binary("ADD", total, term)

    factor, unit = floating.inverse_root(emit, emit.along_depth(total)), math.sqrt(count / step / excess)
    if x.dtype is I8 and to.bits == 8:
        # The gain stops where one step of the input spans the result's range, if epsilon has not stopped it.
        largest = min(max(map(abs, to.range)) / 2**lift / unit, max(floor / excess, 1) ** -0.5)
        return emit.reshape(floating.times_rounded(emit, lifted, unit, factor, largest, to), node.shape)
    return emit.reshape(floating.times(emit, lifted, unit, factor, to), node.shape)


@lowers(ops.L2Norm)
def l2_norm(emit: Emitter, node: Node, op: ops.L2Norm, x: Node) -> Node:
    given, axes = node.inputs[0].encoding, op.axes
    x = _without_zeros(x, axes, given.zero_point)
    count, shortfall = math.prod(x.shape[axis] for axis in axes), None

    def squares(codes: Node) -> Node:
        codes = emit.widen(codes, given.zero_point) if codes.dtype is I8 else codes
        return emit.mul(codes, codes)

    if count == 2:
        # Exact, with no transpose. Two squares fit int32 unless both are of -2**15.
        x = x if x.dtype is I8 else emit.clamp(x, -HIGHEST, HIGHEST)
        axis = next(axis for axis in axes if x.shape[axis] == 2)
        total, step = emit.binary("ADD", squares(emit.slice(x, axis, 0, 1)), squares(emit.slice(x, axis, 1, 2))), 1
    else:
        rows = emit.move_last(x, axes)
        rows = as_rows(emit, emit.reshape(rows, (*rows.shape[: x.rank - len(axes)], count)))
        if x.dtype is I8:
            total, step = row_total(emit, squares(rows), 255**2)
        else:
            lifted, shortfall = _lifted(emit, rows, _LIFT)
            total, step = _sum_of_squares(emit, lifted)

    norm = floating.root(emit, total)
    if shortfall is not None:
        shift = emit.binary("SUB", emit.binary("ADD", norm.shift, _LIFT), shortfall)
        norm = replace(norm, shift=shift, most=norm.most + _LIFT)
    wide, unit = floating.fixed(emit, norm)
    return emit.reshape(emit.encode(wide, unit * math.sqrt(step) * given.scale, node.encoding, bound=2**29), node.shape)


def _without_zeros(x: Node, axes: tuple[int, ...], zero: int) -> Node:
    """An epsilon under a root arrives as padding. It usually rounds to 0, and a pair is far cheaper than three."""
    match x.op:
        case tosa.Pad(amounts, fill) if fill == zero and all(i in axes or not any(n) for i, n in enumerate(amounts)):
            return x.inputs[0]
        case tosa.Concat(axis) if axis in axes and all(y.is_constant and (y.data == zero).all() for y in x.inputs[1:]):
            return x.inputs[0]
    return x


def _sum_of_squares(emit: Emitter, x: Node) -> tuple[Node, int]:
    """As `row_total`, of int16. A square loses from 2 to 10 of its 30 bits."""
    shift = (min(max(x.shape[-1], 4), _SQUARES_IN_BLOCK) - 1).bit_length()
    total, step = row_total(emit, emit.rescale(emit.mul(x, x), 2.0**-shift, I32, bound=2**30), 2 ** (30 - shift))
    return total, step << shift


def _slow_to_square(emit: Emitter, x: Node) -> bool:
    """Vela has Ethos-U85 read a program's input many times over if it is both operands of a MUL."""
    return isinstance(x.op, Input) and not emit.chip.u55_backend


def _centred_bytes(emit: Emitter, x: Node) -> tuple[Node, Node, int]:
    """(x - mean) * 2**7 in int16, and its sum of squares as `row_total` gives one.

    That is sum(x * x) - mean * sum(x), to 30 bits. The squares of int8 fit int16, which halves the bytes moved.
    """
    count = x.shape[-1]
    total, _ = row_total(emit, x, 2**7)
    mean = emit.rescale(total, 128 / count, I16, bound=128 * count)
    lifted = emit.rescale(x, 128, I16)
    centred = emit.difference(lifted, mean, 1)

    root, ratio = (lifted, 2.0**-14) if _slow_to_square(emit, x) else (x, 1.0)
    squares, step = row_total(emit, emit.rescale(emit.mul(root, root), ratio, I16, bound=2**14 / ratio), 2**14)
    fraction = min(max(16 - (count - 1).bit_length(), 0), 14)
    shift = 21 - fraction + step.bit_length() - 1
    offset = emit.mul(emit.rescale(total, 2**21 / count, I32, bound=128 * count), total, shift)
    spread = emit.binary("SUB", emit.binary("LOGICAL_LEFT_SHIFT", squares, fraction), offset)
    return centred, emit.binary("MAXIMUM", spread, 0), step * 2**14 >> fraction


def _lifted(emit: Emitter, x: Node, lift: int) -> tuple[Node, Node]:
    """x * 2**(lift - shortfall) in int16, and each row's shortfall."""
    if _slow_to_square(emit, x):
        squares = emit.lookup(x, _ROUGH_SQUARES)
    else:
        squares = emit.rescale(emit.mul(x, x), 2.0**-15, I16, bound=2**30)
    bits = _headroom(emit, squares, 15, lift)
    lifted = emit.rescale(emit.mul(x, emit.power_of_two(bits)), 1, I16, bound=2 ** (15 + lift))
    return lifted, emit.binary("SUB", emit.scalar(lift, bits), bits)


def _centred(emit: Emitter, x: Node, lift: int) -> tuple[Node, Node]:
    """As `_lifted`, of x - mean. That has 17 bits, so the loudest rows are halved. It is rounded once, from 29 bits."""
    total, divisor = row_total(emit, x, 2**15)
    step = divisor / x.shape[-1]
    whole, fine = (emit.rescale(total, step * n, dtype, bound=2**15 / step) for n, dtype in ((1, I16), (2**13, I32)))
    bits = _headroom(emit, emit.lookup(emit.difference(x, whole, 1, apart=True), _ROUGH_SQUARES), 17, lift + 1)
    mean = emit.binary("ARITHMETIC_RIGHT_SHIFT", fine, emit.binary("SUB", emit.scalar(8, bits), bits))
    wide = emit.binary("SUB", emit.mul(x, emit.power_of_two(emit.binary("ADD", bits, 5))), mean)
    return emit.rescale(wide, 2.0**-6, I16, bound=2**29), emit.binary("SUB", emit.scalar(lift + 1, bits), bits)


def _headroom(emit: Emitter, squares: Node, room: int, most: int) -> Node:
    """The most bits, up to `most`, that each row can gain while its `squares`, x * x / 2**15, stay below 2**room.

    The largest is slow to find, so in short rows their sum stands in for it. Adding 1 covers one that saturated.
    """
    short = squares.shape[-1] <= _SQUARES_IN_BLOCK
    largest = row_total(emit, squares, 2**15)[0] if short else emit.widened(row_largest(emit, squares))
    spare = emit.binary("SUB", emit.leading_zeros(emit.binary("ADD", largest, 1)), 33 - room)
    return emit.binary("MINIMUM", emit.binary("MAXIMUM", emit.binary("ARITHMETIC_RIGHT_SHIFT", spare, 1), 0), most)
