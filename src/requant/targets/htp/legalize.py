"""Float rewrites into what the HTP has kernels for, and gets right. They run before calibration."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from requant import ops
from requant.ir import Builder, DType, Node, Rule
from requant.ir.types import with_size
from requant.simplify.decompositions import sum_by_doubling
from requant.targets.htp.ranks import lower_rank
from requant.targets.onnx.legalize import COMMON_RULES

# On longer rows the HTP's 32-bit sums and 16-bit positions wrap around.
LONGEST_ROW = 1 << 15
# A norm of up to this many terms sums x times its direction. In a longer row, too many of those products round to 0.
LONGEST_PROJECTED = 1024


def _filled(builder: Builder, like: Node, value: float, dtype: DType | None = None) -> Node:
    return builder.constant(np.full((1,) * like.rank, value), dtype=dtype or like.dtype)


def slice_dilated_pool(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.MaxPool) or (window := node.op.window).dilation == (1, 1):
        return None
    padded = builder.add(ops.Pad(((0, 0), (0, 0), *window.padding), -math.inf), *node.inputs)
    taps = []
    for offsets in product(*map(range, window.kernel)):
        tap = padded
        for axis, offset in enumerate(offsets):
            start, stride = offset * window.dilation[axis], window.stride[axis]
            tap = builder.add(ops.Slice(axis + 2, start, start + (node.shape[axis + 2] - 1) * stride + 1, stride), tap)
        taps.append(tap)
    return reduce(lambda a, b: builder.add(ops.Maximum(), a, b), taps)


def cast_booleans(builder: Builder, node: Node) -> Node | None:
    """The HTP's cast makes negative numbers false."""
    if not isinstance(node.op, ops.Cast):
        return None
    (x,) = node.inputs
    if node.dtype is DType.BOOL:
        return builder.add(ops.Not(), builder.add(ops.Compare("eq"), x, _filled(builder, x, 0)))
    if node.is_real and x.dtype is DType.BOOL:
        return builder.add(ops.Where(), x, *(_filled(builder, x, value, DType.FLOAT) for value in (1, 0)))
    return None


def join_integer_padding(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Pad) or node.is_real or not node.type.static:
        return None
    (x,) = node.inputs
    for axis, amounts in enumerate(node.op.amounts):
        before, after = (np.full(with_size(x.shape, axis, amount), node.op.value) for amount in amounts)
        ends = [[builder.constant(end, dtype=x.dtype)] if end.size else [] for end in (before, after)]
        x = builder.add(ops.Concat(axis), *ends[0], x, *ends[1])
    return x


def double_cumulative_sum(builder: Builder, node: Node) -> Node | None:
    """The HTP's CumSum gives wrong sums on some axes."""
    if not isinstance(node.op, ops.CumSum) or not node.type.static:
        return None
    return sum_by_doubling(builder, node.inputs[0], node.op.axis)


def stage_long_sum(builder: Builder, node: Node) -> Node | None:
    op = node.op
    if not (isinstance(op, ops.Sum | ops.Mean | ops.L2Norm) and node.is_real and node.inputs[0].type.static):
        return None
    (x,) = node.inputs
    if (count := math.prod(x.shape[axis] for axis in op.axes)) <= LONGEST_ROW:
        return None
    if len(op.axes) > 1:
        return builder.add(replace(op, axes=op.axes[:-1]), builder.add(replace(op, axes=op.axes[-1:]), x))
    if isinstance(op, ops.Mean):
        return builder.add(ops.Scale(1 / count), builder.add(ops.Sum(op.axes), x))
    (axis,) = op.axes
    slices = (ops.Slice(axis, start, min(start + LONGEST_ROW, count)) for start in range(0, count, LONGEST_ROW))
    return builder.add(op, builder.add(ops.Concat(axis), *(builder.add(op, builder.add(piece, x)) for piece in slices)))


def norm_of_rows(builder: Builder, node: Node) -> Node | None:
    """The HTP finds a direction only along the last axis."""
    if not (isinstance(node.op, ops.L2Norm) and node.inputs[0].type.static):
        return None
    (x,), axes = node.inputs, node.op.axes
    count = math.prod(x.shape[axis] for axis in axes)
    if count > LONGEST_PROJECTED or (axes == (x.rank - 1,) and x.rank <= 4):
        return None
    moved = builder.add(ops.Permute((*(axis for axis in range(x.rank) if axis not in axes), *axes)), x)
    rows = builder.add(ops.Reshape((node.type.size, count)), moved)
    return builder.add(ops.Reshape(node.shape), builder.add(ops.L2Norm((1,)), rows))


def expand_long_norm(builder: Builder, node: Node) -> Node | None:
    op = node.op
    if not (isinstance(op, ops.Normalize) and node.type.static and node.shape[op.axis] > LONGEST_ROW):
        return None
    (x,), mean = node.inputs, ops.Mean((op.axis,))
    if op.centred:
        x = builder.add(ops.Sub(), x, builder.add(mean, x))
    variance = builder.add(ops.Scale(1.0, op.epsilon), builder.add(mean, builder.add(ops.Mul(), x, x)))
    return builder.add(ops.Mul(), x, builder.add(ops.Pointwise("rsqrt"), variance))


def halve_long_argmax(builder: Builder, node: Node) -> Node | None:
    op = node.op
    if not (isinstance(op, ops.Argmax) and node.inputs[0].type.static and node.inputs[0].shape[op.axis] > LONGEST_ROW):
        return None
    (x,), size = node.inputs, node.inputs[0].shape[op.axis]
    halves = [builder.add(ops.Slice(op.axis, *ends), x) for ends in ((0, size // 2), (size // 2, size))]
    first, second = (builder.add(op, half) for half in halves)
    first_wins = builder.add(ops.Compare("ge"), *(builder.add(ops.Amax((op.axis,)), half) for half in halves))
    return builder.add(
        ops.Where(), first_wins, first, builder.add(ops.Add(), second, _filled(builder, second, size // 2))
    )


def expand_products(builder: Builder, node: Node) -> Node | None:
    """These are common on large tensors, and a few native operators avoid a Gather from a table."""
    match node:
        case Node(op=ops.Pointwise("silu"), inputs=(x,)):
            return builder.add(ops.Mul(), x, builder.add(ops.Pointwise("sigmoid"), x))
        case Node(op=ops.Pointwise("pow", (2,)), inputs=(x,)):
            return builder.add(ops.Mul(), x, x)
        case Node(op=ops.Pointwise("pow", (3,)), inputs=(x,)):
            return builder.add(ops.Mul(), builder.add(ops.Mul(), x, x), x)
    return None


HTP_RULES: tuple[Rule, ...] = (
    lower_rank,
    slice_dilated_pool,
    *COMMON_RULES,
    cast_booleans,
    join_integer_padding,
    double_cumulative_sum,
    stage_long_sum,
    norm_of_rows,
    expand_long_norm,
    halve_long_argmax,
    expand_products,
)
