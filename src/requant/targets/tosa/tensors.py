"""The caller's arrays as a TOSA file's inputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from requant.errors import DataError
from requant.ir import Type
from requant.numerics.encoding import Array


def checked_input(inputs: Mapping[str, Array], name: str, type: Type, sample_axes: int = 0) -> Array:
    """Integers of any width that fit `type`. TOSA's carry no sign, so those of its own width are taken as bits."""
    if name not in inputs:
        raise DataError(f"The program needs the input {name!r}, but got {', '.join(map(repr, inputs)) or 'none'}.")
    array = np.asarray(inputs[name])
    if (
        array.ndim != sample_axes + type.rank
        or array.shape[sample_axes:] != type.shape
        or array.dtype.kind not in "iub"
    ):
        raise DataError(f"Input {name!r} must be {type}, but is {array.dtype}{list(array.shape[sample_axes:])}.")
    low, high = type.dtype.bounds
    if 8 * array.itemsize != type.dtype.bits and array.size and not low <= array.min() <= array.max() <= high:
        raise DataError(f"Input {name!r} must be {type}, but holds values from {array.min()} to {array.max()}.")
    return array.astype(type.dtype.numpy, copy=False)
