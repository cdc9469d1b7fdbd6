"""Trace each output channel of a weighted layer to the weighted layers that read it.

Every channel gets a number. A value that carries channels holds their numbers along one axis. Channels that are added
or multiplied together become one, and so do those of layers that share a weight. A channel is fixed once it reaches
anything that could not follow a change to it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from requant import ops
from requant.ir import Graph, Node, Role
from requant.numerics.encoding import Array
from requant.simplify.support.axes import along, channel_axis, to_result, varying
from requant.simplify.support.edit import is_plain
from requant.simplify.support.labels import Labels


@dataclass(frozen=True)
class ChannelMap:
    axis: int
    channels: Array  # The channel at each index of `axis`.
    picks: Array | None = None  # The operand's index for each, where a Slice or Reshape changes them.


class ChannelTrace:
    """`passes` says which elementwise and weighted operators channels go through, each staying itself.

    The other weighted layers end channels and start new ones. An operand of a Concat that carries none is one channel.
    `editable` says which weighted layers may be changed: by default, none that arrived quantized.
    """

    def __init__(
        self, graph: Graph, passes: Callable[[Node], bool], editable: Callable[[Node], bool] | None = None
    ) -> None:
        self.maps: dict[Node, ChannelMap] = {}
        self.sources: set[Node] = set()
        self.sinks: set[Node] = set()
        self.untracked: dict[tuple[Node, int], int] = {}  # By Concat and operand: one channel for all of it.
        self._passes, self._editable = passes, editable or is_free_layer
        self._labels = Labels()
        stuck: list[Node] = []
        for node in graph.operations:
            if (held := self._follow(node)) is not None:
                self.maps[node] = held
                continue
            if self._editable(node):
                x, axis = node.inputs[0], channel_axis(node)
                self.sources.add(node)
                self.maps[node] = ChannelMap(axis, self._labels.new(node.shape[axis]))
                if x in self.maps and self.maps[x].axis == axis:
                    self.sinks.add(node)
                    continue
            stuck += node.inputs
        for weight, layers in graph.layers_by_weight.items():
            if graph.uses(weight) > 1:
                stuck += self._tie(layers, graph.uses(weight) == len(layers))
        roots = self._labels.roots()
        self.maps = {node: replace(held, channels=roots[held.channels]) for node, held in self.maps.items()}
        self.untracked = {place: int(roots[channel]) for place, channel in self.untracked.items()}
        self.fixed = np.zeros(len(roots), bool)
        for node in (*stuck, *graph.results):
            if node in self.maps:
                self.fixed[self.maps[node].channels] = True

    def _follow(self, node: Node) -> ChannelMap | None:
        op, x = node.op, self.maps.get(node.inputs[0]) if node.inputs else None
        carried = {self.maps[part].axis for part in node.inputs if part in self.maps}
        if isinstance(op, ops.Concat) and node.is_real and carried <= {op.axis} and type(node.shape[op.axis]) is int:
            return ChannelMap(op.axis, np.concatenate([self._part(node, i, op.axis) for i in range(len(node.inputs))]))
        if x is None:
            return None
        axis = node.result_axis(x.axis)
        match op:
            case ops.Slice(sliced, int(start), int(stop), 1) if sliced == x.axis:
                return ChannelMap(sliced, x.channels[start:stop], np.arange(start, stop))
            case ops.Conv() | ops.ChannelAffine() if self._editable(node) and channel_axis(node) == x.axis:
                repeats = node.shape[x.axis] // len(x.channels)
                return ChannelMap(x.axis, x.channels.repeat(repeats)) if self._passes(node) else None
            case _ if axis is None:
                return _regrouped(node, x) if isinstance(op, ops.Reshape) else None
            case ops.Pad(value=value):
                passes = value == 0
            case ops.Concat() | ops.Elementwise():
                passes = (isinstance(op, ops.Concat) or self._passes(node)) and self._unite_operands(node, x)
            case ops.Pin():
                passes = self._passes(node)
            case ops.Move() | ops.Reduce() | ops.MaxPool() | ops.AvgPool() | ops.Resize():
                passes = node.operand_axes(axis) == {0: x.axis}
            case _:
                passes = False
        return ChannelMap(axis, x.channels) if passes and axis is not None else None

    def _part(self, concat: Node, index: int, axis: int) -> Array:
        part = concat.inputs[index]
        if part in self.maps:
            return self.maps[part].channels
        (self.untracked[concat, index],) = channel = self._labels.new(1)
        return channel.repeat(part.shape[axis])

    def _unite_operands(self, node: Node, first: ChannelMap) -> bool:
        others = [self.maps.get(x) for x in node.inputs[1:]]
        if not all(x and x.axis == first.axis and len(x.channels) == len(first.channels) for x in others):
            return False
        self._unite([first, *filter(None, others)])
        return True

    def _tie(self, layers: list[Node], only_readers: bool) -> list[Node]:
        """Unite the results of layers that share a weight, and their operands. Gives the values that cannot be."""
        operands = [layer.inputs[0] for layer in layers]
        ways = {(layer in self.maps, layer in self.sources, getattr(layer.op, "groups", 1)) for layer in layers}
        if not only_readers or len(ways) > 1 or layers[0] not in self.maps:
            return layers + operands
        self._unite([self.maps[layer] for layer in layers])
        if not self.sinks.issuperset(layers):
            return [layer.inputs[0] for layer in layers if layer in self.sinks]
        self._unite([self.maps[x] for x in operands])
        return []

    def _unite(self, maps: list[ChannelMap]) -> None:
        for other in maps[1:]:
            self._labels.unite(maps[0].channels, other.channels)


def is_free_layer(node: Node) -> bool:
    """Whether it is a weighted layer whose weights may be changed."""
    return node.op.role is Role.WEIGHTED and all(map(is_plain, node.inputs[1:]))


def _regrouped(view: Node, x: ChannelMap) -> ChannelMap | None:
    """Through a reshape that splits the channel axis or merges it with others."""
    indices = to_result(view, along(np.arange(len(x.channels)), x.axis, view.inputs[0].rank))
    if indices is None or len(axes := varying(indices)) != 1:
        return None
    return ChannelMap(axes.pop(), x.channels[indices.reshape(-1)], indices.reshape(-1))
