"""Real ratios as an integer multiplier and a right shift."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from requant.numerics.encoding import Array

MAX_SHIFT = 62


def multiplier_and_shift(ratios: ArrayLike, bits: int = 31) -> tuple[Array, Array]:
    """ratio = multiplier / 2**shift, to within a relative 2**-bits, for ratios that are not negative.

    The multiplier has its top bit set, unless the ratio is too small for the largest shift.
    """
    ratios = np.atleast_1d(np.asarray(ratios, np.float64))
    shifts = np.minimum(bits - np.frexp(ratios)[1].astype(np.int64), MAX_SHIFT)
    multipliers = np.rint(np.ldexp(ratios, shifts)).astype(np.int64)
    carried = multipliers >> bits  # Rounding up can reach 2**bits.
    return multipliers >> carried, shifts - carried
