"""Select constant indices of a tensor as early as possible: from the tensors that it was joined or written from.

What is selected then never shares an encoding with the elements that lay between.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np

from requant import ops
from requant.ir import Builder, DType, Node, Shape
from requant.numerics.encoding import Array
from requant.simplify.support.axes import groups
from requant.simplify.support.edit import remake

# By axis, the indices that are kept. The other axes are whole.
Selection = Mapping[int, Array]

# How many operators a selection is followed through. It bounds the recursion.
_REACH = 32


def is_rearrangement(node: Node) -> bool:
    """Whether it only moves elements, as a write at constant indices does too."""
    if isinstance(node.op, ops.Where):
        return node.inputs[0].is_constant
    return isinstance(node.op, ops.Move)


def moved_indices(node: Node) -> tuple[int, Array] | None:
    """For a Slice, a Flip or a Gather of constant indices: its axis, and the operand's index for each of its own."""
    match node.op:
        case ops.Slice(axis, int(start), int(stop), step):
            return axis, np.arange(start, stop, step)
        case ops.Flip(axis) if isinstance(size := node.shape[axis], int):
            return axis, np.arange(size)[::-1]
        case ops.Gather(axis) if node.inputs[1].is_constant:
            return axis, node.inputs[1].data
    return None


class Selector:
    """Builds selections. An operator that `passes` accepts is applied to selections of its operands."""

    def __init__(self, builder: Builder, passes: Callable[[Node], bool] = is_rearrangement) -> None:
        self._builder, self._passes = builder, passes
        self._known: dict[Hashable, Node] = {}

    def take(self, node: Node, selection: Selection, reach: int = _REACH) -> Node:
        node, selection = _origin(node, selection)
        if not selection:
            return node
        key = node, tuple((axis, selection[axis].tobytes()) for axis in sorted(selection))
        if key not in self._known:
            early = self._from_operands(node, selection, reach - 1) if reach and self._passes(node) else None
            self._known[key] = early or self._from_result(node, selection)
        return self._known[key]

    def _from_result(self, node: Node, selection: Selection) -> Node:
        x = node
        for axis, indices in selection.items():
            step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
            if step > 0 and (np.diff(indices) == step).all():
                x = remake(self._builder, node, x, op=ops.Slice(axis, int(indices[0]), int(indices[-1]) + 1, step))
            else:
                x = remake(
                    self._builder, node, x, self._builder.constant(indices, dtype=DType.INT32), op=ops.Gather(axis)
                )
        return x

    def _from_operands(self, node: Node, selection: Selection, reach: int) -> Node | None:
        op = node.op.resized(_shape(node, selection))
        if (branch := _chosen_branch(node, selection)) is not None:
            own = {axis: indices for axis, indices in selection.items() if branch.shape[axis] != 1}
            return remake(self._builder, node, self.take(branch, own, reach), op=ops.Expand(_shape(node, selection)))
        if isinstance(op, ops.Concat) and op.axis in selection:
            return self._from_joined(node, op.axis, selection, reach) if isinstance(node.shape[op.axis], int) else None
        if isinstance(op, ops.Reshape):
            before = _before_reshape(node, selection)
            return (
                None if before is None else remake(self._builder, node, self.take(node.inputs[0], before, reach), op=op)
            )
        operands: list[dict[int, Array]] = [{} for _ in node.inputs]
        for axis, indices in selection.items():
            axes = node.operand_axes(axis)
            if isinstance(op, ops.Conv) and axis == op.channel_axis and is_depthwise(node):
                op, axes = replace(op, groups=len(indices)), {0: axis, 1: 0, 2: 0}
            if axes is None:
                return None
            for position, at in axes.items():
                operands[position][at] = indices
        inputs = [self.take(x, own, reach) for x, own in zip(node.inputs, operands, strict=True)]
        return remake(self._builder, node, *inputs, op=op)

    def _from_joined(self, node: Node, axis: int, selection: Selection, reach: int) -> Node:
        """Neighbouring pieces of one tensor are taken together."""
        indices, starts = selection[axis], np.cumsum([0, *(x.shape[axis] for x in node.inputs)])
        owners = np.searchsorted(starts, indices, "right") - 1
        pieces = []
        for run in np.split(np.arange(len(indices)), np.flatnonzero(np.diff(owners)) + 1):
            owner = owners[run[0]]
            x, own = _origin(node.inputs[owner], {**selection, axis: indices[run] - starts[owner]})
            along = own.pop(axis) if axis in own else np.arange(x.shape[axis])
            pieces.append((x, own, along))
        parts = []
        for _, alike in groupby(pieces, lambda piece: (piece[0], {at: x.tobytes() for at, x in piece[1].items()})):
            sources, others, runs = zip(*alike, strict=True)
            parts.append(self.take(sources[0], {**others[0], axis: np.concatenate(runs)}, reach))
        return remake(self._builder, node, *parts)


def is_depthwise(layer: Node) -> bool:
    op = layer.op
    return isinstance(op, ops.Conv) and op.groups == layer.shape[op.channel_axis] and layer.inputs[1].shape[1] == 1


def _shape(node: Node, selection: Selection) -> Shape:
    return tuple(len(selection[axis]) if axis in selection else size for axis, size in enumerate(node.shape))


def _origin(node: Node, selection: Selection) -> tuple[Node, dict[int, Array]]:
    """The same elements, before the selected axes were sliced, flipped, gathered or repeated. With no whole axis."""
    own = dict(selection)
    while True:
        if (moved := moved_indices(node)) and moved[0] in own:
            own[moved[0]] = moved[1][own[moved[0]]]
        elif isinstance(node.op, ops.Expand) and all(
            size == node.inputs[0].shape[axis] or len(own.get(axis, ())) == 1 for axis, size in enumerate(node.shape)
        ):
            own = {axis: indices % node.inputs[0].shape[axis] for axis, indices in own.items()}
        else:
            break
        node = node.inputs[0]
    whole = {axis for axis, x in own.items() if len(x) == node.shape[axis] and (x == np.arange(len(x))).all()}
    return node, {axis: x.astype(np.int64) for axis, x in own.items() if axis not in whole}


def _chosen_branch(node: Node, selection: Selection) -> Node | None:
    """The one operand that a Where with a constant condition gives throughout the selection."""
    if not (isinstance(node.op, ops.Where) and node.inputs[0].is_constant):
        return None
    condition = node.inputs[0].data
    for axis, indices in selection.items():
        condition = condition.take(indices, axis) if condition.shape[axis] > 1 else condition
    return node.inputs[1] if condition.all() else None if condition.any() else node.inputs[2]


def _before_reshape(node: Node, selection: Selection) -> Selection | None:
    """The selection of the operand that holds the same elements in the same order, if there is one."""
    old, new = node.inputs[0].shape, node.shape
    before: dict[int, Array] = {}
    for old_axes, new_axes in groups(old, new):
        axes = range(len(new))[new_axes]
        if selection.keys().isdisjoint(axes):
            continue
        if not all(isinstance(size, int) for size in (*old[old_axes], *new[new_axes])):
            return None
        kept = np.ix_(*(selection.get(axis, np.arange(new[axis])) for axis in axes))
        places = np.ravel_multi_index(kept, new[new_axes]).ravel()
        lists = [x[np.sort(np.unique(x, return_index=True)[1])] for x in np.unravel_index(places, old[old_axes])]
        if not np.array_equal(np.ravel_multi_index(np.ix_(*lists), old[old_axes]).ravel(), places):
            return None
        before |= dict(enumerate(lists, old_axes.start))
    return before


def read_after_write(builder: Builder, node: Node) -> Node | None:
    """A read of indices that were all written, or all left, takes them from the update or from the old tensor."""
    if (moved := moved_indices(node)) is None or isinstance(node.op, ops.Flip):
        return None
    x = node.inputs[0]
    written = x.inputs[0] if isinstance(x.op, ops.Reshape) else x
    if not (isinstance(written.op, ops.Where) and written.inputs[0].is_constant):
        return None
    selection = dict([moved])
    before = selection if written is x else _before_reshape(x, selection)
    return None if before is None or not _chosen_branch(written, before) else Selector(builder).take(x, selection)
