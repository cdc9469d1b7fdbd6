"""Sums of products. A weighted operator always has a bias, and its weight and bias are constants."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.backends import mkldnn
from torch.nn import functional

from requant.ir import AxisMap, Dim, Op, Role, Type
from requant.ir.types import broadcast
from requant.ops.axes import SingleAxis
from requant.ops.spatial import Spatial, Window

_LARGE_WEIGHT = 1 << 16


@dataclass(frozen=True)
class Conv(Spatial):
    """The weight is [outputs, inputs / groups, height, width]. Padding is zero."""

    role = Role.WEIGHTED
    window: Window
    groups: int = 1

    def extent(self, channels: Dim, height: Dim, width: Dim, *weights: Type) -> tuple[Dim, Dim, Dim]:
        weight, bias = weights
        if weight.shape[1:] != (channels // self.groups, *self.window.kernel) or bias.shape != weight.shape[:1]:
            raise TypeError(f"a weight {weight.shape} and a bias {bias.shape} do not fit {channels} channels")
        return weight.shape[0], self.window.positions(0, height), self.window.positions(1, width)

    def apply(self, x: Tensor, *weights: Tensor) -> Tensor:
        weight, bias = weights
        (top, bottom), (left, right) = self.window.padding
        # With channels last, oneDNN can crash on a window that lies wholly in its own padding.
        own = (top, left) == (bottom, right) and top < self.window.reach(0) and left < self.window.reach(1)
        x, padding = (x, (top, left)) if own else (self.window.pad(x), (0, 0))
        return functional.conv2d(x, weight, bias, self.window.stride, padding, self.window.dilation, self.groups)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        if axis == self.channel_axis:
            return {1: 0, 2: 0} if self.groups == 1 else None
        return super().axis_map(axis, *operands)


class Linear(Op):
    """Acts on the last axis. The weight is [outputs, inputs]."""

    role = Role.WEIGHTED

    def infer(self, *operands: Type) -> Type:
        x, weight, bias = operands
        if weight.shape != (*bias.shape, x.shape[-1]):
            raise TypeError(f"a weight {weight.shape} and a bias {bias.shape} do not fit {x.shape}")
        return x.shaped((*x.shape[:-1], weight.shape[0]))

    def evaluate(self, *operands: Tensor) -> Tensor:
        x, weight, bias = operands
        large = weight.numel() >= _LARGE_WEIGHT and x.numel() > x.shape[-1]
        if large and x.is_cpu and x.dtype is torch.float32 and mkldnn.is_available():  # type: ignore[no-untyped-call]
            # On AMD's processors, oneDNN multiplies twice as fast as PyTorch's BLAS.
            return functional.linear(x.contiguous().to_mkldnn(), weight.contiguous(), bias).to_dense()
        return functional.linear(x, weight, bias)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {1: 0, 2: 0} if axis == operands[0].rank - 1 else {0: axis}

    def transposed(self, order: tuple[int, ...]) -> Op | None:
        return self if order[-1] == len(order) - 1 else None


class ChannelAffine(SingleAxis):
    """weight * x + bias, with one weight and one bias for each index of `axis`."""

    role = Role.WEIGHTED

    def infer(self, *operands: Type) -> Type:
        x, weight, bias = operands
        if not weight.shape == bias.shape == (x.shape[self.axis],):
            raise TypeError(f"a weight {weight.shape} and a bias {bias.shape} do not fit {x.shape}")
        return x

    def evaluate(self, *operands: Tensor) -> Tensor:
        x, weight, bias = operands
        along = (-1,) + (1,) * (x.ndim - self.axis - 1)
        return bias.reshape(along).addcmul(x, weight.reshape(along))

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis, 1: 0, 2: 0} if axis == self.axis else {0: axis}


class MatMul(Op):
    """[..., m, k] times [..., k, n]. The operands have one rank, and their leading axes broadcast."""

    def infer(self, *operands: Type) -> Type:
        left, right = operands
        if left.rank < 2 or right.rank < 2 or left.shape[-1] != right.shape[-2]:
            raise TypeError(f"cannot multiply {left.shape} by {right.shape}")
        return left.shaped((*broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0] @ operands[1]

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        rows = operands[0].rank - 2
        return {0: axis, 1: axis} if axis < rows else {axis - rows: axis}

    def transposed(self, order: tuple[int, ...]) -> Op | None:
        return self if order[-2:] == (len(order) - 2, len(order) - 1) else None
