"""Find the channels that can only be removed together, and remove them.

Each output channel of a layer gets a label, which follows it through the graph. Labels that meet in one element, or
that an operator mixes, become one unit. So a unit is a channel, the channels that residual connections add, or an
attention head. It is fixed if it reaches an output, or anything that could not do without it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, Role
from requant.ir.types import with_size
from requant.numerics.encoding import Array
from requant.prune.cuts import is_dense, refittable
from requant.simplify.support.axes import along, channel_axis, compact, is_view, to_result, varying
from requant.simplify.support.labels import Labels

_FIXED = 0  # The label of what no layer made.


@dataclass(frozen=True)
class Channels:
    axis: int
    units: Array  # At each index of the axis.


@dataclass(frozen=True, eq=False)
class Group:
    """Units that pass through the same nodes, such as the heads of one attention."""

    units: Array
    nodes: tuple[Node, ...]  # The first is a layer that makes them.
    readers: tuple[Node, ...]  # The layers that weigh them.


class Units:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._layers = graph, set(refittable(graph))
        self._all, self._labels = Labels(), dict[Node, Array]()
        self._all.new(_FIXED + 1)
        for node in graph.operations:
            if (labels := self._follow(node)) is not None:
                self._labels[node] = labels
        roots = self._all.roots()
        self._fixed = np.arange(len(roots)) == _FIXED
        self.channels: dict[Node, Channels] = {}
        for node, labels in self._labels.items():
            if len(axes := varying(units := compact(roots[labels]))) == 1:
                self.channels[node] = Channels(axes.pop(), units.reshape(-1))
            else:
                self._fixed[units] = True
        for node in graph.operations:
            for stuck in (x for x in (*self._unable(node), *{node} & graph.results) if x in self.channels):
                self._fixed[self.channels[stuck].units] = True
        self.groups = self._grouped()

    def made_by(self, layer: Node, channels: Sequence[int]) -> set[int] | None:
        """The units of a layer's output channels. None unless they are whole units that can go."""
        if (held := self.channels.get(layer)) is None or max(channels) >= len(held.units):
            return None
        units = held.units[list(channels)]
        whole = np.isin(held.units, units).sum() == len(set(channels))
        return set(units.tolist()) if whole and not self._fixed[units].any() else None

    def kept(self, removed: Collection[int]) -> dict[Node, tuple[int, Array]]:
        """For each value that loses some, its axis of channels and the indices that are left."""
        masks = ((node, x.axis, ~np.isin(x.units, list(removed))) for node, x in self.channels.items())
        return {node: (axis, np.flatnonzero(mask)) for node, axis, mask in masks if not mask.all()}

    def without(self, removed: Collection[int]) -> Graph:
        """No weight makes up for them yet."""
        kept, builder = self.kept(removed), Builder(self.graph.stage)

        def narrow(node: Node, inputs: list[Node]) -> Node:
            if not node.inputs or kept.keys().isdisjoint((node, *node.inputs)):
                return builder.copy(node, inputs)
            op, x = node.op, node.inputs[0]
            if is_dense(node) and x in kept:
                inputs[1] = builder.constant(inputs[1].data.take(kept[x][1], 1))
            if node in kept:
                axis, indices = kept[node]
                op = op.resized(with_size(node.shape, axis, len(indices)))
                for index, at in _operand_axes(node, axis).items():
                    if node.inputs[index].is_constant:
                        inputs[index] = builder.constant(inputs[index].values.take(indices, at))
                if isinstance(op, ops.Conv) and not is_dense(node):
                    op = replace(op, groups=len(kept[x][1]))
            if isinstance(op, ops.Slice) and x in kept and op.axis == kept[x][0]:
                op = ops.Slice(op.axis, *map(int, np.searchsorted(kept[x][1], [op.start, op.stop])))
            return builder.add(op, *inputs)

        return builder.transform(self.graph, narrow)

    def _follow(self, node: Node) -> Array | None:
        """An array that broadcasts against the node."""
        op, labelled = node.op, {at: self._labels[x] for at, x in enumerate(node.inputs) if x in self._labels}
        if is_dense(node) and node in self._layers:
            return along(self._all.new(len(node.inputs[1].data)), channel_axis(node), node.rank)
        if not labelled or is_dense(node):
            return None
        if isinstance(op, ops.Conv):
            depthwise = node.inputs[1].shape[1] == 1 and varying(labelled[0]) == {op.channel_axis}
            return labelled[0].repeat(len(node.inputs[1].data) // op.groups, op.channel_axis) if depthwise else None
        if is_view(node):
            return to_result(node, labelled[0])
        if isinstance(op, ops.Slice) and op.axis in varying(labelled[0]):
            return labelled[0].take(range(op.start, op.stop), op.axis) if op.step == 1 else None
        if isinstance(op, ops.Concat) and op.axis in varying(*labelled.values()):
            if not all(isinstance(x.shape[op.axis], int) for x in node.inputs):
                return None
            shape = tuple(np.max([x.shape for x in labelled.values()], 0))
            sizes = (with_size(shape, op.axis, x.shape[op.axis]) for x in node.inputs)
            parts: list[Array] = [np.broadcast_to(labelled.get(at, _FIXED), x) for at, x in enumerate(sizes)]
            return np.concatenate(parts, op.axis)
        first, *others = (self._carried(node, at, labels) for at, labels in labelled.items())
        for other in others:
            first = self._unite(first, other)
        return first

    def _carried(self, node: Node, operand: int, labels: Array) -> Array:
        """An operand's labels in the result's axes. Along an axis that the operator mixes, they become one."""
        places = {axis: node.result_axis(axis, operand) for axis in sorted(varying(labels))}
        for axis in (axis for axis, place in places.items() if place is None):
            self._unite(labels, labels := labels.take([0], axis))
        moved = {place: axis for axis, place in places.items() if place is not None}
        order = [moved[place] for place in sorted(moved)]
        shape = [labels.shape[moved[place]] if place in moved else 1 for place in range(node.rank)]
        return np.moveaxis(labels, order, range(len(order))).reshape(shape)

    def _unable(self, node: Node) -> Collection[Node]:
        """Those of a node and its operands whose channels cannot go, for this node's sake."""
        held, x = self.channels.get(node), node.inputs[0] if node.inputs else node
        carriers = {at: self.channels[x].axis for at, x in enumerate(node.inputs) if x in self.channels}
        if node.op.role is Role.WEIGHTED and isinstance(node.op, ops.Conv | ops.Linear):
            able = node in self._layers and carriers.get(0) == channel_axis(node) and (is_dense(node) or held)
            return () if able else (x,) if is_dense(node) else (x, node)
        if held is None:
            return node.inputs
        if is_view(node) or (isinstance(node.op, ops.Slice | ops.Concat) and node.op.axis == held.axis):
            aligned = x in self.channels if is_view(node) else set(carriers.values()) <= {held.axis}
        else:
            aligned = carriers == {at: y for at, y in _operand_axes(node, held.axis).items() if not _known(node, at)}
        return () if aligned else (node, *node.inputs)

    def _grouped(self) -> list[Group]:
        holders: dict[int, list[Node]] = defaultdict(list)
        for node, held in self.channels.items():
            for unit in np.unique(held.units[~self._fixed[held.units]]).tolist():
                holders[unit].append(node)
        members: dict[tuple[Node, ...], list[int]] = defaultdict(list)
        for unit, nodes in holders.items():
            members[tuple(nodes)].append(unit)
        groups = []
        for through, units in members.items():
            readers = dict.fromkeys(x for node in through for x in self.graph.readers[node] if is_dense(x))
            counts = (
                np.unique(self.channels[x].units[np.isin(self.channels[x].units, units)], return_counts=True)[1]
                for x in through
            )
            if len(units) > 1 and readers and all(np.ptp(count) == 0 for count in counts):
                groups.append(Group(np.array(units), through, tuple(readers)))
        return groups

    def _unite(self, first: Array, second: Array) -> Array:
        first, second = np.broadcast_arrays(first, second)
        self._all.unite(first, second)
        return first


def _operand_axes(node: Node, axis: int) -> dict[int, int]:
    """A depthwise convolution's weights follow its channels too."""
    return {1: 0, 2: 0} if isinstance(node.op, ops.Conv) else dict(node.operand_axes(axis) or {})


def _known(node: Node, operand: int) -> bool:
    return node.inputs[operand].is_constant
