"""Convolutions, pools, products and resizes. The file's are channels-last, and the IR's channels-first."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np
import torch
from ethosu.vela.tflite.Padding import Padding
from torch.nn import functional

from requant import ops
from requant.frontends.formulas.products import linear, matmul
from requant.frontends.formulas.resampling import resampled
from requant.frontends.formulas.windows import Sweep, convolve, convolve_transposed, pool
from requant.frontends.tflite.call import Call, converts, integers
from requant.frontends.value import NoCounterpartError, Value
from requant.ir.limits import check_shape


def _sweep(size: int, kernel: int, stride: int, dilation: int, same: bool) -> Sweep:
    """SAME pads until there is a window for every `stride` elements, with an odd element at the end."""
    if min(kernel, stride, dilation) < 1:
        raise ValueError("a kernel, stride or dilation is below 1")
    reach = (kernel - 1) * dilation + 1
    total = max((size - 1) // stride * stride + reach - size, 0) if same else 0
    if size + total < reach:
        raise ValueError(f"a window of {reach} does not fit a size of {size}")
    return Sweep(kernel, stride, total // 2, total - total // 2, dilation)


def _sweeps(call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> list[Sweep]:
    same = call.option("Padding") == Padding.SAME
    return [
        _sweep(size, taps, call.option(f"Stride{axis}"), call.option(f"Dilation{axis}Factor", 1), same)
        for axis, size, taps in zip("DHW"[-len(sizes) :], sizes, kernel, strict=True)
    ]


# From the file's order of a weight's axes to the IR's.
_WEIGHT_ORDERS = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
    "CONV_3D_TRANSPOSE": (4, 3, 0, 1, 2),
}


@converts("CONV_2D DEPTHWISE_CONV_2D CONV_3D")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    x, weight = x.move(-1, 1), weight.permute(*_WEIGHT_ORDERS[call.name])
    groups, spare = divmod(x.shape[1], weight.shape[1])
    if spare or weight.shape[0] % groups:
        raise ValueError(f"a weight {list(weight.shape)} does not fit {x.shape[1]} channels")
    bias = call.bias(2, call.encoding(0), call.encoding(1), bias)
    y = convolve(x, weight, bias, _sweeps(call, x.shape[2:], weight.shape[2:]), groups)
    return call.finished(y).move(1, -1)


@converts("TRANSPOSE_CONV CONV_3D_TRANSPOSE")
def transposed_convolution(call: Call, shape: Value, weight: Value, x: Value, bias: Value | None = None) -> Value:
    """Its padding is that of the convolution whose gradient it is."""
    size, weight = integers(shape)[1:-1], weight.permute(*_WEIGHT_ORDERS[call.name])
    axes, bias = _sweeps(call, size, weight.shape[2:]), call.bias(3, call.encoding(2), call.encoding(1), bias)
    if [axis.positions(extent) for axis, extent in zip(axes, size, strict=True)] != list(x.shape[1:-1]):
        raise ValueError(f"an input {list(x.shape)} does not give the size {size}")
    return call.finished(convolve_transposed(x.move(-1, 1), weight, bias, axes, 1, size)).move(1, -1)


@converts("Convolution2DTransposeBias")
def mediapipe_transposed_convolution(call: Call, x: Value, weight: Value, bias: Value) -> Value:
    """Its options are the C struct TfLiteTransposeConvParams, in which 1 is SAME."""
    padding, across, down = struct.unpack_from("<3i", call.operator.custom_options)
    x, weight, axes, size = x.move(-1, 1), weight.permute(3, 0, 1, 2), [], []
    for extent, kernel, stride in zip(x.shape[2:], weight.shape[2:], (down, across), strict=True):
        cropped = _sweep(extent, kernel, stride, 1, padding == 1)
        axes.append(cropped)
        size.append((extent - 1) * stride + kernel - cropped.before - cropped.after)
    return convolve_transposed(x, weight, bias, axes, 1, size).move(1, -1)


@converts("MAX_POOL_2D AVERAGE_POOL_2D L2_POOL_2D", copies_codes=True)
def pooling(call: Call, x: Value) -> Value:
    x = x.permute(0, 3, 1, 2)
    axes = _sweeps(call, x.shape[2:], (call.option("FilterHeight"), call.option("FilterWidth")))

    def mean(x: Value) -> Value:
        return pool(x, axes, lambda window: ops.AvgPool(window, counts_padding=not window.padded))

    if call.name == "MAX_POOL_2D":
        y = pool(x, axes, ops.MaxPool)
    else:
        y = mean(x) if call.name == "AVERAGE_POOL_2D" else mean(x.function("pow", 2)).function("sqrt")
    return call.finished(y).permute(0, 2, 3, 1)


@converts("FULLY_CONNECTED")
def fully_connected(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if call.option("WeightsFormat"):
        raise NoCounterpartError("its weights are shuffled for a CPU kernel; convert the model without that")
    outputs, inputs = weight.shape
    rows = x if x.shape[-1] == inputs else x.reshape(-1, inputs)
    y = call.finished(linear(rows, weight, call.bias(2, call.encoding(0), call.encoding(1), bias)))
    return y if call.option("KeepNumDims") else y.reshape(-1, outputs)


@converts("BATCH_MATMUL")
def batch_matmul(call: Call, x: Value, y: Value) -> Value:
    return matmul(x.transpose() if call.option("AdjX") else x, y.transpose() if call.option("AdjY") else y)


@converts("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", copies_codes=True)
def resize(call: Call, x: Value, size: Value) -> Value:
    corners, half = call.option("AlignCorners"), 0.5 if call.option("HalfPixelCenters") else 0.0

    def matrix(old: int, new: int) -> torch.Tensor:
        check_shape(f"The matrix for {call.name}", (max(new, old), old))
        # In float32, as the kernels are: a position that should be whole may fall just short.
        step = np.float32(old - 1) / np.float32(new - 1) if corners and new > 1 else np.float32(old) / np.float32(new)
        positions = torch.from_numpy((np.arange(new, dtype=np.float32) + half) * step)
        if call.name == "RESIZE_BILINEAR":
            distances = ((positions - half).clamp(0, old - 1)[:, None] - torch.arange(old)).abs()
            return distances.neg().add(1).clamp(min=0)
        return functional.one_hot((positions + 0.5 * corners).long().clamp(max=old - 1), old).float()

    height, width = integers(size)
    if min(height, width) < 1:
        raise ValueError(f"it cannot resize to {height} x {width}")
    x = x.permute(0, 3, 1, 2)
    y = resampled(x, {2: matrix(x.shape[2], height), 3: matrix(x.shape[3], width)})
    return call.finished(y).permute(0, 2, 3, 1)
