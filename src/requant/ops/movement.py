"""Operators that move or select elements without changing them. They take every dtype."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from requant.ir import Dim, DType, Node, Op, Role, Shape, Type
from requant.ir.types import broadcast, with_size

if TYPE_CHECKING:
    from requant.ir import Builder


@dataclass(frozen=True)
class Reshape(Op):
    role = Role.SELECTS
    shape: Shape

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        if x.static and x.size != math.prod(self.shape):
            raise TypeError(f"cannot reshape {x.shape} to {self.shape}")
        return x.shaped(self.shape)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].reshape(self.shape)

    def fold(self, builder: Builder, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Reshape):
            return builder.add(self, x.inputs[0])
        return x if x.shape == self.shape else None


@dataclass(frozen=True)
class Permute(Op):
    role = Role.SELECTS
    order: tuple[int, ...]

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        if sorted(self.order) != list(range(x.rank)):
            raise TypeError(f"{self.order} does not permute {x.rank} axes")
        return x.shaped(x.shape[axis] for axis in self.order)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].permute(self.order)

    def fold(self, builder: Builder, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Permute):
            return builder.add(Permute(tuple(x.op.order[axis] for axis in self.order)), x.inputs[0])
        return x if self.order == tuple(range(x.rank)) else None


@dataclass(frozen=True)
class Slice(Op):
    """0 <= start < stop <= size, and step > 0."""

    role = Role.SELECTS
    axis: int
    start: Dim
    stop: Dim
    step: int = 1

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        bounds = self.start, self.stop, x.shape[self.axis]
        if all(isinstance(bound, int) for bound in bounds) and not 0 <= bounds[0] < bounds[1] <= bounds[2]:
            raise TypeError(f"{self} is empty or outside {x.shape}")
        return x.shaped(with_size(x.shape, self.axis, (self.stop - self.start + self.step - 1) // self.step))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0][(slice(None),) * self.axis + (slice(self.start, self.stop, self.step),)]

    def transposed(self, order: tuple[int, ...]) -> Op:
        return replace(self, axis=order.index(self.axis))

    def fold(self, builder: Builder, *operands: Node) -> Node | None:
        (x,) = operands
        return x if self.infer(x.type).shape == x.shape else None


@dataclass(frozen=True)
class Concat(Op):
    role = Role.SELECTS
    axis: int

    def infer(self, *operands: Type) -> Type:
        if len({(with_size(x.shape, self.axis, 0), x.dtype) for x in operands}) != 1:
            raise TypeError(f"cannot join {', '.join(map(str, operands))} on axis {self.axis}")
        return operands[0].shaped(with_size(operands[0].shape, self.axis, sum(x.shape[self.axis] for x in operands)))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.cat(operands, self.axis)

    def transposed(self, order: tuple[int, ...]) -> Op:
        return Concat(order.index(self.axis))

    def fold(self, builder: Builder, *operands: Node) -> Node | None:
        return operands[0] if len(operands) == 1 else None


@dataclass(frozen=True)
class Pad(Op):
    """`amounts` holds (before, after) for every axis, none negative."""

    role = Role.SELECTS
    amounts: tuple[tuple[int, int], ...]
    value: float = 0.0

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        if len(self.amounts) != x.rank or any(min(amount) < 0 for amount in self.amounts):
            raise TypeError(f"cannot pad {x.shape} by {self.amounts}")
        return x.shaped(size + sum(amount) for size, amount in zip(x.shape, self.amounts, strict=True))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return functional.pad(operands[0], [side for axis in reversed(self.amounts) for side in axis], value=self.value)

    def transposed(self, order: tuple[int, ...]) -> Op:
        return replace(self, amounts=tuple(self.amounts[axis] for axis in order))

    def fold(self, builder: Builder, *operands: Node) -> Node | None:
        return None if any(map(any, self.amounts)) else operands[0]


@dataclass(frozen=True)
class Expand(Op):
    """Repeat the axes of size 1. The rank stays."""

    role = Role.SELECTS
    shape: Shape

    def infer(self, *operands: Type) -> Type:
        return operands[0].shaped(broadcast(operands[0].shape, self.shape))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].expand(self.shape)

    def transposed(self, order: tuple[int, ...]) -> Op:
        return Expand(tuple(self.shape[axis] for axis in order))

    def fold(self, builder: Builder, *operands: Node) -> Node | None:
        return operands[0] if operands[0].shape == self.shape else None


@dataclass(frozen=True)
class Flip(Op):
    role = Role.SELECTS
    axis: int

    def infer(self, *operands: Type) -> Type:
        return operands[0]

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].flip(self.axis)

    def transposed(self, order: tuple[int, ...]) -> Op:
        return Flip(order.index(self.axis))

    def fold(self, builder: Builder, *operands: Node) -> Node | None:
        return operands[0] if operands[0].shape[self.axis] == 1 else None


@dataclass(frozen=True)
class Gather(Op):
    """`index_select`: reads (tensor, rank-1 indices). No index is negative."""

    role = Role.SELECTS
    axis: int

    def infer(self, *operands: Type) -> Type:
        x, indices = operands
        if indices.rank != 1 or indices.dtype in (DType.FLOAT, DType.BOOL):
            raise TypeError(f"{indices} is not a list of indices")
        return x.shaped(with_size(x.shape, self.axis, indices.shape[0]))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].index_select(self.axis, operands[1].long())


@dataclass(frozen=True)
class GatherElements(Op):
    """`torch.gather`: reads (tensor, indices), which agree in size on every other axis."""

    role = Role.SELECTS
    axis: int

    def infer(self, *operands: Type) -> Type:
        x, indices = operands
        if with_size(x.shape, self.axis, 0) != with_size(indices.shape, self.axis, 0):
            raise TypeError(f"indices {indices.shape} do not fit {x.shape}")
        return x.shaped(indices.shape)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].gather(self.axis, operands[1].long())

    def transposed(self, order: tuple[int, ...]) -> Op:
        return GatherElements(order.index(self.axis))


@dataclass(frozen=True)
class Range(Op):
    """The integers from `start` up to `stop`, where those hold symbols. One element makes a size a number."""

    start: Dim
    stop: Dim

    def infer(self, *operands: Type) -> Type:
        return Type((), DType.INT64).shaped((self.stop - self.start,))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.arange(self.start, self.stop)
