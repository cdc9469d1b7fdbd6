"""ATen's convolutions, and the operators that cut out windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from requant.frontends.formulas.windows import Sweep, convolve, convolve_transposed, patches
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import Value, concat, stack


def each(values: Sequence[Any] | int, rank: int) -> list[Any]:
    """ATen lets one number stand for all axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def sweeps(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Sweep]:
    result = []
    amounts: list[Any] = [padding] * rank if isinstance(padding, str) else each(padding, rank)
    for size, step, amount, gap in zip(
        each(kernel, rank), each(stride, rank), amounts, each(dilation, rank), strict=True
    ):
        total = (size - 1) * gap if amount == "same" else 0 if amount == "valid" else 2 * amount
        result.append(Sweep(size, step, total // 2, total - total // 2, gap))
    return result


@converts("convolution _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    named = call.arguments
    axes = sweeps(weight.rank - 2, weight.shape[2:], named["stride"], named["padding"], named["dilation"])
    x = x.with_rank(weight.rank)
    if "transpose" in call.name or named.get("transposed"):
        return convolve_transposed(x, weight, bias, axes, named["groups"], call.shape[-len(axes) :])
    return convolve(x, weight, bias, axes, named["groups"])


@converts("im2col")
def im2col(call: Call, x: Value, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    x, axes = x.with_rank(4), sweeps(2, kernel, stride, padding, dilation)
    if all(axis.stride == axis.kernel == axis.reach for axis in axes):
        rows, columns = (axis.positions(size) for axis, size in zip(axes, x.shape[2:], strict=True))
        x = x.pad({index: (axis.before, axis.after) for index, axis in enumerate(axes, 2)})
        x = x.slice(2, 0, rows * axes[0].kernel).slice(3, 0, columns * axes[1].kernel)
        return x.regroup(2, 4, rows, axes[0].kernel, columns, axes[1].kernel).permute(0, 1, 3, 5, 2, 4)
    return patches(x, axes)


@converts("col2im")
def col2im(call: Call, x: Value, size: Sequence[int], kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    x, axes = x.with_rank(3), sweeps(2, kernel, stride, padding, dilation)
    channels, (height, width) = call.shape[-3], (axis.kernel for axis in axes)
    x = x.regroup(2, 3, *(axis.positions(extent) for axis, extent in zip(axes, size, strict=True)))
    if all(axis.stride == axis.kernel == axis.reach for axis in axes):
        y = x.regroup(1, 2, channels, height, width).permute(0, 1, 4, 2, 5, 3).regroup(4, 6).regroup(2, 4)
        return y.pad({i: (-axis.before, size[i - 2] + axis.before - y.shape[i]) for i, axis in enumerate(axes, 2)})
    # Overlapping windows add up: a transposed convolution whose kernels each hold a single one.
    ones = torch.eye(height * width).reshape(-1, 1, height, width).repeat(channels, 1, 1, 1)
    return convolve_transposed(x, x.lift(ones), None, axes, channels, size)


@converts("unfold")
def unfold(call: Call, x: Value, axis: int, size: int, step: int) -> Value:
    axis, sweep = x.axis(axis), Sweep(size, step)
    count = sweep.positions(x.shape[axis])
    if size % step == 0 and size // step <= count if isinstance(count, int) else size % step == 0:
        blocks = x.slice(axis, 0, (count - 1) * step + size).regroup(axis, axis + 1, count - 1 + size // step, step)
        windows = concat([blocks.slice(axis, start, start + count) for start in range(size // step)], axis + 1)
    elif isinstance(count, int) and count < size:
        windows = stack([x.slice(axis, index * step, index * step + size) for index in range(count)], axis)
    else:
        return stack(sweep.taps(x, axis), -1)
    return windows.move(axis + 1, -1)
