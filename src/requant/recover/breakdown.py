"""The losses that a pooled SQNR hides: of quiet or single samples, of quiet channels, and of what varies.

Samples and channels are pooled in bands of level, and a band needs enough elements. One logit that happens to be
near 0 therefore decides nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from requant.numerics.encoding import Array
from requant.quantize.sqnr import truth_and_error
from requant.recover.quiet import SILENT_DB, levels, quiet_level, row_powers
from requant.recover.scores import ScoreEvidence

_BAND_DB = 10.0  # The first band starts this far under the mean power.
_DEAD_DB = -75.0  # Under the loudest channel. A probability beside coordinates of 2,000 pixels is above it.
_CONSTANT_DB = -100.0  # What varies by less is float32's own rounding.
_STEADY, _SMALL = 1e-3, 0.1  # A channel is idle if its variance is this share of its power, and its values this small.
_SATURATED = 0.05  # The mean of p (1 - p), below which probabilities are all but 0 or 1.
_MOST_ROWS = 256  # A longer axis 0 is no batch.
_FEWEST_ELEMENTS, _LONG_SAMPLE, _FEWEST_SAMPLES = 16, 32, 4


@dataclass(frozen=True)
class Weakest:
    """SQNRs in dB. None where the output has nothing of the kind."""

    quiet_sqnr: float | None = None
    channel_sqnr: float | None = None
    varying_sqnr: float | None = None
    channel: tuple[int, int] | None = None  # The axis and index of the worst in the worst band.
    worst_sample: int | None = None  # Of those that are long enough to count alone, and not silent.
    worst_sample_sqnr: float | None = None

    @property
    def figures(self) -> tuple[float, ...]:
        figures = self.quiet_sqnr, self.channel_sqnr, self.varying_sqnr, self.worst_sample_sqnr
        return tuple(np.inf if x is None else x for x in figures)


@dataclass
class _Spread:
    """Sums over the samples that have the first one's shape."""

    count: int = 0
    elements: int = 0
    signal: float = 0.0
    noise: float = 0.0
    total: Array | float = 0.0
    inputs: Array | float = 0.0  # Each input's power.

    def add(self, truth: Array, rows: Array) -> None:
        if not self.count or np.shape(self.total) == truth.shape:
            self.count, self.elements, self.total = self.count + 1, self.elements + truth.size, self.total + truth
            self.signal, self.noise = self.signal + rows[:, 2].sum(), self.noise + rows[:, 3].sum()
            self.inputs = self.inputs + rows[:, 4:].mean(0)

    @property
    def varying(self) -> float:
        """The sum of squares about the mean sample, or 0 if there are too few to tell."""
        if self.count < _FEWEST_SAMPLES:
            return 0.0
        return (self.signal - float(np.square(self.total).sum()) / self.count) * self.count / (self.count - 1)


class Breakdown:
    """Sums for one real output. Memory grows by a few numbers for each sample."""

    def __init__(self, *, probabilities: bool = False) -> None:
        self._probabilities = probabilities
        self._evidence = ScoreEvidence()
        self._count = 0
        self._rows: list[Array] = []  # Each is [row, (sample or -1, elements, signal, noise, each input's power)].
        self._channels: dict[
            tuple[int, int], Array
        ] = {}  # By axis and size: [(count, non-zero, sum, signal, noise), :]
        self._all = _Spread()
        self._by_level: dict[tuple[float, ...], _Spread] = defaultdict(_Spread)  # By the band of each input's power.

    def add(self, expected: Array, actual: Array, inputs: Sequence[Array] = (), *, only_quiet: bool = False) -> None:
        """`only_quiet` is for a sample that was picked for being quiet, and would bias the other figures."""
        if not expected.size:
            return
        truth, error = truth_and_error(expected, actual)
        signal, noise = np.square(truth), np.square(error, out=error)
        rows = len(truth) if truth.ndim > 1 and len(truth) <= _MOST_ROWS else 1
        sums = (x.reshape(rows, -1).sum(1) for x in (signal, noise))
        columns = -1 if only_quiet else self._count, truth.size // rows, *sums, *(row_powers(x, rows) for x in inputs)
        self._rows.append(np.stack(np.broadcast_arrays(*columns), 1))
        if inputs and truth.size >= _LONG_SAMPLE:
            band = levels(self._rows[-1][:, 4:].mean(0), 1.0) // _BAND_DB
            self._by_level[tuple(band)].add(truth, self._rows[-1])
        if only_quiet:
            return
        self._count += 1
        self._evidence.add(truth)
        for axis in {min(1, truth.ndim - 1), truth.ndim - 1}:
            others, size = tuple(x for x in range(truth.ndim) if x != axis), truth.shape[axis]
            found = [np.full(size, truth.size // size), *(x.sum(others) for x in (truth != 0, truth, signal, noise))]
            self._channels[axis, size] = self._channels.get((axis, size), 0) + np.stack(found)
        self._all.add(truth, self._rows[-1])

    def result(self) -> Weakest:
        if not self._count:
            return Weakest()
        # Class scores and probabilities have one scale: a small one is not quiet, but an unlikely class.
        classes = self._evidence.is_distribution or self._evidence.is_peaked
        absolute = classes or self._probabilities
        quiet, worst = self._by_sample(absolute)
        channel = None if absolute else min(self._by_channel(), default=None)
        return Weakest(
            quiet_sqnr=quiet,
            channel_sqnr=channel[0] if channel else None,
            channel=channel[1] if channel else None,
            varying_sqnr=None if classes else self._varying(),
            worst_sample=worst[1] if worst else None,
            worst_sample_sqnr=worst[0] if worst else None,
        )

    def _by_sample(self, absolute: bool) -> tuple[float | None, tuple[float, int] | None]:
        table = np.concatenate(self._rows)
        (sample, elements, signal, noise), powers = table[:, :4].T, table[:, 4:]
        usual = sample >= 0
        mean = signal[usual].sum() / elements[usual].sum()
        signal = np.maximum(signal, mean * elements) if absolute else signal
        own, inputs = levels(signal / elements, mean), levels(powers, powers[usual].mean(0))
        heard = (own > SILENT_DB) & ((inputs > SILENT_DB).any(1) | ~powers.any())
        # A short row can be small by chance, so there the input must be quiet too.
        given = quiet_level(inputs)
        level = np.where((elements >= _FEWEST_ELEMENTS) | (given < 0), np.minimum(own, given), 0.0)
        bands = _bands(np.where(heard, level, 0.0), elements, _FEWEST_ELEMENTS // 2)
        quiet = min((_sqnr(signal[band].sum(), noise[band].sum()) for band in bands), default=None)
        if absolute or self._count < _FEWEST_SAMPLES:
            return quiet, None
        kept = heard & usual
        sizes, signals, noises = (np.bincount(sample[kept].astype(int), x[kept]) for x in (elements, signal, noise))
        each = ((_sqnr(signals[index], noises[index]), int(index)) for index in np.flatnonzero(sizes >= _LONG_SAMPLE))
        return quiet, min(each, default=None)

    def _by_channel(self) -> Iterator[tuple[float, tuple[int, int]]]:
        for (axis, _), (elements, active, total, signal, noise) in self._channels.items():
            power = signal / elements
            idle = (power - np.square(total / elements) < _STEADY * power) & (power < _SMALL**2)
            alive = (levels(power, power.max()) > _DEAD_DB) & (2 * active > elements) & ~idle
            for band in _bands(np.where(alive, levels(power, power.mean()), 0.0), elements, _FEWEST_ELEMENTS):
                worst = band[np.argmax(noise[band] / signal[band])]
                yield _sqnr(signal[band].sum(), noise[band].sum()), (axis, int(worst))

    def _varying(self) -> float | None:
        """Over all samples, and over those with a quiet input, whose results may be little more than the biases."""
        whole = self._all
        if self._probabilities and np.sum(whole.total) - whole.signal < _SATURATED * whole.elements:
            return None
        found = [whole] if whole.varying > whole.signal * 10 ** (_CONSTANT_DB / 10) else []
        for part in () if self._probabilities else self._by_level.values():
            inputs = levels(np.atleast_2d(part.inputs / part.count), whole.inputs / whole.count)
            heard = levels(np.array(part.varying / part.elements), whole.signal / whole.elements) > SILENT_DB
            found += [part] * bool(heard and quiet_level(inputs)[0] < 0)
        return min((_sqnr(x.varying, x.noise) for x in found), default=None)


def _bands(level: Array, elements: Array, fewest: int) -> Iterator[Array]:
    """The indices in each quiet band, from the quietest. One with too few elements joins the next."""
    steps = np.floor(-level / _BAND_DB)
    members = np.zeros(0, int)
    for step in np.unique(steps[steps >= 1])[::-1]:
        members = np.append(members, np.flatnonzero(steps == step))
        if elements[members].sum() >= fewest:
            yield members
            members = members[:0]


def _sqnr(signal: float, noise: float) -> float:
    return float(10 * np.log10(signal / max(noise, signal * 1e-20)))
