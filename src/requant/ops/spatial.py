"""Operators that slide over, or resample, the height and width of a rank-4 tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor
from torch.nn import functional

from requant.ir import AxisMap, Dim, Op, Role, Type

CHANNELS_LAST = (0, 2, 3, 1)

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each pair is (height, width). `padding` is ((top, bottom), (left, right))."""

    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)

    @property
    def padded(self) -> bool:
        return any(map(any, self.padding))

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def positions(self, axis: int, size: Dim) -> Dim:
        return (size + sum(self.padding[axis]) - self.reach(axis)) // self.stride[axis] + 1

    def pad(self, x: Tensor, value: float = 0.0) -> Tensor:
        return functional.pad(x, (*self.padding[1], *self.padding[0]), value=value) if self.padded else x

    def __str__(self) -> str:
        return f"(kernel {self.kernel} stride {self.stride} padding {self.padding} dilation {self.dilation})"


@dataclass(frozen=True)
class Spatial(Op):
    """Reads NCHW, or NHWC once a layout is assigned. Weights keep PyTorch's order either way."""

    channels_last: bool = field(default=False, kw_only=True)

    @property
    def channel_axis(self) -> int:
        return 3 if self.channels_last else 1

    def extent(self, channels: Dim, height: Dim, width: Dim, *weights: Type) -> tuple[Dim, Dim, Dim]:
        """The result's channels, height and width."""
        raise NotImplementedError

    def apply(self, x: Tensor, *weights: Tensor) -> Tensor:
        """The meaning, on NCHW."""
        raise NotImplementedError

    def infer(self, *operands: Type) -> Type:
        x, *weights = operands
        if x.rank != 4:
            raise TypeError(f"{self.kind} reads a tensor of rank {x.rank}")
        batch, *rest = (x.shape[axis] for axis in ((0, 3, 1, 2) if self.channels_last else range(4)))
        channels, height, width = self.extent(rest[0], rest[1], rest[2], *weights)
        return x.shaped((batch, height, width, channels) if self.channels_last else (batch, channels, height, width))

    def evaluate(self, *operands: Tensor) -> Tensor:
        x, *weights = operands
        if self.channels_last:
            return self.apply(x.permute(0, 3, 1, 2), *weights).permute(CHANNELS_LAST)
        return self.apply(x, *weights)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis} if axis in (0, self.channel_axis) else None

    def transposed(self, order: tuple[int, ...]) -> Op | None:
        return replace(self, channels_last=True) if order == CHANNELS_LAST and not self.channels_last else None


@dataclass(frozen=True)
class MaxPool(Spatial):
    """Padding never wins."""

    role = Role.SELECTS
    window: Window

    def extent(self, channels: Dim, height: Dim, width: Dim, *weights: Type) -> tuple[Dim, Dim, Dim]:
        return channels, self.window.positions(0, height), self.window.positions(1, width)

    def apply(self, x: Tensor, *weights: Tensor) -> Tensor:
        window = self.window
        return functional.max_pool2d(window.pad(x, -math.inf), window.kernel, window.stride, 0, window.dilation)


@dataclass(frozen=True)
class AvgPool(Spatial):
    """Padding counts as zeros if `counts_padding`, and is otherwise left out of the mean."""

    window: Window
    counts_padding: bool = True

    def extent(self, channels: Dim, height: Dim, width: Dim, *weights: Type) -> tuple[Dim, Dim, Dim]:
        return channels, self.window.positions(0, height), self.window.positions(1, width)

    def apply(self, x: Tensor, *weights: Tensor) -> Tensor:
        def mean(tensor: Tensor) -> Tensor:
            return functional.avg_pool2d(self.window.pad(tensor), self.window.kernel, self.window.stride)

        return mean(x) if self.counts_padding else mean(x) / mean(x.new_ones(1, 1, *x.shape[2:]))


@dataclass(frozen=True)
class Resize(Spatial):
    """`torch.nn.functional.interpolate` to `size`."""

    size: tuple[Dim, Dim]
    mode: Literal["nearest", "bilinear"]
    align_corners: bool = False

    @property
    def role(self) -> Role:  # type: ignore[override]
        return Role.SELECTS if self.mode == "nearest" else Role.COMPUTES

    def extent(self, channels: Dim, height: Dim, width: Dim, *weights: Type) -> tuple[Dim, Dim, Dim]:
        return channels, *self.size

    def apply(self, x: Tensor, *weights: Tensor) -> Tensor:
        return functional.interpolate(x, self.size, mode=self.mode, align_corners=self.align_corners or None)
