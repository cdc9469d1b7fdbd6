"""Inputs whose encoding the user pins, or that take a sensor's raw values.

Each becomes Sensor -> Pin -> an affine map back to the model's units, which then folds into the first layer. The
caller performs the Sensor, so the graph still takes what the model takes.

Raw codes get a zero point near their mean. That costs nothing, and a rounded weight's error is then multiplied by a
value's distance from the mean, as in the model, and not by the whole value.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from requant import ops
from requant.errors import Error
from requant.ir import Builder, Graph, Input, Node, Role, rewrite
from requant.ir.types import with_size
from requant.numerics.encoding import Array, Codes, Encoding
from requant.precision import FLOAT, Precision
from requant.quantize.precisions import overridden
from requant.quantize.statistics import Statistics
from requant.sensor import Input as Pinned
from requant.sensor import Output
from requant.simplify.folding.affine import Affine
from requant.simplify.support.axes import along, is_view, per_channel, to_result
from requant.simplify.support.edit import is_plain, per_input, remake, remake_chain, response, times

# Channels whose stds differ by more than this factor, or whose means lie this many stds apart, keep a layer of
# their own: in the next layer's weights they would cost more than a bit.
_UNEVEN = 2.0
_CLIPPED_SHARE = 0.01


def attach_sensors(graph: Graph, inputs: Mapping[str, Pinned], ranges: Mapping[str, tuple[float, float]]) -> Graph:
    """`ranges` has the calibrated range of each input that gives only a dtype."""
    builder = Builder(graph.stage)

    def visit(node: Node, operands: list[Node]) -> Node:
        x = builder.copy(node, operands)
        if not isinstance(node.op, Input) or (given := inputs.get(name := node.op.name)) is None:
            return x
        if given.mean is not None:
            return _raw(builder, x, _codes(given), np.array(given.mean), np.array(given.std))
        encoding = given_encoding(given, ranges.get(name))
        return builder.add(ops.Pin(encoding), builder.add(ops.Sensor(encoding), x))

    return builder.transform(graph, visit)


def given_encoding(given: Pinned | Output, seen: tuple[float, float] | None) -> Encoding:
    """`seen` is the calibrated range, which is needed where no scale is given."""
    codes = _codes(given)
    if given.scale is not None:
        return Encoding.per_tensor(codes, given.scale, given.zero_point or 0)
    assert seen is not None
    return Encoding.covering(codes, *seen, symmetric=codes.bits > 8)


def _codes(given: Pinned | Output) -> Codes:
    limits = np.iinfo(given.dtype)
    return Codes.full(limits.bits, limits.min < 0)


def _raw(builder: Builder, x: Node, codes: Codes, mean: Array, std: Array) -> Node:
    mean, std = np.broadcast_arrays(mean, std)
    axis = _channel_axis(x, len(mean))
    zero_point, middle = int(np.clip(np.rint(mean.mean()), codes.low, codes.high)), (codes.low + codes.high + 1) // 2
    if codes.bits > 8 and (np.abs(mean - middle) <= std).all():
        zero_point = middle  # TOSA's 16 bits have no other.
    encoding = Encoding.per_tensor(codes, 1.0, zero_point)
    sensor = ops.Sensor(encoding, tuple(mean.tolist()), tuple(std.tolist()), axis)
    centred = builder.add(ops.Pin(encoding), builder.add(sensor, x))
    gain, shift = 1 / std, (zero_point - mean) / std
    if axis is None:
        return builder.add(ops.Scale(gain.item(), shift.item()), centred)
    weight = builder.constant(gain)
    if std.max() > _UNEVEN * std.min() or np.abs(shift).max() > _UNEVEN:  # A quantized weight is never folded.
        scales = (gain / 127).astype(np.float32)
        weight = builder.constant(np.full(len(gain), 127), Encoding.per_axis(Codes.symmetric(8), scales, 0))
    return builder.add(ops.ChannelAffine(axis), centred, weight, builder.constant(shift))


def _channel_axis(x: Node, channels: int) -> int | None:
    if channels == 1:
        return None
    for axis in (1, x.rank - 1, 0):
        if 0 <= axis < x.rank and x.shape[axis] == channels:
            return axis
    raise Error(
        f"inputs gives {x.name} a mean or std for {channels} channels, and its shape is {list(x.shape)}. "
        "Give one number, or one for each channel."
    )


def fold_into_padded(graph: Graph) -> Graph:
    """A padded convolution takes raw values once they are padded with each channel's mean: the model's zero."""
    return rewrite(graph, _fold_into_padded)


def _fold_into_padded(builder: Builder, conv: Node) -> Node | None:
    if not (isinstance(conv.op, ops.Conv) and conv.op.window.padded and all(map(is_plain, conv.inputs[1:]))):
        return None
    x, weight, bias = conv.inputs
    views: list[Node] = []
    while is_view(x):
        views.insert(0, x)
        x = x.inputs[0]
    if (affine := Affine.of(x)) is None or (encoding := _pinned(x.inputs[0])) is None:
        return None
    for view in views:
        affine = affine and affine.moved(lambda array, view=view: to_result(view, array))  # type: ignore[misc]
    if affine is None or not affine.axes <= {1} or not affine.gain.all():
        return None
    gain, shift = (per_channel(array, conv.inputs[0].shape[1]) for array in (affine.gain, affine.shift))
    zeros = -shift / gain
    border, op = encoding.dequantize(encoding.quantize(zeros)), conv.op
    if np.abs(border - zeros).max() > encoding.scale or (border.any() and not x.type.static):
        return None
    x = remake_chain(builder, x.inputs[0], views)
    if border.any():
        builder.at(conv.name, conv.source)
        # Rows first: the pass that makes the codes signed can then write straight into the copy.
        for axis in (2, 3):
            before, after = (
                [builder.constant(np.broadcast_to(along(border, 1, 4), with_size(x.shape, axis, n)).copy())] * (n > 0)
                for n in _border(op.window, axis - 2, x.shape[axis])
            )
            x = builder.add(ops.Concat(axis), *before, x, *after)
        op = replace(op, window=replace(op.window, padding=((0, 0), (0, 0))))
    weight = times(builder, weight, per_input(conv, gain))
    return remake(builder, conv, x, weight, builder.constant(bias.data + response(conv, shift)), op=op)


def _border(window: ops.Window, axis: int, size: int) -> tuple[int, int]:
    """Of the rows after the last, only those that a window reaches. Columns stay, so that they fold into channels."""
    before, after = window.padding[axis]
    reached = (window.positions(axis, size) - 1) * window.stride[axis] + window.reach(axis) - before - size
    return before, after if axis else max(reached, 0)


def _pinned(node: Node) -> Encoding | None:
    return node.op.encoding if isinstance(node.op, ops.Pin) and isinstance(node.inputs[0].op, ops.Sensor) else None


def sensor_precisions(graph: Graph, default: Precision, overrides: Mapping[str, str]) -> dict[Node, Precision]:
    """The first layers read every bit of the sensor's, and are no narrower than the rest of the model."""
    precisions, carried = {}, _carried_bits(graph)
    for node in graph.nodes:
        bits = max((carried.get(x, 0) for x in node.inputs or [node]), default=0)
        if isinstance(node.op, ops.Edge):
            precisions[node] = FLOAT
        elif bits and (usual := default.activations) and not (node.inputs and overridden(node, overrides)):
            precisions[node] = replace(default, activations=max(bits, usual))
    return precisions


def _carried_bits(graph: Graph) -> dict[Node, int]:
    """The tensors that hold a sensor's values, with their width. Wide ones stay so beside others, and in state."""
    carried = {node: encoding.bits for node in graph.operations if (encoding := _pinned(node))}
    while True:
        known = dict(carried)
        for node in graph.operations:
            widths = [carried.get(x, 0) for x in node.inputs if x.is_real and not x.is_constant]
            wide, moves = max(widths, default=0) > 8, node.op.role is Role.SELECTS
            # The map back to the model's units is left where it cannot fold into a layer.
            normalizes = isinstance(node.op, ops.Scale | ops.ChannelAffine)
            if (wide and (moves or normalizes)) or (moves and widths and all(widths)):
                carried[node] = max(widths)
        for state in graph.state:
            if (bits := carried.get(graph.outputs[state.output], 0)) > 8:
                carried[graph.inputs[state.input]] = bits
        if carried == known:
            return carried


def sensor_notes(graph: Graph, statistics: Mapping[Node, Statistics]) -> Iterator[str]:
    """Where the calibration data does not look like the integers that the user described."""
    for node in graph.operations:
        if isinstance(node.op, ops.Sensor) and node in statistics:
            hint = "Check its scale." if node.op.mean is None else "Give mean and std in the sensor's own units."
            yield from misfit_notes(node.inputs[0].name, node.op.encoding, statistics[node], hint)


def misfit_notes(name: str, encoding: Encoding, seen: Statistics, hint: str) -> Iterator[str]:
    (low, high), (values, counts) = encoding.range, seen.histogram
    slack = encoding.scale + (high - low) / 32  # A bin's width.
    clipped = counts[(values < low - slack) | (values > high + slack)].sum() / counts.sum()
    if clipped > _CLIPPED_SHARE:
        yield f"{clipped:.0%} of the calibration values of {name} do not fit its {encoding.codes.dtype}. {hint}"
    elif (steps := (seen.high - seen.low) / encoding.scale) < 8:
        yield f"The calibration values of {name} span only {steps:.1f} steps of its integers. {hint}"
