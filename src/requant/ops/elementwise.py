"""Operators that work on each element alone. Operands have one rank and one dtype, and broadcast."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from requant.ir import AxisMap, DType, Node, NodeFactory, Op, Role, Type
from requant.ir.types import broadcast


class Elementwise(Op):
    def infer(self, *operands: Type) -> Type:
        if len({operand.dtype for operand in operands}) != 1:
            raise TypeError(f"{self.kind} reads different dtypes")
        return Type(broadcast(*(operand.shape for operand in operands)), operands[0].dtype)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return dict.fromkeys(range(len(operands)), axis)

    def transposed(self, order: tuple[int, ...]) -> Op:
        return self


class Add(Elementwise):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.add(*operands)


class Sub(Elementwise):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.sub(*operands)


class Mul(Elementwise):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.mul(*operands)


class Div(Elementwise):
    """The quotient of real numbers."""

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.div(*operands)


class FloorDiv(Elementwise):
    """The quotient of plain integers, rounded down."""

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.floor_divide(*operands)


class Maximum(Elementwise):
    """On booleans, this is `or`."""

    role = Role.SELECTS

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.maximum(*operands)


class Minimum(Elementwise):
    """On booleans, this is `and`."""

    role = Role.SELECTS

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.minimum(*operands)


@dataclass(frozen=True)
class Clamp(Elementwise):
    """Bounds on real numbers. It shares its operand's encoding, which fuses it into the operator before it."""

    role = Role.SELECTS
    low: float = -math.inf
    high: float = math.inf

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].clamp(self.low, self.high)

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        low, high = -math.inf, math.inf
        if (encoding := x.type.encoding) is not None and encoding.axis is None and not encoding.codes.narrow:
            # Bounds that round to the ends of the codes are applied by saturation.
            low, high = encoding.range[0] + encoding.scale / 2, encoding.range[1] - encoding.scale / 2
        return x if self.low <= low and high <= self.high else None


@dataclass(frozen=True)
class Scale(Elementwise):
    """gain * x + offset, on real numbers."""

    gain: float = 1.0
    offset: float = 0.0

    def evaluate(self, *operands: Tensor) -> Tensor:
        scaled = operands[0] * self.gain
        return scaled + self.offset if self.offset else scaled

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0] if (self.gain, self.offset) == (1, 0) else None


@dataclass(frozen=True)
class Compare(Elementwise):
    relation: Literal["eq", "gt", "ge"]

    def infer(self, *operands: Type) -> Type:
        return Type(super().infer(*operands).shape, DType.BOOL)

    def evaluate(self, *operands: Tensor) -> Tensor:
        result: Tensor = getattr(torch, self.relation)(*operands)
        return result


class Not(Elementwise):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].logical_not()

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0].inputs[0] if isinstance(operands[0].op, Not) else None


class Where(Elementwise):
    """Reads (condition, where true, where false)."""

    role = Role.SELECTS

    def infer(self, *operands: Type) -> Type:
        condition, *choices = operands
        if condition.dtype is not DType.BOOL:
            raise TypeError("the condition is not boolean")
        result = super().infer(*choices)
        return result.shaped(broadcast(condition.shape, result.shape))

    def evaluate(self, *operands: Tensor) -> Tensor:
        condition, if_true, if_false = operands
        return torch.where(condition, if_true, if_false)


@dataclass(frozen=True)
class Cast(Elementwise):
    """PyTorch's: a real number is cut towards zero, and anything but zero is true."""

    dtype: DType

    def infer(self, *operands: Type) -> Type:
        return Type(operands[0].shape, self.dtype)

    def evaluate(self, *operands: Tensor) -> Tensor:
        dtype: torch.dtype = getattr(torch, self.dtype.value)
        return operands[0].to(dtype)

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Cast) and x.inputs[0].dtype is self.dtype is DType.BOOL:
            return x.inputs[0]
        return x if x.dtype is self.dtype else None
