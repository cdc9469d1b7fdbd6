"""Follow an axis, or an array that broadcasts against a tensor, through the operators that rearrange it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from requant.ir import Dim, Node, Shape
from requant.numerics.encoding import Array
from requant.ops import Conv, Linear, Permute, Reshape


def compact(array: Array) -> Array:
    """The smallest array of the same rank that broadcasts to `array`."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1:
            before = (slice(None),) * axis
            first = array[(*before, slice(0, 1))]
            # The second slice settles most cases without a walk over a large array.
            if (array[(*before, slice(1, 2))] == first).all() and (array == first).all():
                array = first
    return array


def varying(*arrays: Array) -> set[int]:
    """The axes along which any of these compact arrays changes."""
    return {axis for array in arrays for axis, size in enumerate(array.shape) if size > 1}


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector` laid along one axis of a tensor."""
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])


def per_channel(array: Array, channels: Dim) -> Array:
    """One entry for each channel, from an array that varies along that axis at most."""
    return np.broadcast_to(array.reshape(-1), (int(channels),))


def channel_axis(layer: Node) -> int:
    """The axis that a Conv, Linear or ChannelAffine weighs, in its operand and its result."""
    if isinstance(layer.op, Conv):
        return layer.op.channel_axis
    return layer.rank - 1 if isinstance(layer.op, Linear) else int(layer.op.axis)  # type: ignore[attr-defined]


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def reshaped(array: Array, old: Shape, new: Shape) -> Array | None:
    """What `array` becomes when the tensor that it broadcasts against is reshaped. None if that needs a free size."""
    if array.size == 1:
        return array.reshape((1,) * len(new))
    spread, result = list(array.shape), [1] * len(new)
    for old_axes, new_axes in groups(old, new):
        if math.prod(array.shape[old_axes]) > 1:
            if not all(isinstance(size, int) for size in (*old[old_axes], *new[new_axes])):
                return None
            spread[old_axes], result[new_axes] = old[old_axes], new[new_axes]
    return compact(np.broadcast_to(array, spread).reshape(result))


def to_result(move: Node, array: Array) -> Array | None:
    """Carry an array from the operand of a Reshape or Permute to its result."""
    if isinstance(move.op, Permute):
        return array.transpose(move.op.order)
    return reshaped(array, move.inputs[0].shape, move.shape)


def to_operand(move: Node, array: Array) -> Array | None:
    """Carry an array from the result of a Reshape or Permute to its operand."""
    if isinstance(move.op, Permute):
        return array.transpose(inverse(move.op.order))
    return reshaped(array, move.shape, move.inputs[0].shape)


def is_view(node: Node) -> bool:
    return isinstance(node.op, Reshape | Permute)


def unviewed(node: Node) -> Node:
    while is_view(node):
        node = node.inputs[0]
    return node


def groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    ends = {math.prod(new[:end]): end for end in range(len(new) + 1)}
    old_start = new_start = 0
    for old_end in range(1, len(old) + 1):
        new_end = len(new) if old_end == len(old) else ends.get(math.prod(old[:old_end]))
        if new_end is not None:
            yield slice(old_start, old_end), slice(new_start, new_end)
            old_start, new_start = old_end, new_end
