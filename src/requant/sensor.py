"""How a program's input is encoded, where the user decides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from requant.errors import Error

DTYPES = ("int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class Input:
    """Pins an input of the saved program to `dtype`: int8, uint8, int16 or uint16, by name or as a torch or NumPy type.

    With `scale` and `zero_point`, the model's value is `scale * (integer - zero_point)`. The default dtype is int8,
    or uint8 for a zero point above 127. With `dtype` alone, calibration chooses those two.

    With `mean` and `std`, the program takes a sensor's raw values, and the model's value is `(raw - mean) / std`.
    Each is one number, or one for each channel, in the sensor's units. The default dtype is uint8.
    """

    dtype: Any = None
    scale: float | None = None
    zero_point: int | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        raw = self.mean is not None or self.std is not None
        scale, zero_point = (_number(name, getattr(self, name)) for name in ("scale", "zero_point"))
        if raw and (scale not in (None, 1) or zero_point):
            raise Error("An Input has either scale and zero_point, or mean and std. Leave out one pair.")
        if not raw and scale is None and (self.dtype is None or zero_point is not None):
            raise Error("This Input pins nothing. Give a dtype alone, a scale and a zero_point, or a mean and a std.")
        dtype = ("uint8" if raw or (zero_point or 0) > 127 else "int8") if self.dtype is None else _name(self.dtype)
        limits = np.iinfo(dtype)
        settled: dict[str, Any] = {"dtype": dtype, "scale": None, "zero_point": None}
        if raw:
            mean = _numbers("mean", 0 if self.mean is None else self.mean)
            std = _numbers("std", 1 if self.std is None else self.std)
            if min(std) < 1e-20:
                raise Error(f"An Input's std must be above 0, and it is {self.std!r}.")
            if len({len(mean), len(std), 1}) > 2:
                raise Error(f"An Input has {len(mean)} means and {len(std)} stds. Give one, or one for each channel.")
            settled |= {"mean": mean, "std": std}
        elif scale is not None:
            if scale < 1e-30:
                raise Error(f"An Input's scale must be above 0, and it is {self.scale!r}.")
            if zero_point and not (zero_point.is_integer() and limits.min <= zero_point <= limits.max):
                raise Error(
                    f"An Input's zero_point is {self.zero_point!r}. "
                    f"For {dtype} it is a whole number from {limits.min} to {limits.max}."
                )
            settled |= {"scale": scale, "zero_point": int(zero_point or 0)}
        for name, value in settled.items():
            object.__setattr__(self, name, value)


def _name(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise Error(f"An Input's dtype is one of {', '.join(DTYPES)}, not {name}.")
    return name


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    try:
        array = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64).squeeze()
    except (TypeError, ValueError):
        array = np.empty(0)
    if not array.size or array.ndim > 1 or not (np.abs(array) < 1e30).all():
        raise Error(f"An Input's {name} must hold finite numbers, and it is {given!r}.")
    return tuple(array.ravel().tolist())


def _number(name: str, given: Any) -> float | None:
    if given is None:
        return None
    first, *others = _numbers(name, given)
    if others:
        raise Error(f"An Input has one {name}. For channels that differ, give mean and std instead.")
    return first
