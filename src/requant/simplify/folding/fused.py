"""Layers that compute several tensors at once and are then sliced, such as a fused query, key and value."""

from __future__ import annotations

from collections.abc import Container
from itertools import pairwise

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.simplify.folding.affine import Affine
from requant.simplify.folding.concats import Span
from requant.simplify.support.axes import along, channel_axis, is_view
from requant.simplify.support.channels import is_free_layer
from requant.simplify.support.edit import times


def sliced_layers(graph: Graph) -> dict[Node, dict[str, list[Span]]]:
    """The layers that are read only as separate runs of channels. For each Slice, its spans back to the layer."""
    layers = {}
    for layer in graph.operations:
        if not (isinstance(layer.op, ops.Linear | ops.Conv) and is_free_layer(layer)):
            continue
        last = layer
        while graph.uses(last) == len(graph.readers[last]) == 1 and is_view(graph.readers[last][0]):
            (last,) = graph.readers[last]
        paths = {reader.name: _path(reader, layer) for reader in graph.readers[last]}
        if last in graph.results or len(paths) < 2 or not all(paths.values()) or getattr(layer.op, "groups", 1) > 1:
            continue
        runs = sorted((path[-1].start, path[-1].stop) for path in paths.values())
        if all(stop <= start for (_, stop), (start, _) in pairwise(runs)):
            layers[layer] = paths
    return layers


def _path(reader: Node, layer: Node) -> list[Span]:
    """Empty unless `reader` takes a run of the layer's channels."""
    match reader.op:
        case ops.Slice(axis, int(start), int(stop), 1):
            path = [Span(reader.inputs[0], axis, start, stop)]
            while path[-1].node is not layer and (sources := path[-1].sources()):
                path += sources
            if path[-1].node is layer and path[-1].axis == channel_axis(layer):
                return path
    return []


def fold_into_slices(graph: Graph) -> Graph:
    """A gain on one slice of such a layer, or on a product with it, goes into that slice's rows."""
    rows: dict[str, Array] = {}
    scaled: set[str] = set()  # The values between a slice and its gain.
    folded = set()
    for layer, paths in sliced_layers(graph).items():
        path = next(iter(paths.values()))
        gains = np.ones(layer.inputs[2].shape)
        for part in graph.readers[path[0].node]:
            if chain := _chain_to_gain(graph, part, scaled):
                *between, scale = chain
                run = paths[part.name][-1]
                gains[run.start : run.stop] = scale.op.gain  # type: ignore[attr-defined]
                scaled.update(node.name for node in between)
                folded.add(scale.name)
        rows[layer.name] = gains

    def fold(builder: Builder, node: Node) -> Node | None:
        x, *weights = node.inputs
        if node.name in rows:
            return builder.add(node.op, x, *(times(builder, w, along(rows[node.name], 0, w.rank)) for w in weights))
        return x if node.name in folded else None

    return rewrite(graph, fold) if folded else graph


def _chain_to_gain(graph: Graph, node: Node, taken: Container[str]) -> list[Node]:
    """From `node` to a Scale with no offset, through values with one reader. Empty if there is no such way."""
    chain = [node]
    while graph.uses(chain[-1]) == len(graph.readers[chain[-1]]) == 1:
        (reader,) = graph.readers[chain[-1]]
        chain.append(reader)
        if isinstance(reader.op, ops.Scale) and not reader.op.offset and Affine.of(reader):
            return chain
        if reader.name in taken or not (is_view(reader) or isinstance(reader.op, ops.MatMul)):
            break
    return []
