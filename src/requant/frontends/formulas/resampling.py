"""Resizes, for every front end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from requant import ops
from requant.frontends.formulas.movement import take
from requant.frontends.formulas.products import along
from requant.frontends.formulas.windows import by_planes
from requant.frontends.value import (
    Value,
)
from requant.ir import Dim

Mode = Literal["nearest", "bilinear"]

_FORMS: tuple[tuple[Mode, bool], ...] = ("nearest", False), ("bilinear", False), ("bilinear", True)


def resized(x: Value, sizes: Sequence[Dim], mode: Mode, align_corners: bool = False) -> Value:
    """`torch.nn.functional.interpolate`, on the one, two or three axes after the batch and the channels."""

    def apply(planes: Value, height: Dim, width: Dim) -> Value:
        op = ops.Resize((height, width), mode, align_corners)
        return planes if planes.shape[2:] == op.size else planes.apply(op)

    return by_planes(x.real(), sizes, lambda size: size, apply).reshape(*x.shape[:2], *sizes)


def resampled(x: Value, matrices: Mapping[int, Tensor]) -> Value:
    """Multiply axes by matrices of [outputs, inputs]: as a Resize or a selection, where that is what they do."""
    changed = {
        x.axis(axis): matrix.float()
        for axis, matrix in matrices.items()
        if matrix.shape[0] != matrix.shape[1] or not _close(matrix, torch.eye(len(matrix)))
    }
    if x.rank == 4 and set(changed) == {1, 2}:
        planes = resampled(x.permute(0, 3, 1, 2), {axis + 1: matrix for axis, matrix in changed.items()})
        return planes.permute(0, 2, 3, 1)
    if x.is_real and 3 <= x.rank <= 5 and min(changed, default=0) >= 2:
        for form in _FORMS:
            if all(_close(matrix, _matrix_of(len(matrix), matrix.shape[1], *form)) for matrix in changed.values()):
                sizes = [len(changed[axis]) if axis in changed else x.shape[axis] for axis in range(2, x.rank)]
                return resized(x, sizes, *form)
    for axis, matrix in changed.items():
        sources = matrix.argmax(1)
        selects = _close(matrix, functional.one_hot(sources, matrix.shape[1]))
        x = take(x, axis, x.lift(sources)) if selects else along(x, axis, matrix)
    return x


def _close(first: Tensor, second: Tensor) -> bool:
    """Within what float32 positions of a few thousand pixels are rounded by."""
    return torch.allclose(first.float(), second.float(), rtol=0, atol=2e-4)


def _matrix_of(count: int, size: int, mode: Mode, align_corners: bool) -> Tensor:
    return ops.Resize((count, 1), mode, align_corners).apply(torch.eye(size).reshape(size, 1, size, 1))[:, 0, :, 0].T
