"""The float rewrites that both ONNX targets need. They run before calibration."""

from __future__ import annotations

import math
from dataclasses import replace

from requant import ops
from requant.ir import Builder, DType, Node, Rule
from requant.simplify.decompositions import nearest_indices

_ARITHMETIC_TYPES = DType.FLOAT, DType.INT32, DType.INT64


def widen_integers(builder: Builder, node: Node) -> Node | None:
    """Few kernels take booleans or narrow integers."""
    op = node.op
    if isinstance(op, ops.Gather | ops.GatherElements) and node.inputs[1].dtype not in _ARITHMETIC_TYPES:
        return builder.add(op, node.inputs[0], builder.add(ops.Cast(DType.INT32), node.inputs[1]))
    if isinstance(op, ops.Scatter) and any(x.dtype not in _ARITHMETIC_TYPES for x in node.inputs):
        given = (x if x.dtype in _ARITHMETIC_TYPES else builder.add(ops.Cast(DType.INT32), x) for x in node.inputs)
        return builder.add(ops.Cast(node.dtype), builder.add(op, *given))
    logic = isinstance(op, ops.Maximum | ops.Minimum | ops.Not) and node.dtype is DType.BOOL
    if logic or isinstance(op, ops.Cast) or not isinstance(op, ops.Elementwise | ops.Reduce | ops.Argmax | ops.CumSum):
        return None
    first = int(isinstance(op, ops.Where))
    if node.inputs[first].dtype in _ARITHMETIC_TYPES:
        return None
    wide = (builder.add(ops.Cast(DType.INT32), x) for x in node.inputs[first:])
    return builder.add(ops.Cast(node.dtype), builder.add(op, *node.inputs[:first], *wide))


def normalize_last_axis(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Normalize) or node.op.axis == node.rank - 1:
        return None
    order = (*(axis for axis in range(node.rank) if axis != node.op.axis), node.op.axis)
    rows = builder.add(replace(node.op, axis=node.rank - 1), builder.add(ops.Permute(order), *node.inputs))
    return builder.add(ops.Permute(tuple(map(order.index, range(node.rank)))), rows)


def gather_uneven_resize(builder: Builder, node: Node) -> Node | None:
    """Where the factor is not whole, each runtime rounds a pixel's position its own way."""
    if not (isinstance(node.op, ops.Resize) and node.op.mode == "nearest" and node.type.static):
        return None
    (x,) = node.inputs
    if not x.type.static or all(node.shape[axis] % x.shape[axis] == 0 for axis in (2, 3)):
        return None
    for axis in (2, 3):
        chosen = nearest_indices(x.shape[axis], node.shape[axis])
        x = builder.add(ops.Gather(axis), x, builder.constant(chosen, dtype=DType.INT32))
    return x


def pad_before_pool(builder: Builder, node: Node) -> Node | None:
    """onnxruntime refuses padding that is as wide as the window."""
    op = node.op
    if not isinstance(op, ops.MaxPool | ops.AvgPool) or (isinstance(op, ops.AvgPool) and not op.counts_padding):
        return None
    if all(max(amounts) < size for amounts, size in zip(op.window.padding, op.window.kernel, strict=True)):
        return None
    padding = ops.Pad(((0, 0), (0, 0), *op.window.padding), -math.inf if isinstance(op, ops.MaxPool) else 0.0)
    window = replace(op.window, padding=((0, 0), (0, 0)))
    return builder.add(replace(op, window=window), builder.add(padding, *node.inputs))


COMMON_RULES: tuple[Rule, ...] = widen_integers, normalize_last_axis, gather_uneven_resize, pad_before_pool
