"""Float rewrites that let one scale serve a layer's whole cache.

Values are rotated within each head, and the output layer turns them back. Keys cannot be, since the rotary embedding
follows them. But it mixes channels only in pairs, so each pair is scaled to one peak, and the queries by the inverse.
The places are found by following channel numbers back from attention's two products.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from requant.ir import Graph, Node
from requant.llm.layout import Cached, Layout
from requant.llm.positions import positional
from requant.llm.rotate import UnsuitedError, product, rotation, with_weights
from requant.numerics.encoding import Array
from requant.ops import Add, ChannelAffine, Concat, Linear, MatMul, Mul, Permute, Reshape, Scale, Slice, Sub
from requant.quantize.executors import ByBlock

_MOVES = Concat | Permute | Reshape | Slice
_WIDEST_GAIN = 16.0


def rotate_values(graph: Graph, layout: Layout) -> Graph:
    layers: dict[str, tuple[Array, Array]] = {}
    for cached in (x for x in layout.cache if x.axis == 2):
        source, channels = _channels(graph.outputs[cached.output], set())
        output = _product(graph, cached)
        while not isinstance(output.op, Linear):
            if len(readers := graph.readers[output]) != 1 or not isinstance(readers[0].op, Linear | Permute | Reshape):
                raise UnsuitedError(readers[0] if readers else output)
            output = readers[0]
        if not isinstance(source.op, Linear) or len(channels) != 1:
            raise UnsuitedError(source)
        turn, rows = rotation(cached.width), channels[0][0, :, 0].numpy()
        weight, bias = (operand.values.copy() for operand in source.inputs[1:])
        weight[rows] = product(weight[rows].swapaxes(1, 2), turn.T).swapaxes(1, 2)
        bias[rows] = product(bias[rows], turn.T)
        layers[source.name] = weight, bias
        weight, bias = (operand.values for operand in output.inputs[1:])
        layers[output.name] = product(weight.reshape(-1, cached.width), turn.T).reshape(weight.shape), bias
    return with_weights(graph, layers)


def key_peaks(executor: ByBlock, layout: Layout) -> dict[str, Array]:
    def add(_: str, __: Node, value: Tensor, so_far: Array | None) -> Array:
        peaks: Array = np.maximum(value[0].abs().amax(2).cpu().numpy(), 0 if so_far is None else so_far)
        return peaks

    merge: Callable[[Array, Array], Array] = np.maximum
    keys = {x.output: [executor.graph.outputs[x.output].name] for x in layout.cache if x.axis == 3}
    return dict(executor.collect(keys, add, merge, "Measuring keys"))


def equalize_keys(graph: Graph, layout: Layout, peaks: Mapping[str, Array]) -> Graph:
    """`peaks` has the largest magnitude of each layer's keys, as [heads, width], by output name."""
    tables = positional(graph)
    gains: dict[Node, Array] = {}
    for cached in (x for x in layout.cache if x.axis == 3):
        key, key_channels = _channels(graph.outputs[cached.output], tables)
        query, query_channels = _channels(_product(graph, cached).inputs[0], tables)
        # Each as [the channels that meet in one term of the product, heads * width].
        keys = torch.stack(key_channels)[:, 0, :, :, 0].flatten(1).numpy()
        queries = torch.stack(query_channels)[:, 0, :, :: layout.chunk].transpose(1, 2).flatten(2).flatten(0, 1).numpy()
        shared = _shared_peaks(peaks[cached.output].ravel(), [keys, queries])
        middle = max(float(np.median(shared)), 1e-30)
        factors = (shared / middle).clip(1 / _WIDEST_GAIN, _WIDEST_GAIN)
        for node, channels, gain in (key, keys, 1 / factors), (query, queries, factors):
            gains.setdefault(node, np.ones(node.shape[-1], np.float32))[channels] = gain
    layers = {
        node.name: (np.ascontiguousarray((node.inputs[1].values.T * gain).T), node.inputs[2].values * gain)
        for node, gain in gains.items()
    }
    return with_weights(graph, layers)


def _shared_peaks(peaks: Array, sides: Sequence[Array]) -> Array:
    """Terms that have a channel in common must have one factor, so each takes the largest peak among them."""
    while True:
        before = peaks
        for channels in sides:
            largest = np.zeros(channels.max() + 1, peaks.dtype)
            np.maximum.at(largest, channels.ravel(), np.tile(peaks, len(channels)))
            peaks = largest[channels].max(0)
        if np.array_equal(peaks, before, equal_nan=True):
            return peaks


def _product(graph: Graph, cached: Cached) -> Node:
    node = graph.inputs[cached.input]
    while not isinstance(node.op, MatMul):
        if len(graph.readers[node]) != 1:
            raise UnsuitedError(node)
        (node,) = graph.readers[node]
    return node


def _channels(node: Node, tables: set[Node]) -> tuple[Node, list[Tensor]]:
    """The layer that `node` comes from, and for each term of an element, the layer's channel that it scales.

    The recursion is as deep as one rotary embedding.
    """
    op = node.op
    if isinstance(op, Linear) or op == ChannelAffine(node.rank - 1):
        return node, [torch.arange(node.shape[-1]).expand(node.shape)]
    operands = [x for x in node.inputs if not (isinstance(op, Mul) and (x in tables or x.is_constant))]
    scales = (isinstance(op, Mul) and len(operands) == 1) or (isinstance(op, Scale) and not op.offset)
    if not (scales or isinstance(op, _MOVES | Add | Sub)):
        raise UnsuitedError(node)
    sources, terms = zip(*(_channels(operand, tables) for operand in operands), strict=True)
    if len(set(sources)) != 1:
        raise UnsuitedError(node)
    if isinstance(op, _MOVES):
        count = max(map(len, terms))
        return sources[0], [op.evaluate(*(each[index % len(each)] for each in terms)) for index in range(count)]
    return sources[0], [term.expand(node.shape) for each in terms for term in each]
