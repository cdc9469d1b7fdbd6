"""Give layers larger strides, where what follows can do with fewer positions: up to a mean, a maximum or a resize."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from requant import ops
from requant.ir import Builder, Graph, Node
from requant.ir.types import with_size
from requant.numerics.encoding import Array
from requant.ops.spatial import Pair
from requant.prune.cuts import refittable

_LONGEST = 4
_Windowed = ops.Conv | ops.MaxPool | ops.AvgPool


@dataclass(frozen=True)
class Grid:
    """Index i of an axis lies where the uncut graph has `step * i + start`."""

    step: float = 1.0
    start: float = 0.0

    def sample(self, uncut: Tensor, axis: int, count: int) -> Tensor:
        """By linear interpolation."""
        last = uncut.shape[axis] - 1
        places = (torch.arange(count, device=uncut.device) * self.step + self.start).clamp(0, last)
        below, shape = places.floor().long(), (-1, *[1] * (uncut.ndim - axis - 1))
        low, high = (uncut.index_select(axis, x) for x in (below, (below + 1).clamp(max=last)))
        return low.lerp(high, (places - below).reshape(shape))


Grids = Mapping[int, Grid]  # By axis, where it is not the uncut graph's.


class _MisfitError(Exception):
    """Something needs every position."""


def larger_strides(graph: Graph) -> Iterator[tuple[str, int, int]]:
    """Each layer's name with an axis of its window and a stride for it. A pointwise layer leaves that to the last."""
    layers = set(refittable(graph))
    for node in graph.operations:
        if isinstance(node.op, _Windowed) and node.type.static and (node in layers or not node.inputs[1:]):
            for axis, (kernel, old) in enumerate(zip(node.op.window.kernel, node.op.window.stride, strict=True)):
                longer = (
                    sorted({old + 1, 2 * old}) if kernel > 1 and node.shape[_first_axis(node.op) + axis] > 2 else []
                )
                yield from ((node.name, axis, stride) for stride in longer if stride <= _LONGEST)


def strided(graph: Graph, strides: Mapping[str, Pair]) -> tuple[Graph, dict[str, Grids]] | None:
    """With the grids of the values that have fewer positions, by name. None where the shapes do not allow it."""
    builder, grids, layers = Builder(graph.stage), dict[str, Grids](), set(refittable(graph))

    def visit(node: Node, inputs: list[Node]) -> Node:
        given = [grids.get(x.name, {}) for x in node.inputs]
        if not (any(given) or node.name in strides):
            return builder.copy(node, inputs)
        if isinstance(op := node.op, _Windowed):
            new = replace(op, window=replace(op.window, stride=strides.get(node.name, op.window.stride)))
            grids[node.name] = _behind(op, new.window.stride, given[0])
            if isinstance(new, ops.Conv) and node in layers:
                inputs[1] = builder.constant(_resampled(new, node.inputs[1].data, given[0]))
            elif isinstance(new, ops.Conv) and max(new.window.kernel) > 1:
                raise _MisfitError
            if min(new.infer(*(x.type for x in inputs)).shape) < 1:
                raise _MisfitError
            return builder.add(new, *inputs)
        if isinstance(op, ops.Resize):
            return builder.add(op, *inputs)
        grids[node.name], shape = {}, node.shape
        for axis, operands in _changed_axes(node, given).items():
            coarsest = max(operands, key=lambda at: given[at].get(operands[at], Grid()).step)
            grid, size = given[coarsest][operands[coarsest]], inputs[coarsest].shape[operands[coarsest]]
            for at, own in operands.items():
                inputs[at] = _subsampled(builder, inputs[at], own, grid.step / given[at].get(own, Grid()).step, size)
            grids[node.name], shape = {**grids[node.name], axis: grid}, with_size(shape, axis, size)
        return builder.add(op.resized(shape), *inputs)

    try:
        result = builder.transform(graph, visit)
    except (_MisfitError, TypeError):
        return None
    return None if any(grids.get(node.name) for node in graph.results) else (result, grids)


def _first_axis(op: ops.Spatial) -> int:
    return 1 if op.channels_last else 2


def _behind(op: _Windowed, stride: Pair, before: Grids) -> Grids:
    """Of a window's result, from where the window's centre lies."""
    window, first, grids = op.window, _first_axis(op), {}
    for axis in range(2):
        given, old = before.get(first + axis, Grid()), window.stride[axis]
        centre = (window.reach(axis) - 1) / 2 - window.padding[axis][0]
        grids[first + axis] = Grid(given.step * stride[axis] / old, ((given.step - 1) * centre + given.start) / old)
    return {axis: grid for axis, grid in grids.items() if grid != Grid()}


def _resampled(op: ops.Conv, kernel: Array, grids: Grids) -> Array:
    """Each tap is shared between the two taps of the coarser grid that it lies between."""
    for axis, grid in grids.items():
        count = op.window.kernel[at := axis - _first_axis(op)]
        taps = np.arange(count) - (count - 1) / 2
        shares = (1 - np.abs(taps[:, None] / grid.step - taps)).clip(min=0).astype(np.float32)
        kernel = np.ascontiguousarray((kernel.swapaxes(2 + at, 3) @ shares).swapaxes(2 + at, 3))
    return kernel


def _changed_axes(node: Node, given: list[Grids]) -> dict[int, Mapping[int, int]]:
    """The result's axes that have fewer positions, each with the operands' axes that it comes from."""
    found = {}
    for operand, axis in ((operand, axis) for operand, grids in enumerate(given) for axis in grids):
        if isinstance(node.op, ops.Mean | ops.Amax | ops.Amin) and axis in node.op.axes:
            continue
        if (place := node.result_axis(axis, operand)) is None:
            raise _MisfitError
        found[place] = node.operand_axes(place) or {}
    return found


def _subsampled(builder: Builder, x: Node, axis: int, factor: float, size: int) -> Node:
    """A residual connection is brought to the grid of the branch that it is added to."""
    if factor == 1 and x.shape[axis] == size:
        return x
    if x.rank != 4 or axis < 2 or x.is_constant or not x.is_real or not factor.is_integer():
        raise _MisfitError
    result = builder.add(ops.MaxPool(ops.Window((1, 1), (int(factor), 1) if axis == 2 else (1, int(factor)))), x)
    if result.shape[axis] != size:
        raise _MisfitError
    return result
