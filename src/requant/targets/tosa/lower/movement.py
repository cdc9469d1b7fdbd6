"""Operators that move codes."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Node
from requant.ir.types import with_size
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I32
from requant.targets.tosa.lower.emitter import Emitter, lowers

# Up to this many runs of constant indices, slices are cheaper than GATHER.
_FEW_RUNS = 8
# Ethos-U85 counts a transfer's rows in 16 bits, and Vela lets the count wrap.
_MOST_INDICES = 2**16 - 16


@lowers(ops.Reshape)
def reshape(emit: Emitter, node: Node, op: ops.Reshape, x: Node) -> Node:
    return emit.reshape(x, node.shape)


@lowers(ops.Permute)
def permute(emit: Emitter, node: Node, op: ops.Permute, x: Node) -> Node:
    return emit.transpose(x, op.order)


@lowers(ops.Slice)
def slice_(emit: Emitter, node: Node, op: ops.Slice, x: Node) -> Node:
    return strided(emit, x, op.axis, op.start, node.shape[op.axis], op.step)


def strided(emit: Emitter, x: Node, axis: int, start: int, count: int, step: int) -> Node:
    """TOSA's SLICE has no step: cut the axis into rows of `step`, and take one column."""
    if step == 1 or count == 1:
        return emit.slice(x, axis, start, start + count)
    column = min(start, step - 1)
    first = start - column
    rows = emit.slice(x, axis, first, min(first + count * step, x.shape[axis]))
    rows = emit.around(emit.pad(rows, axis, 0, count * step - rows.shape[axis], 0), axis)
    before, _, after = rows.shape
    picked = emit.slice(emit.reshape(rows, (before, count, step * after)), 2, column * after, (column + 1) * after)
    return emit.reshape(picked, with_size(x.shape, axis, count))


@lowers(ops.Concat)
def concat(emit: Emitter, node: Node, op: ops.Concat, *parts: Node) -> Node:
    return emit.concat(parts, op.axis)


@lowers(ops.Pad)
def pad(emit: Emitter, node: Node, op: ops.Pad, x: Node) -> Node:
    code = int(node.encoding.quantize(np.array(op.value)) if node.is_real else op.value)
    if code and x.rank <= 4:
        return emit.add(tosa.Pad(op.amounts, code), x)
    for axis, (before, after) in enumerate(op.amounts):
        x = emit.pad(x, axis, before, after, code)
    return x


@lowers(ops.Expand)
def expand(emit: Emitter, node: Node, op: ops.Expand, x: Node) -> Node:
    return expanded(emit, x, node.shape)


def expanded(emit: Emitter, x: Node, shape: tuple[int, ...]) -> Node:
    if x.is_constant:
        return emit.constant(np.broadcast_to(x.data, shape).copy(), dtype=x.dtype)
    for axis in reversed(range(x.rank)):
        if x.shape[axis] != shape[axis]:
            tiled = emit.add(tosa.Tile((1, shape[axis], 1)), emit.around(x, axis))
            x = emit.reshape(tiled, with_size(x.shape, axis, shape[axis]))
    return x


@lowers(ops.Flip)
def flip(emit: Emitter, node: Node, op: ops.Flip, x: Node) -> Node:
    if x.dtype is I32 and not emit.chip.wide_reverse:
        return _picked(emit, x, op.axis, list(reversed(range(x.shape[op.axis]))))
    return emit.reshape(emit.add(tosa.Reverse(1), emit.around(x, op.axis)), node.shape)


def _needs_gather(node: Node, bits: int, chip: Chip) -> str | None:
    constant = isinstance(node.op, ops.Gather) and node.inputs[1].is_constant
    if chip.gathers or constant:
        return None
    return f"{chip.name} has no GATHER, so it cannot look up by run-time indices"


@lowers(ops.Gather, limit=_needs_gather)
def gather(emit: Emitter, node: Node, op: ops.Gather, x: Node, indices: Node) -> Node:
    axis = op.axis
    if indices.is_constant and (not emit.chip.gathers or np.count_nonzero(np.diff(indices.data) != 1) < _FEW_RUNS):
        return _picked(emit, x, axis, indices.data.tolist())
    # GATHER copies whole rows, so the axis goes first: the fewest and longest copies.
    rows = emit.transpose(emit.around(x, axis), (1, 0, 2))
    count, before, after = rows.shape
    found = _looked_up(emit, emit.reshape(rows, (1, count, before * after)), indices)
    return emit.reshape(emit.transpose(emit.reshape(found, (*indices.shape, before, after)), (1, 0, 2)), node.shape)


def _looked_up(emit: Emitter, table: Node, indices: Node) -> Node:
    count = indices.type.size
    indices = emit.reshape(indices, (1, count))
    runs = (emit.slice(indices, 1, at, min(at + _MOST_INDICES, count)) for at in range(0, count, _MOST_INDICES))
    return emit.concat([emit.add(tosa.Gather(), table, run) for run in runs], 1)


def _picked(emit: Emitter, x: Node, axis: int, indices: list[int]) -> Node:
    runs = np.split(np.array(indices), np.flatnonzero(np.diff(indices) != 1) + 1)
    return emit.concat([emit.slice(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)


@lowers(ops.GatherElements, limit=_needs_gather)
def gather_elements(emit: Emitter, node: Node, op: ops.GatherElements, x: Node, indices: Node) -> Node:
    """One list of places: Vela makes a batch of lists a transfer that the stream check cannot follow.

    The axis goes first, so that an index that is out of range stays so.
    """
    table, places = emit.transpose(emit.around(x, op.axis), (1, 0, 2)), emit.around(indices, op.axis)
    _, before, after = table.shape
    if (rows := before * after) > 1:
        starts = emit.constant(np.arange(rows).reshape(before, 1, after), dtype=I32)
        places = emit.binary("ADD", emit.mul(places, emit.scalar(rows, places)), starts)
    return emit.reshape(_looked_up(emit, emit.reshape(table, (1, x.type.size, 1)), places), node.shape)


@lowers(ops.Resize)
def resize(emit: Emitter, node: Node, op: ops.Resize, x: Node) -> Node:
    """Legalization leaves only enlargements by whole factors, with pixel centres aligned."""
    rows, columns = (node.shape[axis] // x.shape[axis] for axis in (1, 2))
    if op.mode == "nearest" and not (rows == columns and rows in (2, 4) and min(x.shape[1:3]) > 1):
        batch, height, width, channels = x.shape
        spread = emit.reshape(x, (batch * height, 1, width, 1, channels))
        return emit.reshape(expanded(emit, spread, (batch * height, rows, width, columns, channels)), node.shape)
    scale, offset, border = (2 * rows, 2, 2 * columns, 2), (1 - rows, 1 - columns), (rows - 1, columns - 1)
    if op.mode == "nearest":  # Ethos-U55 takes no batch here, so the images lie one above another.
        stacked = emit.reshape(x, (1, x.shape[0] * x.shape[1], *x.shape[2:]))
        return emit.reshape(emit.add(tosa.Resize(scale, offset, border, "NEAREST"), stacked), node.shape)
    # RESIZE knows no zero point: its weights sum to `gain`, and the codes are only requantized afterwards.
    given, gain = node.inputs[0].encoding, 4 * rows * columns
    total = emit.add(tosa.Resize(scale, offset, border, "BILINEAR"), x)
    codes = emit.rescale(total, 1 / gain, x.dtype, bound=gain << x.dtype.bits)
    return emit.encode(codes, given.scale, node.encoding, input_zp=given.zero_point)
