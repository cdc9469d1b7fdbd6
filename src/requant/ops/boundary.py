"""Operators at the edges of what requant decides: fixed encodings, outputs in parts, and foreign code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from requant.ir import Op, Stage, Type
from requant.ir.evaluate import round_to
from requant.numerics.encoding import Encoding
from requant.ops.movement import Concat


@dataclass(frozen=True)
class Pin(Op):
    """Round to an encoding that the user or an earlier quantizer chose. The plan keeps that encoding."""

    stages = (Stage.FLOAT,)
    encoding: Encoding

    def infer(self, *operands: Type) -> Type:
        return operands[0]

    def evaluate(self, *operands: Tensor) -> Tensor:
        return round_to(operands[0], self.encoding)


@dataclass(frozen=True)
class Join(Op):
    """A concatenation that the caller does, so that each part of an output keeps its own encoding.

    Nothing reads it, and it is taken apart before a target sees the quantized graph.
    """

    axis: int

    def infer(self, *operands: Type) -> Type:
        return Concat(self.axis).infer(*operands)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.cat(operands, self.axis)


@dataclass(frozen=True)
class Opaque(Op):
    """A PyTorch operator with no counterpart here. It is carried so that all of them are refused at once."""

    name: str
    result: Type = field(repr=False)
    call: Callable[..., Tensor] = field(repr=False)
    reason: str = ""

    @property
    def kind(self) -> str:
        return self.name

    def infer(self, *operands: Type) -> Type:
        return self.result

    def evaluate(self, *operands: Tensor) -> Tensor:
        return self.call(*operands)
