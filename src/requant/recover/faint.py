"""Keep a band that rounds to 0 from reading as silence in a log spectrum.

Code 0 stands for anything under half a step, but its logarithm is that of the model's epsilon, far below all others.
So a band gets at least the logarithm of a fraction of a step, unless its whole frame is lower: silence stays as it is.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from requant import ops
from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.quantize.statistics import Statistics
from requant.simplify.support.axes import channel_axis

# Parts of the operand's peak. A 16-bit step is from 2**-16 to 2**-14 of it, so the floor raises no other code than 0.
_FLOOR, _STEP = 2.0**-17, 2.0**-14


def floor_faint_bands(graph: Graph, statistics: Mapping[str, Statistics]) -> Graph:
    floors = {
        node.name: (floor, axis)
        for node in graph.operations
        if node.source.wide and isinstance(node.op, ops.Table | ops.Pointwise)
        if (floor := _floor(node, statistics.get(node.inputs[0].name))) is not None
        if (axis := _band_axis(node)) is not None
    }

    def floored(builder: Builder, node: Node) -> Node | None:
        if node.name not in floors:
            return None
        (floor, axis), bands = floors[node.name], builder.copy(node)
        least = builder.add(ops.Clamp(high=floor), builder.add(ops.Amax((axis,)), bands))
        return builder.add(ops.Maximum(), bands, least)

    return rewrite(graph, floored) if floors else graph


def _floor(function: Node, seen: Statistics | None) -> float | None:
    """None unless its operand comes near 0, where the function falls further than it does over the whole first step."""
    if seen is None or not 0 <= seen.low < 4 * _STEP * seen.high:
        return None
    points = seen.high * torch.tensor([0, _FLOOR, _STEP], dtype=torch.float64)
    zero, floor, first = function.op.evaluate(points).tolist()
    return float(floor) if floor - zero > first - floor > 0 else None


def _band_axis(spectrum: Node) -> int | None:
    """The one that holds the output channels of the layer before it."""

    def is_channels(node: Node, axis: int) -> bool:
        while node.op.role is not Role.WEIGHTED:
            if not node.inputs or (at := (node.operand_axes(axis) or {}).get(0)) is None:
                return False
            node, axis = node.inputs[0], at
        return axis == channel_axis(node)

    return next((axis for axis, size in enumerate(spectrum.shape) if size != 1 and is_channels(spectrum, axis)), None)
