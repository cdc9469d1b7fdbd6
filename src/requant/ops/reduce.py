"""Operators that combine elements along axes. The reduced axes stay, with size 1."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from requant.ir import AxisMap, DType, Node, NodeFactory, Op, Role, Type
from requant.ir.types import with_size
from requant.ops.axes import SingleAxis


@dataclass(frozen=True)
class Reduce(Op):
    """`axes` is sorted, and not empty."""

    axes: tuple[int, ...]

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        if not self.axes or not set(self.axes) <= set(range(x.rank)):
            raise TypeError(f"cannot reduce axes {self.axes} of {x.shape}")
        return x.shaped(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return None if axis in self.axes else {0: axis}

    def transposed(self, order: tuple[int, ...]) -> Op:
        return replace(self, axes=tuple(sorted(order.index(axis) for axis in self.axes)))

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0] if all(operands[0].shape[axis] == 1 for axis in self.axes) else None


class Sum(Reduce):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].sum(self.axes, keepdim=True, dtype=operands[0].dtype)


class Mean(Reduce):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].mean(self.axes, keepdim=True)


class L2Norm(Reduce):
    def evaluate(self, *operands: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(operands[0], dim=self.axes, keepdim=True)
        return norm

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return None


class Amax(Reduce):
    role = Role.SELECTS

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].amax(self.axes, keepdim=True)


class Amin(Reduce):
    role = Role.SELECTS

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].amin(self.axes, keepdim=True)


class Argmax(SingleAxis):
    """The first index of the largest element."""

    def infer(self, *operands: Type) -> Type:
        return Type(with_size(operands[0].shape, self.axis, 1), DType.INT64)

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].argmax(self.axis, keepdim=True)


class CumSum(SingleAxis):
    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0].cumsum(self.axis, dtype=operands[0].dtype)
