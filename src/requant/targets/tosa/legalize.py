"""Float rewrites into what TOSA and the chip take. They run before calibration, so every new tensor gets a range."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite_to_fixed_point
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Window
from requant.simplify import fuse_tables
from requant.simplify.decompositions import nearest_indices, sum_by_doubling
from requant.targets.tosa.chip import MAX_KERNEL_AREA, MAX_KERNEL_HEIGHT, MAX_STRIDE, Chip

_PADDED_POOL = 8  # The largest kernel of an AVG_POOL2D with padding.
_LONGEST_DOT = 2**15  # So many int8 products fill half of an int32 accumulator, and the bias may fill the rest.
_LONGEST_TRIANGLE = 1024
_LARGEST_ENLARGEMENT = 8


def legalize(graph: Graph, chip: Chip) -> Graph:
    windows = only_padding, tiling_pool, uncounted_padding, large_pool, large_kernel
    others = long_dot_product, running_sum, partial(resize, chip=chip)
    return fuse_tables(rewrite_to_fixed_point(graph, *windows, *others))


def only_padding(builder: Builder, node: Node) -> Node | None:
    """If even the last window ends before the input begins, the result is a constant. TOSA has no such window."""
    if not isinstance(node.op, ops.Conv | ops.AvgPool | ops.MaxPool):
        return None
    window, (x, *weights) = node.op.window, node.inputs
    ends = ((node.shape[2 + axis] - 1) * window.stride[axis] + window.reach(axis) for axis in (0, 1))
    if all(end > before for end, (before, _) in zip(ends, window.padding, strict=True)):
        return None
    return builder.add(node.op, builder.constant(np.zeros(x.shape)), *weights)


def tiling_pool(builder: Builder, node: Node) -> Node | None:
    """Windows that tile the image with a stride past the chip's are a reduction: a maximum one axis at a time."""
    if not isinstance(node.op, ops.MaxPool | ops.AvgPool):
        return None
    window, (x,) = node.op.window, node.inputs
    striding = any(window.stride[axis] > MAX_STRIDE and node.shape[2 + axis] > 1 for axis in (0, 1))
    if not striding or window.stride != window.kernel or window.padded or window.dilation != (1, 1):
        return None
    if isinstance(node.op, ops.AvgPool):
        for axis, size in zip((2, 3), window.kernel, strict=True):
            x = builder.add(ops.Slice(axis, 0, node.shape[axis] * size), x)
        tiles = builder.add(ops.Reshape((*node.shape[:3], window.kernel[0], node.shape[3], window.kernel[1])), x)
        return builder.add(ops.Reshape(node.shape), builder.add(ops.Mean((3, 5)), tiles))
    for axis, size in zip((2, 3), window.kernel, strict=True):
        x = builder.add(ops.Slice(axis, 0, node.shape[axis] * size), x)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        x = builder.add(ops.Reshape((*before, node.shape[axis], size, *after)), x)
        x = builder.add(ops.Reshape((*before, node.shape[axis], *after)), builder.add(ops.Amax((axis + 1,)), x))
    return x


def uncounted_padding(builder: Builder, node: Node) -> Node | None:
    """Where AVG_POOL2D cannot leave the padding out, count it, and correct the border."""
    if not isinstance(node.op, ops.AvgPool) or node.op.counts_padding or not node.op.window.padded:
        return None
    window, (x,) = node.op.window, node.inputs
    fits = all(max(window.padding[axis]) < window.kernel[axis] <= _PADDED_POOL for axis in (0, 1))
    if fits and max(window.stride) <= MAX_STRIDE:
        return None
    counted = ops.AvgPool(window)
    share = counted.evaluate(torch.ones(1, 1, *x.shape[2:]))
    return builder.add(ops.Mul(), builder.add(counted, x), builder.constant(share.reciprocal().numpy()))


def large_pool(builder: Builder, node: Node) -> Node | None:
    """A window too large for one kernel is pooled by rows, and then by columns laid on their side."""
    if not isinstance(node.op, ops.MaxPool | ops.AvgPool) or _fits(node.op.window) or node.op.window.kernel[0] == 1:
        return None
    window, (x,) = node.op.window, node.inputs
    for axis in (1, 0):
        kernel, stride, dilation = ((1, pair[axis]) for pair in (window.kernel, window.stride, window.dilation))
        line = Window(kernel, stride, ((0, 0), window.padding[axis]), dilation)
        x = builder.add(ops.Permute((0, 1, 3, 2)), builder.add(replace(node.op, window=line), x))
    return x


def large_kernel(builder: Builder, node: Node) -> Node | None:
    """A convolution that is too tall or too large for one kernel is the sum of those over its two halves."""
    if not isinstance(node.op, ops.Conv) or _fits(node.op.window):
        return None
    window, (x, weight, bias) = node.op.window, node.inputs
    axis = 0 if window.kernel[0] > 1 else 1
    x = builder.add(ops.Pad(((0, 0), (0, 0), *window.padding)), x)
    halves = []
    for start, stop in pairwise((0, window.kernel[axis] // 2, window.kernel[axis])):
        taps = builder.add(ops.Slice(2 + axis, start, stop), weight)
        half = Window((taps.shape[2], taps.shape[3]), window.stride, dilation=window.dilation)
        first = start * window.dilation[axis]
        last = first + (node.shape[2 + axis] - 1) * window.stride[axis] + half.reach(axis)
        offsets = builder.constant(np.zeros_like(bias.values)) if start else bias
        piece = builder.add(ops.Slice(2 + axis, first, last), x)
        halves.append(builder.add(replace(node.op, window=half), piece, taps, offsets))
    return builder.add(ops.Add(), *halves)


def _fits(window: Window) -> bool:
    return window.kernel[0] <= MAX_KERNEL_HEIGHT and window.kernel[0] * window.kernel[1] <= MAX_KERNEL_AREA


def long_dot_product(builder: Builder, node: Node) -> Node | None:
    """A layer whose accumulator could overflow is the sum of layers over parts of its input channels."""
    if not (isinstance(node.op, ops.Linear) or (isinstance(node.op, ops.Conv) and node.op.groups == 1)):
        return None
    x, weight, bias = node.inputs
    channels = weight.shape[1]
    most = max(_LONGEST_DOT * channels // weight.data[0].size, 1)
    if channels <= most:
        return None
    parts = []
    for start in range(0, channels, most):
        stop = min(start + most, channels)
        piece = builder.add(ops.Slice(x.rank - 1 if isinstance(node.op, ops.Linear) else 1, start, stop), x)
        offsets = builder.constant(np.zeros_like(bias.values)) if start else bias
        parts.append(builder.add(node.op, piece, builder.add(ops.Slice(1, start, stop), weight), offsets))
    return reduce(partial(builder.add, ops.Add()), parts)


def running_sum(builder: Builder, node: Node) -> Node | None:
    """A triangle of ones rounds once. Integers, and long axes, add shifted copies at doubling distances."""
    if not isinstance(node.op, ops.CumSum):
        return None
    axis, (x,) = node.op.axis, node.inputs
    length = x.shape[axis]
    if node.is_real and length <= _LONGEST_TRIANGLE:
        return _along(builder, x, axis, _exact(builder, np.tri(length), 1.0))
    return sum_by_doubling(builder, x, axis)


def resize(builder: Builder, node: Node, chip: Chip) -> Node | None:
    """All but whole enlargements become a selection of rows and columns, or a matrix on each axis."""
    if not isinstance(node.op, ops.Resize):
        return None
    (x,) = node.inputs
    factors = [new / old for new, old in zip(node.shape[2:], x.shape[2:], strict=True)]
    if factors == [1, 1]:
        return x
    whole = node.is_real and all(factor.is_integer() for factor in factors) and not node.op.align_corners
    if whole and node.op.mode == "nearest":
        return None
    if whole and chip.bilinear_resize and min(x.shape[2:]) > 1 and {*factors} <= {2, 4, _LARGEST_ENLARGEMENT}:
        return None
    if whole and factors == [2, 2]:
        return _doubled(builder, x, node.op)
    for axis in (3, 2):
        size, new_size = x.shape[axis], node.shape[axis]
        if node.op.mode == "nearest" and size % new_size == 0:
            x = builder.add(ops.Slice(axis, 0, size, size // new_size), x)
        elif node.op.mode == "nearest":
            x = builder.add(ops.Gather(axis), x, builder.constant(nearest_indices(size, new_size)))
        elif size != new_size:
            matrix = replace(node.op, size=(1, new_size)).evaluate(torch.eye(size).reshape(1, size, 1, size))
            x = _along(builder, x, axis, builder.constant(matrix[0, :, 0].T.numpy()))
    return x


def _doubled(builder: Builder, x: Node, op: ops.Resize) -> Node:
    """Nearest doubling becomes bilinear under a [1, 2, 1] filter on each axis, with the border repeated."""
    for axis in (2, 3):
        edges = [builder.add(ops.Slice(axis, start, start + 1), x) for start in (0, x.shape[axis] - 1)]
        x = builder.add(ops.Concat(axis), edges[0], x, edges[1])
    _, channels, height, width = x.shape
    x = builder.add(replace(op, mode="nearest", size=(2 * height, 2 * width)), x)
    for axis in (2, 3):
        x = builder.add(ops.Slice(axis, 1, x.shape[axis] - 1), x)
    taps = _exact(builder, np.tile(np.outer([1, 2, 1], [1, 2, 1]), (channels, 1, 1, 1)), 1 / 16)
    return builder.add(ops.Conv(Window((3, 3)), channels), x, taps, builder.constant(np.zeros(channels)))


def _exact(builder: Builder, codes: Array, scale: float) -> Node:
    return builder.constant(codes, Encoding.per_axis(Codes.symmetric(8), np.full(len(codes), scale, np.float32), 0))


def _along(builder: Builder, x: Node, axis: int, matrix: Node) -> Node:
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    swap = ops.Permute(tuple(order))
    product = builder.add(ops.Linear(), builder.add(swap, x), matrix, builder.constant(np.zeros(matrix.shape[0])))
    return builder.add(swap, product)
