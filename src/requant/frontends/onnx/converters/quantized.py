"""Q/DQ pairs, and the QLinear operators, each of which is a float operator between such pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from requant import ops
from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.movement import repeated
from requant.frontends.formulas.products import matmul
from requant.frontends.formulas.quantized import block_encoding, dequantized, quantized, weight_codes
from requant.frontends.onnx.call import CONVERTERS, MICROSOFT, Call, converts
from requant.frontends.onnx.codes import codes_of, decoded
from requant.frontends.onnx.converters.products import gemm
from requant.frontends.onnx.converters.windows import conv
from requant.frontends.onnx.tensors import dtype_for, element_of, sizes, typed
from requant.frontends.value import Value, aligned, concat
from requant.numerics.encoding import Codes, Encoding


def _encoding(x: Value, codes: Codes, scale: Value, zero: Value | None, axis: int, block: int) -> Encoding | None:
    """None where it is chosen at run time, or has a scale that is not positive."""
    if not all(part is None or part.is_constant for part in (scale, zero)) or not (scale.tensor > 0).all():
        return None
    scales, zeros = torch.broadcast_tensors(scale.tensor, torch.tensor(0) if zero is None else zero.tensor)  # type: ignore[no-untyped-call]
    extent = sizes(x)
    if block:
        extent = [block if index == x.axis(axis) else 1 for index in range(x.rank)]
    elif scales.numel() > 1 and scales.ndim > 1:
        counts = (1,) * (x.rank - scales.ndim) + scales.shape
        extent = [size if count == 1 else 1 for size, count in zip(extent, counts, strict=True)]
    elif scales.numel() > 1:
        extent[axis] = 1
    return block_encoding(codes, scales, zeros, x.shape, extent)


def _spread(x: Value, numbers: Value | None, axis: int, block: int) -> Value:
    """Scales or zero points, shaped to broadcast against `x`."""
    if numbers is None:
        return x.lift(0.0)
    if block:
        return repeated(numbers.real(), axis, block, each=True).slice(axis, 0, x.shape[axis])
    along_axis = numbers.rank == 1 and x.rank > 0
    return numbers.real().reshape(-1, *(1,) * (x.rank - x.axis(axis) - 1)) if along_axis else numbers.real()


@converts("QuantizeLinear")
@converts("QuantizeLinear", MICROSOFT)
def quantize(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    element = ir.DataType(output_dtype or (ir.DataType.UINT8 if zero is None else element_of(zero)))
    dtype_for(element)
    codes, x = codes_of(element), x.real()
    encoding = _encoding(x, codes, scale, zero, axis, block_size)
    if encoding is None:
        x, scales = aligned(x, _spread(x, scale, axis, block_size))
        steps = x.apply(ops.Div(), scales).function("round") + _spread(x, zero, axis, block_size)
        return typed(clamp(steps, codes.low, codes.high), element)
    return typed(call.constant(encoding.quantize(x.node.values)) if x.is_constant else quantized(x, encoding), element)


@converts("DequantizeLinear")
@converts("DequantizeLinear", MICROSOFT)
def dequantize(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    encoding = None
    if not x.is_real:  # It is real after a DynamicQuantizeLinear.
        codes = codes_of(element_of(zero or x), 4 if x.is_constant else 8)
        encoding = _encoding(x, codes, scale, zero, axis, block_size)
    if encoding is None or (encoding.bits > 16 and not x.is_constant):
        return (x.real() - _spread(x, zero, axis, block_size)) * _spread(x, scale, axis, block_size)
    if x.is_constant:
        return _weight(x, encoding)
    return (decoded(x, encoding) if encoding.axis is None else None) or dequantized(x, encoding)


def _weight(x: Value, encoding: Encoding) -> Value:
    """The same numbers with signed codes, which every target takes. A bias is rounded again for its layer."""
    data = x.node.data
    if encoding.bits > 16:
        return Value(x.builder, x.builder.constant(encoding.dequantize(data)))
    if not encoding.codes.signed:
        middle = (encoding.codes.high + 1) // 2
        data, encoding = data.astype(np.int32) - middle, replace(encoding, zero_points=encoding.zero_points - middle)
    codes = Codes.full(encoding.bits) if encoding.zero_points.any() else weight_codes(encoding.bits, int(data.min()))
    return Value(x.builder, x.builder.constant(data, replace(encoding, codes=codes)))


def _result(call: Call, y: Value, like: Value, scale: Value, zero: Value | None = None) -> Value:
    return quantize(call, y, scale, zero, output_dtype=element_of(zero or like))


@converts("QLinearConv")
@converts("QLinearConv", MICROSOFT)
def quantized_conv(call: Call, *operands: Any, channels_last: int = 0, **attributes: Any) -> Value:
    x, weight = dequantize(call, *operands[:3]), dequantize(call, operands[3], operands[4], operands[5], 0)
    bias = operands[8].real() * (operands[1] * operands[4]) if operands[8:] else None
    y = conv(call, x.move(-1, 1) if channels_last else x, weight, bias, **attributes)
    return _result(call, y.move(1, -1) if channels_last else y, operands[0], *operands[6:8])


@converts("QLinearMatMul")
def quantized_matmul(call: Call, *operands: Any) -> Value:
    y = matmul(
        dequantize(call, operands[0], operands[1], operands[2], -2),
        dequantize(call, operands[3], operands[4], operands[5], -1),
    )
    return _result(call, y, operands[0], *operands[6:])


@converts("QGemm", MICROSOFT)
def quantized_gemm(call: Call, *operands: Any, alpha: float = 1, **flags: int) -> Value:
    left = dequantize(call, *operands[:3])
    right = dequantize(call, operands[3], operands[4], operands[5], 1 - flags.get("transB", 0))
    bias = operands[6].real() * (operands[1] * operands[4]) if any(operands[6:7]) else None
    y = gemm(call, left, right, bias, alpha, alpha, **flags)
    return _result(call, y, operands[0], *operands[7:]) if operands[7:] else y


def _in_float(call: Call, *operands: Value, **attributes: Any) -> Value:
    name = call.name.removeprefix("QLinear")
    y: Value = replace(call, name=name).run(CONVERTERS[name], operands, attributes)
    return y


@converts("QLinearAdd QLinearMul", MICROSOFT)
def quantized_binary(call: Call, *operands: Any) -> Value:
    y = _in_float(call, dequantize(call, *operands[:3]), dequantize(call, *operands[3:6]))
    return _result(call, y, operands[0], *operands[6:])


@converts("QLinearSigmoid QLinearLeakyRelu QLinearAveragePool QLinearGlobalAveragePool QLinearReduceMean", MICROSOFT)
def quantized_unary(call: Call, *operands: Any, channels_last: int = 0, **attributes: Any) -> Value:
    x = dequantize(call, *operands[:3])
    y = _in_float(call, x.move(-1, 1) if channels_last else x, **attributes)
    return _result(call, y.move(1, -1) if channels_last else y, operands[0], *operands[3:])


@converts("QLinearSoftmax", MICROSOFT)
def quantized_softmax(call: Call, *operands: Any, opset: int, axis: int = -1) -> Value:
    x = dequantize(call, *operands[:3])
    rows = x if opset >= 13 else x.regroup(x.axis(axis), x.rank)
    return _result(call, rows.apply(ops.Softmax(x.axis(axis))).reshape(*x.shape), operands[0], *operands[3:])


@converts("QLinearConcat", MICROSOFT)
def quantized_concat(call: Call, scale: Value, zero: Value, *operands: Any, axis: int) -> Value:
    parts = [dequantize(call, *operands[start : start + 3]) for start in range(0, len(operands), 3)]
    return quantize(call, concat(parts, axis), scale, zero)


@converts("QLinearWhere", MICROSOFT)
def quantized_where(call: Call, condition: Value, *operands: Any) -> Value:
    return quantize(
        call, condition.where(dequantize(call, *operands[:3]), dequantize(call, *operands[3:6])), *operands[6:]
    )
