"""From real numbers to plain integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from requant.ir import AxisMap, DType, Op, Type

Rounding: TypeAlias = Literal["ceil", "floor", "round", "trunc"]


@dataclass(frozen=True)
class ToInteger(Op):
    """The function `rounding`, as a plain integer. It saturates at `largest`.

    No table takes it in, as one would an Elementwise. So an index and the fraction that is left come from one rounding.
    """

    largest = 2**30
    rounding: Rounding

    @property
    def kind(self) -> str:
        return self.rounding

    def infer(self, *operands: Type) -> Type:
        return Type(operands[0].shape, DType.INT64)

    def evaluate(self, *operands: Tensor) -> Tensor:
        whole: Tensor = getattr(torch, self.rounding)(operands[0])
        return whole.nan_to_num().clamp(-self.largest, self.largest).long()

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis}

    def transposed(self, order: tuple[int, ...]) -> Op:
        return self
