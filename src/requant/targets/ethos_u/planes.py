"""Move a few channels between planes and pixels on the multiply-accumulate array. No integer changes.

The chip transposes three channels as slowly as sixteen, and one byte in each access to memory. But planes are also an
image, [channels, pixels / run, run], and a kernel as tall as that, with a single 1 for each output, gives `run` whole
pixels at each position: NHWC. It reads and writes long bursts, and Vela fuses a change of sign into it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from requant.ir import Graph, Input, Node
from requant.numerics.encoding import Array
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8, I32, I48
from requant.targets.tosa.lower.emitter import Emitter, rewritten

BURST_RUN = 16
# The bytes of a pixel up to which this is faster than a transpose, into pixels and into planes.
_MOST_READ, _MOST_WRITTEN = 8, 4
_FEWEST_CODES = 512
_RUNS = range(3, 17)
_WIDEST = 2**15  # Vela cuts a much wider layer into thousands.
_LONGEST_TRANSPOSED = 2**14  # Ethos-U55 refuses much longer axes.


def best_run(chip: Chip, *, in_dram: bool) -> int | None:
    """In bytes. Only a whole brick is read from DRAM in long bursts. Ethos-U85 writes no more than one that way.

    None for the smallest chips, which give a layer's results more slowly than they transpose.
    """
    if in_dram:
        return BURST_RUN
    return None if chip.macs < 128 else 8 if chip.u55_backend else 4


def transpose_by_convolution(graph: Graph, chip: Chip, run_bytes: int) -> Graph:
    """`run_bytes` of a plane are best moved together."""

    def rule(emit: Emitter, node: Node) -> Node | None:
        if (planes := Planes.of(node, chip)) and (moved := planes.as_pixels(emit, run_bytes)):
            return emit.reshape(moved, node.shape)
        # Ethos-U85 has the layer before write its result transposed.
        return _at_an_edge(emit, node, run_bytes) if chip.u55_backend and node.name in edges else None

    ends = {unshaped(x) for x in graph.results}
    edges = {x.name for x in graph.operations if x in ends or isinstance(unshaped(x.inputs[0]).op, Input)}
    return rewritten(graph, chip, rule)


def unshaped(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, tosa.Reshape) else x


@dataclass(frozen=True)
class Planes:
    """A tensor that lies as [channels, pixels], and is wanted as [pixels, channels]."""

    codes: Node
    channels: int
    pixels: int

    @classmethod
    def of(cls, transpose: Node, chip: Chip) -> Planes | None:
        if (sizes := _swapped(transpose)) is None:
            return None
        few = sizes[0] * transpose.dtype.bits <= 8 * _MOST_READ
        return cls(transpose.inputs[0], *sizes) if few and sizes[1] >= _fewest_pixels(chip) else None

    def as_pixels(self, emit: Emitter, run_bytes: int, start: int = 0, stop: int | None = None) -> Node | None:
        """Those from `start` to `stop`, in some shape. None if no run divides them."""
        stop = stop or self.pixels
        if not (run := _run(self.codes, math.gcd(self.pixels, start, stop), run_bytes)):
            return None
        image = emit.reshape(self.codes, (1, self.channels, self.pixels // run, run))
        ones = np.eye(self.channels * run).reshape(self.channels, run, self.channels, 1, run).swapaxes(0, 1)
        pieces = (
            emit.slice(image, 2, first, min(first + _WIDEST, stop // run))
            for first in range(start // run, stop // run, _WIDEST)
        )
        return emit.concat([_selected(emit, piece, ones.reshape(-1, *ones.shape[2:])) for piece in pieces], 2)


def _at_an_edge(emit: Emitter, node: Node, run_bytes: int) -> Node | None:
    """One layer for each of a few planes. Otherwise one exchange of two axes, where Vela would make two of three."""
    x = node.inputs[0]
    if (sizes := _swapped(node)) is None or sizes[0] * sizes[1] < _FEWEST_CODES or not emit.is_private(x):
        return None
    pixels, channels = sizes
    run = _run(x, pixels, run_bytes)
    few = channels * x.dtype.bits <= 8 * _MOST_WRITTEN
    if run and few and _fewest_pixels(emit.chip) <= pixels <= run * _WIDEST:
        row = emit.reshape(x, (1, 1, pixels // run, run * channels))
        ones = np.eye(run * channels).reshape(run, channels, 1, 1, -1)
        return emit.reshape(emit.concat([_selected(emit, row, ones[:, i]) for i in range(channels)], 1), node.shape)
    if sum(size > 1 for size in x.shape) > 2 and max(sizes) <= _LONGEST_TRANSPOSED:
        return emit.reshape(emit.transpose(emit.reshape(x, (1, 1, *sizes)), (0, 1, 3, 2)), node.shape)
    return None


def _swapped(node: Node) -> tuple[int, int] | None:
    """The operand as a matrix, if `node` is the transpose of that."""
    if not isinstance(node.op, tosa.Transpose) or node.dtype is I32:
        return None
    shape = node.inputs[0].shape
    moved = [axis for axis in node.op.order if shape[axis] > 1]
    if moved == sorted(moved) or moved != sorted(moved, key=lambda axis: (axis < moved[0], axis)):
        return None
    return math.prod(shape[: moved[0]]), math.prod(shape[moved[0] :])


def _fewest_pixels(chip: Chip) -> int:
    """Fewer do not pay for the weights."""
    return 2048 if chip.u55_backend else 256


def _run(x: Node, pixels: int, run_bytes: int) -> int | None:
    best = 8 * run_bytes // x.dtype.bits
    return min((run for run in _RUNS if pixels % run == 0), key=lambda run: abs(run - best), default=None)


def _selected(emit: Emitter, x: Node, ones: Array) -> Node:
    bias = emit.constant(np.zeros(len(ones)), dtype=I32 if x.dtype is I8 else I48)
    total = emit.add(tosa.Conv2d(), x, emit.constant(ones, dtype=I8), bias)
    return emit.rescale(total, 1, x.dtype, bound=2**15)
