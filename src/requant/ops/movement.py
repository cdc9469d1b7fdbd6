"""Operators that move or select elements without changing them. They take every dtype."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from requant.ir import AxisMap, Dim, DType, Node, NodeFactory, Op, Role, Shape, Type
from requant.ir.types import broadcast, same_axis, with_size
from requant.ops.axes import SingleAxis


class Move(Op):
    """Each element of the result is one of an operand's, or a Pad's fill."""

    role = Role.SELECTS


@dataclass(frozen=True)
class Reshape(Move):
    shape: Shape

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        if x.static and x.size != math.prod(self.shape):
            raise TypeError(f"cannot reshape {x.shape} to {self.shape}")
        return x.shaped(self.shape)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].reshape(self.shape)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        same = same_axis(self.shape, operands[0].shape, axis)
        return None if same is None else {0: same}

    def resized(self, shape: Shape) -> Op:
        return Reshape(shape)

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Reshape):
            return builder.add(self, x.inputs[0])
        return x if x.shape == self.shape else None


@dataclass(frozen=True)
class Permute(Move):
    order: tuple[int, ...]

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        if sorted(self.order) != list(range(x.rank)):
            raise TypeError(f"{self.order} does not permute {x.rank} axes")
        return x.shaped(x.shape[axis] for axis in self.order)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].permute(self.order)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: self.order[axis]}

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Permute):
            return builder.add(Permute(tuple(x.op.order[axis] for axis in self.order)), x.inputs[0])
        return x if self.order == tuple(range(x.rank)) else None


@dataclass(frozen=True)
class Slice(Move, SingleAxis):
    """0 <= start < stop <= size, and step > 0."""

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

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        return x if self.infer(x.type).shape == x.shape else None


class Concat(Move, SingleAxis):
    def infer(self, *operands: Type) -> Type:
        if len({(with_size(x.shape, self.axis, 0), x.dtype) for x in operands}) != 1:
            raise TypeError(f"cannot join {', '.join(map(str, operands))} on axis {self.axis}")
        return operands[0].shaped(with_size(operands[0].shape, self.axis, sum(x.shape[self.axis] for x in operands)))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.cat(operands, self.axis)

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0] if len(operands) == 1 else None


@dataclass(frozen=True)
class Pad(Move):
    """`amounts` holds (before, after) for every axis, none negative."""

    amounts: tuple[tuple[int, int], ...]
    value: float = 0.0

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        if len(self.amounts) != x.rank or any(min(amount) < 0 for amount in self.amounts):
            raise TypeError(f"cannot pad {x.shape} by {self.amounts}")
        return x.shaped(size + sum(amount) for size, amount in zip(x.shape, self.amounts, strict=True))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return functional.pad(operands[0], [side for axis in reversed(self.amounts) for side in axis], value=self.value)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return None if any(self.amounts[axis]) else {0: axis}

    def transposed(self, order: tuple[int, ...]) -> Op:
        return replace(self, amounts=tuple(self.amounts[axis] for axis in order))

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return None if any(map(any, self.amounts)) else operands[0]


@dataclass(frozen=True)
class Expand(Move):
    """Repeat the axes of size 1. The rank stays."""

    shape: Shape

    def infer(self, *operands: Type) -> Type:
        return operands[0].shaped(broadcast(operands[0].shape, self.shape))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].expand(self.shape)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis}

    def resized(self, shape: Shape) -> Op:
        return Expand(shape)

    def transposed(self, order: tuple[int, ...]) -> Op:
        return Expand(tuple(self.shape[axis] for axis in order))

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0] if operands[0].shape == self.shape else None


class Flip(Move, SingleAxis):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].flip(self.axis)

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0] if operands[0].shape[self.axis] == 1 else None


class Gather(Move, SingleAxis):
    """`index_select`: reads (tensor, rank-1 indices). No index is negative."""

    def infer(self, *operands: Type) -> Type:
        x, indices = operands
        if indices.rank != 1 or indices.dtype in (DType.FLOAT, DType.BOOL):
            raise TypeError(f"{indices} is not a list of indices")
        return x.shaped(with_size(x.shape, self.axis, indices.shape[0]))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].index_select(self.axis, operands[1].long())

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {1: 0} if axis == self.axis else {0: axis}

    def transposed(self, order: tuple[int, ...]) -> None:
        return None  # Its indices have a rank of their own.


class GatherElements(Move, SingleAxis):
    """`torch.gather`: reads (tensor, indices), which agree in size on every other axis."""

    def infer(self, *operands: Type) -> Type:
        x, indices = operands
        if with_size(x.shape, self.axis, 0) != with_size(indices.shape, self.axis, 0):
            raise TypeError(f"indices {indices.shape} do not fit {x.shape}")
        return x.shaped(indices.shape)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].gather(self.axis, operands[1].long())

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {1: axis} if axis == self.axis else {0: axis, 1: axis}


@dataclass(frozen=True)
class Range(Op):
    """The integers from `start` up to `stop`, where those hold symbols. One element makes a size a number."""

    start: Dim
    stop: Dim

    def infer(self, *operands: Type) -> Type:
        return Type((), DType.INT64).shaped((self.stop - self.start,))

    def evaluate(self, *operands: Tensor) -> Tensor:
        return torch.arange(self.start, self.stop)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return None
