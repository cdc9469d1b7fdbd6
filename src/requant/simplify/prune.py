"""Remove the channels that are constant, or that no layer reads.

A channel is constant if its weights are zero, or weigh only constant channels. A layer that reads one takes its effect
into the bias, unless zero padding would make that differ at the border. A layer that arrived quantized keeps
the integers and scales of the weights that are left.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.ir.types import with_size
from requant.numerics.encoding import Array
from requant.simplify.support.axes import along, channel_axis
from requant.simplify.support.channels import ChannelTrace
from requant.simplify.support.edit import response
from requant.simplify.support.pins import zero_idle_weights

# Weights below this fraction of their layer's largest count as zero. Float32 resolves 60 times less.
_NEGLIGIBLE = 1e-9


def prune_channels(graph: Graph, multiple: int = 1) -> Graph:
    """A convolution that loses channels is left with a `multiple` of them.

    The spare ones repeat a live channel, and no layer weighs them. So they widen no range. Zeros could meet a pole.
    """
    while True:
        previous, graph = graph, _prune_once(zero_idle_weights(graph), multiple)
        if graph is previous:
            return graph


@dataclass(frozen=True)
class DeadChannels:
    """What `prune_channels` took from a layer. Each pair is before and after."""

    node: str
    module: str
    channels: tuple[int, int]
    weights: tuple[int, int]  # It also loses those that read another layer's dead channels.


def dead_channels(before: Graph, after: Graph) -> tuple[DeadChannels, ...]:
    """A weight that layers share is listed once."""
    layers = {x.inputs[1]: x for x in before.operations if isinstance(x.op, ops.Conv | ops.Linear)}
    left = {x.name: x.inputs[1] for x in after.operations if isinstance(x.op, ops.Conv | ops.Linear)}
    pairs = ((x, old.data, left[x.name].data) for old, x in layers.items() if x.name in left and old.is_constant)
    return tuple(
        DeadChannels(x.name, x.source.module, (len(old), len(new)), (old.size, new.size))
        for x, old, new in pairs
        if new.size < old.size
    )


def _is_channelwise(node: Node) -> bool:
    if isinstance(node.op, ops.Conv):
        return node.op.groups > 1 and node.inputs[1].shape[1] == 1
    return node.is_real and not isinstance(node.op, ops.Where)


def _is_editable(node: Node) -> bool:
    if node.op.role is not Role.WEIGHTED or not all(x.is_constant for x in node.inputs[1:]):
        return False
    return (encoding := node.inputs[1].type.encoding) is None or (encoding.axis in (None, 0) and not encoding.block)


def _prune_once(graph: Graph, multiple: int) -> Graph:
    trace = ChannelTrace(graph, _is_channelwise, _is_editable)
    needed = trace.fixed.copy()
    needed[list(trace.untracked.values())] = True
    constants: dict[Node, Array] = {}  # Each channel's value, or NaN if it varies.
    for node, held in trace.maps.items():
        if node.op.role is not Role.WEIGHTED:
            constants[node] = _moved_constants(node, trace, constants)
            continue
        x = node.inputs[0]
        reads = x in trace.maps and trace.maps[x].axis == held.axis
        given = constants[x] if reads else np.full(x.shape[held.axis], np.nan)
        constants[node], read = _layer_constants(node, given)
        if node in trace.sinks:
            needed[trace.maps[x].channels[read]] = True
        if node in trace.sources and isinstance(node.op, ops.Conv | ops.ChannelAffine) and _groups(node) > 1:
            needed[held.channels] = True
            needed[trace.maps[x].channels if reads else []] = True
    for held in trace.maps.values():
        needed[held.channels[0]] |= not needed[held.channels].any()
    if all(needed[held.channels].all() for held in trace.maps.values()):
        return graph
    kept = needed.copy()
    for node, held in trace.maps.items():
        if isinstance(node.op, ops.Conv):
            spare = held.channels[~kept[held.channels]]
            kept[spare[: (len(spare) - len(held.channels)) % multiple]] = True
    originals = {node.name: node for node in trace.maps}
    weights: dict[Node, Node] = {}  # Layers that share a weight have the same channels, and share the new one.

    def narrow(builder: Builder, current: Node) -> Node | None:
        if (node := originals.get(current.name)) is None:
            return None
        x, axis = node.inputs[0], trace.maps[node].axis
        made = trace.maps[node].channels
        given = trace.maps[x].channels if x in trace.maps else np.zeros(0, np.intp)
        rows, columns, live, read = kept[made], kept[given], needed[made], needed[given]
        whole = rows.all() and columns.all()
        if (live.all() and read.all()) or (whole and node.op.role is not Role.WEIGHTED):
            return None
        op, inputs = node.op.resized(with_size(node.shape, axis, int(rows.sum()))), list(current.inputs)
        if isinstance(op, ops.Slice) and op.axis == axis:
            op = ops.Slice(axis, int(columns[: op.start].sum()), int(columns[: op.stop].sum()))
        elif op.role is Role.WEIGHTED:
            weight, bias = (operand.values for operand in node.inputs[1:])
            if node in trace.sinks and not read.all():
                bias = bias + response(node, np.where(read, 0, np.nan_to_num(constants[x])))
                weight = np.where(along(read, 1, weight.ndim), weight, 0)[:, columns]
            elif isinstance(op, ops.Conv) and node not in trace.sources:
                op = replace(op, groups=int(columns.sum()))
            picks = np.where(live, np.arange(len(live)), live.argmax())[rows]
            weight, bias = np.ascontiguousarray(weight[picks]), bias[picks]
            if (same := whole and _holds(node.inputs[1], weight)) and _holds(node.inputs[2], bias):
                return None
            inputs[1:] = _like(builder, node.inputs[1], weight, picks), builder.constant(bias)
            if node.inputs[1] in graph.layers_by_weight:
                inputs[1] = weights.setdefault(node.inputs[1], current.inputs[1] if same else inputs[1])
        return builder.add(op, *inputs)

    return rewrite(graph, narrow)


def _like(builder: Builder, old: Node, weight: Array, rows: Array) -> Node:
    """`weight`, which has these rows of `old`, under their encoding."""
    if (encoding := old.type.encoding) is None:
        return builder.constant(weight)
    if encoding.axis == 0:
        encoding = replace(encoding, scales=encoding.scales[rows], zero_points=encoding.zero_points[rows])
    return builder.constant(encoding.quantize(weight), encoding)


def _holds(constant: Node, values: Array) -> bool:
    return np.array_equal(constant.values, values.astype(np.float32), equal_nan=True)


def _groups(layer: Node) -> int:
    if isinstance(layer.op, ops.ChannelAffine):
        return int(layer.shape[channel_axis(layer)])
    return layer.op.groups if isinstance(layer.op, ops.Conv) else 1


def _layer_constants(layer: Node, given: Array) -> tuple[Array, Array]:
    """The constant value of each output channel, and which input channels the layer cannot do without."""
    weight, bias = (operand.values for operand in layer.inputs[1:])
    groups = _groups(layer)
    magnitudes = np.abs(weight.reshape(groups, len(weight) // groups, len(given) // groups, -1))
    weighs = (magnitudes > _NEGLIGIBLE * magnitudes.max()).any(axis=3)
    padded = isinstance(layer.op, ops.Conv) and layer.op.window.padded
    varies = given != 0 if padded else np.isnan(given)
    live = weighs & varies.reshape(groups, 1, -1)
    constant = ~live.any(axis=2).reshape(-1)
    values = np.full(len(bias), np.nan)
    if constant.any():
        values[constant] = (bias + response(layer, np.where(varies, 0, given)))[constant]
    return values, live.any(axis=1).reshape(-1)


def _moved_constants(node: Node, trace: ChannelTrace, constants: dict[Node, Array]) -> Array:
    held, op = trace.maps[node], node.op
    if isinstance(op, ops.Concat) and op.axis == held.axis:
        return np.concatenate([constants.get(x, np.full(x.shape[op.axis], np.nan)) for x in node.inputs])
    operands = [constants[x] for x in node.inputs if x.is_real]
    x = operands[0]
    if np.isnan(x).all():
        return np.full(len(held.channels), np.nan)
    match op:
        case ops.Elementwise() | ops.Pin():
            values = op.evaluate(*map(torch.from_numpy, operands)).numpy()
            return np.where(np.isnan(operands).any(axis=0) | np.isinf(values), np.nan, values)
        case ops.Concat():
            return np.where((np.array(operands) == x).all(axis=0), x, np.nan)
        case ops.Reshape() | ops.Slice() if held.picks is not None:
            return x[held.picks]
        case ops.Pad() | ops.Sum() | ops.L2Norm():
            return np.where(x == 0, x, np.nan)
        case ops.AvgPool(window, True) if window.padded:
            return np.where(x == 0, x, np.nan)
    return x
