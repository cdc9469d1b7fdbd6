"""Keep a constant's infinities out of arithmetic, since no encoding holds them.

`f(where(mask, inf, x))` becomes `where(mask, f(inf), f(x))`, one operator after another, until `f(inf)` is finite. An
infinity that stays is then only ever selected, and saturates. One pass lifts one sign out of each value.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, Graph, Node, Role
from requant.ir.graph import tensor_of
from requant.simplify.folding.broadcast import widened
from requant.simplify.support.edit import is_plain, scalar

# What stands in for an operand that is computed at run time.
_PROBES = -3.0, 0.0, 0.5


@dataclass(frozen=True)
class _Infinite:
    """`level` where `mask`, and elsewhere `rest`. Both nodes broadcast against the value."""

    mask: Node
    level: float
    rest: Node


def lift_infinities(graph: Graph) -> Graph:
    builder = Builder(graph.stage)
    found: dict[Node, _Infinite] = {}
    changed = False

    def visit(node: Node, inputs: list[Node]) -> Node:
        nonlocal changed
        given = [
            found.get(old) or _of_constant(builder, new, node) for old, new in zip(node.inputs, inputs, strict=True)
        ]
        if not any(given):
            return builder.copy(node, inputs)
        if node.op.role is Role.SELECTS and not isinstance(node.op, ops.Clamp):
            if selected := _selected(builder, node, inputs, given):
                found[node] = selected
            return builder.copy(node, inputs)
        index, x = next((index, x) for index, x in enumerate(given) if x)
        if (level := _level_after(node, inputs, index, x.level)) is None:
            return builder.copy(node, inputs)
        changed = True
        rest = builder.add(node.op, *inputs[:index], x.rest, *inputs[index + 1 :])
        if np.isinf(level):
            found[node] = _Infinite(x.mask, level, rest)
        filled = builder.constant(np.full((1,) * node.rank, level), dtype=node.dtype)
        return widened(builder, builder.add(ops.Where(), x.mask, filled, rest), node)

    result = builder.transform(graph, visit)
    return result if changed else graph


def _of_constant(builder: Builder, x: Node, reader: Node) -> _Infinite | None:
    """Arithmetic with one infinite number is left alone: that is a test for overflow."""
    if reader.op.role is Role.WEIGHTED or not (is_plain(x) and x.is_real and np.isinf(x.data).any()):
        return None
    if scalar(x) is not None and reader.op.role is not Role.SELECTS:
        return None
    level, finite = float(x.data[np.isinf(x.data)][0]), x.data[np.isfinite(x.data)]
    rest = np.where(x.data == level, finite[0] if finite.size else 1, x.data)  # No range grows by it.
    return _Infinite(builder.constant(x.data == level), level, builder.constant(rest))


def _selected(builder: Builder, node: Node, inputs: list[Node], given: list[_Infinite | None]) -> _Infinite | None:
    """The same selection, of the masks and of the rests."""
    if not isinstance(node.op, ops.Move | ops.Where) or isinstance(node.op, ops.Pad):
        return None
    level = next(x.level for x in given if x)
    masks, rests = list(inputs), list(inputs)
    for index, (operand, x) in enumerate(zip(inputs, given, strict=True)):
        if operand.is_real:
            x = (
                x
                if x and x.level == level
                else _Infinite(builder.constant(np.full((1,) * operand.rank, False)), level, operand)
            )
            masks[index], rests[index] = (widened(builder, part, operand) for part in (x.mask, x.rest))
    filled = [index for index, x in enumerate(inputs) if x.is_real and scalar(x) == level]
    if isinstance(node.op, ops.Where) and filled:
        return _Infinite(builder.add(node.op, *masks), level, rests[3 - filled[0]])
    return _Infinite(builder.add(node.op, *masks), level, builder.add(node.op, *rests))


def _level_after(node: Node, inputs: list[Node], index: int, level: float) -> float | None:
    """The one number that an elementwise operator makes of `level`, whatever its other operands hold."""
    if not isinstance(node.op, ops.Elementwise) or isinstance(node.op, ops.Cast):
        return None
    if isinstance(node.op, ops.Compare) and not any(x.is_constant for x in inputs):  # Both may be infinite.
        return None
    results = []
    for probe in _PROBES:
        operands = [tensor_of(x) if x.is_constant else torch.tensor(probe) for x in inputs]
        results.append(node.op.evaluate(*operands[:index], torch.tensor(level), *operands[index + 1 :]).flatten())
    first = results[0][0]
    return float(first) if (torch.cat(results) == first).all() else None
