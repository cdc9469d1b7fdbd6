"""Hold a call's inputs against the range that the program was calibrated for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from requant.manifest import Tensor
from requant.numerics.encoding import Array
from requant.quantize.statistics import SATURATED

_MASKING = -1e4  # The mildest constant that models mask with.
# A sample is far outside if a few of its values miss the range by its whole width, or many by a quarter of it.
_FEW, _MANY, _LEAST_MANY = 0.01, 0.25, 16


@dataclass(frozen=True)
class Range:
    """In the model's units. An end past which the model itself clamps is infinite."""

    low: float
    high: float
    width: float
    measured: bool  # Otherwise it is the encoding's alone, which may rightly saturate under a ReLU or for a mask.

    @classmethod
    def of(cls, entry: Tensor) -> Range | None:
        """All that calibration saw or the encoding holds. None where the manifest has neither."""
        seen = entry.calibrated
        ends = [*encoded_range(entry), *(end for end in (seen.low, seen.high) if end is not None)] if seen else []
        if entry.name is None or not (ends := ends or list(encoded_range(entry))):
            return None
        low = -math.inf if seen and seen.low is None else min(ends)
        high = math.inf if seen and seen.high is None else max(ends)
        return cls(low, high, max(max(ends) - min(ends), seen.std if seen else 0.0), seen is not None)

    def outside(self, values: Array, margin: float = 0.0) -> Array:
        """`margin` is a share of the width. A mask is never outside."""
        low, high = np.float64(self.low - margin * self.width), np.float64(self.high + margin * self.width)
        masking = np.float64(-SATURATED if self.measured else _MASKING)
        found: Array = (values > high) | ((values < low) & (values > masking))
        return found

    def is_far_from(self, samples: Array) -> bool:
        """Whether any one of the samples lies far outside."""
        rows = samples.reshape(len(samples), -1)
        far, near = (self.outside(rows, margin).sum(1).max() for margin in (1.0, 0.25))
        many = self.measured and near >= max(_MANY * rows.shape[1], _LEAST_MANY)
        return bool(far > _FEW * rows.shape[1] or many)


def encoded_range(entry: Tensor) -> tuple[float, ...]:
    """The lowest and highest model's value that the file's integers hold, to half a step. Nothing for a float."""
    if entry.scale is None:
        return ()
    limits = np.iinfo(entry.dtype)
    ends = entry.scale * (np.array([[limits.min - 0.5], [limits.max + 0.5]]) - (entry.zero_point or 0))
    if entry.mean is not None:
        ends = (ends - np.array(entry.mean)) / np.array(entry.std)
    return float(ends.min()), float(ends.max())


def far_message(entry: Tensor, span: Range) -> str:
    """It names no value of the call's, so that Python shows it once for a whole loop."""
    way_out = (
        "Prepare it as the calibration data was (are pixels divided by 255?), or calibrate on data like it."
        if entry.mean is None
        else "Give normalized values, as the model takes them, or run the sensor's own with raw=True (--raw)."
    )
    return (
        f"The input {entry.label} lies far outside its calibrated range of {span.low:.3g} to {span.high:.3g}. "
        f"It saturates, so the result is wrong. {way_out}"
    )
