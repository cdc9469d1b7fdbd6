"""Rewrite a graph for speed: the operators that sum many terms get kernels of their own.

A convolution becomes raw products and elementwise additions, which are then fused with whatever follows. For a matrix
product, zero points move into the bias and int16 is two planes of bytes. An operator whose sums could overflow on the
way keeps its plain kernel. These nodes never leave the simulator, so their types need not be ones that TOSA allows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from requant.ir import Constant, DType, Graph, Node, Op, Type
from requant.numerics.encoding import Array
from requant.targets.tosa import dialect
from requant.targets.tosa.dialect import I8, I32, I48
from requant.targets.tosa.simulate import gemm
from requant.targets.tosa.simulate.plain import compute, padded
from requant.targets.tosa.simulate.threads import in_parallel

# No sum of this many products of 9-bit and 8-bit numbers leaves int32, and none of two int16 leaves int48.
_SAFE_TERMS = 2**16
# The same for int16 by int8 in int32.
_SAFE_DEPTHWISE_TERMS = 2**9 - 1
# The most bytes of unrolled windows that exist at once.
_WINDOW_BYTES = 2**24


@dataclass(frozen=True)
class Products(Op):
    """A convolution's sums over int8 codes as they are, with no bias. Reads (input, weight)."""

    conv: dialect.Conv2d
    padding: int


@dataclass(frozen=True, eq=False)
class DirectProducts(Op):
    """A convolution's sums with no bias, as int64. Reads the input alone."""

    conv: dialect.Conv2d
    kernel: dialect.Pair
    panels: Array  # The weight, as `direct.dense` takes it.


@dataclass(frozen=True)
class Plane(Op):
    """One byte of int16: x = 256 * high + low + 128."""

    high: bool


@dataclass(frozen=True)
class DepthwiseProducts(Op):
    """Reads (input, weight)."""

    conv: dialect.DepthwiseConv2d


@dataclass(frozen=True)
class FloatMatMul(Op):
    matmul: dialect.MatMul


@dataclass(frozen=True)
class Sum(Op):
    reduce: dialect.Reduce

    @property
    def kind(self) -> str:
        return self.reduce.kind


def tune(graph: Graph, compiled: bool) -> Graph:
    """`compiled` allows kernels that need numba."""
    nodes: list[Node] = []
    made: dict[Node, Node] = {}
    for old in graph.nodes:
        nodes += _expand(replace(old, inputs=tuple(made[operand] for operand in old.inputs)), compiled)
        made[old] = nodes[-1]
    inputs, outputs = ({name: made[node] for name, node in side.items()} for side in (graph.inputs, graph.outputs))
    return Graph(graph.stage, tuple(nodes), inputs, outputs)


def _expand(node: Node, compiled: bool) -> list[Node]:
    """Nodes of which the last equals `node`."""
    nodes: list[Node] = []

    def add(op: Op, dtype: DType, *inputs: Node, like: Node = node) -> Node:
        nodes.append(Node(op, inputs, Type(like.shape, dtype), node.name, node.source))
        return nodes[-1]

    def constant(data: Array) -> Node:
        data = data if data.ndim == 4 else data.reshape(1, 1, 1, -1)
        nodes.append(Node(Constant(data), (), Type(data.shape, I48), node.name))
        return nodes[-1]

    plus = dialect.Binary("ADD")
    match node.op, node.inputs:
        case dialect.Conv2d(weight_zp=zero_point) as op, (x, weight, bias) if zero_point:
            if math.prod(weight.shape[1:]) > _SAFE_TERMS // 2:
                return [node]
            # Every output loses the same: the window's sum times the zero point.
            signed = replace(op, weight_zp=0)
            common = constant(np.full((1, *weight.shape[1:]), zero_point, np.int8)), constant(np.zeros(1, np.int32))
            nodes += _expand(Node(signed, (x, *common), node.type.shaped((*node.shape[:3], 1)), node.name), compiled)
            excess = nodes[-1]
            nodes += _expand(replace(node, op=signed), compiled)
            add(dialect.Binary("SUB"), node.dtype, nodes[-1], excess)
        case dialect.Conv2d() as op, (x, weight, bias) if weight.is_constant and bias.is_constant:
            if math.prod(weight.shape[1:]) > _SAFE_TERMS:
                return [node]
            if compiled and not gemm.has_integer_product():
                sums = add(DirectProducts(op, (weight.shape[1], weight.shape[2]), _panels(weight.data)), I48, x)
                add(plus, node.dtype, sums, constant(bias.data.astype(np.int64)))
                return nodes
            if x.dtype is I8:
                sums, offset = add(Products(op, op.input_zp), I32, x, weight), -op.input_zp
            else:
                high = add(Products(op, 0), I32, add(Plane(high=True), I8, x, like=x), weight)
                low = add(Products(op, -128), I32, add(Plane(high=False), I8, x, like=x), weight)
                sums, offset = add(plus, I48, add(dialect.Mul(), I48, high, constant(np.array(256))), low), 128
            weight_sums = weight.data.sum((1, 2, 3), np.int32).astype(np.int64)
            add(plus, node.dtype, sums, constant(bias.data + offset * weight_sums))
        case dialect.DepthwiseConv2d() as op, (x, weight, bias) if compiled and weight.is_constant and bias.is_constant:
            terms = math.prod(weight.shape[:2]) * (2 if op.weight_zp else 1)
            if terms > (_SAFE_TERMS if x.dtype is I8 else _SAFE_DEPTHWISE_TERMS):
                return [node]
            add(plus, node.dtype, add(DepthwiseProducts(op), I32, x, weight), constant(bias.data.astype(np.int64)))
        case dialect.MatMul() as op, (a, b) if a.shape[2] <= _SAFE_TERMS // 2:
            add(FloatMatMul(op), node.dtype, a, b)
        case dialect.Reduce("REDUCE_SUM") as op, (x,):
            add(Sum(op), node.dtype, x)
    return nodes or [node]


@compute.register
def _products(op: Products, node: Node, x: Array, weight: Array) -> Array:
    _, outputs, height, width, channels = weight.shape
    (row_step, column_step), (row_gap, column_gap) = op.conv.stride, op.conv.dilation
    matrix = gemm.tensor(np.ascontiguousarray(weight).reshape(outputs, -1))
    images = np.ascontiguousarray(padded(x, op.conv.pad, op.padding))
    images = images.reshape(-1, *images.shape[2:])
    span = 1, (height - 1) * row_gap + 1, (width - 1) * column_gap + 1, channels
    windows = sliding_window_view(images, span)[:, ::row_step, ::column_step, 0, 0, ::row_gap, ::column_gap]
    bands = np.array_split(windows, min(node.shape[1], 1 + windows.size // _WINDOW_BYTES), axis=1)
    sums = [
        gemm.product(band.reshape(-1, height * width * channels), matrix).reshape(*band.shape[:3], outputs)
        for band in bands
    ]
    return (np.concatenate(sums, axis=1) if len(sums) > 1 else sums[0]).reshape(-1, *node.shape)


def _panels(weight: Array) -> Array:
    from requant.targets.tosa.simulate.direct import COLUMNS

    outputs, _, _, channels = weight.shape
    whole = np.pad(weight, ((0, -outputs % COLUMNS), (0, 0), (0, 0), (0, channels % 2)))
    pairs = np.ascontiguousarray(whole).reshape(len(whole) // COLUMNS, COLUMNS, -1).view(np.int16)
    return np.ascontiguousarray(pairs.transpose(0, 2, 1)).view(np.int8)


def _centred(x: Array, conv: dialect.Convolution, channels: int) -> Array:
    """Contiguous int16 images without their zero point, padded with zeros on each side and up to `channels`."""
    *_, height, width, filled = x.shape
    top, bottom, left, right = conv.pad
    images = np.zeros((*x.shape[:2], top + height + bottom, left + width + right, channels), np.int16)
    np.subtract(x, conv.input_zp, images[:, :, top : top + height, left : left + width, :filled], dtype=np.int16)
    return images.reshape(-1, *images.shape[2:])


def _grid(counts: Sequence[int], steps: Sequence[int]) -> Array:
    """The flat index of every point of a grid."""
    return reduce(np.add.outer, (np.arange(count) * step for count, step in zip(counts, steps, strict=True))).ravel()


@compute.register
def _direct_products(op: DirectProducts, node: Node, x: Array) -> Array:
    from requant.targets.tosa.simulate import direct

    images = _centred(x, op.conv, x.shape[-1] + x.shape[-1] % 2)
    count, height, width, channels = images.shape
    (row_step, column_step), (row_gap, column_gap), line = op.conv.stride, op.conv.dilation, width * channels
    starts = _grid((count, *node.shape[1:3]), (height * line, row_step * line, column_step * channels))
    offsets = _grid((*op.kernel, channels // 2), (row_gap * line, column_gap * channels, 2))
    whole_tiles = np.concatenate([starts, np.zeros(-len(starts) % direct.ROWS, np.int64)])
    sums = np.empty((len(whole_tiles), len(op.panels) * direct.COLUMNS), np.int64)
    loop = partial(direct.dense, images.ravel(), whole_tiles, offsets, op.panels, sums)
    in_parallel(loop, len(sums) // direct.ROWS, sums.size * len(offsets) // direct.COLUMNS)
    return sums[: len(starts), : node.shape[3]].reshape(-1, *node.shape)


@compute.register
def _plane(op: Plane, node: Node, x: Array) -> Array:
    return x >> 8 if op.high else x ^ 128  # The result is cut to its low byte.


@compute.register
def _depthwise_products(op: DepthwiseProducts, node: Node, x: Array, weight: Array) -> Array:
    from requant.targets.tosa.simulate import direct

    _, height, width, _, multiplier = weight.shape
    images = _centred(x if multiplier == 1 else x.repeat(multiplier, -1), op.conv, node.shape[3])
    factors = weight.reshape(height, width, -1).astype(np.int16, order="C") - np.int16(op.conv.weight_zp)
    sums = np.zeros((len(images), *node.shape[1:]), np.int32)
    loop = partial(direct.depthwise, images, factors, np.array([*op.conv.stride, *op.conv.dilation]), sums)
    in_parallel(loop, len(sums) * node.shape[1], sums.size * height * width)
    return sums.reshape(-1, *node.shape)


@compute.register
def _float_matmul(op: FloatMatMul, node: Node, a: Array, b: Array) -> Array:
    """Exact, since every partial sum is an integer below 2^24 for float32, and below 2^47 for float64."""
    exact = np.float32 if node.dtype is I32 and a.shape[-1] * 255**2 <= 2**24 else np.float64
    left = np.subtract(a, op.matmul.a_zp, dtype=exact, order="C")
    right = np.subtract(b, op.matmul.b_zp, dtype=exact, order="C")
    return gemm.float_product(gemm.tensor(left), gemm.tensor(right)).numpy()


@compute.register
def _sum(op: Sum, node: Node, x: Array) -> Array:
    axis = op.reduce.axis + 1
    if x.min() >= 0:  # The partial sums only grow, so the last tells whether any overflows.
        total = x.sum(axis, np.int64, keepdims=True)
        if total.max() <= I32.bounds[1]:
            return np.asarray(total)
    elif max(-int(x.min()), int(x.max())) * x.shape[axis] <= I32.bounds[1]:
        return np.asarray(x.sum(axis, np.int32, keepdims=True))
    return compute(op.reduce, node, x)
