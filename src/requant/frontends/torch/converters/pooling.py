"""Pools and resizes of one, two or three axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from requant import ops
from requant.frontends.formulas.movement import take
from requant.frontends.formulas.pool_indices import bin_indices, max_pool_indices
from requant.frontends.formulas.products import along
from requant.frontends.formulas.resampling import resized
from requant.frontends.formulas.sampling import Mode, Padding, grid_sample
from requant.frontends.formulas.windows import Sweep, pool
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.converters.convolution import sweeps
from requant.frontends.value import Value, concat, fixed_amount
from requant.ir import Dim
from requant.ir.limits import check_shape


def _rank(call: Call) -> int:
    """The number of axes that the operator works on, which its name gives."""
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in call.name)


def _overhung(call: Call, x: Value, axes: Sequence[Sweep], ceil_mode: bool) -> list[Sweep]:
    """The sweeps with the extra padding that `ceil_mode` implies."""
    if not ceil_mode:
        return list(axes)
    sizes = zip(axes, x.shape[-len(axes) :], call.shape[-len(axes) :], strict=True)
    needs = [(axis, (count - 1) * axis.stride + axis.reach - axis.before - size) for axis, size, count in sizes]
    return [replace(axis, after=max(axis.after, fixed_amount(need))) for axis, need in needs]


def _with_indices(call: Call, pooled: Callable[[], Value], indices: Callable[[], Value]) -> Any:
    return [pooled, indices] if isinstance(call.node.meta["val"], tuple | list) else pooled()


@converts(" ".join(f"max_pool{rank}d{suffix}" for rank in (1, 2, 3) for suffix in ("", "_with_indices")))
def max_pool(call: Call, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    axes = _overhung(call, x, sweeps(_rank(call), kernel, stride or kernel, padding, dilation), ceil_mode)
    return _with_indices(call, lambda: pool(x, axes, ops.MaxPool), lambda: max_pool_indices(x, axes))


@converts("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(call: Call, x: Value, kernel: Any, stride: Any, padding: Any, ceil_mode: bool) -> Value:
    counts_padding = call.arguments["count_include_pad"]
    stated = sweeps(_rank(call), kernel, stride or kernel, padding, 1)
    axes = _overhung(call, x, stated, ceil_mode)
    if divisor := call.arguments.get("divisor_override"):
        return pool(x, axes, ops.AvgPool) * (math.prod(axis.kernel for axis in axes) / int(divisor))
    if counts_padding and axes != stated:
        # The stated padding counts and the overhang does not, so only the overhang stays in the window.
        x = x.pad({index: (axis.before, axis.after) for index, axis in enumerate(stated, -len(axes))})
        axes = [replace(axis, before=0, after=axis.after - axis.before) for axis in axes]
        counts_padding = False
    return pool(x, axes, lambda window: ops.AvgPool(window, counts_padding or not window.padded))


def _bins(size: int, count: int) -> list[tuple[int, int]]:
    return [(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]


def _adaptive(call: Call, x: Value, whole: type[ops.Reduce], even: Any, uneven: Callable[..., Value]) -> Value:
    counts = dict(enumerate(call.shape[-_rank(call) :], -_rank(call)))
    x = x.reduce(whole, [axis for axis, count in counts.items() if count == 1])
    axes = []
    for axis, count in counts.items():
        bins = [(0, 1)] if x.shape[axis] == count else _bins(x.fixed(axis), count)
        length, step = bins[0][1], bins[1][0] if len(bins) > 1 else 1
        if step and bins == [(index * step, index * step + length) for index in range(len(bins))]:
            axes.append(Sweep(length, step))
        else:
            x = uneven(x, axis, bins)
            axes.append(Sweep())
    return pool(x, axes, even)


@converts("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(call: Call, x: Value) -> Value:
    def uneven(x: Value, axis: int, bins: list[tuple[int, int]]) -> Value:
        check_shape(f"The matrix for {call.name}", (len(bins), x.fixed(axis)))
        matrix = torch.zeros(len(bins), x.fixed(axis))
        for row, (start, stop) in zip(matrix, bins, strict=True):
            row[start:stop] = 1 / (stop - start)
        return along(x, axis, matrix)

    return _adaptive(call, x, ops.Mean, ops.AvgPool, uneven)


@converts("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value) -> Any:
    def uneven(x: Value, axis: int, bins: list[tuple[int, int]]) -> Value:
        return concat([x.slice(axis, start, stop).reduce(ops.Amax, [axis]) for start, stop in bins], axis)

    def indices() -> Value:
        return bin_indices(x, [_bins(x.fixed(axis), call.shape[axis]) for axis in range(-_rank(call), 0)])

    return _with_indices(call, lambda: _adaptive(call, x, ops.Amax, ops.MaxPool, uneven), indices)


_RESIZES = {
    **{f"upsample_nearest{rank}d": "upsample_nearest2d" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "_upsample_nearest_exact2d" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "upsample_bilinear2d"),
    **{name: name for name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")},
}


@converts(" ".join(_RESIZES))
def resize(call: Call, x: Value, _: Any, *arguments: Any) -> Value:
    """A Resize where that is what PyTorch computes. Otherwise each axis is a matrix that PyTorch's own kernel gives."""
    rank, kernel = _rank(call), _RESIZES[call.name]
    nearest = "nearest" in kernel
    corners, factors = ((), arguments) if nearest else (arguments[:1], arguments[1:])
    if call.node.target._overloadname == "vec":  # type: ignore[union-attr]
        factors = tuple(factors[0] or [None] * rank)
    sizes = call.shape[2:]

    def matrix(kernel: str, size: int, count: int, factor: float | None) -> Tensor:
        check_shape(f"The matrix for {call.name}", (max(size, count), size))
        # Two columns, because the antialiasing kernels mishandle a width of 1.
        basis = torch.eye(size).reshape(size, 1, size, 1).repeat(1, 1, 1, 2)
        columns: Tensor = getattr(torch.ops.aten, kernel).default(basis, [count, 2], *corners, factor, None)
        return columns[:, 0, :, 0].T.contiguous()

    plain_kernel = "upsample_nearest2d" if nearest else "upsample_bilinear2d"
    targets: list[Dim] = []
    for axis, (count, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        size = x.shape[axis]
        if kernel != plain_kernel or (factor is not None and factor % 1 and not any(corners)):
            exact = matrix(kernel, x.fixed(axis), count, factor)
            if not torch.allclose(exact, matrix(plain_kernel, size, count, None), atol=1e-6):
                x = take(x, axis, x.lift(exact.argmax(1))) if nearest else along(x, axis, exact)
        targets.append(count)

    return resized(x, targets, "nearest" if nearest else "bilinear", any(corners))


_MODES: tuple[Mode, ...] = "linear", "nearest", "cubic"
_PADDINGS: tuple[Padding, ...] = "zeros", "border", "reflection"


@converts("grid_sampler grid_sampler_2d grid_sampler_3d")
def sample_grid(call: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Any:
    if not all(isinstance(size, int) for size in x.shape[2:]):
        return NotImplemented
    return grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], align_corners)
