"""Files whose weights alone have fixed scales: dynamically quantized ones, and those with weights in blocks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from requant import ops
from requant.frontends.formulas.products import linear, matmul
from requant.frontends.formulas.quantized import warn_of_run_time_scales
from requant.frontends.onnx.call import MICROSOFT, Call, converts
from requant.frontends.onnx.converters.indexing import gather
from requant.frontends.onnx.converters.quantized import dequantize
from requant.frontends.onnx.converters.recurrent import recurrent
from requant.frontends.onnx.converters.windows import conv
from requant.frontends.onnx.tensors import element_of, typed
from requant.frontends.value import NoCounterpartError, Value
from requant.ir import DType
from requant.ir.types import same_axis


@converts("DynamicQuantizeLinear")
def quantize_dynamically(call: Call, x: Value) -> Any:
    """The real numbers stand in for the codes, with a scale of 1. Calibration then gives them a fixed scale."""
    if not call.read_only_by("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention", "DequantizeLinear"):
        return NotImplemented
    warn_of_run_time_scales()
    return [x, call.constant(1.0), call.constant(0, DType.UINT8)]


def _accumulated(y: Value, *operands: Value) -> Value:
    return y if any(x.is_real for x in operands) else y.function("round").cast(DType.INT32)


@converts("MatMulInteger")
def integer_matmul(call: Call, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None) -> Value:
    one = call.constant(1.0)
    return _accumulated(matmul(dequantize(call, x, one, x_zero, -2), dequantize(call, y, one, y_zero, -1)), x, y)


@converts("ConvInteger")
def integer_conv(
    call: Call, x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None, **window: Any
) -> Value:
    one = call.constant(1.0)
    y = conv(call, dequantize(call, x, one, x_zero), dequantize(call, weight, one, weight_zero, 0), **window)
    return _accumulated(y, x)


def scaled_layer(y: Value, scales: Value) -> Value | None:
    """A product with bare codes, and then their scales: the layer whose weight has those scales."""
    layer = y.node.inputs[0] if isinstance(y.node.op, ops.Reshape) else y.node
    if not isinstance(layer.op, ops.Linear | ops.Conv) or not scales.is_constant or scales.rank > y.rank:
        return None
    x, weight, bias = layer.inputs
    encoding = weight.type.encoding
    if encoding is None or (encoding.scales != 1).any() or bias.values.any() or not (scales.tensor > 0).all():
        return None
    factors, channels = scales.node.values.ravel(), weight.shape[0]
    if factors.size == 1:
        encoding = encoding.times(factors[0])
    else:
        axis = same_axis(layer.shape, y.shape, 1 if isinstance(layer.op, ops.Conv) else layer.rank - 1)
        along_channels = axis is not None and factors.size == channels == scales.with_rank(y.rank).shape[axis]
        if not along_channels or encoding.axis not in (None, 0) or encoding.block:
            return None
        encoding = replace(encoding, scales=factors, zero_points=np.resize(encoding.zero_points, channels), axis=0)
    return Value(y.builder, y.builder.add(layer.op, x, y.builder.constant(weight.data, encoding), bias)).reshape(
        *y.shape
    )


def _product(x: Value, y: Value, bias: Value | None) -> Value:
    if y.rank == 2:
        return linear(x, y.transpose(), bias)
    return matmul(x, y) if bias is None else matmul(x, y) + bias


@converts("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_matmul(
    call: Call, x: Value, y: Value, scale: Value, zero: Value | None = None, bias: Value | None = None
) -> Value:
    warn_of_run_time_scales()
    return _product(x, dequantize(call, y, scale, zero, -1), bias)


@converts("MatMulIntegerToFloat", MICROSOFT)
def matmul_to_float(call: Call, x: Value, y: Value, x_scale: Value, y_scale: Value, *rest: Value | None) -> Value:
    x_zero, y_zero, bias = (*rest, None, None, None)[:3]
    return _product(dequantize(call, x, x_scale, x_zero, -2), dequantize(call, y, y_scale, y_zero, -1), bias)


@converts("DynamicQuantizeLSTM", MICROSOFT)
def dynamic_lstm(call: Call, x: Value, weights: Value, recurrences: Value, *rest: Any, **attributes: Any) -> Any:
    def matrices(codes: Value, scale: Value, zero: Value) -> Value:
        directions = codes.shape[0]
        return dequantize(call, codes.transpose(), scale.reshape(directions, -1, 1), zero.reshape(directions, -1, 1))

    warn_of_run_time_scales()
    both = matrices(weights, *rest[5:7]), matrices(recurrences, *rest[7:])
    return recurrent(replace(call, name="LSTM"), x, *both, *rest[:5], **attributes)


def _unpacked(packed: Value, bits: int, count: int) -> Value:
    """The first `count` of the codes in the bytes of the last axis. The first of a byte is in its low bits."""
    if bits not in (2, 4, 8):
        raise NoCounterpartError(f"its weights have {bits} bits")
    codes = (packed.tensor.unsqueeze(-1) >> torch.arange(0, 8, bits, dtype=torch.uint8)) & (2**bits - 1)
    return typed(packed.lift(codes.flatten(-2)[..., :count].contiguous()), ir.DataType[f"UINT{bits}"])


def _in_blocks(call: Call, codes: Value, scales: Value, zeros: Value | None, bits: int, axis: int, block: int) -> Value:
    """`codes` is unpacked, and `zeros` is not."""
    if zeros is None:
        zeros = typed(call.constant(1 << (bits - 1)).expand(*scales.shape), ir.DataType[f"UINT{bits}"])
    elif zeros.is_real:
        return dequantize(call, codes.real(), scales, zeros.reshape(*scales.shape), axis, block)
    else:
        zeros = _unpacked(zeros.reshape(*scales.shape[:-1], -1), bits, scales.fixed(-1))
    return dequantize(call, codes, scales, zeros, axis, block)


@converts("MatMulNBits", MICROSOFT)
def block_matmul(call: Call, x: Value, packed: Value, scales: Value, *rest: Value | None, **sizes: int) -> Value:
    """`sizes` has K, N, bits and block_size."""
    zeros, groups, bias = (*rest, None, None, None)[:3]
    if groups is not None or sizes.get("weight_prepacked"):
        raise NoCounterpartError("its weights are reordered")
    rows, bits = sizes["N"], sizes.get("bits", 4)
    codes = _unpacked(packed.reshape(rows, -1), bits, sizes["K"])
    return linear(x, _in_blocks(call, codes, scales.reshape(rows, -1), zeros, bits, 1, sizes["block_size"]), bias)


@converts("GatherBlockQuantized", MICROSOFT)
def block_gather(
    call: Call,
    table: Value,
    ids: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if element_of(table) is ir.DataType.UINT8:
        codes = _unpacked(table, bits, table.fixed(-1) * 8 // bits)
        return gather(call, _in_blocks(call, codes, scales, zeros, bits, quantize_axis, block_size), ids, gather_axis)
    return gather(call, dequantize(call, table, scales, zeros, quantize_axis, block_size), ids, gather_axis)
