"""Where a tensor could come apart. A strand is the elements that were made in one way.

Elements are of different strands if they were joined or written from different tensors, or if a constant gives them
very different gains or offsets. That goes by the graph alone, so that a class which calibration happened not to see
gets no encoding of its own.
"""

from __future__ import annotations

from functools import reduce
from itertools import groupby

import numpy as np

from requant import ops
from requant.ir import Node, Role
from requant.numerics.encoding import Array
from requant.simplify.support.axes import along, channel_axis, compact, to_result, varying
from requant.simplify.support.channels import is_free_layer
from requant.simplify.support.selection import is_depthwise, moved_indices

_REACH = 16  # How many operators a strand is followed through.
_GAP = 6.0  # Between the magnitudes of one strand and the next.
_MOST_KINDS_OF_RUN = 8  # Channels in a less regular pattern differ by chance, as dead ones do.
_IDLE = 1e-4  # A row with so small a share of the largest gain carries nothing, and needs no encoding of its own.
_FEWEST_ZEROS = 1 / 16  # A smaller share is only where a grid of offsets starts.


class Strands:
    """Gives each element a label. An array of labels is compact, and broadcasts against its tensor."""

    def __init__(self) -> None:
        self._labels: dict[Node, Array] = {}
        self._count = 0

    @property
    def mixed(self) -> list[Node]:
        """Of the nodes met so far, those that hold several strands."""
        return [node for node, labels in self._labels.items() if labels.size > 1]

    def of(self, node: Node, reach: int = _REACH) -> Array:
        if node not in self._labels:
            fixed = not node.inputs or not node.is_real or isinstance(node.op, ops.Pin | ops.Join)
            labels = None if fixed or not reach else self._find(node, reach - 1)
            self._labels[node] = self._paired(node) if labels is None else compact(labels)
        return self._labels[node]

    def _find(self, node: Node, reach: int) -> Array | None:
        op = node.op
        if isinstance(op, ops.Conv | ops.Linear):
            separable = is_free_layer(node) and (getattr(op, "groups", 1) == 1 or is_depthwise(node))
            return self._paired(node, _by_rows(node)) if separable else None
        operands = [self.of(x, reach) for x in node.inputs]
        if isinstance(op, ops.Concat) and isinstance(node.shape[op.axis], int):
            axes = varying(*operands) | {op.axis}
            shapes = ([size if axis in axes else 1 for axis, size in enumerate(x.shape)] for x in node.inputs)
            joined: Array = np.concatenate(list(map(np.broadcast_to, operands, shapes)), op.axis)
            return joined
        if isinstance(op, ops.Where) and node.inputs[0].is_constant:
            return np.where(node.inputs[0].data, operands[1], operands[2])
        if isinstance(op, ops.Reshape):
            return to_result(node, operands[0])
        if moved := moved_indices(node):
            axis, indices = moved
            return operands[0].take(indices, axis) if operands[0].shape[axis] > 1 else operands[0]
        carried = [x for index, labels in enumerate(operands) if (x := _carried(node, index, labels)) is not None]
        if isinstance(op, ops.Move) and len(operands) == len(carried) == 1:
            return carried[0]
        if op.role is Role.WEIGHTED and is_free_layer(node):
            carried.append(_by_rows(node))
        elif isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Div | ops.MatMul):
            for index, operand in enumerate(node.inputs):
                peaks = _by_peaks(operand.values) if operand.is_constant else ()
                found = (_carried(node, index, labels) for labels in peaks)
                carried += [labels for labels in found if labels is not None]
        return self._paired(node, *carried)

    def _paired(self, node: Node, *arrays: Array) -> Array:
        """A new label for each combination of theirs."""

        def pair(first: Array, second: Array) -> Array:
            both = first * (second.max() + 1) + second
            inverse: Array = np.unique(both, return_inverse=True)[1]
            return inverse.reshape(both.shape)

        labels: Array = reduce(pair, arrays, np.zeros((1,) * node.rank, np.int64)) + self._count
        self._count = int(labels.max()) + 1
        return labels


def _carried(node: Node, operand: int, labels: Array) -> Array | None:
    """An operand's labels on the axes of the result, if the operator keeps all of those apart."""
    moved = {node.result_axis(axis, operand): axis for axis in sorted(varying(labels))}
    if None in moved:
        return None
    order = [moved[axis] for axis in range(node.rank) if axis in moved]
    shape = [labels.shape[moved[axis]] if axis in moved else 1 for axis in range(node.rank)]
    return np.moveaxis(labels, order, range(len(order))).reshape(shape)


def _by_rows(layer: Node) -> Array:
    weight, bias = (x.values for x in layer.inputs[1:])
    gains = np.linalg.norm(weight.reshape(len(weight), -1), axis=1)
    sizes = gains + np.abs(bias)
    sizes[gains <= _IDLE * gains.max()] = sizes.max()
    return compact(along(_by_magnitude(sizes), channel_axis(layer), layer.rank))


def _by_peaks(constant: Array) -> list[Array]:
    sizes = compact(np.abs(constant))
    peaks = {axis: np.moveaxis(sizes, axis, 0).reshape(sizes.shape[axis], -1).max(1) for axis in sorted(varying(sizes))}
    return [compact(along(_by_magnitude(x), axis, sizes.ndim)) for axis, x in peaks.items()]


def _by_magnitude(sizes: Array) -> Array:
    """Numbers the clusters of `sizes` that lie a gap apart, if they form a regular pattern."""
    levels = np.unique(sizes if np.mean(sizes == 0) >= _FEWEST_ZEROS else sizes[sizes > 0])
    labels = np.searchsorted(levels[1:][levels[1:] / _GAP > levels[:-1]], sizes, "right")
    runs = {(label, len(list(run))) for label, run in groupby(labels.tolist())}
    return labels if len(runs) <= _MOST_KINDS_OF_RUN else np.zeros_like(labels)
