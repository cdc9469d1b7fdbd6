"""Float rewrites into what onnxruntime has kernels for. The common ones run before calibration."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch.nn import functional

from requant.ir import Builder, DType, Node, Rule
from requant.ops import (
    Argmax,
    AvgPool,
    Cast,
    Clamp,
    CumSum,
    Div,
    Elementwise,
    Gather,
    GatherElements,
    Linear,
    Maximum,
    MaxPool,
    Minimum,
    Mul,
    Normalize,
    Not,
    Pad,
    Permute,
    Reduce,
    Resize,
    Where,
)

_ARITHMETIC_TYPES = DType.FLOAT, DType.INT32, DType.INT64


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


def cancel_row_scales(builder: Builder, node: Node) -> Node | None:
    """`linear(x / s) * s` is `linear(x)`, for a positive `s` in each row of a layer that stayed float.

    A search gives tokens their scales before it chooses the precisions, so this runs on the quantized graph.
    """
    match node:
        case Node(Mul(), (Node(Linear(), (Node(Div(), (x, divisor)) as unit, weight, bias)) as layer, scale)):
            positive = isinstance(scale.op, Clamp) and scale.op.low > 0
            by_row = scale is divisor and scale.shape[-1] == 1 and x.shape == unit.shape
            rounded = any(value.type.encoding for value in (unit, weight, layer, node))
            if positive and by_row and not rounded and not bias.values.any():
                return builder.add(layer.op, x, weight, bias)
    return None


COMMON_RULES: tuple[Rule, ...] = widen_integers, normalize_last_axis, gather_uneven_resize, pad_before_pool
