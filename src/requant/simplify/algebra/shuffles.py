"""Fold channel shuffles into the weights of the layers around them.

However it is written, a shuffle picks each of its channels from some tensor. A layer that reads one takes the channels
as they lie, with its weights reordered. A layer that is read only by such picks makes its channels in their order.
What no layer takes becomes one Gather.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.ir.graph import tensor_of
from requant.ir.types import with_size
from requant.numerics.encoding import Array
from requant.simplify.support.axes import channel_axis, is_view
from requant.simplify.support.channels import is_free_layer
from requant.simplify.support.edit import is_plain, remake
from requant.simplify.support.selection import Selector, is_depthwise, moved_indices

_REACH = 6  # How many moves a shuffle may be written in.
_MOST_CHANNELS = 1 << 13
_MOST_PLAIN_RUNS = 2  # Of one tensor. So many are ordinary slices and joins.
# Copying a run of channels takes about as long as this many products, for each pixel.
PRODUCTS_PER_RUN = 1024

Channel = tuple[Node, int]


@dataclass(frozen=True)
class _Picks:
    """Each index of `axis` is a channel of another tensor."""

    axis: int
    channels: list[Channel]

    @property
    def is_scattered(self) -> bool:
        runs = Counter(
            x for (x, index), last in zip(self.channels, [None, *self.channels], strict=False) if last != (x, index - 1)
        )
        return max(runs.values()) > _MOST_PLAIN_RUNS

    @property
    def ranks(self) -> Array:
        """Each channel's place, once they are sorted by tensor and index."""
        tensors = {x: place for place, x in enumerate(dict.fromkeys(x for x, _ in self.channels))}
        return np.argsort(np.lexsort(np.array([(index, tensors[x]) for x, index in self.channels]).T))


def fold_shuffles(graph: Graph) -> Graph:
    """Returns `graph` itself if nothing changes."""
    folded = rewrite(_order_results(_as_gathers(_order_operands(graph))), _read_in_place)
    return graph if _summary(folded) == _summary(graph) else folded


def _summary(graph: Graph) -> Counter[Hashable]:
    return Counter((x.op, x.shape, (moved := moved_indices(x)) and tuple(moved[1])) for x in graph.operations)


def _shuffles(graph: Graph) -> dict[Node, _Picks]:
    """With whatever picks from one. None of them repeats a channel."""
    picks: dict[Node, _Picks] = {}
    shuffles: dict[Node, _Picks] = {}
    for node in graph.operations:
        if not (isinstance(node.op, ops.Move) and node.is_real and node.type.static and node.rank > 1):
            continue
        for axis in dict.fromkeys((1, node.rank - 1)):
            if node.shape[axis] <= _MOST_CHANNELS and (channels := _picked(node, axis)):
                known = {x: picks[x].channels for x in dict(channels) if x in picks and picks[x].axis == axis}
                picks[node] = _Picks(axis, [known[x][index] if x in known else (x, index) for x, index in channels])
                distinct = len(set(picks[node].channels)) == len(channels)
                if distinct and (picks[node].is_scattered or not shuffles.keys().isdisjoint(known)):
                    shuffles[node] = picks[node]
                break
    return shuffles


def _picked(node: Node, axis: int) -> list[Channel]:
    """The channels that `node` picks of the nearest tensors that are like it but for `axis`. Empty if it does more."""
    if moved := moved_indices(node):
        return [(node.inputs[0], index) for index in moved[1].tolist()] if moved[0] == axis else []
    if not all(x.type.static for x in node.inputs) or (isinstance(node.op, ops.Concat) and node.op.axis != axis):
        return []
    sources = node.inputs if isinstance(node.op, ops.Concat) else _sources(node, node, axis, _REACH)
    channels = [(x, index) for x in sources for index in range(x.shape[axis])]
    if isinstance(node.op, ops.Concat) or not channels:
        return channels
    # Number the elements, and see where the numbers go.
    shape = with_size(node.shape, axis, len(channels))
    numbers = torch.arange(math.prod(shape), dtype=torch.int32).reshape(shape)
    found = _moved(
        node, dict(zip(sources, numbers.split_with_sizes([x.shape[axis] for x in sources], axis), strict=True))
    )
    indices = found.movedim(axis, 0).flatten(1)[:, 0] // math.prod(shape[axis + 1 :]) % len(channels)
    return [channels[index] for index in indices.tolist()] if found.equal(numbers.index_select(axis, indices)) else []


def _sources(node: Node, end: Node, axis: int, reach: int) -> tuple[Node, ...]:
    """Empty unless `node` only moves tensors that are like `end`."""
    if node is not end and node.rank == end.rank and with_size(node.shape, axis, 0) == with_size(end.shape, axis, 0):
        return (node,)
    if not reach or not (is_view(node) or isinstance(node.op, ops.Concat) or moved_indices(node)):
        return ()
    found = [_sources(x, end, axis, reach - 1) if x.type.static else () for x in node.inputs if x.is_real]
    return tuple(dict.fromkeys(x for part in found for x in part)) if all(found) else ()


def _moved(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
    if node in values:
        return values[node]
    return tensor_of(node) if node.is_constant else node.op.evaluate(*(_moved(x, values) for x in node.inputs))


def _chain(graph: Graph, node: Node, axis: int) -> tuple[list[Node], Node, int]:
    """The steps up to `node` that treat each channel alone and have one reader; their operand, and its axis."""
    steps: list[Node] = []
    while node.inputs and (not steps or graph.uses(node) == 1) and all(map(is_plain, node.inputs[1:])):
        axes = {0: axis} if is_depthwise(node) and axis == 1 else node.operand_axes(axis)
        if not axes or 0 not in axes or isinstance(node.op, ops.Sensor):
            break
        steps.append(node)
        node, axis = node.inputs[0], axes[0]
    return steps, node, axis


def _is_layer(node: Node) -> bool:
    return isinstance(node.op, ops.Conv | ops.Linear) and is_free_layer(node) and not is_depthwise(node)


def _order_operands(graph: Graph) -> Graph:
    """Before each layer that reads a shuffle, put the Gather that undoes it."""
    shuffles, plans = _shuffles(graph), {}
    for layer in filter(_is_layer, graph.operations if shuffles else ()):
        steps, x, axis = _chain(graph, layer.inputs[0], channel_axis(layer))
        if x in shuffles and shuffles[x].axis == axis and all(graph.uses(step) == 1 for step in steps):
            ranks = shuffles[x].ranks
            groups = _groups_kept(layer)
            order = np.argsort(ranks.reshape(groups, -1), axis=1)
            if (np.diff(order) < 0).any() or (groups != getattr(layer.op, "groups", 1)):
                plans[layer] = steps, order
    if not plans:
        return graph
    builder = Builder(graph.stage)

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in plans:
            return builder.copy(node, inputs)
        steps, order = plans[node]
        groups, width = order.shape
        op = replace(node.op, groups=groups) if isinstance(node.op, ops.Conv) else node.op
        weight = inputs[1].data if op == node.op else _block_diagonal(inputs[1].data, width)
        weight = np.concatenate([rows[:, own] for rows, own in zip(np.split(weight, groups), order, strict=True)])
        indices = (order + width * np.arange(groups)[:, None]).ravel()
        x = Selector(builder, {builder.made[x] for x in steps}.__contains__).take(
            inputs[0], {channel_axis(node): indices}
        )
        return remake(builder, node, x, builder.constant(weight), inputs[2], op=op)

    return builder.transform(graph, visit)


def _groups_kept(layer: Node) -> int:
    """Each group reads a run of every group before it. A small layer is cheaper ungrouped than with those copies."""
    groups: int = getattr(layer.op, "groups", 1)
    return groups if layer.inputs[1].data.size * (groups - 1) > PRODUCTS_PER_RUN * groups**2 else 1


def _block_diagonal(weight: Array, channels: int) -> Array:
    width = weight.shape[1]
    blocks = zip(range(0, channels, width), np.split(weight, channels // width), strict=True)
    return np.concatenate([np.pad(x, ((0, 0), (at, channels - width - at), (0, 0), (0, 0))) for at, x in blocks])


def _as_gathers(graph: Graph) -> Graph:
    """Each shuffle as the channels that it needs of each tensor, joined, and then interleaved if they are."""
    pictures = any(isinstance(node.op, ops.Conv) for node in graph.operations)
    shuffles = {
        node: found
        for node, found in _shuffles(graph).items()
        if isinstance(node.op, ops.Gather) or (pictures and found.axis == 1)
    }
    if not shuffles:
        return graph
    builder = Builder(graph.stage)

    def visit(node: Node, inputs: list[Node]) -> Node:
        if (picks := shuffles.get(node)) is None:
            return builder.copy(node, inputs)
        selector = Selector(builder, lambda _: False)  # It remembers nodes, and a visit's result is renamed.
        needed: dict[Node, list[int]] = {}
        for x, index in picks.channels:
            needed.setdefault(builder.made[x], []).append(index)
        alternates = len(list(groupby(x for x, _ in picks.channels))) > len(needed)
        parts = [
            selector.take(x, {picks.axis: (np.sort if alternates else np.array)(own)}) for x, own in needed.items()
        ]
        joined = remake(builder, node, *parts, op=ops.Concat(picks.axis))
        return selector.take(joined, {picks.axis: picks.ranks}) if alternates else joined

    return builder.transform(graph, visit)


def _order_results(graph: Graph) -> Graph:
    """Where separate picks are all that read a layer, each becomes a run of its channels."""
    plans: dict[Node, tuple[ops.Slice, Array, list[Node]]] = {}
    for node in graph.operations:
        reads = {x: moved for x in graph.readers[node] if (moved := moved_indices(x)) and x.type.static}
        if len(reads) != graph.uses(node) or len(axes := {axis for axis, _ in reads.values()}) != 1:
            continue
        order = np.concatenate([indices for _, indices in reads.values()])
        if all((np.diff(indices) == 1).all() for _, indices in reads.values()) or len(set(order)) < len(order):
            continue
        (picked,) = axes
        steps, layer, axis = _chain(graph, node, picked)
        alone = not steps or graph.uses(layer) == 1
        if alone and _is_layer(layer) and axis == channel_axis(layer) and getattr(layer.op, "groups", 1) == 1:
            spans = pairwise(np.cumsum([0, *(len(indices) for _, indices in reads.values())]).tolist())
            plans |= {
                x: (ops.Slice(picked, *span), order, [*steps, layer]) for x, span in zip(reads, spans, strict=True)
            }
    if not plans:
        return graph
    builder = Builder(graph.stage)
    ordered: dict[Node, Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in plans:
            return builder.copy(node, inputs)
        run, order, steps = plans[node]
        if (x := inputs[0]) not in ordered:
            ordered[x] = Selector(builder, {builder.made[x] for x in steps}.__contains__).take(x, {run.axis: order})
        return remake(builder, node, ordered[x], op=run)

    return builder.transform(graph, visit)


def _read_in_place(builder: Builder, layer: Node) -> Node | None:
    """A convolution weighs the channels that it skips with zeros, if that takes fewer products than picking does."""
    x = layer.inputs[0]
    if not (isinstance(layer.op, ops.Conv) and layer.op.groups == 1 and _is_layer(layer) and builder.is_private(x)):
        return None
    if (moved := moved_indices(x)) is None or moved[0] != 1 or (np.diff(moved[1]) == 1).all():
        return None
    (_, indices), weight, channels = moved, layer.inputs[1].data, x.inputs[0].shape[1]
    if (channels - len(indices)) * weight[:, 0].size > channels * len(indices):
        return None
    spread = np.zeros(with_size(weight.shape, 1, channels), np.float32)
    np.add.at(spread.swapaxes(0, 1), indices, weight.swapaxes(0, 1))
    return builder.add(layer.op, x.inputs[0], builder.constant(spread), layer.inputs[2])
