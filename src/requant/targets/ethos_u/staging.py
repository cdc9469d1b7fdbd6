"""Keep the input of a large convolution in SRAM, where working memory is DRAM and the SRAM only a cache.

The chip reads a layer's input again for every block of output channels. From DRAM, that takes several times as long
as the arithmetic of a 1x1 or strided layer. Vela gives the SRAM to weight buffers first.
So such a layer is cut into shares of its output channels, whose buffers leave room for the input. An input that is
too large even then, or that starts in DRAM, is copied in bands of rows. The RESCALE and the activation are cut with
the layer, so that they stay fused, and each piece writes straight into the joined result. No integer changes.
A small input that would be read in short bursts is copied whole.

With int16 tensors between weight buffers, Vela's allocator searches long and may fail. So an int16 layer is cut only
into bands of tokens, and only if its input cannot be kept whole.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import pairwise

from requant.ir import Graph, Input, Node
from requant.ir.types import with_size
from requant.targets.ethos_u.edges import way_in
from requant.targets.ethos_u.planes import BURST_RUN, Planes, unshaped
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8, I32, I48
from requant.targets.tosa.lower.emitter import Emitter

_BRICK = 16  # Vela keeps a tensor in its fast format only if it is cut at multiples of this many channels.
# About this many output channels share one reading of the input, and as many positions one of weights.
_BLOCK = 32
_DEEP_BLOCK = 48  # The channels of the block that Vela most often takes.
_DRAM_BYTES_PER_CYCLE = 3.2  # What Vela's estimates show for its usual DRAM systems.
_BURST = 128  # The bytes of one read from DRAM.
# Parts of the cache: the largest input that Vela keeps there unasked, and the largest band.
_KEPT, _BAND = 0.42, 0.55
_BUFFER = 0.4  # The part of the rest for each of two weight buffers.
_FEWEST_FETCHED = 4096  # The bytes of an input below which a copy does not pay for its start.
_TRIMMED = 0.95  # A slice that keeps this share of a large tensor drops only what no window reaches.
_MARGIN = 1.2  # The estimates are rough, so a cut must promise this much.


@dataclass(frozen=True)
class _Cut:
    axis: int  # Of the bands.
    bands: int
    share: int  # Output channels in a piece.
    copied: bool


def stage_in_sram(graph: Graph, chip: Chip, cache: int) -> Graph:
    """`cache` is the SRAM's bytes."""
    cuts = {
        node: cut
        for node in graph.operations
        if isinstance(node.op, tosa.Conv2d) and (cut := _choose(graph, node, cache, chip.macs))
    }
    fetched = {
        x for x in graph.inputs.values() if _is_read_in_scraps(graph, x, chip, cuts) and x.type.bytes <= _KEPT * cache
    }
    if not cuts and not fetched:
        return graph
    emit = Emitter(chip)
    grids: dict[Node, list[list[Node]]] = {}

    def visit(node: Node, operands: list[Node]) -> Node:
        if node.inputs and (x := node.inputs[0]) in fetched:
            bricks = emit.reshape(operands[0], (1, 1, x.type.size // _BRICK, _BRICK))
            operands[0] = emit.reshape(emit.copied(bricks), x.shape)
        if node in cuts:
            grids[node] = _convolutions(emit, node, cuts[node], *operands)
        elif node.inputs and node.inputs[0] in grids and _follows(graph, node, cuts[node.inputs[0]]):
            cuts[node] = cuts[node.inputs[0]]
            grids[node] = [_applied(emit, node, band, operands[1:]) for band in grids[node.inputs[0]]]
        else:
            return emit.copy(node, operands)
        if sum(map(len, grids[node])) == 1:
            return grids.pop(node)[0][0]
        if node.dtype is I48:  # It cannot be joined, and need not be: only its RESCALE reads it.
            return emit.copy(node, operands)
        return emit.concat([emit.concat(band, 3) for band in grids[node]], cuts[node].axis)

    return emit.transform(graph, visit)


def _is_read_in_scraps(graph: Graph, x: Node, chip: Chip, cuts: Container[Node]) -> bool:
    """Whether an input's one reader takes a few bytes of each burst, so that a copy of the whole is faster."""
    if x.dtype is not I8 or x.type.size < _FEWEST_FETCHED or x.type.size % _BRICK:
        return False
    if graph.uses(x) != 1 or x in graph.results:
        return False
    (reader,) = graph.readers[x]
    if isinstance(reader.op, tosa.Reshape):
        return _is_read_in_scraps(graph, reader, chip, cuts)
    if isinstance(reader.op, tosa.Transpose):
        return reader.op.order[-1] != x.rank - 1 and not Planes.of(reader, chip)
    shallow = x.shape[-1] != _BRICK and x.shape[-1] < _BURST // 2
    widens = isinstance(reader.op, tosa.Rescale) and reader.dtype is not I8
    return (widens or isinstance(reader.op, tosa.Convolution | tosa.Pool)) and shallow and reader not in cuts


def _choose(graph: Graph, node: Node, cache: int, macs: int) -> _Cut | None:
    x, weight, _ = node.inputs
    # Copies that several layers read would live too long to be kept.
    shared = sum(isinstance(reader.op, tosa.Conv2d) for reader in graph.readers[x]) > 1
    if x.dtype is not I8 and (x.shape[1] > 1 or x.type.bytes <= _BAND * cache or shared):
        return None
    cut = _fitting(graph, node, cache)
    if cut is None or not (cut.copied or cut.share < node.shape[3]):
        return None
    assert isinstance(node.op, tosa.Conv2d)
    if _is_input(x) and cut.bands == 1 and x.shape[3] >= _BRICK and graph.uses(x) == 1:
        return None  # Vela moves that one itself.
    # Strided and shallow reads come in short bursts.
    waste = node.op.stride[1] * (_BURST / x.shape[3] if x.shape[3] < _BRICK else 1)
    direct = waste * x.type.bytes * math.ceil(node.shape[3] / _BLOCK) / _DRAM_BYTES_PER_CYCLE

    arithmetic = node.type.size * weight.data[0].size * (x.dtype.bits // 8) / macs
    # A cut layer's result is written, and read again by an addition that would have been fused.
    moved = max(cut.bands * weight.type.size, cut.copied * node.type.size * 2)
    # A tensor that is reshaped, or sliced along its width, is copied 16 channels in a burst.
    plain = not _is_input(x) and (isinstance(x.op, tosa.Reshape) or (cut.axis == 2 and cut.bands > 1))
    copy = cut.copied * (x.type.size * _BURST / _BRICK if plain else x.type.bytes)
    staged = copy / _DRAM_BYTES_PER_CYCLE + max(arithmetic, moved / _DRAM_BYTES_PER_CYCLE)
    return cut if direct >= _MARGIN * staged else None


def _fitting(graph: Graph, node: Node, cache: int) -> _Cut | None:
    """The fewest pieces whose input and weight buffers fit the cache together."""
    x, weight, _ = node.inputs
    batch, height, width, outputs = node.shape
    axis, size = 1 if height > 1 else 2, x.type.bytes
    # A residual stream lives too long to be kept, and a slice is where its whole is.
    lasting = any(not isinstance(reader.op, tosa.Conv2d) for reader in graph.readers[x])
    copied = size > _KEPT * cache or _is_input(x) or isinstance(x.op, tosa.Slice) or lasting

    bands = math.ceil(size / (_BAND * cache))
    arrives = _is_input(x) or (way_in(x) and x.shape[3] < _BRICK)
    if arrives and size + node.type.size > 3 * cache / 4:
        # Or Vela cascades the layer with the next, in buffers that crowd out the copy.
        bands, copied = max(bands, 2), True
    room = _BUFFER * (cache - size / bands)
    share = outputs if weight.type.size <= 2 * room else int(room * outputs / weight.type.size) // _BRICK * _BRICK
    if share >= (min(_BLOCK, outputs) if x.dtype is I8 else outputs):
        # Whole blocks, so that an input which stays in DRAM all the same is read no more often.
        share = share if share == outputs or share < _DEEP_BLOCK else share // _DEEP_BLOCK * _DEEP_BLOCK
    else:
        # Weights that are not buffered are read once for every block of positions, so a band is one block.
        bands, share, copied = max(bands, math.ceil(height * width / _BLOCK)), outputs, True
    assert isinstance(node.op, tosa.Conv2d)
    # No band may lie in the padding alone.
    padded = max(node.op.pad[2 * axis - 2 : 2 * axis]) > (weight.shape[axis] - 1) * node.op.dilation[axis - 1]
    if batch > 1 or bands > node.shape[axis] or (bands > 1 and padded):
        return None
    return _Cut(axis, bands, share, copied)


def _convolutions(emit: Emitter, node: Node, cut: _Cut, x: Node, weight: Node, bias: Node) -> list[list[Node]]:
    assert isinstance(node.op, tosa.Conv2d)
    axis, op = cut.axis, node.op
    stride, reach = op.stride[axis - 1], (weight.shape[axis] - 1) * op.dilation[axis - 1] + 1
    shares = [
        [emit.constant(whole.data[start : start + cut.share], dtype=whole.dtype) for whole in (weight, bias)]
        for start in range(0, node.shape[3], cut.share)
    ]
    grid = []
    for first, end in pairwise(-(-node.shape[axis] * index // cut.bands) for index in range(cut.bands + 1)):
        start = first * stride - op.pad[2 * axis - 2]
        stop = start + (end - first - 1) * stride + reach
        sides = max(-start, 0), max(stop - x.shape[axis], 0)
        pad = (*sides, *op.pad[2:]) if axis == 1 else (*op.pad[:2], *sides)
        band = _copy(emit, x, axis, start + sides[0], stop - sides[1]) if cut.copied else x
        grid.append([emit.add(replace(op, pad=pad), band, *constants) for constants in shares])
    return grid


def _copy(emit: Emitter, x: Node, axis: int, start: int, stop: int) -> Node:
    """Rows of x, by an operator that Vela does not remove. An input is read as bricks, which makes long bursts.

    Planes become pixels on their way.
    """
    shape, row = with_size(x.shape, axis, stop - start), x.type.size // x.shape[axis]
    if shape == x.shape and isinstance(x.op, tosa.Slice) and x.type.size >= _TRIMMED * (whole := x.inputs[0]).type.size:
        # Slicing the whole would put it in a format that all its readers fetch in short bursts. A minimum keeps this
        # copy apart from another reader's.
        return emit.add(x.op, emit.extreme("MINIMUM", whole, emit.scalar(x.dtype.bounds[1], whole, x.dtype)))
    planes = Planes.of(unshaped(x), emit.chip)
    if planes and axis == 1 and x.shape[0] == 1 and row % planes.channels == 0:
        pixels = row // planes.channels
        if band := planes.as_pixels(emit, BURST_RUN, start * pixels, stop * pixels):
            return emit.reshape(band, shape)
    if _is_input(x) and row % _BRICK == 0 and math.prod(x.shape[:axis]) == 1:
        x, axis = emit.reshape(x, (1, x.shape[axis], row // _BRICK, _BRICK)), 1
    return emit.reshape(emit.copied(emit.slice(x, axis, start, stop)), shape)


def _is_input(x: Node) -> bool:
    return isinstance(unshaped(x).op, Input)


def _follows(graph: Graph, node: Node, cut: _Cut) -> bool:
    """Not a RESCALE that widens: that belongs to its reader.

    Nor the activation of int16 tokens in shares. If the next layer takes bands of them, Vela charges each share for
    writing the whole result, which costs far more than a pass of its own.
    """
    x = node.inputs[0]
    if isinstance(node.op, tosa.Rescale):
        return x.dtype in (I32, I48)
    apart = x.dtype is not I8 and x.shape[1] == 1 and cut.share < x.shape[3]
    return isinstance(node.op, tosa.Clamp | tosa.Table) and graph.uses(x) == 1 and not apart


def _applied(emit: Emitter, node: Node, shares: list[Node], constants: list[Node]) -> list[Node]:
    results, start = [], 0
    for x in shares:
        op, own = node.op, slice(start, start := start + x.shape[3])
        if isinstance(op, tosa.Rescale) and len(op.shifts) > 1:
            op = replace(op, multipliers=op.multipliers[own], shifts=op.shifts[own])
        results.append(emit.add(op, x, *constants))
    return results
