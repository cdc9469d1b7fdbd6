"""Operators that scale each row by a figure of that row. They stay whole, so their insides are never calibrated."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from requant.ir import DType, Type
from requant.ir.types import broadcast
from requant.ops.axes import SingleAxis


class AlongAxis(SingleAxis):
    """Each element of the result depends on its whole row along `axis`."""


class Softmax(AlongAxis):
    """Reads (x) or (x, keep). Where the boolean `keep` is false the result is 0, in a fully masked row too."""

    def infer(self, *operands: Type) -> Type:
        x, *masks = operands
        if any(keep.dtype is not DType.BOOL or broadcast(x.shape, keep.shape) != x.shape for keep in masks):
            raise TypeError(f"{masks[0]} is not a mask for {x}")
        return x

    def evaluate(self, *operands: Tensor) -> Tensor:
        x, *masks = operands
        if not masks:
            return x.softmax(self.axis)
        (keep,) = masks
        # Not -inf: a fully masked row would be NaN, and so would its gradient.
        return x.where(keep, -math.ldexp(1, 126)).softmax(self.axis) * keep


class LogSoftmax(AlongAxis):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].log_softmax(self.axis)


@dataclass(frozen=True)
class Normalize(AlongAxis):
    """x / sqrt(mean(x * x) + epsilon), after subtracting the row's mean if `centred`.

    Layer, RMS, group, instance and L2 norms are this, between reshapes and before a ChannelAffine.
    """

    centred: bool
    epsilon: float

    def evaluate(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        if self.centred:
            x = x - x.mean(self.axis, keepdim=True)
        return x * (x.square().mean(self.axis, keepdim=True) + self.epsilon).rsqrt()
