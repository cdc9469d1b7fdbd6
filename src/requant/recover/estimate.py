"""Predict the rounding noise at a layer once each channel that it reads is multiplied by a factor.

The estimate takes rounding errors to be uniform and independent, and a channel's power to follow its peak.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from requant.ir import Node
from requant.numerics.encoding import Array
from requant.quantize.statistics import Statistics

# In dB. Below this, the gain seldom pays for a second calibration.
LARGE_GAIN = 9.0

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
# Calibration may have missed the peaks of a channel that is quieter than this.
_LARGEST_FACTOR = 1024.0
# One channel's peak is known less well than the tensor's, so a channel grows only to within this factor of the range.
_HEADROOM = 1.5

# How finely a layer rounds: the steps across its operand's range, and from zero to its largest weight.
Steps = tuple[float, float]
EIGHT_BITS = 255.0, 127.0


def channel_ends(statistics: Mapping[str, Statistics], node: Node) -> tuple[Array, Array] | None:
    """None unless it was watched along one axis. An output may be watched along those of its parts instead."""
    seen = statistics.get(node.name)
    if seen is None or seen.channel_low is None or seen.channel_high is None or seen.channel_low.ndim > 1:
        return None
    return seen.channel_low.astype(np.float64), seen.channel_high.astype(np.float64)


def room_to_grow(low: Array, high: Array) -> Array:
    """By how much each channel can grow inside the range of all. Infinite for one that is always zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        room = np.minimum(np.where(high > 0, high.max() / high, np.inf), np.where(low < 0, low.min() / low, np.inf))
    return np.where(np.isinf(room), room, (room / _HEADROOM).clip(1, _LARGEST_FACTOR))


@dataclass(frozen=True)
class Reader:
    """A weighted layer, with the range of each channel that it reads."""

    layer: Node
    statistics: Statistics
    low: Array
    high: Array
    steps: Steps = EIGHT_BITS

    @property
    def shares(self) -> Array:
        """How near each channel's weights come to the largest of their rows."""
        peaks = self._weights[0]
        return (peaks / peaks.amax(2, keepdim=True)).nan_to_num().amax(1).reshape(-1).double().numpy()

    @cached_property
    def _weights(self) -> tuple[torch.Tensor, Array]:
        """The peak of each kernel as [group, output, input], and the energy with which each input is weighed."""
        weight, channels = torch.tensor(self.layer.inputs[1].data), len(self.low)
        groups = channels // (weight.shape[1] if weight.ndim > 1 else 1)
        kernels = weight.reshape(groups, len(weight) // groups, channels // groups, -1)
        return kernels.abs().amax(3), kernels.square().sum((1, 3)).reshape(-1).double().numpy()

    @cached_property
    def _crest(self) -> float:
        """A channel's mean square, as a fraction of its peak's square."""
        values, counts = self.statistics.histogram
        peaks = np.maximum(-self.statistics.channel_low, self.statistics.channel_high)  # type: ignore[operator,arg-type]
        return float(np.average(values**2, weights=counts) / max(np.mean(peaks.astype(np.float64) ** 2), 1e-300))

    def noise(self, factors: Array | float) -> float:
        """The power of the rounding errors of operand and weight, summed over the layer's outputs."""
        peaks, energies = self._weights
        factors = np.broadcast_to(factors, self.low.shape)
        low, high = self.low * factors, self.high * factors
        step = (max(high.max(), 0) - min(low.min(), 0)) / self.steps[0]
        powers = (self._crest * np.maximum(-low, high) ** 2).reshape(len(peaks), -1).sum(1)
        divisors = torch.tensor(factors, dtype=torch.float32).reshape(len(peaks), 1, -1)
        weight_steps = (peaks / divisors).amax(2).double().numpy() / self.steps[1]
        taps = math.prod(self.layer.inputs[1].shape[2:])
        return float(step**2 * (energies / factors**2).sum() + taps * (weight_steps**2).sum(1) @ powers) / 12


def best_option(
    readers: Sequence[Reader], options: Sequence[Sequence[Array]], baselines: Sequence[float], threshold: float
) -> int | None:
    """Which option, of factors for each reader, leaves the least of the baselines' noise, if it gains enough."""

    def remaining(option: Sequence[Array]) -> float:
        triples = zip(readers, option, baselines, strict=True)
        return float(np.mean([reader.noise(factors) / base if base else 1.0 for reader, factors, base in triples]))

    ratios = list(map(remaining, options))
    return int(np.argmin(ratios)) if min(ratios) <= 10 ** (-threshold / 10) else None
