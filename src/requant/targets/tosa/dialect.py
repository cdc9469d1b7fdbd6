"""The TOSA 1.0 operators that requant emits, as the integer stage of the IR.

What TOSA passes as small constant operands (zero points, multipliers, shifts, shapes) is an attribute here.
`infer` accepts the integer profile's types with EXT-INT16, and nothing else.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from requant.ir import DType, Node, NodeFactory, Op, Stage, Type
from requant.ir.types import broadcast, with_size

I8, I16, I32, I48 = DType.INT8, DType.INT16, DType.INT32, DType.INT48
MAX_RANK = 6

Pair = tuple[int, int]
Sides = tuple[int, int, int, int]  # Top, bottom, left, right.


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise TypeError(problem)


def _accumulator(x: Type, weight: Type) -> DType:
    accumulator = {(I8, I8): I32, (I16, I8): I48}.get((x.dtype, weight.dtype))
    if accumulator is None:
        raise TypeError(f"TOSA cannot multiply {x} by {weight}")
    return accumulator


def _positions(x: Type, kernel: Pair, stride: Pair, pad: Sides, dilation: Pair = (1, 1)) -> Pair:
    def along(axis: int) -> int:
        span = x.shape[1 + axis] + sum(pad[2 * axis : 2 * axis + 2]) - (kernel[axis] - 1) * dilation[axis] - 1
        require(span >= 0 and span % stride[axis] == 0, "the stride does not divide the padded input")
        return int(span // stride[axis] + 1)

    require(x.rank == 4 and min(pad) >= 0, "a window needs rank 4 and no negative padding")
    return along(0), along(1)


@dataclass(frozen=True)
class TosaOp(Op):
    stages = (Stage.INTEGER,)

    @property
    def kind(self) -> str:
        """The specification's name: the class's own in capitals, unless it has a `name`."""
        return getattr(self, "name", type(self).__name__.upper())


@dataclass(frozen=True)
class Convolution(TosaOp):
    """Reads (NHWC input, weight, bias)."""

    pad: Sides = (0, 0, 0, 0)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    input_zp: int = 0
    weight_zp: int = 0

    def _result(self, x: Type, weight: Type, bias: Type, kernel: Pair, channels: int) -> Type:
        accumulator = _accumulator(x, weight)
        require(bias.dtype is accumulator and bias.shape in ((channels,), (1,)), f"{bias} is not the bias")
        require(x.dtype is I8 or self.input_zp == 0, "only int8 has a zero point")
        return Type((x.shape[0], *_positions(x, kernel, self.stride, self.pad, self.dilation), channels), accumulator)


@dataclass(frozen=True)
class Conv2d(Convolution):
    """The weight is [outputs, height, width, inputs]."""

    def infer(self, *operands: Type) -> Type:
        x, weight, bias = operands
        require(weight.shape[3] == x.shape[3], f"{weight} does not fit {x}")
        return self._result(x, weight, bias, (weight.shape[1], weight.shape[2]), weight.shape[0])


@dataclass(frozen=True)
class DepthwiseConv2d(Convolution):
    """The weight is [height, width, inputs, multiplier]."""

    name = "DEPTHWISE_CONV2D"

    def infer(self, *operands: Type) -> Type:
        x, weight, bias = operands
        require(weight.shape[2] == x.shape[3], f"{weight} does not fit {x}")
        return self._result(x, weight, bias, (weight.shape[0], weight.shape[1]), weight.shape[2] * weight.shape[3])


@dataclass(frozen=True)
class MatMul(TosaOp):
    a_zp: int = 0
    b_zp: int = 0

    def infer(self, *operands: Type) -> Type:
        a, b = operands
        require(a.dtype is b.dtype and a.dtype in (I8, I16), f"TOSA cannot multiply {a} by {b}")
        require(a.rank == b.rank == 3 and (a.shape[0], a.shape[2]) == b.shape[:2], f"{a} does not fit {b}")
        require(a.dtype is I8 or self.a_zp == self.b_zp == 0, "only int8 has a zero point")
        return Type((*a.shape[:2], b.shape[2]), I32 if a.dtype is I8 else I48)


@dataclass(frozen=True)
class Pool(TosaOp):
    kernel: Pair
    stride: Pair = (1, 1)
    pad: Sides = (0, 0, 0, 0)

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        require(x.dtype in (I8, I16), f"TOSA cannot pool {x}")
        require(all(side < self.kernel[index // 2] for index, side in enumerate(self.pad)), "padding fills a window")
        return x.shaped((x.shape[0], *_positions(x, self.kernel, self.stride, self.pad), x.shape[3]))


@dataclass(frozen=True)
class MaxPool2d(Pool):
    name = "MAX_POOL2D"


@dataclass(frozen=True)
class AvgPool2d(Pool):
    name = "AVG_POOL2D"
    input_zp: int = 0
    output_zp: int = 0


@dataclass(frozen=True)
class Resize(TosaOp):
    """`scale` is (y numerator, y denominator, x numerator, x denominator)."""

    scale: tuple[int, int, int, int]
    offset: Pair
    border: Pair
    mode: Literal["NEAREST", "BILINEAR"]

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        require(x.rank == 4 and x.dtype in (I8, I16), f"TOSA cannot resize {x}")
        spans = [(x.shape[1 + i] - 1) * self.scale[2 * i] - self.offset[i] + self.border[i] for i in (0, 1)]
        require(not (spans[0] % self.scale[1] or spans[1] % self.scale[3]), "the scale does not divide the input")
        dtype = x.dtype if self.mode == "NEAREST" else I32 if x.dtype is I8 else I48
        return Type((x.shape[0], spans[0] // self.scale[1] + 1, spans[1] // self.scale[3] + 1, x.shape[3]), dtype)


@dataclass(frozen=True)
class Rescale(TosaOp):
    """Several multipliers apply along the last axis. They have 31 bits if `scale32`, and otherwise 15."""

    dtype: DType
    multipliers: tuple[int, ...]
    shifts: tuple[int, ...]
    input_zp: int = 0
    output_zp: int = 0
    scale32: bool = True
    double_round: bool = False
    input_unsigned: bool = False
    output_unsigned: bool = False

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        require(self.dtype in (I8, I16, I32) and not (x.dtype is I48 and self.scale32), f"TOSA cannot rescale {x}")
        require(len(self.multipliers) in (1, *x.shape[-1:]), "the multipliers do not fit the last axis")
        require(x.dtype is I8 or self.input_unsigned or self.input_zp == 0, "only int8 has a zero point")
        require(self.dtype is I8 or self.output_unsigned or self.output_zp == 0, "only int8 has a zero point")
        return Type(x.shape, self.dtype)


@dataclass(frozen=True)
class Clamp(TosaOp):
    low: int
    high: int

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        require(x.dtype in (I8, I16), f"TOSA cannot clamp {x}")
        require(x.dtype.bounds[0] <= self.low <= self.high <= x.dtype.bounds[1], "the bounds do not fit the type")
        return x

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Clamp):
            low, high = (min(max(bound, self.low), self.high) for bound in (x.op.low, x.op.high))
            return builder.add(Clamp(low, high), x.inputs[0])
        return x if (self.low, self.high) == x.dtype.bounds else None


@dataclass(frozen=True)
class Table(TosaOp):
    """Reads (input, entries): int8 to int8 by 256 entries, or int16 to int32 (16.7 fixed point) by 513."""

    def infer(self, *operands: Type) -> Type:
        x, entries = operands
        require((x.dtype, entries) in ((I8, Type((256,), I8)), (I16, Type((513,), I16))), f"{entries} is no table")
        return Type(x.shape, I8 if x.dtype is I8 else I32)


@dataclass(frozen=True)
class Unary(TosaOp):
    name: Literal["ABS", "CLZ", "IDENTITY"]

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        require(x.dtype is I32 or self.name == "IDENTITY", f"{self.name} does not take {x}")
        return x


BinaryName = Literal["ADD", "SUB", "MAXIMUM", "MINIMUM", "INTDIV", "LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT"]


@dataclass(frozen=True)
class Binary(TosaOp):
    """On int32. `round` is ARITHMETIC_RIGHT_SHIFT's."""

    name: BinaryName
    round: bool = False

    def infer(self, *operands: Type) -> Type:
        a, b = operands
        require(a.dtype is b.dtype is I32, f"{self.name} does not take {a} and {b}")
        return a.shaped(broadcast(a.shape, b.shape))


@dataclass(frozen=True)
class Mul(TosaOp):
    """Only int32 may shift, and that rounds ties up."""

    shift: int = 0

    def infer(self, *operands: Type) -> Type:
        a, b = operands
        require(a.dtype is b.dtype and a.dtype in ((I32,) if self.shift else (I8, I16, I32)), f"MUL of {a} and {b}")
        return Type(broadcast(a.shape, b.shape), I32)


@dataclass(frozen=True)
class Reduce(TosaOp):
    name: Literal["REDUCE_SUM", "REDUCE_MAX", "REDUCE_MIN"]
    axis: int

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        require(x.dtype in ((I32,) if self.name == "REDUCE_SUM" else (I8, I16, I32)), f"{self.name} of {x}")
        return x.shaped(with_size(x.shape, self.axis, 1))


@dataclass(frozen=True)
class ArgMax(TosaOp):
    """The axis goes away."""

    axis: int

    def infer(self, *operands: Type) -> Type:
        (x,) = operands
        require(x.dtype in (I8, I16), f"ARGMAX does not take {x}")
        return Type(x.shape[: self.axis] + x.shape[self.axis + 1 :], I32)


@dataclass(frozen=True)
class Movement(TosaOp):
    def infer(self, *operands: Type) -> Type:
        require(operands[0].dtype in (I8, I16, I32), f"{self.kind} does not take {operands[0]}")
        return operands[0].shaped(self.result_shape(*operands))

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(Movement):
    shape: tuple[int, ...]

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        require(operands[0].size == math.prod(self.shape), f"cannot reshape {operands[0]} to {self.shape}")
        return self.shape

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Reshape):
            return builder.add(self, x.inputs[0])
        if x.is_constant:
            return builder.constant(x.data.reshape(self.shape), dtype=x.dtype)
        return x if x.shape == self.shape else None


@dataclass(frozen=True)
class Transpose(Movement):
    order: tuple[int, ...]

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        require(sorted(self.order) == list(range(operands[0].rank)), f"{self.order} does not permute {operands[0]}")
        return tuple(operands[0].shape[axis] for axis in self.order)


@dataclass(frozen=True)
class Slice(Movement):
    start: tuple[int, ...]
    size: tuple[int, ...]

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        spans = zip(self.start, self.size, operands[0].shape, strict=True)
        require(all(0 <= start < start + size <= whole for start, size, whole in spans), f"{self} is outside")
        return self.size

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        (x,) = operands
        if isinstance(x.op, Slice):
            start = tuple(outer + inner for outer, inner in zip(x.op.start, self.start, strict=True))
            return builder.add(Slice(start, self.size), x.inputs[0])
        return x if x.shape == self.size else None


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        require(len({(with_size(x.shape, self.axis, 0), x.dtype) for x in operands}) == 1, "the parts do not fit")
        return with_size(operands[0].shape, self.axis, sum(x.shape[self.axis] for x in operands))

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0] if len(operands) == 1 else None


@dataclass(frozen=True)
class Pad(Movement):
    amounts: tuple[Pair, ...]
    value: int

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        return tuple(size + sum(amount) for size, amount in zip(operands[0].shape, self.amounts, strict=True))

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return None if any(map(any, self.amounts)) else operands[0]


@dataclass(frozen=True)
class Tile(Movement):
    multiples: tuple[int, ...]

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        return tuple(size * multiple for size, multiple in zip(operands[0].shape, self.multiples, strict=True))

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        return operands[0] if set(self.multiples) <= {1} else None


@dataclass(frozen=True)
class Reverse(Movement):
    axis: int

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        return operands[0].shape


@dataclass(frozen=True)
class Gather(Movement):
    """Reads (values [n, k, c], int32 indices [n, w])."""

    def result_shape(self, *operands: Type) -> tuple[int, ...]:
        values, indices = operands
        require((values.rank, indices.rank, indices.dtype) == (3, 2, I32), f"cannot gather {values} by {indices}")
        require(values.shape[0] == indices.shape[0], f"cannot gather {values} by {indices}")
        return *indices.shape, values.shape[2]
