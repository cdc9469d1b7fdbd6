"""Operators at the edges of what requant decides: fixed encodings, sensors, outputs in parts, and foreign code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from requant.ir import AxisMap, Dim, DType, Node, Op, Stage, Type
from requant.ir.evaluate import round_to
from requant.ir.types import with_size
from requant.numerics.encoding import Encoding
from requant.ops.axes import SingleAxis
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

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis}


@dataclass(frozen=True)
class Edge(Op):
    """An output that leaves the program as the codes of `encoding`, in their own dtype. Nothing reads it."""

    encoding: Encoding

    def infer(self, *operands: Type) -> Type:
        return operands[0]

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0]

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis}


@dataclass(frozen=True)
class Sensor(Edge):
    """What the caller does to an input of the model, so that the program can take it under `encoding`.

    With `mean` and `std`, one number or one for each index of `axis`, the codes are `x * std + mean`.
    Only a Pin reads it, and it becomes the input before a target sees the quantized graph.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    axis: int | None = None

    def evaluate(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        if self.mean is None:
            return x
        along = () if self.axis is None else (-1,) + (1,) * (x.ndim - self.axis - 1)
        mean, std = (x.new_tensor(numbers).reshape(along) for numbers in (self.mean, self.std))
        return x * std + (mean - self.encoding.zero_point)

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return None if axis == self.axis else {0: axis}


@dataclass(frozen=True)
class Join(Op):
    """A concatenation that the caller does, so that each part of an output keeps its own encoding.

    Where the parts interleave, the result is the indices `order` of the concatenation.
    Nothing reads it, and it is taken apart before a target sees the quantized graph.
    """

    axis: int
    order: tuple[int, ...] | None = None

    def infer(self, *operands: Type) -> Type:
        return Concat(self.axis).infer(*operands)

    def evaluate(self, *operands: Tensor) -> Tensor:
        joined = torch.cat(operands, self.axis)
        return joined.index_select(self.axis, torch.tensor(self.order, device=joined.device)) if self.order else joined

    def split(self, whole: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        """The parts of a result, given their sizes along the axis."""
        if self.order:
            whole = whole.index_select(self.axis, torch.tensor(self.order, device=whole.device).argsort())
        return torch.split(whole, sizes, self.axis)


def parts_of(output: Node) -> tuple[Node, ...]:
    """The tensors in which an output crosses the boundary."""
    return output.inputs if isinstance(output.op, Join) else (output,)


@dataclass(frozen=True)
class TopK(SingleAxis):
    """The `count` largest or smallest elements in order, or their indices. Of equal ones, the earlier comes first.

    Only a CPU runs it.
    """

    count: Dim
    largest: bool
    indices: bool

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        return Type(with_size(x.shape, self.axis, self.count), DType.INT64 if self.indices else x.dtype)

    def evaluate(self, *operands: Tensor) -> Tensor:
        values, indices = operands[0].sort(dim=self.axis, descending=self.largest, stable=True)
        return (indices if self.indices else values).narrow(self.axis, 0, self.count)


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

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return None
