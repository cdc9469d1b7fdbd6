"""Convolutions and pools of every rank and direction as the 2-D operators, for every front end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from requant import ops
from requant.frontends.formulas.products import matmul, weighted
from requant.frontends.value import NoCounterpartError, Value, concat, fixed_amount, stack
from requant.ir import Dim


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis."""

    kernel: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, size: Dim) -> Dim:
        return (size + self.before + self.after - self.reach) // self.stride + 1

    def taps(self, x: Value, axis: int) -> list[Value]:
        """For each element of the kernel, what it meets at every position."""
        span = (self.positions(x.shape[axis]) - 1) * self.stride + 1
        x = x.pad({axis: (self.before, self.after)})
        return [x.slice(axis, start, start + span, self.stride) for start in range(0, self.reach, self.dilation)]


def window(height: Sweep, width: Sweep) -> ops.Window:
    return ops.Window(
        (height.kernel, width.kernel),
        (height.stride, width.stride),
        ((height.before, height.after), (width.before, width.after)),
        (height.dilation, width.dilation),
    )


def convolve(x: Value, weight: Value, bias: Value | None, axes: Sequence[Sweep], groups: int = 1) -> Value:
    """`x` has a batch axis."""
    if not x.is_real:
        raise NoCounterpartError("it convolves integers; convert them with .float()")
    if len(axes) == 1:
        y = convolve(x.unsqueeze(2), weight.unsqueeze(2), bias, [Sweep(), *axes], groups)
        return y.regroup(2, 4)
    if len(axes) == 3:
        return _convolve_volume(x, weight, bias, axes, groups)
    if weight.is_constant:
        return weighted(ops.Conv(window(*axes), groups), x, weight, bias)
    columns = patches(x, axes)
    batch, _, _, height, width = columns.shape
    filters = weight.reshape(1, groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))
    y = matmul(filters, columns.reshape(batch, groups, filters.shape[-1], height * width))
    y = y.reshape(batch, weight.shape[0], height, width)
    return y if bias is None else y + bias.reshape(-1, 1, 1)


def _convolve_volume(x: Value, weight: Value, bias: Value | None, axes: Sequence[Sweep], groups: int) -> Value:
    """Depth positions join the batch, and the kernel's depth joins each group's channels."""
    batch, channels = x.shape[:2]
    taps = [tap.regroup(0, 3, -1, groups, channels // groups) for tap in axes[0].taps(x.transpose(1, 2), 1)]
    planes = concat(taps, 2).regroup(1, 3)
    y = convolve(planes, weight.transpose(1, 2).regroup(1, 3), bias, axes[1:], groups)
    return y.regroup(0, 1, batch, axes[0].positions(x.shape[2])).transpose(1, 2)


def patches(x: Value, axes: Sequence[Sweep]) -> Value:
    """[batch, channels, kernel elements, rows, columns]"""
    return stack([tap for row in axes[0].taps(x, 2) for tap in axes[1].taps(row, 3)], 2)


def convolve_transposed(
    x: Value, weight: Value, bias: Value | None, axes: Sequence[Sweep], groups: int, size: Sequence[Dim]
) -> Value:
    """A stride-1 convolution computes each phase of the output as channels of its own, which are then interleaved.

    Output q * stride + r, before cropping, is the sum over t of x[q - t] * weight[t * stride + r].
    """
    if not weight.is_constant:
        # A product gives each tap's share, and kernels that hold a single one put the shares in their places.
        outputs, kernel = weight.fixed(1) * groups, [axis.kernel for axis in axes]
        filters = weight.reshape(1, groups, weight.shape[0] // groups, -1).transpose()
        shares = matmul(filters, x.reshape(x.shape[0], groups, filters.shape[-1], math.prod(x.shape[2:])))
        ones = torch.eye(math.prod(kernel)).repeat(outputs, 1).reshape(-1, 1, *kernel)
        shares = shares.reshape(x.shape[0], len(ones), *x.shape[2:])
        return convolve_transposed(shares, x.lift(ones), bias, axes, outputs, size)
    rank, strides = len(axes), [axis.stride for axis in axes]
    inner, crops = [], {}
    for index, axis in enumerate(axes, 2):
        taps, dilation = (axis.kernel, axis.dilation) if axis.stride == 1 else (-(-axis.reach // axis.stride), 1)
        first, last = axis.before // axis.stride, (axis.before + size[index - 2] - 1) // axis.stride
        before, after = (taps - 1) * dilation - first, last - x.shape[index] + 1
        after = fixed_amount(after)
        x = x.pad({index: (min(before, 0), min(after, 0))})
        inner.append(Sweep(taps, 1, max(before, 0), max(after, 0), dilation))
        crops[index] = axis.before % axis.stride
    # Without groups the phases come first, so that in a channels-last layout whole pixels move.
    phases_first = groups == 1 and rank < 3

    def phased(w: Tensor) -> Tensor:
        w = torch.unflatten(w, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        for index, (axis, sweep) in enumerate(zip(axes, inner, strict=True)):
            w = w.movedim(2 + index, -1)
            gap = 1 if axis.stride == 1 else axis.dilation
            spaced = w.new_zeros(*w.shape[:-1], sweep.kernel * axis.stride)
            spaced[..., : (axis.kernel - 1) * gap + 1 : gap] = w
            w = torch.unflatten(spaced, -1, (sweep.kernel, axis.stride)).flip(-2).movedim(-1, 1).flatten(0, 1)
            w = w.movedim(-1, 2 + index)
        return (
            torch.unflatten(w, 0, (-1, math.prod(strides))).transpose(0, 1).flatten(0, 1) if phases_first else w
        ).contiguous()

    channels, phases = weight.fixed(1) * groups, math.prod(strides)
    if bias is not None:
        bias = bias.unsqueeze(0 if phases_first else 1)
        bias = bias.expand(*((phases, channels) if phases_first else (channels, phases))).reshape(-1)
    y = convolve(x, weight.rearranged(phased), bias, inner, groups)
    if phases > 1 and phases_first:
        order = (0, 2, 3, 1) if rank == 1 else (0, 3, 4, 1, 5, 2)
        extent = [count * stride for count, stride in zip(y.shape[2:], strides, strict=True)]
        y = y.regroup(1, 2, *strides, channels).permute(*order).reshape(y.shape[0], channels, *extent)
    elif phases > 1:
        for index, stride in reversed(list(enumerate(strides, 2))):
            y = y.regroup(1, 2, y.shape[1] // stride, stride).move(2, index + 1).regroup(index, index + 2)
    for index, start in crops.items():
        y = y.slice(index, start, start + size[index - 2])
    return y


def by_planes(x: Value, axes: Sequence[Any], neutral: Any, apply: Callable[[Value, Any, Any], Value]) -> Value:
    """Apply a separable 2-D operator to the last axes. `neutral(size)` leaves an axis of that size alone."""
    x = x.with_rank(len(axes) + 2)
    if len(axes) == 1:
        return apply(x.unsqueeze(2), neutral(1), axes[0])
    if len(axes) == 2:
        return apply(x, *axes)
    planes = apply(x.regroup(1, 3), *axes[1:])
    area = math.prod(planes.shape[2:])
    return apply(planes.reshape(*x.shape[:3], area), axes[0], neutral(area))


def pool(x: Value, axes: Sequence[Sweep], op: Callable[[ops.Window], ops.Spatial]) -> Value:
    def apply(planes: Value, height: Sweep, width: Sweep) -> Value:
        return planes if height == width == Sweep() else planes.apply(op(window(height, width)))

    return by_planes(x.real(), axes, lambda _: Sweep(), apply)


def average(x: Value, stated: Sequence[Sweep], axes: Sequence[Sweep], counts_padding: bool) -> Value:
    """`axes` may overhang the `stated` padding. The overhang never counts."""
    if counts_padding and axes != stated:
        x = x.pad({index: (axis.before, axis.after) for index, axis in enumerate(stated, -len(axes))})
        axes = [replace(axis, before=0, after=axis.after - own.after) for axis, own in zip(axes, stated, strict=True)]
        counts_padding = False
    if all(axis.reach == axis.kernel for axis in axes):
        return pool(x, axes, lambda window: ops.AvgPool(window, counts_padding or not window.padded))

    def sums(x: Value) -> Value:
        ones = torch.ones(x.fixed(1), 1, *(axis.kernel for axis in axes))
        return convolve(x, x.lift(ones), None, axes, x.fixed(1))

    counted = x.lift(1.0).expand(1, 1, *x.shape[2:])
    return sums(x) / (math.prod(axis.kernel for axis in axes) if counts_padding else sums(counted))
