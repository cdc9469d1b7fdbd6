"""A feature map's elements in memory, from its registers: up to four tiles, each NHWC or in bricks of 16 channels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import Registers, StreamError
from requant.targets.ethos_u.stream.memory import Memory, Span

Shape = tuple[int, int, int]  # Height, width, depth.
_BRICK = 16
_TILED, _CHAINED = 0, 2  # Ethos-U85's storage modes.


class FeatureMap:
    """IFM, IFM2 or OFM. Values are [samples, height, width, depth]."""

    def __init__(self, name: str, registers: Registers, memory: Memory, chained: dict[int, Array]) -> None:
        self._name, self._registers, self._memory, self._chained = name, registers, memory, chained
        precision = f"{name}_PRECISION"
        self.signed = bool(registers.bits(precision, 0))
        self.bits = 8 << registers.bits(precision, 1 if name == "OFM" else 2, 2)
        self.dtype: np.dtype[Any] = np.dtype(f"<{'i' if self.signed else 'u'}{self.bits // 8}")
        self._bricks = bool(registers.bits(precision, 6, 2))
        self._storage = registers.bits(precision, 14, 2) if registers.hardware.u85 else _TILED
        self.spans: list[Span] = []  # Those that were read or written.

    @property
    def is_chained(self) -> bool:
        """It passes between operations in an internal buffer."""
        return self._storage == _CHAINED

    @property
    def zero_point(self) -> int:
        return self.number(f"{self._name}_ZERO_POINT")

    def number(self, register: str, bits: int = 16) -> int:
        """A register that has this map's sign."""
        return self._registers.signed(register, bits) if self.signed else self._registers.bits(register, 0, bits)

    def read(self, shape: Shape) -> Array:
        if self.is_chained:
            values = self._chained.get(self._registers[f"{self._name}_REGION"])
            if values is None or values.dtype != self.dtype or any(np.less(values.shape[1:], shape)):
                raise StreamError("it reads a chaining buffer that holds no such tensor")
            return values[:, : shape[0], : shape[1], : shape[2]]
        pieces = [(index, self._memory.read(span)) for index, span in self._pieces(shape)]
        values = np.empty((len(pieces[0][1]), *shape), self.dtype)
        for index, piece in pieces:
            values[index] = piece.reshape(*piece.shape[:3], -1)
        return values

    def write(self, values: Array) -> None:
        """Values that the type cannot hold wrap."""
        if self.is_chained:
            self._chained[self._registers[f"{self._name}_REGION"]] = values.astype(self.dtype)
            return
        for index, span in self._pieces(values.shape[1:]):
            self._memory.write(span, values[index].reshape(-1, *span.shape))

    def _pieces(self, shape: Shape) -> Iterator[tuple[tuple[slice, ...], Span]]:
        """Each is [rows, columns, bricks, channels of a brick]. NHWC is one brick."""
        if self._storage != _TILED:
            raise StreamError(f"its {self._name} has the unknown storage mode {self._storage}")
        name, registers, size, (height, width, depth) = self._name, self._registers, self.bits // 8, shape
        row_stride, column_stride, brick_stride = (registers.address(f"{name}_STRIDE_{axis}") for axis in "YXC")
        whole, brick = (depth - depth % _BRICK, _BRICK) if self._bricks else (depth, depth)
        strides = row_stride, _BRICK * size if self._bricks else column_stride, brick_stride, size
        split = min(registers.size(f"{name}_WIDTH0"), width)
        for side, (left, right) in enumerate(((0, split), (split, width))):
            middle = min(registers.size(f"{name}_HEIGHT{side}"), height) if left < right else 0
            for level, (top, bottom) in enumerate(((0, middle), (middle, height))):
                for first, last, channels in ((0, whole, brick), (whole, depth, depth - whole)):
                    if top < bottom and left < right and first < last:
                        address = registers.address(f"{name}_BASE{2 * level + side}") + first // brick * brick_stride
                        sizes = bottom - top, right - left, (last - first) // channels, channels
                        used = tuple(stride * (count > 1) for count, stride in zip(sizes, strides, strict=True))
                        self.spans.append(Span(registers[f"{name}_REGION"], address, sizes, used, self.dtype))
                        yield (slice(None), slice(top, bottom), slice(left, right), slice(first, last)), self.spans[-1]
