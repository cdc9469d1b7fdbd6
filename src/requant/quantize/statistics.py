"""What calibration keeps of each tensor: constant memory, one pass, and exactly mergeable.

The histogram's bins are the top bits of a float32, 32 bins to an octave. They need no range in advance,
so the result does not depend on the order of the samples, or on how they were divided between processes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from requant.errors import DataError
from requant.ir import Graph, Node, Role
from requant.ir.entries import counterparts
from requant.ir.evaluate import Feed, Observer
from requant.numerics.encoding import Array
from requant.ops import Pad
from requant.quantize.executors import Executor
from requant.reset import RESET, Reset

# Anything larger is a mask or an overflow. It saturates, and stays out of every range.
SATURATED = 2.0**100

_MASKING = -1e4  # The mildest constant that models mask with.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)
_EXTREMES = 8
_MOST_LEVELS = 256
_WIDER = 1.5  # The most by which a range grows to be shared.
_WAITING_SAMPLES, _WAITING_ELEMENTS = 64, 1 << 13
_THINNING = 31  # A prime, so that every channel is met.

# One axis gives a vector of ranges. A tuple of axes gives an array that broadcasts against the tensor.
Channels = int | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Statistics:
    lows: tuple[float, ...]  # The few lowest of the samples' minima, lowest first.
    highs: tuple[float, ...]  # The few highest of their maxima, highest first.
    bins: Array  # Only the occupied ones.
    counts: Array
    levels: Array | None = None  # The distinct values, if 8 bits could number them.
    channel_low: Array | None = None
    channel_high: Array | None = None
    whole: bool = False  # Every element is a whole number.

    @property
    def low(self) -> float:
        return self.lows[0]

    @property
    def high(self) -> float:
        return self.highs[0]

    @property
    def is_well_sampled(self) -> bool:
        return len(self.highs) == _EXTREMES

    @property
    def tails(self) -> tuple[float, float]:
        """How far new data will overshoot each end when it does: the mean excess of the most extreme samples.

        Data with a hard bound crowds against it, and has no tail.
        """
        low, high = (float(np.abs(np.subtract(ends, ends[-1])).sum()) for ends in (self.lows, self.highs))
        return low / max(len(self.lows) - 1, 1), high / max(len(self.highs) - 1, 1)

    @property
    def histogram(self) -> tuple[Array, Array]:
        """The middle of each occupied bin, ascending, and how many elements it holds."""
        bits = self.bins.astype(np.uint32) << _DROPPED_BITS
        middles = np.where(bits << 1, bits | 1 << (_DROPPED_BITS - 1), 0).astype(np.uint32).view(np.float32)
        order = np.argsort(middles, kind="stable")
        return middles[order].astype(np.float64).clip(self.low, self.high), self.counts[order]

    @classmethod
    def of(cls, tensor: Tensor, axis: Channels | None = None) -> Statistics:
        """Of one sample. With `axis`, the range of each index along it is kept too."""
        return cls.of_stack(tensor[None], axis)

    @classmethod
    def of_stack(cls, samples: Tensor, axis: Channels | None = None) -> Statistics:
        """Of several samples, along a first axis that `axis` does not count."""
        samples = samples.detach().float()
        elements = samples.cpu().numpy()
        # A sample may lie in any order in memory, and is read as it lies.
        rows = elements.reshape(len(elements), -1) if len(elements) > 1 else elements.ravel("K")[None]
        lows, highs = sorted(rows.min(1).tolist()), sorted(rows.max(1).tolist(), reverse=True)
        if not all(abs(end) < SATURATED for end in lows + highs):
            return cls.of_stack(samples.where(samples.abs() < SATURATED, 0.0), axis)
        counts = np.bincount(np.right_shift(rows.ravel().view(np.uint32), _DROPPED_BITS, dtype=np.intp))
        bins = np.flatnonzero(counts)
        levels = _few(np.unique(rows)) if len(bins) <= _MOST_LEVELS else None
        channels: tuple[Array | None, Array | None] = None, None
        if axis is not None:
            several = isinstance(axis, tuple)
            others = [other for other in range(samples.ndim) if other - 1 not in np.atleast_1d(axis)]
            low, high = (end(samples, others, several).cpu().numpy() for end in (torch.amin, torch.amax))
            channels = (low[0, ...], high[0, ...]) if several else (low, high)
        whole = lows[0].is_integer() and highs[0].is_integer() and bool((rows == np.rint(rows)).all())
        ends = tuple(lows[:_EXTREMES]), tuple(highs[:_EXTREMES])
        return cls(*ends, bins.astype(np.uint16), counts[bins], levels, *channels, whole)

    def merge(self, other: Statistics) -> Statistics:
        counts = np.zeros(_BINS, np.int64)
        counts[self.bins] = self.counts
        counts[other.bins] += other.counts
        bins = np.flatnonzero(counts)
        return Statistics(
            tuple(sorted(self.lows + other.lows)[:_EXTREMES]),
            tuple(sorted(self.highs + other.highs, reverse=True)[:_EXTREMES]),
            bins.astype(np.uint16),
            counts[bins],
            None if self.levels is None or other.levels is None else _few(np.union1d(self.levels, other.levels)),
            _merged(np.minimum, self.channel_low, other.channel_low),
            _merged(np.maximum, self.channel_high, other.channel_high),
            self.whole and other.whole,
        )


def _few(levels: Array) -> Array | None:
    return levels if len(levels) <= _MOST_LEVELS else None


def _merged(choose: np.ufunc, first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None or first.shape != second.shape:
        return None
    merged: Array = choose(first, second)
    return merged


def merge_all(statistics: Iterable[Statistics]) -> Statistics:
    return reduce(Statistics.merge, statistics)


@dataclass
class _Watch:
    """One tensor's statistics so far. Small values wait and are counted together, since a count has a fixed cost."""

    axis: Channels | None
    counted: Statistics | None = None
    waiting: list[Array] = field(default_factory=list)

    def add(self, value: Tensor) -> _Watch:
        if 2 * value.numel() > _WAITING_ELEMENTS:
            return self._count(Statistics.of(value, self.axis))
        if self.waiting and (
            self.waiting[0].shape != value.shape
            or len(self.waiting) >= min(_WAITING_SAMPLES, _WAITING_ELEMENTS // value.numel())
        ):
            self.result()
        self.waiting.append(value.detach().float().cpu().numpy().copy())
        return self

    def merge(self, other: _Watch) -> _Watch:
        return self._count(other.result())

    def result(self) -> Statistics:
        if self.waiting:
            self._count(Statistics.of_stack(torch.from_numpy(np.stack(self.waiting)), self.axis))
            self.waiting = []
        assert self.counted is not None
        return self.counted

    def _count(self, seen: Statistics) -> _Watch:
        self.counted = seen if self.counted is None else self.counted.merge(seen)
        return self


def passes_through(node: Node) -> bool:
    """Whether every real number in the result comes from its one real operand, by selection or a clamp."""
    return node.op.role is Role.SELECTS and sum(x.is_real for x in node.inputs) == 1 and not isinstance(node.op, Pad)


def calibrate(
    executor: Executor,
    channels: Mapping[str, Channels] | None = None,
    check: Observer | None = None,
    *,
    thinned: Container[str] = (),
    description: str = "Calibrating",
) -> dict[str, Statistics]:
    """Statistics by node name. `channels` names the axis, for nodes whose channels are to be watched.

    `check` sees every integer value. Of the `thinned` nodes, only the ends and a sample of the rest are counted.
    A value that is only passed through is skipped: what its readers keep of it decides its range.
    """
    graph, channels = executor.graph, channels or {}
    outputs = {node: name for name, node in graph.outputs.items()}
    watched = {
        node.name: [node.name]
        for node, readers in graph.readers.items()
        if not node.is_constant
        and (not node.is_real or node in outputs or node.name in channels or not all(map(passes_through, readers)))
    }

    def add(name: str, node: Node, value: Tensor, so_far: _Watch | None) -> _Watch | None:
        if not node.is_real:
            if check is not None:
                check(node, value)
            return None
        if node in outputs and value.isnan().any():
            raise DataError(
                f"The float model gives NaN in {outputs[node]} for a calibration sample, and integers cannot. "
                "Fix the model, or leave such samples out."
            )
        if name in thinned:
            value = torch.cat([value.flatten()[::_THINNING], torch.stack(value.aminmax())])
        return (so_far or _Watch(channels.get(name))).add(value)

    watches = executor.collect(watched, add, _Watch.merge, description)
    return _pooled(graph, {name: watch.result() for name, watch in watches})


def _pooled(graph: Graph, statistics: Mapping[str, Statistics]) -> dict[str, Statistics]:
    """The entries of one method get the same statistics, and so the same encodings.

    A value whose range follows its shape, as a sum's does, keeps its own, if it has seen enough samples.
    """
    found = dict(statistics)
    for names in counterparts(graph):
        if each := {name: statistics[name] for name in names if name in statistics}:
            whole = merge_all(each.values())
            for name, own in each.items():
                if not own.is_well_sampled or whole.high - whole.low <= _WIDER * (own.high - own.low):
                    channels = own if whole.channel_low is None else whole
                    found[name] = replace(whole, channel_low=channels.channel_low, channel_high=channels.channel_high)
    return found


def mask_ranges(samples: Iterable[Feed | Reset], names: Collection[str]) -> dict[str, tuple[float, float, float]]:
    """For inputs that may be additive masks: the lowest value, the lowest that does not mask, and the highest."""
    ranges = dict.fromkeys(sorted(names), (math.inf, 0.0, 0.0))
    for sample in samples:
        if sample is RESET:
            continue
        for name in ranges.keys() & sample.keys():
            x, (lowest, low, high) = sample[name].float(), ranges[name]
            kept = x.where(x > _MASKING, 0.0)
            ranges[name] = min(lowest, float(x.min())), min(low, float(kept.min())), max(high, float(kept.max()))
    return ranges
