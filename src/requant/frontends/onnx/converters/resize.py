"""Resize, as one matrix for each axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from requant.frontends.formulas.resampling import resampled
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.tensors import Numbers, integers, numbers
from requant.frontends.value import NoCounterpartError, Value
from requant.ir.limits import check_shape
from requant.numerics.encoding import Array

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(rule: str, size: int, count: int, scale: float, region: Sequence[float]) -> Array:
    """Where each element of the result lies in the operand. In float32, as onnxruntime rounds them for `nearest`."""
    at = np.arange(count, dtype=np.float32)
    match rule:
        case "asymmetric":
            return at / scale
        case "half_pixel" | "pytorch_half_pixel":
            return (at + 0.5) / scale - 0.5 if count > 1 or rule == "half_pixel" else at
        case "half_pixel_symmetric":
            return (at + 0.5) / scale - 0.5 + (size - count / scale) / 2
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * (size - 1) / max(count - 1, 1)
        case "tf_crop_and_resize":
            start, end = region
            return start * (size - 1) + (at if count > 1 else at + 0.5) * (end - start) * (size - 1) / max(count - 1, 1)
    raise NoCounterpartError(f"its coordinates are {rule}")


def _interpolation(at: Array, size: int, cubic: float | None, width: float, exclude_outside: int) -> Array:
    """A linear kernel, or Keys's with the coefficient `cubic`, `width` times as wide. The edges repeat."""
    reach = math.ceil((1 if cubic is None else 2) * width)
    taps = np.floor(at).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(taps - at[:, None]) / width
    if cubic is None:
        weights = np.maximum(1 - d, 0)
    else:
        near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < size))
    matrix = np.zeros((len(at), size))
    np.add.at(matrix, (np.arange(len(at))[:, None], taps.clip(0, size - 1)), weights)
    return np.asarray(matrix / np.maximum(matrix.sum(1, keepdims=True), 1e-12))


def _extent(
    given: list[int], scales: list[float], wanted: list[int], policy: str
) -> tuple[Sequence[int], Sequence[float]]:
    """The result's sizes, and the scales."""
    if not wanted:
        return [int(np.float32(scale) * size) for scale, size in zip(scales, given, strict=True)], scales
    scales = [count / size for count, size in zip(wanted, given, strict=True)]
    if policy == "stretch":
        return wanted, scales
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [int(scale * size + 0.5) for size in given], [scale] * len(given)


@converts("Resize")
def resize(
    call: Call,
    x: Value,
    roi: Value | None = None,
    scales: Numbers | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    rule, axes = coordinate_transformation_mode, axes or range(x.rank)
    if call.opset < 11:
        scales, rule = scales or roi, "asymmetric"
    crops = rule == "tf_crop_and_resize"
    region = numbers(roi) if crops and roi is not None else [0.0] * len(axes) + [1.0] * len(axes)
    given = [x.fixed(axis) for axis in axes]
    counts, factors = _extent(given, numbers(scales or []), integers(sizes), keep_aspect_ratio_policy)
    matrices, inside = {}, x.lift(True)
    for index, (axis, size, count, scale) in enumerate(zip(axes, given, counts, factors, strict=True)):
        if scale == 1 and not crops:
            continue
        if count < 1:
            raise ValueError(f"it resizes axis {axis} to {count}")
        check_shape("The matrix for Resize", (max(size, count), size))
        at = _positions(rule, size, count, scale, region[index :: len(axes)])
        if mode == "nearest":
            rounding = nearest_mode if call.opset >= 11 else "ceil" if scale < 1 else "floor"
            matrix = np.eye(size, dtype=np.float32)[_NEAREST[rounding](at).astype(np.int64).clip(0, size - 1)]
        else:
            cubic = {"linear": None, "bilinear": None, "cubic": cubic_coeff_a}[mode]
            matrix = _interpolation(at, size, cubic, 1 / min(scale, 1) if antialias else 1, exclude_outside)
        matrices[axis] = torch.from_numpy(matrix)
        if crops:
            inside = inside & call.constant((at >= 0) & (at <= size - 1)).reshape(
                -1, *(1,) * (x.rank - x.axis(axis) - 1)
            )
    return inside.where(resampled(x, matrices), extrapolation_value if crops else 0).cast(x.dtype)


converts("Upsample")(lambda call, x, scales, mode="nearest": resize(call, x, None, scales, mode=mode))
