"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from requant import ops
from requant.frontends.formulas.movement import take
from requant.frontends.formulas.pool_indices import max_pool_indices
from requant.frontends.formulas.reductions import length
from requant.frontends.formulas.scatter import unpool
from requant.frontends.formulas.windows import Sweep, average, convolve, convolve_transposed, pool
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.tensors import Numbers, integers, sizes
from requant.frontends.value import NoCounterpartError, Value

Ints = Sequence[int]


def _stated(kernel: Ints, strides: Ints = (), pads: Ints = (), dilations: Ints = (), **unknown: object) -> list[Sweep]:
    rank = len(kernel)
    if unknown:
        raise NoCounterpartError(f"requant does not take its attribute {min(unknown)}")
    if not 1 <= rank <= 3:
        raise NoCounterpartError(f"its window has {rank} axes, and requant takes 1 to 3")
    strides, pads, dilations = strides or [1] * rank, pads or [0] * 2 * rank, dilations or [1] * rank
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("a size, a stride or a padding of its window is too small")
    return [Sweep(*axis) for axis in zip(kernel, strides, pads[:rank], pads[rank:], dilations, strict=True)]


def _shared_out(axis: Sweep, total: int, auto_pad: str) -> Sweep:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(axis, before=before, after=total - before)


def sweeps(x: Value, kernel: Ints, auto_pad: str = "NOTSET", **window: Any) -> list[Sweep]:
    result = []
    for axis, size in zip(_stated(kernel, **window), sizes(x)[2:], strict=True):
        if auto_pad.startswith("SAME"):
            axis = _shared_out(axis, max((size - 1) // axis.stride * axis.stride + axis.reach - size, 0), auto_pad)
        result.append(replace(axis, before=0, after=0) if auto_pad == "VALID" else axis)
    return result


def _fitting(x: Value, axes: list[Sweep]) -> list[Sweep]:
    if any(axis.positions(size) < 1 for axis, size in zip(axes, x.shape[2:], strict=True)):
        raise ValueError("its window is larger than its input")
    return axes


@converts("Conv")
def conv(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **window: Any,
) -> Value:
    if x.shape[1] != weight.shape[1] * group or weight.shape[0] % group:
        raise ValueError(f"a weight {list(weight.shape)} in {group} groups does not fit {x.shape[1]} channels")
    return convolve(x, weight, bias, _fitting(x, sweeps(x, sizes(weight)[2:], **window)), group)


@converts("ConvTranspose")
def conv_transpose(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    auto_pad: str = "NOTSET",
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Any,
) -> Value:
    axes, extent = _stated(sizes(weight)[2:], **window), []
    for index, size in enumerate(sizes(x)[2:]):
        axis = axes[index]
        whole = (size - 1) * axis.stride + axis.reach + (output_padding[index] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[index - len(axes)] if output_shape else min(size * axis.stride, whole)
            axes[index] = _shared_out(axis, max(whole - wanted, 0), auto_pad)
            extent.append(wanted)
        else:
            extent.append(whole - axis.before - axis.after)
    return convolve_transposed(x, weight, bias, axes, group, extent)


@converts("Col2Im")
def col2im(call: Call, x: Value, image: Value, block: Value, **window: Any) -> Value:
    """Overlapping windows add up: a transposed convolution whose kernels each hold a single one."""
    extent, kernel = integers(image), integers(block)
    axes, channels = _stated(kernel, **window), x.fixed(1) // math.prod(kernel)
    x = x.regroup(1, 3, channels * math.prod(kernel), *map(Sweep.positions, axes, extent))
    ones = torch.eye(math.prod(kernel)).repeat(channels, 1).reshape(-1, 1, *kernel)
    return convolve_transposed(x, x.lift(ones), None, axes, channels, extent)


def _overhung(x: Value, axes: Sequence[Sweep], ceil_mode: int) -> list[Sweep]:
    """With `ceil_mode`, a last window may reach beyond the padding, if it starts before that."""
    result = []
    for axis, size in zip(axes, sizes(x)[2:], strict=True):
        last = -(-(size + axis.before + axis.after - axis.reach) // axis.stride) * axis.stride
        overhangs = ceil_mode and last < size + axis.before
        result.append(replace(axis, after=last + axis.reach - axis.before - size) if overhangs else axis)
    return _fitting(x, result)


def _shaped(y: Value, x: Value, axes: Sequence[Sweep]) -> Value:
    return y.reshape(*x.shape[:2], *map(Sweep.positions, axes, x.shape[2:]))


@converts("MaxPool")
def max_pool(
    call: Call, x: Value, *, kernel_shape: Ints, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> Any:
    axes = _overhung(x, sweeps(x, kernel_shape, **window), ceil_mode)

    def indices() -> Value:
        found, plane = max_pool_indices(x, axes), sizes(x)[2:]
        if storage_order:  # Column by column.
            places = np.arange(math.prod(plane)).reshape(plane[::-1]).T.ravel()
            found = take(call.constant(places), 0, found.reshape(-1)).reshape(*found.shape)
        return found + _plane_starts(x, plane)

    return [lambda: _shaped(pool(x, axes, ops.MaxPool), x, axes).cast(x.dtype), indices]


def _plane_starts(x: Value, plane: Ints) -> Value:
    """ONNX counts a pool's indices through the batch and the channels too."""
    starts = torch.arange(x.fixed(0) * x.fixed(1)) * math.prod(plane)
    return x.lift(starts).reshape(*x.shape[:2], *(1,) * len(plane))


@converts("MaxUnpool")
def max_unpool(
    call: Call, x: Value, indices: Value, shape: Numbers | None = None, *, kernel_shape: Ints, **window: Any
) -> Value:
    pairs = zip(_stated(kernel_shape, **window), sizes(x)[2:], strict=True)
    plane = integers(shape)[2:] or [(size - 1) * at.stride + at.reach - at.before - at.after for at, size in pairs]
    if isinstance(indices.node.op, ops.Add):
        found, starts = (Value(x.builder, node) for node in indices.node.inputs)
        pooled = isinstance(found.node.op, ops.PoolIndices) and list(found.node.inputs[0].shape[2:]) == plane
        if pooled and starts.is_constant and starts.tensor.equal(_plane_starts(x, plane).tensor):
            return unpool(x, found, plane)  # Each index stays in its own plane, which is far less to search.
    return unpool(x, indices, [*x.shape[:2], *plane])


@converts("AveragePool")
def average_pool(
    call: Call, x: Value, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    stated = sweeps(x, kernel_shape, **window)
    axes = _overhung(x, stated, ceil_mode)
    return _shaped(average(x, stated, axes, bool(count_include_pad)), x, axes)


@converts("LpPool")
def norm_pool(call: Call, x: Value, *, kernel_shape: Ints, ceil_mode: int = 0, p: int = 2, **window: Any) -> Value:
    axes = _overhung(x, sweeps(x, kernel_shape, **window), ceil_mode)
    means = _shaped(average(x.function("abs").function("pow", p), axes, axes, True), x, axes)
    return (means * math.prod(kernel_shape)).function("pow", 1 / p)


converts("GlobalAveragePool")(lambda call, x: x.reduce(ops.Mean, range(2, x.rank)))
converts("GlobalMaxPool")(lambda call, x: x.reduce(ops.Amax, range(2, x.rank)))
converts("GlobalLpPool")(lambda call, x, p=2: length(x, range(2, x.rank), p))
