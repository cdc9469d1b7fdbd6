"""How a program's inputs and outputs are encoded, where the user decides."""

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
        scale, zero_point = (_number("Input", name, getattr(self, name)) for name in ("scale", "zero_point"))
        if self.mean is None and self.std is None:
            _settle(self, _scaled("Input", self.dtype, scale, zero_point))
            return
        if scale not in (None, 1) or zero_point:
            raise Error("An Input has either scale and zero_point, or mean and std. Leave out one pair.")
        dtype = "uint8" if self.dtype is None else _name("Input", self.dtype)
        mean = _numbers("Input", "mean", 0 if self.mean is None else self.mean)
        std = _numbers("Input", "std", 1 if self.std is None else self.std)
        if min(std) < 1e-20:
            raise Error(f"An Input's std must be above 0, and it is {self.std!r}.")
        if len({len(mean), len(std), 1}) > 2:
            raise Error(f"An Input has {len(mean)} means and {len(std)} stds. Give one, or one for each channel.")
        _settle(self, {"dtype": dtype, "scale": None, "zero_point": None, "mean": mean, "std": std})


@dataclass(frozen=True)
class Output:
    """Pins an output of the saved program to `dtype`, as `Input` pins an input.

    The model's value is `scale * (integer - zero_point)`, and saturates where `dtype` ends. With `dtype` alone,
    calibration chooses those two.
    """

    dtype: Any = None
    scale: float | None = None
    zero_point: int | None = None

    def __post_init__(self) -> None:
        scale, zero_point = (_number("Output", name, getattr(self, name)) for name in ("scale", "zero_point"))
        _settle(self, _scaled("Output", self.dtype, scale, zero_point))


def _settle(frozen: Input | Output, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def _scaled(kind: str, dtype: Any, scale: float | None, zero_point: float | None) -> dict[str, Any]:
    if scale is None and (dtype is None or zero_point is not None):
        last = ", or a mean and a std" if kind == "Input" else ""
        raise Error(
            f"This {kind} pins nothing. Give a dtype alone, {'or ' * (not last)}a scale and a zero_point{last}."
        )
    dtype = ("uint8" if (zero_point or 0) > 127 else "int8") if dtype is None else _name(kind, dtype)
    if scale is None:
        return {"dtype": dtype}
    if scale < 1e-30:
        raise Error(f"An {kind}'s scale must be above 0, and it is {scale:g}.")
    limits = np.iinfo(dtype)
    if zero_point and not (zero_point.is_integer() and limits.min <= zero_point <= limits.max):
        raise Error(
            f"An {kind}'s zero_point is {zero_point:g}. "
            f"For {dtype} it is a whole number from {limits.min} to {limits.max}."
        )
    return {"dtype": dtype, "scale": scale, "zero_point": int(zero_point or 0)}


def _name(kind: str, dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise Error(f"An {kind}'s dtype is one of {', '.join(DTYPES)}, not {name}.")
    return name


def _numbers(kind: str, name: str, given: Any) -> tuple[float, ...]:
    try:
        array = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64).squeeze()
    except (TypeError, ValueError):
        array = np.empty(0)
    if not array.size or array.ndim > 1 or not (np.abs(array) < 1e30).all():
        raise Error(f"An {kind}'s {name} must hold finite numbers, and it is {given!r}.")
    return tuple(array.ravel().tolist())


def _number(kind: str, name: str, given: Any) -> float | None:
    if given is None:
        return None
    first, *others = _numbers(kind, name, given)
    if others:
        way_out = "For channels that differ, give mean and std instead." if kind == "Input" else "Give one number."
        raise Error(f"An {kind} has one {name}. {way_out}")
    return first
