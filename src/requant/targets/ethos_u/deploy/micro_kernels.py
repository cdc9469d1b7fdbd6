"""The host's operations in the kernels that TensorFlow Lite Micro has, on the types that each of them takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from requant.targets.ethos_u.deploy.steps import BOOL, FLOAT, INT32, NoKernelError, Steps, Tensor, gathered_shape

_INT8, _UINT8, _INT16 = map(np.dtype, (np.int8, np.uint8, np.int16))
_MOST_CONCATENATED = 10
_MOST_TRANSPOSED_AXES, _MOST_BROADCAST_AXES = 5, 4
_LARGEST_TOP = 256  # Each place takes three operators.

# For each kind of operation: its operator, and the table of that operator's options.
BUILTINS: dict[str, tuple[str, str | None]] = {
    "Transpose": ("TRANSPOSE", None),
    "Concat": ("CONCATENATION", "ConcatenationOptions"),
    "Gather": ("GATHER", "GatherOptions"),
    "Lookup": ("EMBEDDING_LOOKUP", None),
    "ArgMax": ("ARG_MAX", "ArgMaxOptions"),
    "ArgMin": ("ARG_MIN", "ArgMinOptions"),
    "Cast": ("CAST", None),
    "Dequantize": ("DEQUANTIZE", None),
    "Quantize": ("QUANTIZE", None),
    "Round": ("ROUND", None),
    "Equal": ("EQUAL", None),
    "Greater": ("GREATER", None),
    "GreaterOrEqual": ("GREATER_EQUAL", None),
    "Less": ("LESS", None),
    "Add": ("ADD", "AddOptions"),
    "Sub": ("SUB", "SubOptions"),
    "Mul": ("MUL", "MulOptions"),
    "Div": ("DIV", "DivOptions"),
    "Max": ("MAXIMUM", None),
    "Min": ("MINIMUM", None),
    "And": ("LOGICAL_AND", None),
    "Or": ("LOGICAL_OR", None),
    "Not": ("LOGICAL_NOT", None),
    "Where": ("SELECT_V2", None),
}


class MicroSteps(Steps):
    """A kernel that only moves elements serves other types of the same size too, through a view."""

    def storage(self, dtype: DTypeLike) -> np.dtype[Any]:
        """Its lookups and casts take no int64."""
        return INT32 if np.dtype(dtype) == np.int64 else np.dtype(dtype)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if x.data is None and len(order) > _MOST_TRANSPOSED_AXES:
            raise NoKernelError(f"a transpose of {len(order)} axes")
        return super().transpose(_movable(x), order).view(dtype=x.dtype)

    def concat(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        if len(pieces) > _MOST_CONCATENATED:
            starts = range(0, len(pieces), _MOST_CONCATENATED)
            return self.concat([self.concat(pieces[n : n + _MOST_CONCATENATED], axis) for n in starts], axis)
        first, moved = pieces[0], [(_movable(x) if x.dtype.kind == "u" else x).codes for x in pieces]
        return super().concat(moved, axis).view(dtype=first.dtype, scale=first.scale, zero_point=first.zero_point)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """Both kernels take int8 and float32. Only EMBEDDING_LOOKUP checks its indices, and only along axis 0."""
        (outer, size, inner), places = x.around(axis), indices.view(shape=(indices.count,))
        dtype = FLOAT if x.dtype == FLOAT else _INT8
        width = inner * x.dtype.itemsize // dtype.itemsize
        blocks = x.view(shape=(outer, size, width), dtype=dtype)
        if indices.data is not None:
            picked = super().gather(blocks, places, 1)
        else:
            rows = self.transpose(blocks, (1, 0, 2)).view(shape=(size, outer * width))
            picked = self.add("Lookup", [places, rows], rows.like((places.count, outer * width)))
            picked = self.transpose(picked.view(shape=(places.count, outer, width)), (1, 0, 2))
        return picked.view(shape=gathered_shape(x, indices, axis), dtype=x.dtype)

    def gather_elements(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """With the axis first, an index outside it lies outside the whole tensor, so the lookup checks it."""
        others = [n for n in range(len(x.shape)) if n != axis]
        places = np.arange(count := x.count // x.shape[axis]).reshape(
            [1 if n == axis else size for n, size in enumerate(x.shape)]
        )
        if count > 1:
            places = places[tuple(map(slice, indices.shape))]
            scaled = self.elementwise("Mul", indices, self.constant(count, INT32))
            indices = self.elementwise("Add", scaled, self.constant(places, INT32))
        return self.gather(self.transpose(x, (axis, *others)).view(shape=(x.count,)), indices, 0)

    def top_indices(self, x: Tensor, count: int, axis: int, largest: bool) -> Tensor:
        """There is no kernel for it. So find the best, put the worst possible number in its place, and repeat."""
        if count > _LARGEST_TOP:
            raise NoKernelError(f"a top-k or sort of {count:,} places (at most {_LARGEST_TOP})")
        if x.dtype == INT32:  # A float would not hold them all.
            if count > 1:
                raise NoKernelError("a top-k or sort of plain integers")
            x, largest = self.elementwise("Equal", x, self.reduce("Max" if largest else "Min", x, axis)), True
        (outer, size, inner), worst = x.around(axis), -np.inf if largest else np.inf
        rest = x.codes.view(shape=(outer, size, inner))
        if x.dtype == FLOAT and count > 1:  # No element may equal what replaces the best.
            rest = self.elementwise("Max" if largest else "Min", rest, self.constant(np.nan_to_num(np.float32(worst))))
        rest = rest if (x.dtype, count) == (_INT8, 1) else self.cast(rest, FLOAT)
        places = self.constant(np.arange(size)[:, None], INT32)
        found: list[Tensor] = []
        for _ in range(count):
            if found:
                taken = self.elementwise("Equal", places, found[-1])
                rest = self.elementwise("Where", taken, self.constant(worst, FLOAT), rest)
            operands = [rest, self.constant([1], INT32)]
            best = self.add("ArgMax" if largest else "ArgMin", operands, Tensor((outer, inner), INT32))
            found.append(best.view(shape=(outer, 1, inner)))
        return self.concat(found, 1).view(shape=(*x.shape[:axis], count, *x.shape[axis + 1 :]))

    def cast(self, x: Tensor, dtype: DTypeLike, *, exact: bool = False) -> Tensor:
        wanted = self.storage(dtype)
        if x.dtype != wanted and x.data is None:
            if x.dtype == _UINT8:
                return self.cast(self.dequantize(x.view(scale=1.0, zero_point=0)), wanted)
            if wanted == BOOL:
                return self.elementwise("Not", self.elementwise("Equal", self.cast(x, FLOAT), self.constant(0, FLOAT)))
            if not {x.dtype, wanted} <= {BOOL, _INT8, _INT16, INT32, FLOAT}:
                raise NoKernelError(f"a cast from {x.dtype} to {wanted}")
        return super().cast(x, wanted)

    def dequantize(self, x: Tensor) -> Tensor:
        if x.scale is not None and x.data is None and x.dtype not in (_INT8, _UINT8, _INT16):
            raise NoKernelError(f"a conversion from {x.dtype} to float")
        return super().dequantize(x)

    def quantize(self, x: Tensor, dtype: np.dtype[Any], scale: float, zero_point: int) -> Tensor:
        """QUANTIZE rounds ties away from zero, and ROUND to even as the simulator does."""
        if dtype == _UINT8:
            return self.add(
                "Quantize",
                [self.quantize(x, _INT8, scale, zero_point - 128)],
                Tensor(x.shape, dtype, scale, zero_point),
            )
        x = self.elementwise("Round", self.elementwise("Div", x, self.constant(scale, FLOAT)))
        for kind, number in ("Add", zero_point), ("Max", np.iinfo(dtype).min), ("Min", np.iinfo(dtype).max):
            x = self.elementwise(kind, x, self.constant(number, FLOAT))
        return self.cast(x, dtype).view(scale=scale, zero_point=zero_point)

    def elementwise(self, kind: str, *operands: Tensor) -> Tensor:
        if max(len(x.shape) for x in operands) > _MOST_BROADCAST_AXES:
            raise NoKernelError(f"{kind} on more than {_MOST_BROADCAST_AXES} axes")
        dtype = operands[-1].dtype
        if kind == "Where":
            return super().elementwise(kind, operands[0], *map(_movable, operands[1:])).view(dtype=dtype)
        narrow = {"Max": (_INT8, _INT16), "Min": (_INT8, _INT16), "And": (BOOL,), "Or": (BOOL,), "Not": (BOOL,)}
        if dtype not in (FLOAT, INT32, *narrow.get(kind, ())):
            raise NoKernelError(f"{kind} on {dtype}")
        return super().elementwise(kind, *operands)


def _movable(x: Tensor) -> Tensor:
    if x.dtype.itemsize > FLOAT.itemsize:
        raise NoKernelError(f"a tensor of {x.dtype}")
    return x.view(dtype={1: _INT8, 2: _INT16, 4: FLOAT}[x.dtype.itemsize])
