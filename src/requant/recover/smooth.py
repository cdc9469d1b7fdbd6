"""Scale migration (SmoothQuant, Xiao et al., 2023): move the spread of a norm's channels into its readers' weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.quantize.statistics import Statistics
from requant.recover.estimate import (
    EIGHT_BITS,
    LARGE_GAIN,
    STRENGTHS,
    Reader,
    Steps,
    best_option,
    channel_ends,
    room_to_grow,
)
from requant.simplify.support.axes import is_view
from requant.simplify.support.channels import is_free_layer
from requant.simplify.support.edit import per_input, remake, response, times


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
    layers in it get one. Layers that share a weight get the same factors.
    """
    copies: dict[str, tuple[Array, Array]] = {}
    for layers in _groups(graph, steps):
        readers = readers_of(layers, statistics, steps)
        if len(readers) < len(layers):
            continue
        low, high = np.min([x.low for x in readers], 0), np.max([x.high for x in readers], 0)
        middle, half = (low + high) / 2, (high - low) / 2
        room = np.nan_to_num(room_to_grow(-half, half), posinf=1.0)
        centred = [replace(reader, low=-half, high=half) for reader in readers]
        options = [[room**power] * len(layers) for power in (STRENGTHS if strength is None else (strength,))]
        if (best := best_option(centred, options, [reader.noise(1.0) for reader in readers], threshold)) is not None:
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


def readers_of(
    layers: Iterable[Node], statistics: Mapping[str, Statistics], steps: Mapping[Node, Steps] | None
) -> list[Reader]:
    """Those of the layers whose operand's channels were watched."""
    return [
        Reader(layer, statistics[layer.inputs[0].name], *ends, (steps or {}).get(layer, EIGHT_BITS))
        for layer in layers
        if (ends := channel_ends(statistics, layer.inputs[0]))
    ]


def _groups(graph: Graph, chosen: Container[Node] | None) -> Iterator[list[Node]]:
    """The Linear readers of the norms that feed the same weights, but for those whose weight is read elsewhere too."""
    groups: dict[frozenset[Node], list[Node]] = defaultdict(list)
    for norm in smoothable(graph):
        layers = [x for x in graph.readers[norm] if _is_linear(x) and (chosen is None or x in chosen)]
        groups[frozenset(layer.inputs[1] for layer in layers)] += layers
    for group in groups.values():
        if layers := [layer for layer in group if set(graph.readers[layer.inputs[1]]) <= set(group)]:
            yield layers


def smoothable(graph: Graph) -> list[Node]:
    """The results of norms, with their gains, that Linear layers read."""

    def is_norm(node: Node) -> bool:
        while is_view(node) or isinstance(node.op, ops.ChannelAffine):
            node = node.inputs[0]
        return isinstance(node.op, ops.Normalize)

    return [node for node in graph.operations if any(map(_is_linear, graph.readers[node])) and is_norm(node)]


def _is_linear(node: Node) -> bool:
    return isinstance(node.op, ops.Linear) and is_free_layer(node)
