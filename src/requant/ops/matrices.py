"""Functions of the square matrices in the last two axes. Only a CPU runs them."""

from __future__ import annotations

import torch
from torch import Tensor

from requant.ir import AxisMap, Op, Type


class OfMatrix(Op):
    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis} if axis < operands[0].rank - 2 else None


class Inverse(OfMatrix):
    """That of a singular matrix is not finite."""

    def infer(self, *operands: Type) -> Type:
        return operands[0]

    def evaluate(self, *operands: Tensor) -> Tensor:
        inverse: Tensor = torch.linalg.inv_ex(operands[0]).inverse
        return inverse


class Determinant(OfMatrix):
    """The two axes stay, with size 1."""

    def infer(self, *operands: Type) -> Type:
        return operands[0].shaped((*operands[0].shape[:-2], 1, 1))

    def evaluate(self, *operands: Tensor) -> Tensor:
        determinant: Tensor = torch.linalg.det(operands[0])
        return determinant[..., None, None]
