"""The type of a value: its shape, what its elements mean, and how they are encoded."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
import sympy

from requant.numerics.encoding import Encoding

# A size, or an expression in the symbols that name the inputs' free axes.
Dim: TypeAlias = "int | sympy.Expr"
Shape: TypeAlias = tuple[Dim, ...]


class DType(Enum):
    FLOAT = "float32"
    BOOL = "bool"
    INT4 = "int4"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    UINT16 = "uint16"
    INT32 = "int32"
    INT48 = "int48"
    INT64 = "int64"

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that holds it."""
        return np.dtype({"int4": "int8", "int48": "int64"}.get(self.value, self.value))

    @property
    def bits(self) -> int:
        return 1 if self is DType.BOOL else int(self.value.lstrip("uintfloa"))

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and highest value of an integer or boolean type."""
        low = -(1 << (self.bits - 1)) if self.value.startswith("int") else 0
        return low, low + (1 << self.bits) - 1

    @classmethod
    def signed(cls, bits: int) -> DType:
        return cls(f"int{bits}")


@dataclass(frozen=True)
class Type:
    """A quantized value is a real number with an encoding: its `dtype` stays FLOAT until it is lowered."""

    shape: Shape
    dtype: DType = DType.FLOAT
    encoding: Encoding | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def bytes(self) -> Dim:
        return (self.size * (self.encoding or self.dtype).bits + 7) // 8

    @property
    def static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def shaped(self, shape: Iterable[Dim]) -> Type:
        return replace(self, shape=tuple(plain(size) for size in shape))

    def encoded(self, encoding: Encoding | None) -> Type:
        return replace(self, encoding=encoding)

    def __str__(self) -> str:
        element = f"<{self.encoding}>" if self.encoding else self.dtype.value
        return f"{element}[{', '.join(map(str, self.shape))}]"


def plain(size: Dim) -> Dim:
    """A Python int wherever the size holds no symbol."""
    return size if isinstance(size, sympy.Expr) and size.free_symbols else int(size)


def broadcast(*shapes: Shape) -> Shape:
    """The common shape of operands of one rank."""
    if len({len(shape) for shape in shapes}) != 1:
        raise TypeError(f"operands differ in rank: {shapes}")
    sizes = [set(axis) - {1} for axis in zip(*shapes, strict=True)]
    if any(len(axis) > 1 for axis in sizes):
        raise TypeError(f"shapes do not broadcast: {shapes}")
    return tuple(next(iter(axis), 1) for axis in sizes)


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def same_axis(old: Shape, new: Shape, axis: int) -> int | None:
    """Where a reshape leaves `axis`, if it neither splits it nor merges it."""
    before = math.prod(old[:axis])
    matches = (index for index, size in enumerate(new) if size == old[axis] and math.prod(new[:index]) == before)
    return next(matches, None)
