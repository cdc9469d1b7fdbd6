"""A node with tensor-like methods, so that a converter reads like the formula that it implements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import sympy
import torch
from torch import Tensor

from requant import ops
from requant.ir import Builder, Dim, DType, Node, Op, Shape
from requant.ir.graph import tensor_of
from requant.ir.types import plain, with_size
from requant.numerics.encoding import Array, Encoding

Operand: TypeAlias = "Value | float | sympy.Expr"


class NoCounterpartError(Exception):
    """A converter cannot express this call. The message is the reason that the user reads."""


class DataDependentError(Exception):
    """A size is known only once the data is."""


@dataclass(frozen=True, eq=False)
class Value:
    """Axes may be negative here."""

    builder: Builder
    node: Node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def is_real(self) -> bool:
        return self.node.is_real

    @property
    def is_constant(self) -> bool:
        return self.node.is_constant

    @property
    def tensor(self) -> Tensor:
        """A constant's numbers."""
        if not self.is_constant:
            raise NoCounterpartError("an operand that must be constant is computed at run time")
        return tensor_of(self.node)

    def axis(self, axis: int) -> int:
        return axis % max(self.rank, 1)

    def fixed(self, axis: int) -> int:
        """The size of an axis that may not be free."""
        size = self.shape[axis]
        if not isinstance(size, int):
            raise NoCounterpartError(f"it needs a fixed size on axis {self.axis(axis)}")
        return size

    def apply(self, op: Op, *others: Value) -> Value:
        moves = isinstance(op, ops.Move) and not (others or isinstance(op, ops.Pad))
        if self.node.type.encoding and moves and (result := op.infer(self.node.type)).static:
            unmoved = result.shape == self.shape and not isinstance(op, ops.Permute | ops.Flip)
            return self if unmoved else self.rearranged(op.evaluate)
        return Value(self.builder, self.builder.add(op, self.node, *(other.node for other in others)))

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> Value:
        """A constant whose elements are moved, repeated or padded with zeros. Its integers survive, if it has any."""
        return Value(self.builder, _rearrange(self.builder, self.node, move))

    def lift(self, operand: Operand | Tensor, dtype: DType | None = None) -> Value:
        return lift(self.builder, operand, dtype)

    def cast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.apply(ops.Cast(dtype))

    def real(self) -> Value:
        return self.cast(DType.FLOAT)

    def reshape(self, *shape: Dim) -> Value:
        if -1 in shape:
            rest = self.node.type.size // -math.prod(shape)
            shape = tuple(rest if size == -1 else size for size in shape)
        return self.apply(ops.Reshape(tuple(map(plain, shape))))

    def with_rank(self, rank: int) -> Value:
        return self.reshape(*(1,) * (rank - self.rank), *self.shape)

    def unsqueeze(self, axis: int) -> Value:
        axis %= self.rank + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def regroup(self, start: int, stop: int, *sizes: Dim) -> Value:
        """Replace the axes from `start` up to `stop` by `sizes`; with none given, by one axis."""
        return self.reshape(*self.shape[:start], *(sizes or [math.prod(self.shape[start:stop])]), *self.shape[stop:])

    def permute(self, *order: int) -> Value:
        order = tuple(map(self.axis, order))
        return self if order == tuple(range(self.rank)) else self.apply(ops.Permute(order))

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        swap = {self.axis(first): second, self.axis(second): first}
        return self.permute(*(swap.get(axis, axis) for axis in range(self.rank)))

    def move(self, source: int, destination: int) -> Value:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), source)
        return self.permute(*order)

    def slice(self, axis: int, start: Dim, stop: Dim, step: int = 1) -> Value:
        return self.apply(ops.Slice(self.axis(axis), plain(start), plain(stop), step))

    def select(self, axis: int, index: Dim) -> Value:
        axis = self.axis(axis)
        return self.slice(axis, index, index + 1).reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def expand(self, *shape: Dim) -> Value:
        x = self.with_rank(len(shape)).agreeing(shape)
        return x.apply(ops.Expand(tuple(map(plain, shape))))

    def agreeing(self, shape: Shape) -> Value:
        """Free sizes that PyTorch has shown equal to those of `shape` take the same expression."""
        pairs = zip(self.shape, shape, strict=True)
        free = (not isinstance(own, int) and other != 1 for own, other in zip(self.shape, shape, strict=True))
        return self.reshape(*(other if replaced else own for replaced, (own, other) in zip(free, pairs, strict=True)))

    def pad(self, amounts: dict[int, tuple[Dim, Dim]], value: float = 0.0) -> Value:
        """`amounts` maps an axis to (before, after). A negative amount crops."""
        x, padding = self, [(0, 0)] * self.rank
        for axis, sides in amounts.items():
            before, after = map(fixed_amount, sides)
            x = x.slice(axis, max(-before, 0), x.shape[axis] - max(-after, 0))
            padding[axis] = max(before, 0), max(after, 0)
        return x.apply(ops.Pad(tuple(padding), float(value)))

    def reduce(self, kind: type[ops.Reduce], axes: Iterable[int]) -> Value:
        if self.rank == 0:
            return self.reshape(1).apply(kind((0,))).reshape()
        axes = sorted(set(map(self.axis, axes)))
        return self.apply(kind(tuple(axes))) if axes else self

    def function(self, name: str, *arguments: float | str | None) -> Value:
        return self.real().apply(ops.Pointwise(name, arguments))

    def scale(self, gain: float = 1.0, offset: float = 0.0) -> Value:
        return self.real().apply(ops.Scale(float(gain), float(offset)))

    def where(self, if_true: Operand, if_false: Operand, dtype: DType | None = None) -> Value:
        dtype = dtype or promoted(if_true, if_false)
        condition, *choices = aligned(self.cast(DType.BOOL), self.lift(if_true, dtype), self.lift(if_false, dtype))
        if condition.is_constant and (condition.tensor.all() or not condition.tensor.any()):
            return choices[0 if condition.tensor.all() else 1].expand(*common_shape(condition, *choices))
        return condition.apply(ops.Where(), *choices)

    def __add__(self, other: Operand) -> Value:
        return combine(ops.Add(), self, other)

    def __sub__(self, other: Operand) -> Value:
        return combine(ops.Sub(), self, other)

    def __mul__(self, other: Operand) -> Value:
        return combine(ops.Mul(), self, other)

    def __truediv__(self, other: Operand) -> Value:
        return combine(ops.Div(), self, other, DType.FLOAT)

    def __neg__(self) -> Value:
        return self * -1

    def __gt__(self, other: Operand) -> Value:
        return combine(ops.Compare("gt"), self, other)

    def __ge__(self, other: Operand) -> Value:
        return combine(ops.Compare("ge"), self, other)

    def __lt__(self, other: Operand) -> Value:
        return combine(ops.Compare("gt"), other, self)

    def __le__(self, other: Operand) -> Value:
        return combine(ops.Compare("ge"), other, self)

    def equals(self, other: Operand) -> Value:
        return combine(ops.Compare("eq"), self, other)

    def __and__(self, other: Operand) -> Value:
        return combine(ops.Minimum(), self, other, DType.BOOL)

    def __or__(self, other: Operand) -> Value:
        return combine(ops.Maximum(), self, other, DType.BOOL)

    def __invert__(self) -> Value:
        return self.cast(DType.BOOL).apply(ops.Not())


def fixed_amount(padding: Dim) -> int:
    if not isinstance(padding := plain(padding), int):
        raise NoCounterpartError("its padding depends on a free size")
    return padding


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype.is_floating_point or dtype.is_complex:
        return DType.FLOAT
    return DType.INT64 if dtype in (torch.uint32, torch.uint64) else DType(str(dtype).removeprefix("torch."))


def lift(builder: Builder, operand: Operand | Tensor, dtype: DType | None = None) -> Value:
    """A number, a size or a constant tensor as a value."""
    if isinstance(operand, sympy.Expr):
        operand = Value(builder, builder.add(ops.Range(operand, operand + 1))).reshape()
    if isinstance(operand, Value):
        return operand.cast(dtype or operand.dtype)
    if isinstance(operand, Tensor):
        own = dtype_of(operand.dtype)
        array = operand.detach().cpu().to(getattr(torch, own.value)).numpy(force=True)
        return Value(builder, builder.constant(array, dtype=dtype or own))
    with np.errstate(over="ignore"):
        return Value(builder, builder.constant(operand, dtype=dtype))


def promoted(*operands: Operand) -> DType:
    """A dtype that holds all the operands. A number widens it only if it does not fit."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Value)}
    numbers = [operand for operand in operands if not isinstance(operand, Value)]
    if DType.FLOAT in dtypes or any(isinstance(number, float) for number in numbers):
        return DType.FLOAT
    if len(dtypes) == 1:
        (dtype,) = dtypes
        if all(isinstance(number, int) and dtype.bounds[0] <= number <= dtype.bounds[1] for number in numbers):
            return dtype
    return DType.INT64


def common_shape(*values: Value) -> Shape:
    """The shape that values of one rank broadcast to. A fixed size is preferred to a free one."""
    axes = zip(*(value.shape for value in values), strict=True)
    return tuple(min(sizes, key=lambda size: (size == 1, not isinstance(size, int))) for sizes in axes)


def aligned(*values: Value) -> list[Value]:
    ranked = [value.with_rank(max(value.rank for value in values)) for value in values]
    return [value.agreeing(common_shape(*ranked)) for value in ranked]


def number_in(operand: Operand) -> float | None:
    """The one number that a scalar or a constant of one element holds."""
    if isinstance(operand, Value):
        return operand.node.values.item() if operand.is_constant and operand.node.type.size == 1 else None
    return None if isinstance(operand, sympy.Expr) else operand


def combine(op: Op, left: Operand, right: Operand, dtype: DType | None = None) -> Value:
    """A binary elementwise operator. Real arithmetic with one number is a Scale."""
    builder = next(operand.builder for operand in (left, right) if isinstance(operand, Value))
    dtype = dtype or promoted(left, right)
    first, second = number_in(left), number_in(right)
    x, y = aligned(lift(builder, left, dtype), lift(builder, right, dtype))
    if dtype is DType.FLOAT:
        match op, first, second:
            case ops.Add() | ops.Sub(), _, int() | float() as number:
                return x.scale(1, number if isinstance(op, ops.Add) else -number)
            case ops.Add() | ops.Sub(), int() | float() as number, _:
                return y.scale(1 if isinstance(op, ops.Add) else -1, number)
            case ops.Mul(), _, int() | float() as number:
                return x.scale(number)
            case ops.Mul(), int() | float() as number, _:
                return y.scale(number)
            case ops.Div(), _, int() | float() as number if number:
                return x.scale(1 / number)
            case ops.Div(), _, _ if y.is_constant:
                return x.apply(ops.Mul(), y.function("reciprocal"))
            case ops.Div(), int() | float() as number, _:
                return y.function("reciprocal").scale(number)
    elif (type(op), second) in ((ops.Add, 0), (ops.Sub, 0), (ops.Mul, 1), (ops.FloorDiv, 1)):
        return x
    return x.apply(op, y)


def concat(values: Sequence[Value], axis: int) -> Value:
    axis, dtype = values[0].axis(axis), promoted(*values)
    shape = with_size(common_shape(*values), axis, 1)
    first, *rest = (value.cast(dtype).agreeing(shape) for value in values)
    return first.apply(ops.Concat(axis), *rest)


def stack(values: Sequence[Value], axis: int) -> Value:
    return concat([value.unsqueeze(axis) for value in values], axis)


def arange(builder: Builder, size: Dim) -> Value:
    return (
        lift(builder, torch.arange(size)) if isinstance(size, int) else Value(builder, builder.add(ops.Range(0, size)))
    )


def _rearrange(builder: Builder, constant: Node, move: Callable[[Tensor], Tensor]) -> Node:
    """`move` may copy elements and add zeros. The result is float only where no encoding describes it."""
    moved = move(tensor_of(constant)).numpy()
    encoding = constant.type.encoding
    if encoding is not None and encoding.axis is not None:
        # Follow which scale each element has, counting from 1 so that an added zero fits any.
        numbers = np.arange(1, encoding.scales.size + 1, dtype=np.int32).reshape(encoding.scales.shape)
        spread, _ = Encoding(encoding.codes, numbers, numbers, encoding.axis, encoding.block).spread(
            constant.data.shape
        )
        owners = move(torch.from_numpy(spread).expand(constant.data.shape)).numpy()
        encoding = next(_encodings(encoding, owners), None)
    return builder.constant(encoding.quantize(moved), encoding) if encoding else builder.constant(moved)


def _encodings(old: Encoding, owners: Array) -> Iterator[Encoding]:
    """The layouts of `old`'s scales under which every element keeps its own."""
    axes = range(owners.ndim)
    layouts: list[tuple[Array, int, int | None]] = [
        (owners.max(tuple(set(axes) - {axis})), axis, None) for axis in axes
    ]
    if old.block:
        blocks = (np.maximum.reduceat(owners, range(0, owners.shape[axis], old.block), axis) for axis in axes)
        layouts += [(chosen, axis, old.block) for axis, chosen in enumerate(blocks)]
    for chosen, axis, block in layouts:
        spread, _ = Encoding(old.codes, chosen, chosen, axis, block).spread(owners.shape)
        if ((owners == spread) | (owners == 0)).all():
            yield Encoding(old.codes, old.scales.take(chosen - 1), old.zero_points.take(chosen - 1), axis, block)
