"""Everything that runs on the multiply-accumulate array: convolutions, linear layers and pools."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from requant import ops
from requant.ir import Node
from requant.numerics.encoding import Array, Encoding
from requant.ops import Window
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import MAX_DILATION, MAX_STRIDE
from requant.targets.tosa.dialect import I8, I32, I48
from requant.targets.tosa.lower.dilation import by_phases, gains_from_phases
from requant.targets.tosa.lower.emitter import Emitter, lowers
from requant.targets.tosa.lower.movement import strided

FEW_CHANNELS = 12  # Past this, folding columns into channels gains too little.
_TAPS, _DEPTH = 4, 8  # What the array takes in one step.

Item = TypeVar("Item")


@dataclass(frozen=True)
class Filter:
    """A layer's integers. `weights` is [outputs, height, width, inputs]; a depthwise layer has one input."""

    weights: Array
    bias: Array
    steps: Array  # What one unit of each output's accumulator stands for.
    window: Window
    depthwise: bool = False

    @classmethod
    def of(cls, node: Node, weights: Array, window: Window, depthwise: bool = False) -> Filter:
        bias = node.inputs[2]
        return cls(weights, bias.data, bias.encoding.scales, window, depthwise)

    @classmethod
    def summing(cls, channels: int, window: Window, step: float) -> Filter:
        ones = np.ones((channels, *window.kernel, 1), np.int8)
        return cls(ones, np.zeros(channels, np.int64), np.array([step]), window, depthwise=True)

    def outputs(self, start: int, stop: int) -> Filter:
        return replace(self, weights=self.weights[start:stop], bias=self.bias[start:stop], steps=self.steps[start:stop])

    def ungrouped(self, groups: int) -> Filter:
        """The layer that reads all channels of its `groups`, with zeros for those of another group."""
        if groups == 1:
            return self
        inputs, blocks = self.weights.shape[3], np.split(self.weights, groups)
        sides = [(index * inputs, (groups - 1 - index) * inputs) for index in range(groups)]
        padded = [np.pad(block, ((0, 0), (0, 0), (0, 0), side)) for block, side in zip(blocks, sides, strict=True)]
        return replace(self, weights=np.concatenate(padded))

    def side_by_side(self, columns: int) -> Filter:
        """The layer that gives `columns` neighbouring columns of the result as channels."""
        (height, width), (down, across) = self.window.kernel, self.window.stride
        extra = (columns - 1) * across
        shifted = [np.pad(self.weights, ((0, 0), (0, 0), (i, extra - i), (0, 0))) for i in range(0, extra + 1, across)]
        window = replace(self.window, kernel=(height, width + extra), stride=(down, columns * across))
        steps = np.tile(self.steps, columns) if len(self.steps) > 1 else self.steps
        return Filter(np.concatenate(shifted), np.tile(self.bias, columns), steps, window)

    def reaching(self, axis: int, size: int) -> Filter:
        """Without the outer taps that read only padding, wherever the window is on an axis of `size`."""
        window = self.window
        taps, (before, after), gap = window.kernel[axis], window.padding[axis], window.dilation[axis]
        travel = (window.positions(axis, size) - 1) * window.stride[axis]
        first = min(max(-((travel - before) // gap), 0), before // gap, taps - 1)
        stop = max(min(-(-(before + size) // gap), taps), taps - after // gap, first + 1)
        if stop - first == taps or (stop - 1) * gap + travel < before:  # TOSA has no window that ends so early.
            return self
        padding = _put(window.padding, axis, (before - first * gap, after - (taps - stop) * gap))
        shorter = replace(window, kernel=_put(window.kernel, axis, stop - first), padding=padding)
        return replace(self, weights=self.weights.take(range(first, stop), 1 + axis), window=shorter)

    def under(self, window: Window) -> Filter:
        weights = self.weights.reshape(len(self.weights), *window.kernel, -1)
        return replace(self, weights=weights, window=window)


def _put(pair: tuple[Item, Item], axis: int, value: Item) -> tuple[Item, Item]:
    return (pair[0], value) if axis else (value, pair[1])


def convolve(emit: Emitter, x: Node, zero_point: int, layer: Filter, result: Encoding) -> Node:
    """The convolution and its RESCALE. Accumulators have 32 bits for int8 inputs and 48 for int16."""
    if max(layer.window.dilation) > MAX_DILATION and not emit.chip.long_dilations:
        layer = layer.reaching(0, x.shape[1]).reaching(1, x.shape[2])
        if gains_from_phases(window := layer.window):
            return by_phases(
                emit, x, zero_point, window, lambda x, near: _convolve(emit, x, zero_point, layer.under(near), result)
            )
    for axis in (1, 0):
        if layer.window.stride[axis] > MAX_STRIDE and not layer.depthwise and layer.window.dilation[axis] == 1:
            x, layer = fold_into_channels(emit, x, zero_point, layer, axis, layer.window.stride[axis])
    sizes = [layer.window.positions(axis, x.shape[1 + axis]) for axis in (0, 1)]
    if columns := _columns_at_once(emit, x, layer):
        shape = (x.shape[0], *sizes, len(layer.weights))
        layer = layer.side_by_side(columns)
        x, layer = fold_into_channels(emit, x, zero_point, layer, 1, layer.window.stride[1])
        return emit.reshape(_convolve(emit, x, zero_point, layer, result), shape)
    return _convolve(emit, x, zero_point, layer, result)


def _columns_at_once(emit: Emitter, x: Node, layer: Filter) -> int:
    """How many columns of the result a layer with its width folded into channels should give; 0 for no folding.

    The array takes 8 input channels and 4 taps in a step, so 3 channels waste most of it.
    """
    window, (_, _, width, channels) = layer.window, x.shape
    if layer.depthwise or window.dilation[1] > 1 or channels > FEW_CHANNELS:
        return 0

    def steps(columns: int) -> float:
        factor, before = columns * window.stride[1], window.padding[1][0]
        kernel = -(-(window.kernel[1] + factor - window.stride[1] + -before % factor) // factor)
        return _steps(window.kernel[0] * kernel, factor * channels, columns * len(layer.weights)) / columns

    # With nothing left over, the folding is a reshape.
    whole = [
        columns
        for columns in range(1, emit.columns + 1)
        if width % (columns * window.stride[1]) == 0 and window.positions(1, width) % columns == 0
    ]
    best = min(whole, key=steps, default=0)
    return best if best and steps(best) < _steps(math.prod(window.kernel), channels, len(layer.weights)) else 0


def _steps(taps: int, inputs: int, outputs: int) -> int:
    return math.ceil(taps / _TAPS) * math.ceil(inputs / _DEPTH) * math.ceil(outputs / _DEPTH)


def _convolve(emit: Emitter, x: Node, zero_point: int, layer: Filter, result: Encoding) -> Node:
    sizes = [layer.window.positions(axis, x.shape[1 + axis]) for axis in (0, 1)]
    window = _reaching_the_end(x, layer.window) if emit.chip.u55_backend else layer.window
    codes = slide(emit, x, window, lambda x, fit: _accumulate(emit, x, zero_point, layer, fit, result))
    return emit.slice(emit.slice(codes, 1, 0, sizes[0]), 2, 0, sizes[1])


def slide(emit: Emitter, x: Node, window: Window, apply: Callable[[Node, Window], Node]) -> Node:
    """Apply an operator under a window that TOSA and the chip take, and keep the positions of the one asked for.

    A stride over 3 becomes a divisor of it: always on Ethos-U55, and on U85 where the extra positions cost less.
    """
    rows, columns = (next(d for d in (MAX_STRIDE, 2, 1) if stride % d == 0) for stride in window.stride)
    taken, chip = replace(window, stride=(rows, columns)), emit.chip
    extra = math.prod(window.stride) // (rows * columns) - 1
    cycles = extra * math.prod(window.kernel) * x.shape[3] * _DEPTH / chip.macs
    single = all(window.positions(axis, x.shape[1 + axis]) == 1 for axis in (0, 1))
    if chip.long_strides and (single or cycles >= chip.long_stride_cycles):
        taken = window
    result = apply(*fitted(emit, x, taken))
    for axis in (0, 1):
        count = window.positions(axis, x.shape[1 + axis])
        result = strided(emit, result, 1 + axis, 0, count, window.stride[axis] // taken.stride[axis])
    return result


def _accumulate(emit: Emitter, x: Node, zero_point: int, layer: Filter, window: Window, result: Encoding) -> Node:
    # Weights that arrived with a zero point span a byte, though not a signed one.
    weight_zp = max(-128 - int(layer.weights.min()), 0) + min(127 - int(layer.weights.max()), 0)
    weights = layer.weights + weight_zp
    if layer.depthwise:
        weights = weights.transpose(1, 2, 0, 3)
    kind = tosa.DepthwiseConv2d if layer.depthwise else tosa.Conv2d
    total = emit.add(
        kind(_sides(window), window.stride, window.dilation, zero_point, weight_zp),
        x,
        emit.constant(weights, dtype=I8),
        emit.constant(layer.bias, dtype=I32 if x.dtype is I8 else I48),
    )
    weight_sums = np.abs(layer.weights, dtype=np.int16).sum((1, 2, 3), dtype=np.int64)
    bounds = weight_sums * (255 if x.dtype is I8 else 2**15) + np.abs(layer.bias)
    return emit.encode(total, layer.steps, result, bound=bounds if len(layer.steps) > 1 else bounds.max())


def _sides(window: Window) -> tosa.Sides:
    return *window.padding[0], *window.padding[1]


def _reaching_the_end(x: Node, window: Window) -> Window:
    """One more window where the last leaves rows over, if that is at most an eighth more work.

    On Ethos-U55, slicing the result is cheaper than slicing x. Vela keeps a sliced tensor in a slow format for all
    its readers, and x is often a residual stream, whose sum could then not be written in place.
    """
    padding = []
    for axis, (before, after) in enumerate(window.padding):
        size, positions = x.shape[1 + axis], window.positions(axis, x.shape[1 + axis])
        left_over = before + size - (positions - 1) * window.stride[axis] - window.reach(axis)
        padding.append((before, window.stride[axis] - left_over if left_over > 0 and positions >= 8 else after))
    return replace(window, padding=(padding[0], padding[1]))


def fitted(emit: Emitter, x: Node, window: Window) -> tuple[Node, Window]:
    """TOSA wants the last window to end on the last row. Drop the padding, then the rows, that none reaches."""
    padding, stride = [], []
    for axis, (before, after) in enumerate(window.padding):
        size, positions = x.shape[1 + axis], window.positions(axis, x.shape[1 + axis])
        after = (positions - 1) * window.stride[axis] + window.reach(axis) - before - size
        x = emit.slice(x, 1 + axis, 0, size + min(after, 0))
        padding.append((before, max(after, 0)))
        stride.append(window.stride[axis] if positions > 1 else 1)
    rows, columns = (gap if taps > 1 else 1 for gap, taps in zip(window.dilation, window.kernel, strict=True))
    return x, Window(window.kernel, (stride[0], stride[1]), (padding[0], padding[1]), (rows, columns))


def fold_into_channels(
    emit: Emitter, x: Node, zero_point: int, layer: Filter, axis: int, factor: int
) -> tuple[Node, Filter]:
    """Make `factor` neighbouring rows (axis 0) or columns (1) into channels, which divides the stride by it.

    For columns that is a reshape. Zero taps bring the kernel and its padding to whole multiples.
    """
    window = layer.window
    positions, before = window.positions(axis, x.shape[1 + axis]), window.padding[axis][0]
    lead = -before % factor
    kernel = -(-(window.kernel[axis] + lead) // factor)
    taps = [(0, 0)] * 4
    taps[1 + axis] = lead, kernel * factor - lead - window.kernel[axis]
    weights = np.pad(layer.weights, taps)

    x = emit.pad(x, 1 + axis, 0, -x.shape[1 + axis] % factor, zero_point)
    batch, height, width, channels = x.shape
    if axis == 1:
        x = emit.reshape(x, (batch, height, width // factor, factor * channels))
        weights = weights.reshape(*weights.shape[:2], kernel, factor * channels)
    else:
        x = emit.transpose(emit.reshape(x, (batch * height // factor, factor, width, channels)), (0, 2, 1, 3))
        x = emit.reshape(x, (batch, height // factor, width, factor * channels))
        weights = weights.reshape(len(weights), kernel, factor, -1, channels).transpose(0, 1, 3, 2, 4)
        weights = weights.reshape(len(weights), kernel, -1, factor * channels)

    stride, before = window.stride[axis] // factor, (before + lead) // factor
    after = max((positions - 1) * stride + kernel - before - x.shape[1 + axis], 0)
    x = emit.slice(x, 1 + axis, 0, max(min(x.shape[1 + axis], (positions - 1) * stride + kernel - before), 1))

    folded = Window(
        _put(window.kernel, axis, kernel),
        _put(window.stride, axis, stride),
        _put(window.padding, axis, (before, after)),
        window.dilation,
    )
    return x, replace(layer, weights=weights, window=folded)


@lowers(ops.Conv)
def conv(emit: Emitter, node: Node, op: ops.Conv, x: Node, weight: Node, _: Node) -> Node:
    groups, zero_point = op.groups, node.inputs[0].encoding.zero_point
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    layer = Filter.of(node, weight.data.transpose(0, 2, 3, 1), op.window, depthwise=inputs == outputs == 1 < groups)
    if layer.depthwise:
        return convolve(emit, x, zero_point, layer, node.encoding)
    # Narrow groups fill the array together. So does a depth multiplier, after which Vela would transpose seven times.
    together = max(_DEPTH // inputs, 1)
    parts = []
    for first in range(0, groups, together):
        last = min(first + together, groups)
        channels = emit.slice(x, 3, first * inputs, last * inputs)
        filters = layer.outputs(first * outputs, last * outputs).ungrouped(last - first)
        parts.append(convolve(emit, channels, zero_point, filters, node.encoding))
    return emit.concat(parts, 3)


@lowers(ops.Linear, ops.ChannelAffine)
def linear(emit: Emitter, node: Node, op: ops.Linear | ops.ChannelAffine, x: Node, weight: Node, _: Node) -> Node:
    """A 1x1 convolution, depthwise for an affine map. Rows lie along the width, where Vela is fastest."""
    weights = weight.data.reshape(weight.shape[0], 1, 1, -1)
    layer = Filter.of(node, weights, Window((1, 1)), depthwise=isinstance(op, ops.ChannelAffine))
    if x.rank != 4 or x.shape[0] != 1 or x.shape[2] == 1:
        x = emit.reshape(x, (1, 1, math.prod(x.shape[:-1]), x.shape[-1]))
    return emit.reshape(convolve(emit, x, node.inputs[0].encoding.zero_point, layer, node.encoding), node.shape)


@lowers(ops.AvgPool)
def average_pool(emit: Emitter, node: Node, op: ops.AvgPool, x: Node) -> Node:
    """A depthwise sum, since AVG_POOL2D rounds to its input's step. That one serves where padding does not count."""
    window, given = op.window, node.inputs[0].encoding
    if op.counts_padding or not window.padded:
        layer = Filter.summing(x.shape[3], window, given.scale / math.prod(window.kernel))
        return convolve(emit, x, given.zero_point, layer, node.encoding)
    x, window = fitted(emit, x, window)
    mean = emit.add(tosa.AvgPool2d(window.kernel, window.stride, _sides(window), given.zero_point, given.zero_point), x)
    return emit.encode(mean, given.scale, node.encoding, input_zp=given.zero_point)


@lowers(ops.MaxPool)
def max_pool(emit: Emitter, node: Node, op: ops.MaxPool, x: Node) -> Node:
    window = op.window
    if window.dilation == (1, 1) and all(max(window.padding[axis]) < window.kernel[axis] for axis in (0, 1)):
        for part in _separated(window, x.shape[1]):
            x = slide(emit, x, part, lambda x, fit: emit.add(tosa.MaxPool2d(fit.kernel, fit.stride, _sides(fit)), x))
        return x
    # TOSA's pool has no dilation: take the largest of one strided slice for each tap, an axis at a time.
    for axis in (0, 1):
        padded = emit.pad(x, 1 + axis, *window.padding[axis], x.dtype.bounds[0])
        for tap in range(window.kernel[axis]):
            start = tap * window.dilation[axis]
            taken = strided(emit, padded, 1 + axis, start, node.shape[1 + axis], window.stride[axis])
            x = emit.extreme("MAXIMUM", x, taken) if tap else taken
    return x


def _separated(window: Window, rows: int) -> list[Window]:
    """Along the rows and then down the columns, where that takes far fewer comparisons."""
    (height, width), (down, across) = window.kernel, window.stride
    comparisons = rows / window.positions(0, rows) * max(width, _TAPS) + max(height, _TAPS)  # For each result.
    if 1.5 * comparisons > height * width:
        return [window]
    return [
        Window((1, width), (1, across), ((0, 0), window.padding[1])),
        Window((height, 1), (down, 1), (window.padding[0], (0, 0))),
    ]
