"""Sums of products."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from requant.ir import Node
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import ChannelAffine, Conv, Window
from requant.targets.onnx.lower.elementwise import with_constant
from requant.targets.onnx.lower.normalize import fused_affine
from requant.targets.onnx.schemes import BIAS_CODES
from requant.targets.onnx.sizes import reshape
from requant.targets.onnx.writer import QTensor, Writer, is_dequantized


def as_unsigned(encoding: Encoding) -> Encoding:
    """The encoding of int8 codes to which 128 is added."""
    return replace(encoding, codes=Codes.full(8, signed=False), zero_points=encoding.zero_points + 128)


def layer_operands(w: Writer, node: Node, x: QTensor, codes: Array) -> tuple[QTensor, QTensor, QTensor]:
    """The input, weight and bias of a Conv or Gemm. With an encoded input, `codes` are the weight's."""
    _, weight, bias = node.inputs
    if x.encoding is None:
        if is_dequantized(x):
            x = w.emit("Sum", x)  # A copy. onnxruntime would quantize float weights between a DQ and a Q.
        return x, w.real(weight.values, None), w.real(bias.values, None)

    weights, encoding = w.weights(weight, codes), weight.encoding
    # The HTP takes any other scale for a bias, and then computes with this one.
    scales = encoding.scales.astype(np.float32) * np.float32(x.encoding.scale)
    accumulator = Encoding(BIAS_CODES, scales, np.zeros(scales.shape, np.int64), encoding.axis)
    return x, weights, w.constant(bias.data, accumulator)


@Writer.lowers(Conv)
def _convolution(w: Writer, node: Node, op: Conv) -> QTensor:
    return w.convolve(node, w[node.inputs[0]], node.inputs[1].data, op.window, op.groups)


@Writer.lowers(ChannelAffine)
def _channel_affine(w: Writer, node: Node, op: ChannelAffine) -> QTensor:
    """In integers it is a depthwise convolution, the only operator with a scale for each channel."""
    operand, gain, bias = node.inputs
    x, channels = w[operand], node.shape[op.axis]
    if fused_affine(w, operand) is node:
        return x
    if x.encoding is None:
        along = (-1,) + (1,) * (node.rank - op.axis - 1)
        scaled = with_constant(w, "Mul", x, gain.values.reshape(along), None)
        return with_constant(w, "Add", scaled, bias.values.reshape(along), None) if bias.values.any() else scaled

    def convolve(image: QTensor) -> QTensor:
        return w.convolve(node, image, gain.data.reshape(-1, 1, 1, 1), Window((1, 1)), channels)

    if (node.rank, op.axis) == (4, 1):
        return convolve(x)
    rows = reshape(w, x, (1, math.prod(node.shape[: op.axis]), channels, math.prod(node.shape[op.axis + 1 :])))
    swap = [0, 2, 1, 3]
    return reshape(w, w.select("Transpose", convolve(w.select("Transpose", rows, perm=swap)), perm=swap), node.shape)


def on_rows(w: Writer, node: Node, layer: Callable[[QTensor], QTensor]) -> QTensor:
    """A linear layer by an operator that takes only matrices."""
    x, depth = w[node.inputs[0]], node.inputs[1].shape[1]
    if node.rank == 2:
        return layer(x)
    return reshape(w, layer(reshape(w, x, (math.prod(node.shape[:-1]), depth))), node.shape)
