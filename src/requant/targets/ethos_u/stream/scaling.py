"""The chip's fixed-point scaling."""

from __future__ import annotations

from enum import Enum, auto

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import Registers, StreamError


class Rounding(Enum):
    NATURAL = auto()  # Ties round up.
    DOUBLE = auto()  # As if rounded to 31 fractional bits first, away from zero.
    TOWARD_ZERO = auto()
    DOWN = auto()


_U55_MODES = {0: Rounding.DOUBLE, 1: Rounding.TOWARD_ZERO, 2: Rounding.NATURAL}
_U85_MODES = {0: Rounding.DOUBLE, 1: Rounding.NATURAL, 4: Rounding.TOWARD_ZERO, 5: Rounding.DOWN}


def rounding_of(registers: Registers, name: str) -> Rounding:
    """That of the feature map `name`."""
    if registers.hardware.u85:
        modes, mode = _U85_MODES, registers.bits(f"{name}_SCALE", 45, 3)
    else:
        modes, mode = _U55_MODES, registers.bits(f"{name}_PRECISION", 14, 2)
    if mode not in modes:
        raise StreamError(f"its {name} has the unknown rounding mode {mode}")
    return modes[mode]


def scale_of(registers: Registers, name: str) -> tuple[int, int]:
    """The multiplier and the right shift in a register."""
    return registers.bits(name, 0, 32), registers.bits(name, 32, 6)


def magnitude(values: Array) -> int:
    return max(int(values.max()), -int(values.min()))


def scale(values: Array, multiplier: Array | int, shift: Array | int, rounding: Rounding, headroom: int = 0) -> Array:
    """values * multiplier / 2^shift, as int64. `headroom` is how far double rounding takes `values` as shifted left.

    A product has up to 48 + 32 bits. One that may pass 62 is taken in Python's own integers.
    """
    if np.all(multiplier == 1) and not np.any(shift):
        return values.astype(np.int64, copy=False)
    kind = np.int64 if magnitude(values) * int(np.max(multiplier)) < 2**62 else object
    product = values.astype(kind, copy=False) * np.asarray(multiplier).astype(kind)
    bits = np.asarray(shift).astype(kind)
    if rounding is Rounding.TOWARD_ZERO:
        product = product + (product < 0) * ((1 << bits) - 1)
    elif rounding is not Rounding.DOWN:
        product = product + np.where(bits > 0, 1 << np.maximum(bits - 1, 0), 0)
    if rounding is Rounding.DOUBLE and np.any(twice := bits > 31 - headroom):
        product = product + np.where(values < 0, -1, 1) * twice * (1 << 30 - headroom)
    product >>= bits
    return np.asarray(product if kind is np.int64 else np.clip(product, -(2**62), 2**62), np.int64)
