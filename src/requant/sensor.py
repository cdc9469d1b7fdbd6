"""How a program's input is encoded, where the user decides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Input:
    """Pins an input of the saved program to `dtype`: int8, uint8, int16 or uint16, by name or as a torch or NumPy type.

    With `scale` and `zero_point`, the model's value is `scale * (integer - zero_point)`.

    With `mean` and `std`, the program takes a sensor's raw values, and the model's value is `(raw - mean) / std`.
    Each is one number, or one for each channel.
    """

    dtype: Any = None
    scale: float | None = None
    zero_point: int | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
