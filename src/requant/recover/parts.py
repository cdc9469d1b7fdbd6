"""Give parts of one tensor their own encodings, where their ranges are far apart.

With one scale for a detector's boxes and scores, every score rounds to 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.quantize.statistics import Channels, Statistics
from requant.recover.strands import Strands
from requant.simplify.folding.concats import Span
from requant.simplify.folding.fused import sliced_layers
from requant.simplify.support.axes import channel_axis, varying
from requant.simplify.support.edit import remake
from requant.simplify.support.selection import Selector, is_rearrangement

# Sharing an encoding may cost a part this factor of its resolution: three bits.
_WIDEST_RATIO = 8.0

# Parts that lie one after another are the easiest to read. So many are allowed if a strand recurs, and if none does.
_MOST_RUNS = 4, 8

Range = tuple[float, float]


@dataclass(frozen=True)
class _Cut:
    """Each part is a concatenation of selections along `axis`."""

    axis: int
    parts: list[list[Array]]
    loss: float  # The worst loss of resolution that is left.

    @property
    def order(self) -> tuple[int, ...] | None:
        places = np.concatenate([indices for part in self.parts for indices in part])
        return None if (np.diff(places) > 0).all() else tuple(np.argsort(places).tolist())


def split_outputs(graph: Graph, statistics: Mapping[str, Statistics]) -> Graph:
    """Turn each output that holds strands of very different ranges into a Join. Returns `graph` itself if none does.

    `statistics` must watch the channels that `watched_axes` names.
    """
    strands, cuts = Strands(), {}
    for name, node in _returned(graph).items():
        labels, seen = strands.of(node), statistics.get(node.name)
        if seen is None or seen.channel_low is None or seen.channel_high is None:
            continue
        axes = sorted(varying(labels)) if seen.channel_low.shape == labels.shape else []
        options = (_cut(labels, seen.channel_low, seen.channel_high, axis) for axis in axes)
        if uneven := [cut for cut in options if len(cut.parts) > 1]:
            cuts[name] = min(uneven, key=lambda cut: (cut.loss, len(cut.parts), node.shape[cut.axis]))
    if not cuts:
        return graph
    builder = Builder(graph.stage)
    made = builder.replay(graph, builder.copy)
    mixed = {made[node] for node in strands.mixed}
    selector = Selector(builder, lambda node: node in mixed or is_rearrangement(node))
    outputs = {name: made[node] for name, node in graph.outputs.items()}
    for name, cut in cuts.items():
        whole = outputs[name]
        pieces = ([selector.take(whole, {cut.axis: indices}) for indices in part] for part in cut.parts)
        parts = [remake(builder, whole, *part, op=ops.Concat(cut.axis)) for part in pieces]
        joined = remake(builder, whole, *parts, op=ops.Join(cut.axis, cut.order))
        outputs[name] = builder.rename(joined, joined.name, whole.origin)
    return builder.finish(outputs, graph.state)


def _returned(graph: Graph) -> dict[str, Node]:
    carried = {state.output for state in graph.state}
    return {name: node for name, node in graph.outputs.items() if node.is_real and name not in carried}


def _cut(labels: Array, low: Array, high: Array, axis: int) -> _Cut:
    """The indices along `axis`, in parts of like ranges. Those that hold the same strands stay together."""
    labels, low, high = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (labels, low, high))
    kinds = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    members, by_kind = _ranges(kinds, low.min(1), high.max(1))
    runs = np.split(np.arange(len(kinds)), np.flatnonzero(np.diff(kinds)) + 1)
    neighbours = list(_alike(by_kind[kinds[run[0]]] for run in runs))
    if len(neighbours) <= np.clip(len(members), *_MOST_RUNS):
        parts = [[np.concatenate(runs[span])] for span in neighbours]
    else:
        by_width = sorted(range(len(members)), key=lambda kind: -_width(by_kind[kind]))
        clusters = ([members[kind] for kind in by_width[span]] for span in _alike(by_kind[kind] for kind in by_width))
        parts = sorted((sorted(cluster, key=min) for cluster in clusters), key=lambda part: part[0][0])
    rows = (np.concatenate(part) for part in parts)
    return _Cut(axis, parts, max(_loss(_ranges(labels[x].ravel(), low[x].ravel(), high[x].ravel())[1]) for x in rows))


def _ranges(labels: Array, low: Array, high: Array) -> tuple[list[Array], list[Range]]:
    """For each label, from the lowest: where it is, and its range."""
    order = np.argsort(labels, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return members, [(float(low[x].min()), float(high[x].max())) for x in members]


def _alike(ranges: Iterable[Range]) -> Iterator[slice]:
    """The longest runs that can share an encoding."""
    start, held = 0, set[Range]()
    for index, one in enumerate(ranges):
        if one not in held and _loss([*held, one]) > _WIDEST_RATIO:
            yield slice(start, index)
            start, held = index, set()
        held.add(one)
    yield slice(start, None)


def split_uneven(graph: Graph, statistics: Mapping[str, Statistics]) -> Graph:
    """Give each slice of a layer's channels a layer of its own, if the slices' ranges are far apart.

    `statistics` must watch the channels that `watched_axes` names.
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


def watched_axes(graph: Graph) -> dict[str, Channels]:
    """The values whose channels `calibrate` must watch for the rewrites here, with the axes of each."""
    strands = Strands()
    outputs = {node.name: tuple(axes) for node in _returned(graph).values() if (axes := varying(strands.of(node)))}
    return {**outputs, **{layer.name: channel_axis(layer) for layer in sliced_layers(graph)}}


def _width(one: Range) -> float:
    """An encoding always holds zero."""
    return max(one[1], 0.0) - min(one[0], 0.0)


def _loss(ranges: list[Range]) -> float:
    """How many times coarser the narrowest range gets under one encoding for all."""
    lows, highs = zip(*ranges, strict=True)
    widths = [width for width in map(_width, ranges) if width]
    return _width((min(lows), max(highs))) / min(widths) if widths else 1.0
