"""Bring operators down to the ranks that the HTP takes.

Neighbouring axes that an operator treats alike are merged, and axes of size 1 dropped. The reshapes between two such
operators fold into one, so the tensor of high rank never exists. One that is an input or output still does.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from requant import ops
from requant.ir import Builder, Node, Op, Role, Shape

_NATURAL_RANK, _HIGHEST_RANK = 4, 5


def highest_rank(op: Op) -> int:
    """That the HTP takes, or gets right: at rank 5, a MatMul gives garbage for operands that are the file's inputs."""
    return _NATURAL_RANK if isinstance(op, ops.Normalize | ops.Argmax | ops.MatMul) else _HIGHEST_RANK


def lower_rank(builder: Builder, node: Node) -> Node | None:
    op = node.op
    if node.rank <= _NATURAL_RANK or isinstance(op, ops.Reshape | ops.Join) or not node.type.static:
        return None
    if isinstance(op, ops.Permute):
        return _permute(builder, node, op)
    tensors = node.inputs[:1] if op.role is Role.WEIGHTED or isinstance(op, ops.Gather) else node.inputs
    maps = (op.axis_map(axis, *(x.type for x in node.inputs)) for axis in range(node.rank))
    # The operator treats these in its own way, so they stay as they are.
    named = {axis for axis, sources in enumerate(maps) if sources != dict.fromkeys(range(len(tensors)), axis)}

    def treatment(axis: int) -> Hashable:
        return axis if axis in named else tuple(x.shape[axis] == 1 for x in tensors)

    kept = [axis for axis in range(node.rank) if axis in named or node.shape[axis] != 1] or [0]
    groups = [list(group) for _, group in groupby(kept, treatment)]
    if isinstance(op, ops.MatMul) and len(groups) > _NATURAL_RANK:
        shapes = ((*node.shape[:-2], *x.shape[-2:]) for x in tensors)
        return builder.add(op, *(builder.add(ops.Expand(shape), x) for shape, x in zip(shapes, tensors, strict=True)))
    if len(groups) == node.rank:
        return None
    operands = (builder.add(ops.Reshape(_merged(x.shape, groups)), x) for x in tensors)
    return builder.add(
        ops.Reshape(node.shape), builder.add(_regrouped(op, groups), *operands, *node.inputs[len(tensors) :])
    )


def _regrouped(op: Any, groups: Sequence[Sequence[int]]) -> Op:
    firsts = [group[0] for group in groups]
    match op:
        case ops.Expand(shape):
            return ops.Expand(_merged(shape, groups))
        case ops.Reduce(axes):
            return replace(op, axes=tuple(map(firsts.index, axes)))
        case ops.Pad(amounts):
            return replace(op, amounts=tuple(amounts[axis] for axis in firsts))
    regrouped: Op = replace(op, axis=firsts.index(op.axis)) if hasattr(op, "axis") else op
    return regrouped


def _merged(shape: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def _permute(builder: Builder, node: Node, op: ops.Permute) -> Node | None:
    (x,) = node.inputs
    axes = [axis for axis in op.order if x.shape[axis] != 1]
    places = sorted(axes)
    runs = [[axis for _, axis in run] for _, run in groupby(enumerate(axes), lambda at: places.index(at[1]) - at[0])]
    if len(runs) == node.rank <= _HIGHEST_RANK:
        return None
    order = sorted(runs)
    while len(runs) > _HIGHEST_RANK and order != runs:
        # Move the first misplaced run forward: a swap of two neighbouring stretches.
        to = next(index for index in range(len(runs)) if order[index] != runs[index])
        at = order.index(runs[to])
        stretches = order[:to], order[to:at], order[at : at + 1], order[at + 1 :]
        shape = _merged(node.inputs[0].shape, [[axis for run in part for axis in run] for part in stretches])
        x = builder.add(ops.Permute((0, 2, 1, 3)), builder.add(ops.Reshape(shape), x))
        order.insert(to, order.pop(at))
    if order != runs:
        x = builder.add(
            ops.Permute(tuple(map(order.index, runs))), builder.add(ops.Reshape(_merged(x.shape, order)), x)
        )
    return builder.add(ops.Reshape(node.shape), x)
