"""Give parts of one tensor their own encodings, where their ranges are far apart.

With one scale for a detector's boxes and scores, every score rounds to 0.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.quantize.statistics import Statistics
from requant.simplify.axes import channel_axis, is_view
from requant.simplify.concats import Span, boundaries
from requant.simplify.edit import is_plain, remake
from requant.simplify.fused import sliced_layers

# Sharing an encoding may cost a part this factor of its resolution: three bits.
_WIDEST_RATIO = 8.0
_MOST_RUNS = 4

Range = tuple[float, float]


def split_gains(graph: Graph) -> Graph:
    """Write an output's product with a few runs of very different gains as a Concat, for `split_outputs` to find.

    Give this the captured graph: later, the gains may have been folded into weights.
    """
    closing: set[Node] = set()  # Only views and joins lie between these and the outputs.
    for node in reversed(graph.operations):
        if all(x in closing and (is_view(x) or isinstance(x.op, ops.Concat)) for x in graph.readers[node]):
            closing.add(node)
    names = {node.name for node in closing if node.is_real and isinstance(node.op, ops.Mul)}

    def by_runs(builder: Builder, node: Node) -> Node | None:
        gain = next(filter(is_plain, node.inputs), None) if node.name in names else None
        if gain is None:
            return None
        for axis in range(gain.rank):
            peaks = np.abs(np.moveaxis(gain.data, axis, 0)).reshape(gain.data.shape[axis], -1).max(1)
            jumps = np.maximum(peaks[1:], peaks[:-1]) > _WIDEST_RATIO * np.minimum(peaks[1:], peaks[:-1])
            if peaks.all() and 0 < jumps.sum() < _MOST_RUNS:
                cuts = pairwise([0, *(np.flatnonzero(jumps) + 1).tolist(), len(peaks)])
                runs = (
                    [x if x.shape[axis] == 1 else builder.add(ops.Slice(axis, *cut), x) for x in node.inputs]
                    for cut in cuts
                )
                return builder.add(ops.Concat(axis), *(builder.add(node.op, *run) for run in runs))
        return None

    return rewrite(graph, by_runs) if names else graph


def split_outputs(graph: Graph, statistics: Mapping[str, Statistics]) -> Graph:
    """Turn each output that joins parts of very different ranges into a Join. Returns `graph` itself if none does."""
    carried = {state.output for state in graph.state}
    cuts = {}
    for name, node in graph.outputs.items():
        if node.is_real and node.name in statistics and name not in carried:
            options = [_parts(graph, statistics, node, axis) for axis in range(node.rank)]
            if uneven := [option for option in options if len(option[1]) > 1]:
                cuts[name] = min(uneven, key=lambda option: (option[0], len(option[1])))[1]
    if not cuts:
        return graph
    builder = Builder(graph.stage)
    made = builder.replay(graph, builder.copy)
    outputs = {name: made[node] for name, node in graph.outputs.items()}
    for name, spans in cuts.items():
        whole = outputs[name]
        parts = [Span(whole, span.axis, span.start, span.stop).take(builder) for span in spans]
        joined = remake(builder, whole, *parts, op=ops.Join(spans[0].axis))
        outputs[name] = builder.rename(joined, joined.name, whole.origin)
    return builder.finish(outputs, graph.state)


def _parts(graph: Graph, statistics: Mapping[str, Statistics], node: Node, axis: int) -> tuple[float, list[Span]]:
    """The worst loss of resolution that is left, and the runs of neighbours with like ranges along `axis`."""
    if not (inner := boundaries(node, axis)):
        return math.inf, []
    runs: list[tuple[Span, list[Range], list[Range]]] = []
    for start, stop in pairwise([0, *sorted(inner), node.shape[axis]]):
        span = Span(node, axis, start, stop)
        leaves = [_range(graph, statistics, leaf.node) for leaf in span.leaves()]
        if runs and _loss([*runs[-1][1], _union(leaves)]) <= _WIDEST_RATIO:
            first, ranges, others = runs.pop()
            runs.append((Span(node, axis, first.start, stop), [*ranges, _union(leaves)], others + leaves))
        else:
            runs.append((span, [_union(leaves)], leaves))
    return max(_loss(leaves) for _, _, leaves in runs), [span for span, _, _ in runs]


def split_uneven(graph: Graph, statistics: Mapping[str, Statistics]) -> Graph:
    """Give each slice of a layer's channels a layer of its own, if the slices' ranges are far apart.

    `statistics` must watch the channels that `sliced_axes` names.
    """
    chosen: dict[str, list[Span]] = {}
    for layer, paths in sliced_layers(graph).items():
        seen = statistics.get(layer.name)
        if seen is not None and seen.channel_low is not None and seen.channel_high is not None:
            rows = [slice(path[-1].start, path[-1].stop) for path in paths.values()]
            if _loss([(seen.channel_low[part].min(), seen.channel_high[part].max()) for part in rows]) > _WIDEST_RATIO:
                chosen.update(paths)

    def own_layer(builder: Builder, node: Node) -> Node | None:
        if node.name not in chosen:
            return None
        *views, rows = chosen[node.name]
        layer = node.inputs[0]
        for _ in views:
            layer = layer.inputs[0]
        weights = (builder.constant(x.data[rows.start : rows.stop]) for x in layer.inputs[1:])
        part = remake(builder, layer, layer.inputs[0], *weights)
        for view in reversed(views):
            part = view.assemble(builder, [part])
        return part

    return rewrite(graph, own_layer) if chosen else graph


def sliced_axes(graph: Graph) -> dict[str, int]:
    """The layers whose channels `calibrate` must watch for `split_uneven`, with the axis of each."""
    return {layer.name: channel_axis(layer) for layer in sliced_layers(graph)}


def _range(graph: Graph, statistics: Mapping[str, Statistics], node: Node) -> Range:
    if node.is_constant:
        return float(node.values.min()), float(node.values.max())
    while node.name not in statistics:
        node = graph.readers[node][0]  # Calibration skips a value that is only passed on.
    return statistics[node.name].low, statistics[node.name].high


def _union(ranges: list[Range]) -> Range:
    """An encoding always holds zero."""
    return min(0.0, *(low for low, _ in ranges)), max(0.0, *(high for _, high in ranges))


def _loss(ranges: list[Range]) -> float:
    """How many times coarser the narrowest range gets under one encoding for all."""
    widths = [high - low for low, high in (_union([one]) for one in ranges) if high > low]
    low, high = _union(ranges)
    return (high - low) / min(widths) if widths else 1.0
