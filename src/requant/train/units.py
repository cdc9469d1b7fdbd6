"""Train each layer in units of what it reads and gives, so that one learning rate suits every layer of every model.

A weight moves in units of output deviation / (input deviation * sqrt(fan-in)), and a bias in those of the output's
deviation. The bias takes up what a weight's change does to the input's mean.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from requant.ir import Node
from requant.ops import ChannelAffine, Conv
from requant.train.weights import Slot, Weights

_QUIET = 0.1  # This share of the mean variance is added to each input's, so that a silent one has a unit too.
_WIDE = 64  # Adam moves a row's weights together, so beyond this fan-in the unit falls in proportion to it.


class Units:
    def __init__(self, weights: Weights, batches: Iterable[Mapping[Node, Tensor]], device: torch.device) -> None:
        """`batches` are what a Network gave for `weights.running`."""
        self._weights = weights
        self._weight_of = {layer: slot for slot in weights.slots if slot.index == 1 for layer in slot.layers}
        self._start = {slot: weights.start(slot).to(device) for slot in weights.slots}
        self._rounded = {slot: weights.rounded(slot, self._start[slot]) for slot in self._weight_of.values()}
        running = {node.name: node for node in weights.running.operations}
        sums: dict[tuple[Slot, bool], Tensor] = {}
        for values in batches:
            for slot in weights.slots:
                for layer in (running[x.name] for x in slot.layers):
                    for read, node in (True, layer.inputs[0]), (False, layer):
                        sums[slot, read] = sums.get((slot, read), 0) + _power_sums(values[node], layer)

        self._units: dict[Slot, Tensor] = {}
        self._means: dict[Slot, Tensor] = {}
        for slot in weights.slots:
            mean, variance = _moments(sums[slot, True], device)
            deviation = _moments(sums[slot, False], device)[1].sqrt()
            weight = self._start[self._weight_of[slot.layers[0]]]
            if slot.index == 2:
                self._units[slot], self._means[slot] = deviation, _by_weight(mean, weight)
                continue
            fan_in = weight[0].numel()
            spread = (_by_weight(variance + _QUIET * variance.mean(), weight) * fan_in * max(fan_in / _WIDE, 1)).sqrt()
            unit = deviation.reshape(-1, *[1] * (weight.ndim - 1)) / spread
            self._units[slot] = unit.nan_to_num(0.0, 0.0) * ~weights.pruned(slot).to(device)

    def zeros(self) -> list[Tensor]:
        """The parameters, as they start."""
        return [torch.zeros_like(start, requires_grad=True) for start in self._start.values()]

    def values(self, parameters: Iterable[Tensor]) -> dict[Slot, Tensor]:
        pairs = zip(self._start.items(), parameters, strict=True)
        values = {slot: start.addcmul(self._units[slot], x) for (slot, start), x in pairs}
        for slot, mean in self._means.items():
            weight = self._weight_of[slot.layers[0]]
            change = self._weights.rounded(weight, values[weight]) - self._rounded[weight]
            values[slot] = values[slot] - (change * mean).reshape(len(change), -1).sum(1)
        return values


def _power_sums(value: Tensor, layer: Node) -> Tensor:
    """For each channel: the count, the sum, and the sum of squares."""
    axis = layer.op.axis + 1 if isinstance(layer.op, ChannelAffine) else 2 if isinstance(layer.op, Conv) else -1
    rows = value.movedim(axis, -1).flatten(0, -2)
    variance, mean = (x.cpu().double() for x in torch.var_mean(rows, 0, correction=0))
    return len(rows) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])


def _moments(sums: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    mean = sums[1] / sums[0]
    return mean.float().to(device), (sums[2] / sums[0] - mean.square()).clamp(min=0).float().to(device)


def _by_weight(figures: Tensor, weight: Tensor) -> Tensor:
    """From one figure for each input channel, those that broadcast against the weight."""
    if weight.ndim == 1:
        return figures
    groups = figures.reshape(-1, weight.shape[1])
    rows = groups if len(groups) == 1 else groups.repeat_interleave(len(weight) // len(groups), 0)
    return rows.reshape(*rows.shape, *[1] * (weight.ndim - 2))
