"""What the operators that work along one axis share."""

from __future__ import annotations

from dataclasses import dataclass, replace

from requant.ir import AxisMap, Op, Type


@dataclass(frozen=True)
class SingleAxis(Op):
    """It mixes the indices of `axis`, and keeps every other axis. By default the result has its operand's type."""

    axis: int

    def infer(self, *operands: Type) -> Type:
        return operands[0]

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return None if axis == self.axis else dict.fromkeys(range(len(operands)), axis)

    def transposed(self, order: tuple[int, ...]) -> Op | None:
        return replace(self, axis=order.index(self.axis))
