"""Operators that write at indices or find them. A target that lacks one expands it into comparisons and selections."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from requant.ir import AxisMap, DType, Op, Role, Type
from requant.ir.types import broadcast, with_size
from requant.ops.axes import SingleAxis

Reduction = Literal["replace", "sum", "prod", "amax", "amin"]


@dataclass(frozen=True)
class Scatter(SingleAxis):
    """`torch.scatter_reduce`: reads (tensor, indices, updates). No index is negative.

    Indices and updates broadcast against each other along `axis`, and against the tensor on every other axis. Of two
    updates that replace one element, the later stays. Without `include_self`, an element that is written to is left out
    of its reduction.
    """

    reduction: Reduction = "replace"
    include_self: bool = True

    @property
    def role(self) -> Role:  # type: ignore[override]
        return Role.SELECTS if self.reduction == "replace" else Role.COMPUTES

    def infer(self, *operands: Type) -> Type:
        x, indices, updates = operands
        written = with_size(x.shape, self.axis, indices.shape[self.axis])
        if broadcast(written, indices.shape, updates.shape) != written or updates.dtype is not x.dtype:
            raise TypeError(f"cannot write {updates} at {indices} into {x}")
        return x

    def evaluate(self, *operands: Tensor) -> Tensor:
        x, indices, updates = operands
        written = with_size(x.shape, self.axis, indices.shape[self.axis])
        indices, updates = indices.long().expand(written), updates.expand(written)
        if self.reduction == "replace":
            return x.scatter(self.axis, indices, updates)
        return x.scatter_reduce(self.axis, indices, updates, self.reduction, include_self=self.include_self)


@dataclass(frozen=True)
class PoolIndices(Op):
    """For each window over the last axes, where its first largest element lies in those axes, counted row by row.

    Each attribute has one entry for each of the axes. Padding never wins.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    def infer(self, *operands: Type) -> Type:
        (x,), rank = operands, len(self.kernel)
        axes = zip(x.shape[-rank:], self.kernel, self.stride, self.padding, self.dilation, strict=True)
        counts = ((size + sum(ends) - (taps - 1) * gap - 1) // step + 1 for size, taps, step, ends, gap in axes)
        return Type((), DType.INT64).shaped((*x.shape[:-rank], *counts))

    def evaluate(self, *operands: Tensor) -> Tensor:
        (x,), rank = operands, len(self.kernel)
        plane, amounts = x.shape[-rank:], [side for ends in reversed(self.padding) for side in ends]
        padded = functional.pad(x.reshape(-1, 1, *plane), amounts, value=-math.inf)
        pool = getattr(functional, f"max_pool{rank}d_with_indices")
        _, found = pool(padded, self.kernel, self.stride, 0, self.dilation)
        positions = functional.pad(torch.arange(math.prod(plane), device=x.device).reshape(plane), amounts)
        return positions.flatten()[found].reshape(*x.shape[:-rank], *found.shape[2:])

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis} if axis < operands[0].rank - len(self.kernel) else None
