"""One call of a program as a list of operations: command streams, and what the CPU does between them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from requant.manifest import Port
from requant.numerics.encoding import Array

BOOL, INT32, FLOAT = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.float32)
_COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "Less"
# Under ONNX's names. Each gives the same bits on every processor.
ELEMENTWISE = *_COMPARISONS, "Add", "Sub", "Mul", "Div", "Max", "Min", "And", "Or", "Not", "Where"


class NoKernelError(Exception):
    """A format has no code for an operation. The message names it."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """Dense, with the last axis fastest. With a scale, it holds codes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float | None = None
    zero_point: int | None = None
    name: str = ""
    data: Array | None = field(default=None, repr=False)  # Of a constant.
    base: Tensor | None = field(default=None, repr=False)  # Of a view: the tensor whose bytes it shows.

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def root(self) -> Tensor:
        return self.base or self

    @property
    def codes(self) -> Tensor:
        """Read as plain integers."""
        return self.view(scale=None, zero_point=None)

    def view(self, **changes: Any) -> Tensor:
        if all(getattr(self, key) == value for key, value in changes.items()):
            return self
        view = replace(self, **changes)
        if self.data is None:
            return replace(view, base=self.root)
        return replace(view, data=self.data.ravel().view(view.dtype).reshape(view.shape))

    def like(self, shape: Sequence[int]) -> Tensor:
        """A new tensor of the same type."""
        return Tensor(tuple(shape), self.dtype, self.scale, self.zero_point)

    def around(self, axis: int) -> tuple[int, int, int]:
        """Its shape with the axes before `axis` merged, and those after it."""
        return math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Operation:
    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)


class Steps:
    """Collects operations. A format whose kernels differ from these overrides their methods.

    An operation that only selects takes codes and gives codes, so a table is never dequantized whole.
    """

    def __init__(self) -> None:
        self.operations: list[Operation] = []

    def storage(self, dtype: DTypeLike) -> np.dtype[Any]:
        """The type in which the format holds a file's."""
        return np.dtype(dtype)

    def tensor(self, port: Port) -> Tensor:
        shape = tuple(map(int, port.file_shape))
        return Tensor(shape, self.storage(port.dtype), port.scale, port.zero_point, str(port.name))

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        given = np.asarray(values, dtype)
        data = np.asarray(given, self.storage(given.dtype), order="C")
        if data.dtype != given.dtype and (data != given).any():
            raise NoKernelError(f"a constant that needs {given.dtype}")
        return Tensor(data.shape, data.dtype, data=data)

    def add(self, kind: str, inputs: Sequence[Tensor], output: Tensor, **attributes: Any) -> Tensor:
        operation = Operation(kind, tuple(inputs), (output,), attributes)
        if kind in CONVERSIONS and (data := inputs[0].data) is not None:
            return replace(output, data=np.asarray(converted(operation, data), order="C"))
        self.operations.append(operation)
        return output

    def copy(self, x: Tensor) -> Tensor:
        return self.add("Copy", [x], x.like(x.shape))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape, moved = tuple(x.shape[axis] for axis in order), [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return x.view(shape=shape)
        return self.add("Transpose", [x], x.like(shape), order=tuple(order))

    def concat(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        first, size = pieces[0], sum(x.shape[axis] for x in pieces)
        shape = *first.shape[:axis], size, *first.shape[axis + 1 :]
        return self.add("Concat", pieces, first.like(shape), axis=axis) if pieces[1:] else first

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """An index outside the axis fails the call, here and in `gather_elements`."""
        return self.add("Gather", [x, indices], x.like(gathered_shape(x, indices, axis)), axis=axis)

    def gather_elements(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return self.add("GatherElements", [x, indices], x.like(indices.shape), axis=axis)

    def top_indices(self, x: Tensor, count: int, axis: int, largest: bool) -> Tensor:
        """The best first. Of equal elements, the earlier comes first."""
        shape = *x.shape[:axis], count, *x.shape[axis + 1 :]
        return self.add("TopK", [x], Tensor(shape, self.storage(np.int64)), axis=axis, largest=largest)

    def cast(self, x: Tensor, dtype: DTypeLike, *, exact: bool = False) -> Tensor:
        """With `exact`, an integer that does not fit fails the call."""
        wanted = self.storage(dtype)
        return x if x.dtype == wanted else self.add("Cast", [x], Tensor(x.shape, wanted), exact=exact)

    def dequantize(self, x: Tensor) -> Tensor:
        return x if x.scale is None else self.add("Dequantize", [x], Tensor(x.shape, FLOAT))

    def quantize(self, x: Tensor, dtype: np.dtype[Any], scale: float, zero_point: int) -> Tensor:
        """Divide in float32, round ties to even, and saturate."""
        return self.add("Quantize", [x], Tensor(x.shape, dtype, scale, zero_point))

    def requantize(self, x: Tensor, dtype: np.dtype[Any], scale: float, zero_point: int) -> Tensor:
        if (x.dtype, x.scale, x.zero_point) == (dtype, scale, zero_point):
            return x
        return self.quantize(self.cast(self.dequantize(x), FLOAT), dtype, scale, zero_point)

    def elementwise(self, kind: str, *operands: Tensor) -> Tensor:
        """On plain numbers of one type, which broadcast."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return self.add(kind, operands, Tensor(shape, BOOL if kind in _COMPARISONS else operands[-1].dtype))

    def reduce(self, kind: str, x: Tensor, axis: int) -> Tensor:
        """Combine the two halves of the axis until one element is left. The order must not matter to `kind`."""
        while (size := x.shape[axis]) > 1:
            half = size // 2
            ranges = range(half), range(half, 2 * half), range(2 * half, size)
            first, second, *odd = (self.gather(x, self.constant(part, INT32), axis) for part in ranges if part)
            x = self.concat([self.elementwise(kind, first, second), *odd], axis)
        return x

    def between(self, x: Tensor, source: Port, destination: Port) -> Tensor:
        """One file's tensor as another takes it."""
        axes, wanted = range(len(source.shape)), self.tensor(destination)
        x = self.transpose(x, [(source.permutation or axes).index(axis) for axis in destination.permutation or axes])
        if wanted.scale is None:
            return self.cast(self.dequantize(x), wanted.dtype, exact=True)
        return self.requantize(x, wanted.dtype, wanted.scale, wanted.zero_point or 0)


def gathered_shape(x: Tensor, indices: Tensor, axis: int) -> tuple[int, ...]:
    return *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]


CONVERSIONS = "Transpose", "Cast", "Dequantize", "Quantize"  # All that `Steps.between` adds.


def converted(operation: Operation, values: Array) -> Array:
    (x,), (y,) = operation.inputs, operation.outputs
    if operation.kind == "Transpose":
        return values.transpose(operation.attributes["order"])
    if operation.kind == "Dequantize":
        values = (values.astype(FLOAT) - np.float32(x.zero_point)) * np.float32(x.scale)
    elif operation.kind == "Quantize":
        limits = np.iinfo(y.dtype)
        values = np.clip(np.rint(values / np.float32(y.scale)) + np.float32(y.zero_point), limits.min, limits.max)
    return np.asarray(values).astype(y.dtype)
