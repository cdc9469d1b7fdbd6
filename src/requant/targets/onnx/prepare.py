"""Float rewrites into what onnxruntime and the HTP have kernels for, and get right. They run before calibration."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np
import torch
from torch.nn import functional

from requant.ir import Builder, DType, Node, Rule
from requant.ir.types import with_size
from requant.ops import (
    Add,
    Argmax,
    AvgPool,
    Cast,
    Compare,
    Concat,
    CumSum,
    Elementwise,
    Gather,
    GatherElements,
    L2Norm,
    Maximum,
    MaxPool,
    Mean,
    Minimum,
    Mul,
    Normalize,
    Not,
    Pad,
    Permute,
    Pointwise,
    Reduce,
    Resize,
    Scale,
    Slice,
    Sum,
    Where,
)
from requant.targets.onnx.ranks import lower_rank

# The HTP sums 16-bit codes in 32 bits, and wraps around.
LONGEST_SUM = 1 << 15

_ARITHMETIC_TYPES = DType.FLOAT, DType.INT32, DType.INT64


def _filled(builder: Builder, like: Node, value: float, dtype: DType | None = None) -> Node:
    return builder.constant(np.full((1,) * like.rank, value), dtype=dtype or like.dtype)


def widen_integers(builder: Builder, node: Node) -> Node | None:
    """Few kernels take booleans or narrow integers."""
    op = node.op
    if isinstance(op, Gather | GatherElements) and node.inputs[1].dtype not in _ARITHMETIC_TYPES:
        return builder.add(op, node.inputs[0], builder.add(Cast(DType.INT32), node.inputs[1]))
    logic = isinstance(op, Maximum | Minimum | Not) and node.dtype is DType.BOOL
    if logic or isinstance(op, Cast) or not isinstance(op, Elementwise | Reduce | Argmax | CumSum):
        return None
    first = int(isinstance(op, Where))
    if node.inputs[first].dtype in _ARITHMETIC_TYPES:
        return None
    wide = (builder.add(Cast(DType.INT32), x) for x in node.inputs[first:])
    return builder.add(Cast(node.dtype), builder.add(op, *node.inputs[:first], *wide))


def normalize_last_axis(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, Normalize) or node.op.axis == node.rank - 1:
        return None
    order = (*(axis for axis in range(node.rank) if axis != node.op.axis), node.op.axis)
    rows = builder.add(replace(node.op, axis=node.rank - 1), builder.add(Permute(order), *node.inputs))
    return builder.add(Permute(tuple(map(order.index, range(node.rank)))), rows)


def gather_uneven_resize(builder: Builder, node: Node) -> Node | None:
    """Where the factor is not whole, each runtime rounds a pixel's position its own way."""
    if not (isinstance(node.op, Resize) and node.op.mode == "nearest" and node.type.static):
        return None
    (x,) = node.inputs
    if not x.type.static or all(node.shape[axis] % x.shape[axis] == 0 for axis in (2, 3)):
        return None
    for axis in (2, 3):
        positions = torch.arange(x.shape[axis], dtype=torch.float32)[None, None]
        chosen = functional.interpolate(positions, node.shape[axis]).int().flatten().numpy()
        x = builder.add(Gather(axis), x, builder.constant(chosen))
    return x


def pad_before_pool(builder: Builder, node: Node) -> Node | None:
    """onnxruntime refuses padding that is as wide as the window."""
    op = node.op
    if not isinstance(op, MaxPool | AvgPool) or (isinstance(op, AvgPool) and not op.counts_padding):
        return None
    if all(max(amounts) < size for amounts, size in zip(op.window.padding, op.window.kernel, strict=True)):
        return None
    padding = Pad(((0, 0), (0, 0), *op.window.padding), -math.inf if isinstance(op, MaxPool) else 0.0)
    window = replace(op.window, padding=((0, 0), (0, 0)))
    return builder.add(replace(op, window=window), builder.add(padding, *node.inputs))


def slice_dilated_pool(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, MaxPool) or (window := node.op.window).dilation == (1, 1):
        return None
    padded = builder.add(Pad(((0, 0), (0, 0), *window.padding), -math.inf), *node.inputs)
    taps = []
    for offsets in product(*map(range, window.kernel)):
        tap = padded
        for axis, offset in enumerate(offsets):
            start, stride = offset * window.dilation[axis], window.stride[axis]
            tap = builder.add(Slice(axis + 2, start, start + (node.shape[axis + 2] - 1) * stride + 1, stride), tap)
        taps.append(tap)
    return reduce(lambda a, b: builder.add(Maximum(), a, b), taps)


def cast_booleans(builder: Builder, node: Node) -> Node | None:
    """The HTP's cast makes negative numbers false."""
    if not isinstance(node.op, Cast):
        return None
    (x,) = node.inputs
    if node.dtype is DType.BOOL:
        return builder.add(Not(), builder.add(Compare("eq"), x, _filled(builder, x, 0)))
    if node.is_real and x.dtype is DType.BOOL:
        return builder.add(Where(), x, *(_filled(builder, x, value, DType.FLOAT) for value in (1, 0)))
    return None


def join_integer_padding(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, Pad) or node.is_real or not node.type.static:
        return None
    (x,) = node.inputs
    for axis, amounts in enumerate(node.op.amounts):
        before, after = (np.full(with_size(x.shape, axis, amount), node.op.value) for amount in amounts)
        ends = [[builder.constant(end, dtype=x.dtype)] if end.size else [] for end in (before, after)]
        x = builder.add(Concat(axis), *ends[0], x, *ends[1])
    return x


def double_cumulative_sum(builder: Builder, node: Node) -> Node | None:
    """The HTP's CumSum gives wrong sums on some axes. Adding shifted copies takes log2(size) steps."""
    if not isinstance(node.op, CumSum) or not node.type.static:
        return None
    (x,), axis = node.inputs, node.op.axis
    size = x.shape[axis]
    for shift in (1 << step for step in range((size - 1).bit_length())):
        amounts = tuple((shift * (other == axis), 0) for other in range(x.rank))
        x = builder.add(Add(), x, builder.add(Pad(amounts), builder.add(Slice(axis, 0, size - shift), x)))
    return x


def stage_long_sum(builder: Builder, node: Node) -> Node | None:
    op = node.op
    if not (isinstance(op, Sum | Mean | L2Norm) and node.is_real and node.inputs[0].type.static):
        return None
    (x,) = node.inputs
    if (count := math.prod(x.shape[axis] for axis in op.axes)) <= LONGEST_SUM:
        return None
    if len(op.axes) > 1:
        return builder.add(replace(op, axes=op.axes[:-1]), builder.add(replace(op, axes=op.axes[-1:]), x))
    if isinstance(op, Mean):
        return builder.add(Scale(1 / count), builder.add(Sum(op.axes), x))
    (axis,) = op.axes
    slices = (Slice(axis, start, min(start + LONGEST_SUM, count)) for start in range(0, count, LONGEST_SUM))
    return builder.add(op, builder.add(Concat(axis), *(builder.add(op, builder.add(piece, x)) for piece in slices)))


def expand_products(builder: Builder, node: Node) -> Node | None:
    """These are common on large tensors, and a few native operators spare them a Gather from a table."""
    match node:
        case Node(op=Pointwise("silu"), inputs=(x,)):
            return builder.add(Mul(), x, builder.add(Pointwise("sigmoid"), x))
        case Node(op=Pointwise("pow", (2,)), inputs=(x,)):
            return builder.add(Mul(), x, x)
        case Node(op=Pointwise("pow", (3,)), inputs=(x,)):
            return builder.add(Mul(), builder.add(Mul(), x, x), x)
    return None


CPU_RULES: tuple[Rule, ...] = widen_integers, normalize_last_axis, gather_uneven_resize, pad_before_pool
HTP_RULES: tuple[Rule, ...] = (
    lower_rank,
    slice_dilated_pool,
    *CPU_RULES,
    cast_booleans,
    join_integer_padding,
    double_cumulative_sum,
    stage_long_sum,
    expand_products,
)
