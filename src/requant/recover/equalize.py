"""Move per-channel factors into neighbouring weights, so that quiet channels fill their tensor's range.

A region is the values between the layers that make some channels and the layers that read them. Every operator in it
commutes with a positive factor. The makers' rows are multiplied and the readers' columns divided, so the function stays
the same and no range grows. Dividing columns can cost the readers' weights resolution, so a region changes only if
the rounding noise that is predicted at its readers falls by enough.

The estimate takes rounding errors to be uniform and independent, and a channel's power to follow its peak.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.quantize.statistics import Statistics, passes_through
from requant.simplify.axes import along, channel_axis, is_view
from requant.simplify.channels import ChannelTrace, is_free_layer
from requant.simplify.edit import per_input, remake, response, scaled_origin, times

# In dB. Below this, the gain seldom pays for a second calibration.
LARGE_GAIN = 9.0

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_WEIGHT_STRENGTHS = (0.0, 0.5, 1.0)
_SMALLEST_SHARE = 1 / 16
# Calibration may have missed the peaks of a channel that is quieter than this.
_LARGEST_FACTOR = 1024.0
# One channel's peak is known less well than the tensor's, so a channel grows only to within this factor of the range.
_HEADROOM = 1.5

# How finely a layer rounds: the steps across its operand's range, and from zero to its largest weight.
Steps = tuple[float, float]
_EIGHT_BITS = 255.0, 127.0


def channel_axes(graph: Graph) -> dict[str, int]:
    """The values whose channels `calibrate` must watch for the rewrites here, with the axis of each."""
    trace = _trace(graph)
    watched = {node.name: trace.lanes[node].axis for node in _bounding(graph, trace)}
    return watched | {node.name: node.rank - 1 for node in _norms(graph)}


def equalize(
    graph: Graph,
    statistics: Mapping[str, Statistics],
    *,
    threshold: float = LARGE_GAIN,
    strength: float | None = None,
    steps: Mapping[Node, Steps] | None = None,
) -> Graph:
    """Rescale each region in which that gains `threshold` dB. Returns `graph` itself if there is none.

    At `strength` 1 every channel nearly fills the range, and at 0 nothing moves. By default each region takes its best.
    With each layer's `steps`, it may also shrink the channels whose weights are small, and it adds no operator.
    """
    trace = _trace(graph)
    if steps is not None:
        trace.fixed[list(trace.guests.values())] = True
    room = np.full(len(trace.fixed), np.inf)
    for node in _bounding(graph, trace):
        lanes, ends = trace.lanes[node], _ends(statistics, node)
        if ends and ends[0].min() >= 0:
            ends = ends[0], np.maximum(ends[1], _likely_peaks(node, ends[1], statistics))
        np.minimum.at(room, lanes.channels, _room(*ends) if ends else 1.0)
    room[trace.fixed | np.isinf(room)] = 1.0
    factors = np.ones(len(room))
    for sinks in _regions(trace):
        channels = {sink: trace.lanes[sink.inputs[0]].channels for sink in sinks}
        readers = [
            _Reader(sink, statistics[sink.inputs[0].name], *ends, (steps or {}).get(sink, _EIGHT_BITS))
            for sink in sinks
            if (ends := _ends(statistics, sink.inputs[0]))
        ]
        region = np.unique(np.concatenate(list(channels.values())))
        if not readers or (steps is None and 20 * math.log10(room[region].max()) < threshold):
            continue
        places = [np.searchsorted(region, channels[reader.layer]) for reader in readers]
        shares = np.full(len(region), _SMALLEST_SHARE)
        for reader, place in zip(readers, places, strict=True):
            np.maximum.at(shares, place, reader.shares)
        shares[trace.fixed[region]] = 1.0
        options = [
            room[region] ** up * shares**down
            for up in ((0.0, *_STRENGTHS) if strength is None else (strength,))
            for down in ((0.0,) if steps is None else _WEIGHT_STRENGTHS)
        ]
        baselines = [reader.noise(1.0) for reader in readers]
        best = _best(readers, [[option[place] for place in places] for option in options], baselines, threshold)
        if best is not None:
            factors[region] = options[best]
    return graph if (factors == 1).all() else _rescaled(graph, trace, factors)


def smooth(
    graph: Graph,
    statistics: Mapping[str, Statistics],
    *,
    threshold: float = LARGE_GAIN,
    strength: float | None = None,
    steps: Mapping[Node, Steps] | None = None,
) -> Graph:
    """Give the Linear readers of a norm their own centred and rescaled copy of it, where that gains `threshold` dB.

    This reaches what `equalize` cannot: a norm whose gain was folded away, or that also feeds a residual. Each copy
    costs a ChannelAffine, and helps only if the norm's own result is wider than the copy. With `steps`, only the
    layers in it get one.
    """
    copies: dict[str, tuple[Array, Array]] = {}
    for norm in _norms(graph):
        if (ends := _ends(statistics, norm)) is None:
            continue
        layers = [reader for reader in graph.readers[norm] if _is_linear(reader) and (steps is None or reader in steps)]
        if not layers:
            continue
        middle, half = (ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2
        room = np.nan_to_num(_room(-half, half), posinf=1.0)
        readers = [
            _Reader(layer, statistics[norm.name], *ends, (steps or {}).get(layer, _EIGHT_BITS)) for layer in layers
        ]
        centred = [replace(reader, low=-half, high=half) for reader in readers]
        options = [[room**power] * len(layers) for power in (_STRENGTHS if strength is None else (strength,))]
        if (best := _best(centred, options, [reader.noise(1.0) for reader in readers], threshold)) is not None:
            copies.update({layer.name: (options[best][0], middle) for layer in layers})

    def read_copy(builder: Builder, layer: Node) -> Node | None:
        if layer.name not in copies:
            return None
        (factor, middle), (x, weight, bias) = copies[layer.name], layer.inputs
        op, gain, shift, norm = ops.ChannelAffine(x.rank - 1), factor, -middle * factor, x
        if x.op == op and is_free_layer(x):
            x, gain, shift = x.inputs[0], gain * x.inputs[1].data, shift + gain * x.inputs[2].data
        copy = remake(builder, norm, x, builder.constant(gain), builder.constant(shift), op=op)
        weight = times(builder, weight, per_input(layer, 1 / factor))
        return remake(builder, layer, copy, weight, builder.constant(bias.data + response(layer, middle)))

    return rewrite(graph, read_copy) if copies else graph


def _trace(graph: Graph) -> ChannelTrace:
    def commutes(node: Node) -> bool:
        match node.op:
            case ops.Clamp(low, high):
                return {low, high} <= {-math.inf, 0, math.inf}
            case ops.Pointwise(function):
                return function in ("leaky_relu", "abs")
            case ops.Scale(_, offset):
                return not offset
            case ops.Table(body):
                return all(map(commutes, body.operations))
        return isinstance(node.op, ops.Add | ops.Sub | ops.Maximum | ops.Minimum)

    return ChannelTrace(graph, commutes)


def _bounding(graph: Graph, trace: ChannelTrace) -> list[Node]:
    """The values that must not outgrow their ranges. One that is only selected from takes its reader's range."""
    return [
        node
        for node, lanes in trace.lanes.items()
        if not trace.fixed[lanes.channels].all()
        and not all(passes_through(reader) or isinstance(reader.op, ops.Concat) for reader in graph.readers[node])
    ]


def _norms(graph: Graph) -> list[Node]:
    """The results of norms, with their gains, that Linear layers read."""

    def is_norm(node: Node) -> bool:
        while is_view(node) or isinstance(node.op, ops.ChannelAffine):
            node = node.inputs[0]
        return isinstance(node.op, ops.Normalize)

    return [node for node in graph.operations if any(map(_is_linear, graph.readers[node])) and is_norm(node)]


def _is_linear(node: Node) -> bool:
    return isinstance(node.op, ops.Linear) and is_free_layer(node)


def _ends(statistics: Mapping[str, Statistics], node: Node) -> tuple[Array, Array] | None:
    seen = statistics.get(node.name)
    if seen is None or seen.channel_low is None or seen.channel_high is None:
        return None
    return seen.channel_low.astype(np.float64), seen.channel_high.astype(np.float64)


def _room(low: Array, high: Array) -> Array:
    """By how much each channel can grow inside the range of all. Infinite for one that is always zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        room = np.minimum(np.where(high > 0, high.max() / high, np.inf), np.where(low < 0, low.min() / low, np.inf))
    return np.where(np.isinf(room), room, (room / _HEADROOM).clip(1, _LARGEST_FACTOR))


def _likely_peaks(node: Node, peaks: Array, statistics: Mapping[str, Statistics]) -> Array:
    """Behind a ReLU, a channel that hardly fired may yet fire like others with weights as large. Zero if unknown."""
    while passes_through(node):
        node = node.inputs[0]
    if not is_free_layer(node) or len(weight := node.inputs[1].data) != len(peaks) or not peaks.any():
        return np.zeros_like(peaks)
    ends = _ends(statistics, node.inputs[0])
    if ends and len(ends[0]) == node.inputs[0].shape[channel_axis(node)]:
        weight = weight * per_input(node, (ends[1] - ends[0]).astype(np.float32))
    swings = np.linalg.norm(weight.reshape(len(peaks), -1), axis=1).astype(np.float64)
    live = (peaks > 0) & (swings > 0)
    typical = np.median(peaks[live] / swings[live]) if live.any() else 0.0
    likely: Array = np.where(peaks > 0, np.minimum(typical * swings, peaks.max()), 0.0)
    return likely


def _regions(trace: ChannelTrace) -> list[list[Node]]:
    """The readers, grouped so that no two groups share a channel."""
    region = np.arange(len(trace.fixed))
    sinks = {node: trace.lanes[node.inputs[0]].channels for node in trace.lanes if node in trace.sinks}
    seen = np.zeros(len(region), bool)
    for channels in sinks.values():
        if len(met := np.unique(region[channels[seen[channels]]])) > 1:
            region[np.isin(region, met)] = met[0]
        region[channels], seen[channels] = met[0] if len(met) else channels[0], True
    regions = defaultdict(list)
    for sink, channels in sinks.items():
        regions[region[channels[0]]].append(sink)
    return list(regions.values())


@dataclass(frozen=True)
class _Reader:
    """A weighted layer, with the range of each channel that it reads."""

    layer: Node
    statistics: Statistics
    low: Array
    high: Array
    steps: Steps = _EIGHT_BITS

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


def _best(
    readers: Sequence[_Reader], options: Sequence[Sequence[Array]], baselines: Sequence[float], threshold: float
) -> int | None:
    """Which option, of factors for each reader, leaves the least of the baselines' noise, if it gains enough."""
    ratios = [
        np.mean(
            [
                reader.noise(own) / base if base else 1.0
                for reader, own, base in zip(readers, option, baselines, strict=True)
            ]
        )
        for option in options
    ]
    return int(np.argmin(ratios)) if min(ratios) <= 10 ** (-threshold / 10) else None


def _rescaled(graph: Graph, trace: ChannelTrace, factors: Array) -> Graph:
    originals = {node.name: node for node in trace.lanes}

    def rescale(builder: Builder, current: Node) -> Node | None:
        if (node := originals.get(current.name)) is None:
            return None
        lanes, inputs = trace.lanes[node], list(current.inputs)
        own = factors[lanes.channels]
        if node in trace.sinks:
            inputs[1] = times(builder, inputs[1], per_input(node, 1 / factors[trace.lanes[node.inputs[0]].channels]))
        if node in trace.sources:
            inputs[1:] = (times(builder, x, along(own, 0, x.rank)) for x in inputs[1:])
        for index, x in enumerate(inputs):
            if (node, index) in trace.guests:
                inputs[index] = builder.add(ops.Scale(float(factors[trace.guests[node, index]])), x)
        result = builder.add(node.op, *inputs)
        if node.origin is None or (own == 1).all():
            return result
        return builder.rename(result, result.name, scaled_origin(node.origin, along(own, lanes.axis, node.rank)))

    return rewrite(graph, rescale)
