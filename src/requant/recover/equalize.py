"""Move per-channel factors into neighbouring weights, so that quiet channels fill their tensor's range.

A region is the values between the layers that make some channels and the layers that read them. Every operator in it
commutes with a positive factor. The producers' rows are multiplied and the readers' columns divided, so the function
stays the same and no range grows. Dividing columns can cost the readers' weights resolution, so a region changes only
if the rounding noise that is predicted at its readers falls by enough.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.quantize.statistics import Statistics, passes_through
from requant.recover.estimate import LARGE_GAIN, STRENGTHS, Steps, best_option, channel_ends, room_to_grow
from requant.recover.smooth import readers_of, smoothable
from requant.simplify.support.axes import along, channel_axis
from requant.simplify.support.channels import ChannelTrace, is_free_layer
from requant.simplify.support.edit import per_input, times

_WEIGHT_STRENGTHS = (0.0, 0.5, 1.0)
_SMALLEST_SHARE = 1 / 16


def channel_axes(graph: Graph) -> dict[str, int]:
    """The values whose channels `calibrate` must watch for the rewrites here, with the axis of each."""
    trace = _trace(graph)
    watched = {node.name: trace.maps[node].axis for node in _bounding(graph, trace)}
    return watched | {node.name: node.rank - 1 for node in smoothable(graph)}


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
        trace.fixed[list(trace.untracked.values())] = True
    room = np.full(len(trace.fixed), np.inf)
    for node in _bounding(graph, trace):
        held, ends = trace.maps[node], channel_ends(statistics, node)
        if ends and ends[0].min() >= 0:
            ends = ends[0], np.maximum(ends[1], _likely_peaks(node, ends[1], statistics))
        np.minimum.at(room, held.channels, room_to_grow(*ends) if ends else 1.0)
    room[trace.fixed | np.isinf(room)] = 1.0
    factors = np.ones(len(room))
    for sinks in _regions(trace):
        channels = {sink: trace.maps[sink.inputs[0]].channels for sink in sinks}
        readers = readers_of(sinks, statistics, steps)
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
            for up in ((0.0, *STRENGTHS) if strength is None else (strength,))
            for down in ((0.0,) if steps is None else _WEIGHT_STRENGTHS)
        ]
        baselines = [reader.noise(1.0) for reader in readers]
        best = best_option(readers, [[option[place] for place in places] for option in options], baselines, threshold)
        if best is not None:
            factors[region] = options[best]
    return graph if (factors == 1).all() else _rescaled(graph, trace, factors)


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
        for node, held in trace.maps.items()
        if not trace.fixed[held.channels].all()
        and not all(passes_through(reader) or isinstance(reader.op, ops.Concat) for reader in graph.readers[node])
    ]


def _likely_peaks(node: Node, peaks: Array, statistics: Mapping[str, Statistics]) -> Array:
    """Behind a ReLU, a channel that hardly fired may yet fire like others with weights as large. Zero if unknown."""
    while passes_through(node):
        node = node.inputs[0]
    if not is_free_layer(node) or len(weight := node.inputs[1].data) != len(peaks) or not peaks.any():
        return np.zeros_like(peaks)
    ends = channel_ends(statistics, node.inputs[0])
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
    sinks = {node: trace.maps[node.inputs[0]].channels for node in trace.maps if node in trace.sinks}
    seen = np.zeros(len(region), bool)
    for channels in sinks.values():
        if len(met := np.unique(region[channels[seen[channels]]])) > 1:
            region[np.isin(region, met)] = met[0]
        region[channels], seen[channels] = met[0] if len(met) else channels[0], True
    regions = defaultdict(list)
    for sink, channels in sinks.items():
        regions[region[channels[0]]].append(sink)
    return list(regions.values())


def _rescaled(graph: Graph, trace: ChannelTrace, factors: Array) -> Graph:
    originals = {node.name: node for node in trace.maps}

    def rescale(builder: Builder, current: Node) -> Node | None:
        if (node := originals.get(current.name)) is None:
            return None
        held, inputs = trace.maps[node], list(current.inputs)
        own = factors[held.channels]
        if node in trace.sinks:
            inputs[1] = times(builder, inputs[1], per_input(node, 1 / factors[trace.maps[node.inputs[0]].channels]))
        if node in trace.sources:
            inputs[1:] = (times(builder, x, along(own, 0, x.rank)) for x in inputs[1:])
        for index, x in enumerate(inputs):
            if (node, index) in trace.untracked:
                inputs[index] = builder.add(ops.Scale(float(factors[trace.untracked[node, index]])), x)
        return builder.add(node.op, *inputs)

    return rewrite(graph, rescale)
