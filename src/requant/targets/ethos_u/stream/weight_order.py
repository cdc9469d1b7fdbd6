"""The order in which each chip takes a layer's weights.

An order is an array of flat indices into [outputs, rows, columns, inputs], one for each weight of a stream.
The zeros that fill a block or a group of taps have the index just past the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import Hardware

_SUBKERNEL = 8  # The most rows and columns, dilated, that the array covers at once.
_GROUP = 8  # Input channels.
_SHARE = 4  # The outputs that each of Ethos-U85's decoders takes in turn.

Tap = tuple[int, int] | None  # A row and a column, or padding.


@dataclass(frozen=True)
class Layout:
    """Everything that the order depends on."""

    hardware: Hardware
    shape: tuple[int, int, int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    input_bits: int
    block_depth: int  # Outputs.
    depthwise: bool
    part_kernel: bool  # Taps vary faster than groups of inputs.
    microblock_depth: int  # Outputs.
    sparse: bool = False
    fast: bool = False


def orders(layout: Layout) -> list[Array]:
    """One for each weight stream. Ethos-U65's second core may have none."""
    size, streams = math.prod(layout.shape), layout.hardware.weight_streams
    indices = np.arange(size, dtype=np.int32).reshape(layout.shape)
    if not layout.hardware.u85:  # The cores take alternate outputs.
        depths = [(layout.block_depth + streams - 1 - core) // streams for core in range(min(streams, len(indices)))]
        return [np.concatenate([*_u55(layout, indices[core::streams], depth)]) for core, depth in enumerate(depths)]
    shares = np.concatenate([*_u85(layout, indices)], axis=1)
    if not layout.fast:
        return list(shares)
    # The fast format has one stream, in which the decoders' shares take turns.
    turn = layout.microblock_depth * _u85_depths(layout)[1] * _u85_tap_multiple(layout) // streams
    return [shares.reshape(streams, -1, turn).transpose(1, 0, 2).ravel()]


def _gathered(layout: Layout, block: Array, taps: list[Tap], outputs: int, inputs: int) -> Array:
    """[outputs, taps, inputs] of a block, each axis padded to a multiple of the number given."""
    count, _, columns, depth = block.shape
    shape = count + -count % outputs, len(taps), depth + -depth % inputs
    padded = np.full(shape, math.prod(layout.shape), np.int32)
    real = {place: tap[0] * columns + tap[1] for place, tap in enumerate(taps) if tap}
    padded[:count, list(real), :depth] = block.reshape(count, -1, depth)[:, list(real.values())]
    return padded


def _subkernels(layout: Layout, axis: int) -> list[range]:
    size, step = layout.shape[1 + axis], _SUBKERNEL // layout.dilation[axis]
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _u55(layout: Layout, indices: Array, block_depth: int) -> Iterator[Array]:
    wide, microblock = layout.input_bits == 16, layout.microblock_depth
    depth = 16 if layout.part_kernel or wide else 32
    multiple = 4 if layout.depthwise else (2 if wide else 4) if layout.part_kernel else 1
    parts = product(_subkernels(layout, 0), _subkernels(layout, 1))
    subkernels: list[list[Tap]] = [[*product(y, x), *[None] * (-len(y) * len(x) % multiple)] for y, x in parts]
    for first, start in product(range(0, len(indices), block_depth), range(0, indices.shape[3], depth)):
        block = indices[first : first + block_depth, ..., start : start + depth]
        for taps in subkernels:
            group = 1 if layout.depthwise else _GROUP
            padded = _gathered(layout, block, taps, microblock, group if multiple > 1 else depth)
            # Microblocks, their outputs, taps, groups, their inputs.
            axes = padded.reshape(-1, microblock, len(taps), padded.shape[2] // group, group)
            yield axes.transpose((3, 0, 2, 1, 4) if layout.part_kernel else (0, 2, 3, 1, 4)).ravel()


def _u85_depths(layout: Layout) -> tuple[int, int]:
    """The inputs of a block and of a microblock."""
    if layout.depthwise:
        return 1, 1
    if layout.part_kernel:
        return 16, 8 if layout.input_bits == 16 and not layout.sparse else 16
    if layout.sparse:
        return (128, 128) if layout.input_bits == 8 else (64, 64)
    return (32, 32) if layout.hardware.macs <= 256 and layout.microblock_depth == 16 else (64, 64)


def _u85_tap_multiple(layout: Layout) -> int:
    if layout.part_kernel and layout.input_bits == 8 and not layout.sparse:
        return 5
    return 10 if layout.part_kernel or layout.depthwise else 1


def _u85_taps(layout: Layout, rows: range, columns: range) -> list[Tap]:
    """Each phase of the stride in turn, with every second row backwards."""
    multiple, macs = _u85_tap_multiple(layout), layout.hardware.macs
    down, across = layout.stride if multiple > 1 else (1, 1)
    taps: list[Tap] = [
        (row, column)
        for y, x in product(range(down), range(across))
        for index, row in enumerate(rows[y::down])
        for column in columns[x::across][:: -1 if index % 2 else 1]
    ]
    idle = 0 if not layout.depthwise or (layout.input_bits == 8 and macs <= 256) else 2 if macs <= 512 else 6
    groups = (taps[start : start + multiple] for start in range(0, len(taps), multiple))
    return [tap for group in groups for tap in group + [None] * (multiple + idle - len(group))]


def _u85(layout: Layout, indices: Array) -> Iterator[Array]:
    """Each piece has a row for each decoder."""
    streams, microblock, (depth, inputs) = layout.hardware.weight_streams, layout.microblock_depth, _u85_depths(layout)
    group = 1 if layout.depthwise else 2 * _GROUP if layout.sparse else _GROUP
    subkernels = [_u85_taps(layout, y, x) for x in _subkernels(layout, 1) for y in _subkernels(layout, 0)]
    starts = range(0, indices.shape[3], depth)
    for index, first in enumerate(range(0, len(indices), layout.block_depth)):
        for start, taps in product(reversed(starts) if index % 2 else starts, subkernels):
            block = indices[first : first + layout.block_depth, ..., start : start + depth]
            padded = _gathered(layout, block, taps, microblock, inputs)
            turns, groups = microblock // (streams * _SHARE), inputs // group
            parts = padded.reshape(-1, turns, streams, _SHARE, len(taps), padded.shape[2] // inputs, groups, group)
            yield parts.transpose(2, 5, 0, 4, 6, 1, 3, 7).reshape(streams, -1)
