"""Operators that read a picture at positions which are computed at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from requant import ops
from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.movement import take
from requant.frontends.formulas.sampling import Mode, Padding, grid_sample
from requant.frontends.formulas.windows import Sweep, convolve
from requant.frontends.onnx.call import MICROSOFT, Call, converts
from requant.frontends.onnx.converters.windows import sweeps
from requant.frontends.onnx.tensors import sizes
from requant.frontends.value import NoCounterpartError, Value, stack

_MODES: dict[str, Mode] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


@converts("GridSample")
@converts("GridSample", MICROSOFT)
def sample(
    call: Call, x: Value, grid: Value, mode: str = "linear", padding_mode: Padding = "zeros", align_corners: int = 0
) -> Value:
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"{padding_mode!r} is no padding")
    return grid_sample(x.real(), grid, _MODES[mode], padding_mode, bool(align_corners)).cast(x.dtype)


def _at_pixels(x: Value, positions: Sequence[Value], padding: Padding) -> Value:
    """`positions` has one tensor for each axis of the picture, in pixels."""
    grid = [at.scale(2 / size, 1 / size - 1) for at, size in zip(positions, sizes(x)[2:], strict=True)]
    return grid_sample(x, stack(grid[::-1], -1), "linear", padding, align_corners=False)


@converts("RoiAlign")
def roi_align(
    call: Call,
    x: Value,
    boxes: Value,
    pictures: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    if mode != "avg":
        raise NoCounterpartError(f"its mode is {mode}")
    if sampling_ratio < 1:
        raise NoCounterpartError("its number of samples depends on each box's size. Export it with a sampling_ratio")
    aligned = call.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners, count = boxes.scale(spatial_scale, -0.5 * aligned), boxes.fixed(0)

    def along(column: int, bins: int) -> Value:
        start = corners.slice(1, column, column + 1)
        length = corners.slice(1, column + 2, column + 3) - start
        fractions = call.constant((np.arange(bins * sampling_ratio) + 0.5) / (bins * sampling_ratio))
        return start + (length if aligned else clamp(length, 1, None)) * fractions

    rows, columns = along(1, output_height).unsqueeze(2), along(0, output_width).unsqueeze(1)
    positions = [at.expand(count, rows.shape[1], columns.shape[2]) for at in (rows, columns)]
    if x.shape[0] == 1:
        y = _at_pixels(x, [at.reshape(1, count, -1) for at in positions], "border").transpose(0, 2)
    else:
        y = _at_pixels(take(x, 0, pictures), positions, "border")
    inside = (rows >= -1) & (rows <= x.fixed(2)) & (columns >= -1) & (columns <= x.fixed(3))
    y = inside.reshape(count, 1, -1).where(y.reshape(count, x.shape[1], -1), 0.0)
    y = y.reshape(-1, sampling_ratio, output_width, sampling_ratio).reduce(ops.Mean, [1, 3])
    return y.reshape(count, x.shape[1], output_height, output_width)


@converts("DeformConv")
def deformable_conv(
    call: Call,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **window: Any,
) -> Value:
    """Each tap is sampled into a channel of its own, and a 1 x 1 convolution reads those."""
    kernel, extent, batch = sizes(weight)[2:], sizes(offsets)[2:], x.fixed(0)
    rank, taps = len(kernel), math.prod(kernel)
    places, shifts = np.indices((*kernel, *extent)), offsets.reshape(batch * offset_group, taps, rank, -1)
    positions = []
    for index, axis in enumerate(sweeps(x, kernel, **window)):
        regular = places[index] * axis.dilation + places[rank + index] * axis.stride - axis.before
        positions.append(shifts.select(2, index) + call.constant(regular.reshape(taps, -1)))
    y = _at_pixels(x.reshape(batch * offset_group, -1, *x.shape[2:]), positions, "zeros")
    y = y if mask is None else y * mask.reshape(batch * offset_group, 1, taps, -1)
    y = y.reshape(batch, x.fixed(1) * taps, -1, extent[-1])
    y = convolve(y, weight.reshape(weight.shape[0], -1, 1, 1), bias, [Sweep(), Sweep()], group)
    return y.reshape(batch, weight.shape[0], *extent)
