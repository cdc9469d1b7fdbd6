"""From statistics to the range that an encoding covers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from requant.numerics.encoding import Array
from requant.quantize.statistics import Statistics

Range = tuple[float, float]

_CANDIDATES = 2.0 ** (np.arange(8, -65, -1) / 16)  # Of each end: from 1.4 times it, to a sixteenth.
_LEAST_HEADROOM = 1.15
_LONGEST_TAIL = 0.1  # Of an end. Samples that differ by more are of different kinds, which is no tail.
_TAIL_DEPTHS = np.arange(0.25, 6, 0.5)
_TAIL_SHARES = np.exp(-_TAIL_DEPTHS) / 2


@dataclass(frozen=True)
class RangePolicy:
    method: Literal["minmax", "percentile", "mse"] = "mse"  # For 8-bit tensors that may be clipped.
    percentile: float = 99.999
    # Whether the other methods too leave room past an end that they do not clip, as "mse" does where data is scarce.
    cautious: bool = False
    # For 16-bit tensors, where a bit is cheap and clipping is not. The peak, a mask's 1 say, lands on a code.
    headroom: float = 32767 / 16384

    def choose(
        self, statistics: Statistics, bits: int, *, keep_peaks: bool = False, snug: bool = False, stream: bool = False
    ) -> Range:
        """`keep_peaks`: the largest values carry the meaning. `snug`: headroom costs more than its bit.

        `stream`: a running sum, which is rounded again at every layer. If steady outliers leave the rest of it few
        steps, it gets only the headroom that their spread calls for.
        """
        if bits > 8 and stream and statistics.is_well_sampled and has_outliers(statistics):
            low, high = widened(statistics, 6.0, self.headroom)
            return min(low, statistics.low * _LEAST_HEADROOM), max(high, statistics.high * _LEAST_HEADROOM)
        if bits > 8:
            widest = statistics.low * self.headroom, statistics.high * self.headroom
            return widened(statistics, 12.0, self.headroom) if snug else widest
        steps = (1 << bits) - 1
        if self.method == "mse":
            chosen = least_squared_error(statistics, steps, clip=not keep_peaks)
        elif self.method == "percentile" and not keep_peaks:
            chosen = percentile(statistics, self.percentile)
        else:
            chosen = statistics.low, statistics.high
        if self.cautious and self.method != "mse":
            low, high = least_squared_error(statistics, steps, clip=False)
            chosen = (
                low if chosen[0] == statistics.low else chosen[0],
                high if chosen[1] == statistics.high else chosen[1],
            )
        return on_grid(statistics, chosen, steps) or chosen


def has_outliers(statistics: Statistics) -> bool:
    """Whether most elements lie within 8 of 16 bits."""
    values, counts = statistics.histogram
    small = (np.abs(values) < max(-statistics.low, statistics.high) / 256) & (values != 0)
    return bool(2 * counts[small].sum() > counts[values != 0].sum())


def on_grid(statistics: Statistics, wanted: Range, steps: int) -> Range | None:
    """Data that was once integers, as a sensor's is, loses nothing under a step that divides its own."""
    if statistics.levels is None or len(levels := np.union1d(statistics.levels, 0).astype(np.float64)) < 3:
        return None
    multiples = np.rint(levels / np.diff(levels).min())
    spacing = float(levels @ multiples / (multiples @ multiples))
    if multiples[-1] - multiples[0] > steps or np.abs(levels / spacing - multiples).max() > 0.01:
        return None
    low, high = min(wanted[0], levels[0]), max(wanted[1], levels[-1])
    divisions = max(int(steps * spacing / (high - low) + 1e-3), 1)
    below = np.clip(round(steps * -low / (high - low)), -multiples[0] * divisions, steps - multiples[-1] * divisions)
    return float(-below * spacing / divisions), float((steps - below) * spacing / divisions)


def widened(statistics: Statistics, tails: float, most: float) -> Range:
    """Each end, moved out by so many times its tail, to at most `most` times the peak."""
    room = (most - 1) * max(-statistics.low, statistics.high)
    below, above = (min(tails * tail, room) for tail in statistics.tails)
    low, high = statistics.low - below, statistics.high + above
    # A tensor that never crossed zero is taken not to.
    if statistics.low >= 0:
        low = max(low, statistics.low / most)
    if statistics.high <= 0:
        high = min(high, statistics.high / most)
    return low, high


def percentile(statistics: Statistics, percent: float) -> Range:
    values, counts = statistics.histogram
    below = np.cumsum(counts) / counts.sum()
    low, high = np.searchsorted(below, [1 - percent / 100, percent / 100]).clip(max=len(values) - 1)
    return (
        statistics.low if low == 0 else float(values[low]),
        statistics.high if high == len(values) - 1 else float(values[high]),
    )


def least_squared_error(statistics: Statistics, steps: int, *, clip: bool = True) -> Range:
    """The range whose clipping and rounding errors have the least sum of squares.

    As much data again would pass each end about once. That counts too, which matters where there is little data.
    """
    values, counts = statistics.histogram
    below, above = np.minimum(statistics.tails, _LONGEST_TAIL * np.abs([statistics.low, statistics.high]))
    unseen = statistics.low - below * _TAIL_DEPTHS, statistics.high + above * _TAIL_DEPTHS
    values, counts = np.concatenate([values, *unseen]), np.concatenate([counts, _TAIL_SHARES, _TAIL_SHARES])
    shares = _CANDIDATES if clip else _CANDIDATES[_CANDIDATES >= 1]
    lows, highs = min(statistics.low, 0) * shares[:, None], max(statistics.high, 0) * shares[None, :]
    clipping = np.minimum(values - lows, 0) ** 2 @ counts, np.maximum(values - highs.T, 0) ** 2 @ counts
    errors = clipping[0][:, None] + clipping[1] + _rounding_error(values, counts, (highs - lows) / steps)
    low, high = np.unravel_index(np.argmin(errors), errors.shape)
    return float(lows[low, 0]), float(highs[0, high])


def _rounding_error(values: Array, counts: Array, steps: Array) -> Array:
    """A value loses step^2 / 12 on average, or all of itself where that is less."""
    order = np.argsort(np.abs(values))
    squares, counts = values[order] ** 2, counts[order]
    small = np.searchsorted(squares, steps**2 / 12)
    lost, passed = np.append(0, np.cumsum(squares * counts)), np.append(0, np.cumsum(counts))
    error: Array = lost[small] + (passed[-1] - passed[small]) * steps**2 / 12
    return error
