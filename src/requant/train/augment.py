"""New inputs from given ones. The float model is asked about each, so they need not keep a sample's class.

Signals are mixed, shifted and stretched, and stay within the data's range. Token ids are swapped for those that
another sample has at the same place. Masks and other small integers stay as they are, and so does a model with state.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.train.network import size_of

_SEEN = 256  # The feeds that tell what kind of input each is.
_FEW_VALUES = 8  # An input with no more than this is a mask or a switch.
_SHORTEST_AXIS = 8
_MIXED, _SWAPPED = 0.5, 0.3  # The most that comes from another sample.
_SHIFT, _STRETCH, _OFFSET, _GAINS = 1 / 8, 0.25, 0.7, (0.8, 1.4)


@dataclass(frozen=True)
class Signal:
    low: float
    high: float
    mean: float
    axes: tuple[int, ...]  # The longest, in a batch: time, or a picture's height and width.


@dataclass(frozen=True)
class Augmentation:
    signals: Mapping[str, Signal]
    tokens: Mapping[str, Sequence[str]]  # With the masks of each.
    shifts: bool = False
    distorts: bool = False

    def __call__(self, batch: Feed, other: Feed, third: Feed, generator: torch.Generator) -> Feed:
        """The three are batches of one shape."""
        draws = torch.rand(size_of(batch), 12, generator=generator)  # An example's inputs all change alike.
        changed = {
            name: self._changed(signal, batch[name].float(), other[name].float(), third[name].float(), draws)
            for name, signal in self.signals.items()
        }
        for name, masks in self.tokens.items():
            ids = batch[name]
            swapped = torch.rand(ids.shape, generator=generator) < _SWAPPED * _each(draws[:, 0], ids)
            for mask in masks:  # Padding is swapped only for padding.
                swapped &= batch[mask] == other[mask]
            changed[name] = other[name].where(swapped, ids)
        return {**batch, **changed}

    def _changed(self, signal: Signal, x: Tensor, other: Tensor, third: Tensor, draws: Tensor) -> Tensor:
        if self.shifts:
            x, other = self._moved(x, signal, draws[:, 4:8]), self._moved(other, signal, draws[:, 8:12])
        mixed = x.lerp(other, _MIXED * _each(draws[:, 0], x))
        if self.distorts:
            level = third.mean(signal.axes, keepdim=True) - x.mean(signal.axes, keepdim=True)
            mixed = mixed + _OFFSET * _each(draws[:, 1], x) * level
            gain = _GAINS[0] + (_GAINS[1] - _GAINS[0]) * _each(draws[:, 2], x)
            mixed = (mixed - signal.mean) * gain + signal.mean
        return mixed.clamp(signal.low, signal.high)

    def _moved(self, x: Tensor, signal: Signal, draws: Tensor) -> Tensor:
        """What leaves at one end enters at the other."""
        for index, axis in enumerate(signal.axes):
            size, (shift, stretch) = x.shape[axis], (2 * draws[:, 2 * index : 2 * index + 2, None] - 1).unbind(1)
            centre = (size - 1) / 2
            places = (torch.arange(size) - centre) * (1 + _STRETCH * stretch * self.distorts) + centre
            picks = (places + _SHIFT * size * shift).round().long() % size
            shape = [len(x), *(size if at == axis else 1 for at in range(1, x.ndim))]
            x = x.gather(axis, picks.reshape(shape).expand_as(x))
        return x


def augmentations(graph: Graph, feeds: Sequence[Feed]) -> dict[str, Augmentation]:
    """Those that suit the graph's inputs, mildest first."""
    seen, signals, ids, masks = feeds[:: max(len(feeds) // _SEEN, 1)], {}, [], []
    for name, node in {} if graph.state else graph.inputs.items():
        values = torch.cat([feed[name].flatten()[:: 1 + feed[name].numel() // 4096] for feed in seen])
        if len(torch.unique(values)) <= _FEW_VALUES or not values.isfinite().all():
            masks.append(name)
        elif not node.is_real:
            ids.append(name)
        else:
            shape = seen[0][name].shape
            longest = [at + 1 for at in range(1, len(shape)) if shape[at] == max(shape[1:]) >= _SHORTEST_AXIS]
            low, high = min(float(feed[name].min()) for feed in seen), max(float(feed[name].max()) for feed in seen)
            signals[name] = Signal(low, high, float(values.float().mean()), tuple(longest[-2:]))
    tokens = {name: [x for x in masks if graph.inputs[x].shape == graph.inputs[name].shape] for name in ids}
    found = {"mixing": Augmentation(signals, tokens)} if signals or tokens else {}
    if long := {name: signal for name, signal in signals.items() if signal.axes}:
        found["shifts"] = Augmentation(long, tokens, shifts=True)
        found["distortions"] = Augmentation(long, tokens, shifts=True, distorts=True)
    return found


def _each(draws: Tensor, like: Tensor) -> Tensor:
    return draws.reshape(-1, *[1] * (like.ndim - 1))
