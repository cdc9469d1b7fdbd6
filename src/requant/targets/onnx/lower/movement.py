"""Operators that move, select or resample elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from requant import ops
from requant.ir import Convert, Node, Op, Role
from requant.numerics.encoding import Encoding
from requant.targets.onnx.sizes import reshape, sizes
from requant.targets.onnx.writer import QTensor, Writer

_BEFORE_THE_START = -(1 << 31) + 1


@Writer.lowers(Convert)
def _convert(w: Writer, node: Node, op: Op) -> QTensor:
    return w.convert(w[node.inputs[0]], node.type.encoding)


@Writer.lowers(ops.Reshape)
def _reshape(w: Writer, node: Node, op: ops.Reshape) -> QTensor:
    return reshape(w, w[node.inputs[0]], op.shape)


@Writer.lowers(ops.Permute)
def _permute(w: Writer, node: Node, op: ops.Permute) -> QTensor:
    return w.select("Transpose", w[node.inputs[0]], perm=list(op.order))


@Writer.lowers(ops.Slice)
def _slice(w: Writer, node: Node, op: ops.Slice) -> QTensor:
    return w.select("Slice", w[node.inputs[0]], *(sizes(w, [x]) for x in (op.start, op.stop, op.axis, op.step)))


@Writer.lowers(ops.Flip)
def _flip(w: Writer, node: Node, op: ops.Flip) -> QTensor:
    return w.select("Slice", w[node.inputs[0]], *(w.integers([x]) for x in (-1, _BEFORE_THE_START, op.axis, -1)))


@Writer.lowers(ops.Concat, ops.Gather, ops.GatherElements)
def _along_axis(w: Writer, node: Node, op: ops.Concat | ops.Gather | ops.GatherElements) -> QTensor:
    return w.select(op.kind, *(w[x] for x in node.inputs), axis=op.axis)


@Writer.lowers(ops.Expand)
def _expand(w: Writer, node: Node, op: ops.Expand) -> QTensor:
    return w.select("Expand", w[node.inputs[0]], sizes(w, op.shape))


@Writer.lowers(ops.Pad)
def _pad(w: Writer, node: Node, op: ops.Pad) -> QTensor:
    amounts = w.integers(amount[side] for side in (0, 1) for amount in op.amounts)
    value = w.real(op.value, node.type.encoding) if node.is_real else w.constant(np.array(op.value, node.dtype.numpy))
    return w.select("Pad", w[node.inputs[0]], amounts, value)


@Writer.lowers(ops.Range)
def _range(w: Writer, node: Node, op: ops.Range) -> QTensor:
    return w.emit("Range", *(reshape(w, sizes(w, [x]), ()) for x in (op.start, op.stop, 1)))


def window_attributes(window: ops.Window) -> dict[str, Any]:
    (top, bottom), (left, right) = window.padding
    attributes = {"kernel_shape": window.kernel, "strides": window.stride, "pads": (top, left, bottom, right)}
    return attributes | ({"dilations": window.dilation} if window.dilation != (1, 1) else {})


@Writer.lowers(ops.MaxPool)
def _max_pool(w: Writer, node: Node, op: ops.MaxPool) -> QTensor:
    return w.select("MaxPool", w[node.inputs[0]], **window_attributes(op.window))


@Writer.lowers(ops.AvgPool)
def _average_pool(w: Writer, node: Node, op: ops.AvgPool) -> QTensor:
    attributes = window_attributes(op.window) | {"count_include_pad": int(op.counts_padding)}
    return w.apply("AveragePool", w[node.inputs[0]], to=node.type.encoding, **attributes)


@Writer.lowers(ops.Resize)
def resize(w: Writer, node: Node, op: ops.Resize, between: Encoding | None = None) -> QTensor:
    """An interpolated result is rounded to `between` before its own encoding."""
    operands = w[node.inputs[0]], None, None, sizes(w, node.shape)
    if op.role is Role.SELECTS:
        return w.select("Resize", *operands, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    grid = "align_corners" if op.align_corners else "half_pixel"
    resized = w.apply("Resize", *operands, to=between, mode="linear", coordinate_transformation_mode=grid)
    return w.convert(resized, node.type.encoding)
