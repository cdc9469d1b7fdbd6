"""How integer codes stand for real numbers: real = scale * (code - zero_point)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Codes:
    """The integers that a value may take: a storage type, and the range used within it."""

    bits: int
    signed: bool
    low: int
    high: int

    @classmethod
    def full(cls, bits: int, signed: bool = True) -> Codes:
        low = -(1 << (bits - 1)) if signed else 0
        return cls(bits, signed, low, low + (1 << bits) - 1)

    @classmethod
    def symmetric(cls, bits: int, peak: int | None = None) -> Codes:
        """Signed codes in [-peak, peak]; by default all but the lowest."""
        peak = peak or (1 << (bits - 1)) - 1
        return cls(bits, True, -peak, peak)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The smallest NumPy type that holds the codes."""
        size = next(size for size in (1, 2, 4, 8) if self.bits <= 8 * size)
        return np.dtype(f"{'i' if self.signed else 'u'}{size}")

    @property
    def narrow(self) -> bool:
        return self != Codes.full(self.bits, self.signed)

    def __str__(self) -> str:
        storage = f"{'i' if self.signed else 'u'}{self.bits}"
        return f"{storage}[{self.low}..{self.high}]" if self.narrow else storage


@dataclass(frozen=True, eq=False)
class Encoding:
    """Codes with their scales: one for the tensor, one for each index of `axis`, or one for each block.

    With `block`, `scales` has the tensor's rank and each entry covers `block` neighbours along `axis`.
    `zero_points` has the shape of `scales`.
    """

    codes: Codes
    scales: Array
    zero_points: Array
    axis: int | None = None
    block: int | None = None

    @classmethod
    def per_tensor(cls, codes: Codes, scale: float, zero_point: int = 0) -> Encoding:
        return cls(codes, np.array(scale, np.float32), np.array(zero_point, np.int64))

    @classmethod
    def per_axis(cls, codes: Codes, scales: Array, axis: int) -> Encoding:
        return cls(codes, scales, np.zeros(scales.shape, np.int64), axis)

    @classmethod
    def covering(cls, codes: Codes, low: float, high: float, *, symmetric: bool) -> Encoding:
        """The finest encoding that reaches from `low` to `high` and holds 0 exactly."""
        low, high = min(low, 0.0), max(high, 0.0)
        if high - low < SMALLEST_RANGE:
            high = low + (SMALLEST_RANGE if high > low else 1.0)
        if symmetric:
            middle = (codes.low + codes.high + 1) // 2
            return cls.per_tensor(codes, max(-low, high) / (codes.high - middle), middle)
        steps = codes.high - codes.low
        below = min(max(round(steps * -low / (high - low)), low < 0), steps - (high > 0))
        scale = max(-low / max(below, 1), high / max(steps - below, 1))
        return cls.per_tensor(codes, scale, codes.low + below)

    @property
    def bits(self) -> int:
        return self.codes.bits

    @property
    def scale(self) -> float:
        """The one scale of a per-tensor encoding."""
        return float(self.scales.item())

    @property
    def zero_point(self) -> int:
        """The one zero point of a per-tensor encoding."""
        return int(self.zero_points.item())

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and highest real number of a per-tensor encoding."""
        return self.scale * (self.codes.low - self.zero_point), self.scale * (self.codes.high - self.zero_point)

    def times(self, gain: float) -> Encoding:
        """The encoding under which the same codes stand for `gain` times as much."""
        return replace(self, scales=np.asarray(self.scales * gain, self.scales.dtype))

    def spread(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The scales and zero points, shaped to broadcast against a tensor of `shape`."""
        axis, block = self.axis, self.block
        if axis is None:
            return self.scales, self.zero_points
        if block is None:
            along = (-1,) + (1,) * (len(shape) - axis - 1)
            return self.scales.reshape(along), self.zero_points.reshape(along)
        blocks = np.arange(shape[axis]) // block
        return self.scales.take(blocks, axis), self.zero_points.take(blocks, axis)

    def quantize(self, real: Array) -> Array:
        """Divide in the scales' precision, round ties to even as PyTorch and ONNX do, and saturate."""
        scales, zero_points = self.spread(real.shape)
        with np.errstate(over="ignore"):
            steps = np.rint(real.astype(scales.dtype, copy=False) / scales)
        if zero_points.any():
            steps = steps + zero_points.astype(scales.dtype)
        return np.asarray(np.clip(steps, self.codes.low, self.codes.high), self.codes.dtype)

    def dequantize(self, codes: Array) -> Array:
        scales, zero_points = self.spread(codes.shape)
        steps = codes.astype(scales.dtype) - zero_points.astype(scales.dtype)
        return np.asarray(steps * scales, np.float32)

    @cached_property
    def _key(self) -> tuple[object, ...]:
        arrays = self.scales.astype(np.float64).tobytes(), self.zero_points.astype(np.int64).tobytes()
        return self.codes, self.axis, self.block, *arrays

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        if self.axis is None:
            return f"{self.codes} scale={self.scale:.6g} zero={self.zero_point}"
        blocks = f" block={self.block}" if self.block else ""
        return f"{self.codes} axis={self.axis}{blocks} scale={self.scales.min():.3g}..{self.scales.max():.3g}"


# A 16-bit step of this range is still a normal float32.
SMALLEST_RANGE = 2.0**-100
