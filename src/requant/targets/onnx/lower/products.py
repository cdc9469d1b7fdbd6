"""Sums of products."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as onnx

from requant.ir import Convert, DType, Node, Op
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import ChannelAffine, Clamp, Conv, Linear, MatMul, Window
from requant.precision import Precision
from requant.targets.htp.chips import WIDE_PRODUCTS, Chip
from requant.targets.htp.scheme import two_levels
from requant.targets.onnx.lower.elementwise import with_constant
from requant.targets.onnx.lower.movement import window_attributes
from requant.targets.onnx.lower.normalize import fused_affine
from requant.targets.onnx.lower.table import spells
from requant.targets.onnx.saturation import can_saturate, exactly
from requant.targets.onnx.schemes import BIAS_CODES, HTP_WIDE_CODES
from requant.targets.onnx.sizes import reshape
from requant.targets.onnx.writer import CONTRIB, Tensor, Writer, is_dequantized, unsigned

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level. The others are slower than float.
_MOST_GAINS = 256  # The channels of a depthwise 1x1 convolution of 16 bits, on the HTP.
_DOT_CHANNELS, _FEWEST_DIRECT_OUTPUTS, _MOST_PADDED_TAPS = 4, 16, 49


def _objection(node: Node, precision: Precision, chip: Chip | None) -> str | None:
    if precision.weights != 16:
        return None
    if chip is None or not chip.has_wide_products:
        return f"16-bit weights need an HTP of v{WIDE_PRODUCTS} or later"
    return None if precision.activations == 16 else "16-bit weights need 16-bit activations"


def _weights(w: Writer, weight: Node, codes: Array) -> Tensor:
    """Signed, with two exceptions. The HTP takes an offset only on unsigned weights. And onnxruntime's option
    `session.x64quantprecision`, which a user may set, fails on signed weights that two layers share."""
    encoding = weight.encoding
    if encoding.codes.signed and (encoding.zero_points.any() if w.chip else len(w.graph.readers[weight]) > 1):
        codes = codes.astype(np.int16) + 128
        encoding = replace(encoding, codes=Codes.full(8, signed=False), zero_points=encoding.zero_points + 128)
    if w.chip and encoding.bits == 4 and encoding.scales.size == 1:  # Its compiler refuses 4 bits with one scale.
        encoding = replace(encoding, codes=Codes.full(8, encoding.codes.signed))
    return w.constant(codes, encoding, owner=weight)


def _operands(w: Writer, node: Node, x: Tensor, codes: Array | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The input, weight and bias of a Conv or Gemm. With an encoded input, `codes` may stand in for the weight's."""
    _, weight, bias = node.inputs
    if x.encoding is None:
        if is_dequantized(x):
            x = w.emit("Sum", x)  # A copy. onnxruntime would quantize float weights between a DQ and a Q.
        return x, w.real(weight.values, None), w.real(bias.values, None)

    weights, encoding = _weights(w, weight, weight.data if codes is None else codes), weight.encoding
    # The HTP takes any other scale for a bias, and then computes with this one.
    scales = encoding.scales.astype(np.float32) * np.float32(x.encoding.scale)
    accumulator = Encoding(BIAS_CODES, scales, np.zeros(scales.shape, np.int64), encoding.axis)
    return x, weights, w.constant(bias.data, accumulator)


def _convolve(w: Writer, node: Node, x: Tensor, window: Window, groups: int) -> Tensor:
    weight = node.inputs[1]
    codes = weight.data.reshape(weight.shape[0], -1, *window.kernel)
    if w.chip and x.encoding and x.encoding.bits == 16 and codes.size == len(codes) > _MOST_GAINS and groups > 1:
        # Qualcomm's compiler crashes on these. It takes them with a second tap, of zeros.
        zeros = np.broadcast_to(weight.encoding.spread(codes.shape)[1], codes.shape).astype(codes.dtype)
        rows, (left, right) = window.padding
        codes, window = np.concatenate([codes, zeros], 3), Window((1, 2), window.stride, (rows, (left, right + 1)))
    x, weights, bias = _operands(w, node, x, codes)
    if w.chip is None and groups == 1 and (missing := _missing_channels(x, weights, codes)):
        amounts = w.integers([0, 0, 0, 0, 0, missing, 0, 0])
        x = w.select("Pad", x, amounts, w.real(0.0, x.encoding))
        weights = replace(weights, value=w.emit("Pad", weights, amounts).value)  # Folded as the file is loaded.
    return _product(w, "Conv", node, x, weights, bias, group=groups, **window_attributes(window))


def _product(w: Writer, kind: str, node: Node, x: Tensor, weights: Tensor, bias: Tensor, **attributes: Any) -> Tensor:
    if w.chip is None and x.encoding and x.encoding.bits == 8 and _saturates(node, weights):
        weights = exactly(w, weights, w.dequantize, onnx.DataType.FLOAT)
    return w.apply(kind, x, weights, bias, to=node.type.encoding, **attributes)


def _saturates(node: Node, weights: Tensor) -> bool:
    return weights.encoding is not None and weights.encoding.codes.signed and can_saturate(node.inputs[1].data)


def _missing_channels(x: Tensor, weights: Tensor, codes: Array) -> int:
    """The input channels that a convolution lacks for onnxruntime's direct kernel, as a picture's first does.

    That kernel reads four at a time, and has up to twice the speed. With a wide window, the padding costs more.
    """
    if not (x.encoding and x.encoding.bits == 8 and weights.encoding and weights.encoding.axis == 0):
        return 0
    outputs, inputs, height, width = codes.shape
    direct = not weights.encoding.zero_points.any() and outputs >= _FEWEST_DIRECT_OUTPUTS and outputs % 8 == 0
    return int(-inputs % _DOT_CHANNELS) if direct and height * width <= _MOST_PADDED_TAPS else 0


@spells(Conv, why_unsupported=_objection)
def _convolution(w: Writer, node: Node, op: Conv) -> Tensor:
    return _convolve(w, node, w[node.inputs[0]], op.window, op.groups)


@spells(ChannelAffine, why_unsupported=_objection)
def _channel_affine(w: Writer, node: Node, op: ChannelAffine) -> Tensor:
    """In integers it is a depthwise convolution, the only operator with a scale for each channel."""
    operand, gain, bias = node.inputs
    x, channels = w[operand], node.shape[op.axis]
    if fused_affine(w, operand) is node:
        return x
    if x.encoding is None:
        along = (-1,) + (1,) * (node.rank - op.axis - 1)
        scaled = with_constant(w, "Mul", x, gain.values.reshape(along), None)
        return with_constant(w, "Add", scaled, bias.values.reshape(along), None) if bias.values.any() else scaled

    def convolve(image: Tensor) -> Tensor:
        return _convolve(w, node, image, Window((1, 1)), channels)

    if (node.rank, op.axis) == (4, 1):
        return convolve(x)
    rows = reshape(w, x, (1, math.prod(node.shape[: op.axis]), channels, math.prod(node.shape[op.axis + 1 :])))
    swap = [0, 2, 1, 3]
    return reshape(w, w.select("Transpose", convolve(w.select("Transpose", rows, perm=swap)), perm=swap), node.shape)


@spells(Linear, why_unsupported=_objection)
def _linear(w: Writer, node: Node, op: Op) -> Tensor:
    operand, weight, _ = node.inputs
    x, weights = w[operand], weight.type.encoding
    if weights and weights.block and w.chip is None:
        return _blocks_on_cpu(w, node, x)
    if weights and x.encoding is None:
        return _dynamic(w, node, x)
    if node.rank != 2:
        x = reshape(w, x, (math.prod(node.shape[:-1]), weight.shape[1]))
    if weights and weights.block:
        y = _blocks_on_htp(w, node, x)
    else:
        y = _product(w, "Gemm", node, *_operands(w, node, x), transB=1)
        # onnxruntime gives floats from an integer Gemm only if no Q reads them, and no ReLU that it would fuse.
        absorbed = (Convert, Clamp) if node.rank == 2 else (Convert,)
        if x.encoding and not y.encoding and any(isinstance(reader.op, absorbed) for reader in w.graph.readers[node]):
            y = w.emit("Sum", y)  # A copy.
    return y if node.rank == 2 else reshape(w, y, node.shape)


def _dynamic(w: Writer, node: Node, x: Tensor) -> Tensor:
    """onnxruntime fuses this sequence into one kernel."""
    _, weight, bias = node.inputs
    codes = w.emit("DynamicQuantizeLinear", x, outputs=3)
    quantizer = codes.value.producer()
    assert quantizer is not None
    scale, zero_point = map(Tensor, quantizer.outputs[1:])
    weights = _weights(w, weight, weight.data.T)
    scales, _ = w.parameters(weights)

    def multiply(weights: Tensor) -> Tensor:
        return w.emit("MatMulInteger", codes, weights, zero_point, w.parameters(weights)[1])

    sums = exactly(w, weights, multiply, onnx.DataType.INT32) if _saturates(node, weights) else multiply(weights)
    product = w.emit("Mul", w.cast(sums, DType.FLOAT), w.emit("Mul", scale, scales))
    return with_constant(w, "Add", product, bias.values, None) if bias.values.any() else product


def _blocks_on_htp(w: Writer, node: Node, x: Tensor) -> Tensor:
    """The blocks' scales are themselves dequantized from small integers. Float scales would run in fp16."""
    _, weight, bias = node.inputs
    encoding, result, offsets = weight.encoding, node.encoding, bias.values
    levels = two_levels(encoding)
    assert levels is not None
    channels, multiples = levels
    scales = w.dequantize(w.constant(multiples.T, Encoding.per_axis(Codes.full(8, signed=False), channels, 1)))
    codes, zeros = (
        w.constant(array.T.astype(w.storage(Codes.full(4))), owner=weight) for array in (weight.data, multiples * 0)
    )
    weights = w.emit("DequantizeLinear", codes, scales, zeros, axis=0, block_size=encoding.block)
    if not offsets.any():
        return w.apply("MatMul", x, weights, to=result)
    low, high = result.range
    product = unsigned(result.bits, low - float(offsets.max()), high - float(offsets.min()))
    return with_constant(w, "Add", w.apply("MatMul", x, weights, to=product), offsets, result)


def _blocks_on_cpu(w: Writer, node: Node, x: Tensor) -> Tensor:
    """MatMulNBits holds unsigned codes, packed by block."""
    _, weight, bias = node.inputs
    encoding = weight.encoding
    assert encoding.block is not None
    bits = 4 if encoding.codes.high - encoding.codes.low < 16 else 8
    offset = 1 << (bits - 1) if encoding.codes.low < 0 else 0
    (outputs, blocks), depth = encoding.scales.shape, weight.data.shape[1]
    codes = np.pad(weight.data.astype(np.int16) + offset, ((0, 0), (0, blocks * encoding.block - depth)))
    zero_points = encoding.zero_points + offset
    return w.apply(
        f"{CONTRIB}.MatMulNBits",
        x,
        w.constant(_packed(codes.reshape(outputs, blocks, -1), bits), owner=weight),
        w.real(encoding.scales, None),
        None if (zero_points == 1 << (bits - 1)).all() else w.constant(_packed(zero_points, bits)),
        None,
        w.real(bias.values, None) if bias.values.any() else None,
        to=node.type.encoding,
        K=depth,
        N=outputs,
        bits=bits,
        block_size=encoding.block,
        accuracy_level=_INT8_ACTIVATIONS,
    )


def _packed(codes: Array, bits: int) -> Array:
    """Two 4-bit codes to a byte along the last axis, the first in the low half."""
    packed = codes.astype(np.uint8)
    if bits == 4:
        packed, odd = packed[..., ::2].copy(), packed[..., 1::2]
        packed[..., : odd.shape[-1]] |= odd << np.uint8(4)
    return packed


@spells(MatMul, htp_rank=4)  # At rank 5 the HTP gives garbage for operands that are the file's inputs.
def _matmul(w: Writer, node: Node, op: Op) -> Tensor:
    left, right = node.inputs
    if w.chip is None or right.encoding.bits == 8:
        return w.apply("MatMul", w[left], w[right], to=node.type.encoding)
    # The provider would cut an unsigned 16-bit right operand to 8 bits.
    low, high = right.encoding.range
    signed = Encoding.per_tensor(Codes.full(16), max(-low, high) / HTP_WIDE_CODES.high)
    factor = w.real(right.values, signed) if right.is_constant else w.convert(w[right], signed)
    return w.apply("MatMul", w[left], factor, to=node.encoding)
