"""Fold a Pad into the window of the convolution or pool that reads it, also across a reshape or permute."""

from __future__ import annotations

import math
from dataclasses import replace

from requant import ops
from requant.ir import Builder, Node
from requant.simplify.support.axes import is_view

Amounts = tuple[tuple[int, int], ...]


def merge_pads(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if isinstance(node.op, ops.Pad) and isinstance(x.op, ops.Pad) and node.op.value == x.op.value:
        return builder.add(replace(node.op, amounts=_sum(node.op.amounts, x.op.amounts)), x.inputs[0])
    return None


def fold_padding(builder: Builder, node: Node) -> Node | None:
    op, x = node.op, node.inputs[0]
    if not isinstance(op, ops.Conv | ops.AvgPool | ops.MaxPool) or op.channels_last:
        return None
    pad = x.inputs[0] if is_view(x) else x
    if not isinstance(pad.op, ops.Pad):
        return None
    amounts = pad.op.amounts if pad is x else _seen_through(x, pad.op.amounts)
    if amounts is None or any(map(any, amounts[:2])):
        return None
    rows, columns = _sum(op.window.padding, amounts[2:])
    window, value, inner = replace(op.window, padding=(rows, columns)), pad.op.value, pad.inputs[0]
    # Every window of a pool must hold a real element.
    overlaps = window.dilation == (1, 1) and max(rows) < window.kernel[0] and max(columns) < window.kernel[1]
    if isinstance(op, ops.MaxPool):
        exact = overlaps and value <= _lowest(inner)
    elif isinstance(op, ops.AvgPool):
        exact = overlaps and value == 0 and (op.counts_padding or not op.window.padded)
        op = replace(op, counts_padding=True)
    else:
        exact = value == 0
    if not exact:
        return None
    if pad is not x:
        shape = tuple(size - sum(amount) for size, amount in zip(x.shape, amounts, strict=True))
        inner = builder.add(x.op.resized(shape), inner)
    return builder.add(replace(op, window=window), inner, *node.inputs[1:])


def _seen_through(view: Node, amounts: Amounts) -> Amounts | None:
    moved = {view.result_axis(axis): pair for axis, pair in enumerate(amounts) if any(pair)}
    return None if None in moved else tuple(moved.get(axis, (0, 0)) for axis in range(view.rank))


def _sum(first: Amounts, second: Amounts) -> Amounts:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True))


def _lowest(node: Node) -> float:
    """A number that no element is below. Padding with the lowest float counts as padding with -inf."""
    while is_view(node) or isinstance(node.op, ops.MaxPool | ops.Slice):
        node = node.inputs[0]
    return max(node.op.low if isinstance(node.op, ops.Clamp) else -math.inf, -3.4e38)
