"""Which tensors of a model that arrived quantized already have an encoding, and the rewrites that follow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.numerics.encoding import Array, Encoding
from requant.simplify.support.axes import is_view


def pinned_encodings(graph: Graph) -> dict[Node, Encoding]:
    """For each value whose every element is a code of a Pin's encoding, that encoding."""
    pinned: dict[Node, Encoding] = {}
    for node in graph.operations:
        if isinstance(node.op, ops.Pin):
            pinned[node] = node.op.encoding
        elif pinned and node.op.role is Role.SELECTS and node.is_real:
            given = {pinned.get(x) for x in node.inputs if x.is_real and not x.is_constant}
            if (
                len(given) == 1
                and (encoding := given.pop())
                and all(_are_codes(x, encoding) for x in _added(node, encoding))
            ):
                pinned[node] = encoding
    return pinned


def _added(selector: Node, encoding: Encoding) -> list[Array]:
    """The numbers that it may give besides those of its computed operands."""
    match selector.op:
        case ops.Pad(value=value):
            return [np.array(value)]
        case ops.Clamp(low, high):
            return [np.array([max(low, encoding.range[0]), min(high, encoding.range[1])])]
    return [x.values for x in selector.inputs if x.is_real and x.is_constant]


def _are_codes(values: Array, encoding: Encoding) -> bool:
    return np.allclose(encoding.dequantize(encoding.quantize(values)), values, rtol=1e-6, atol=0)


def awaited_encodings(graph: Graph) -> dict[Node, Encoding]:
    """For each value that only reaches Pins of one encoding, directly or through selections, that encoding."""
    awaited: dict[Node, Encoding] = {}
    for node in reversed(graph.nodes):
        ahead = {
            x.op.encoding if isinstance(x.op, ops.Pin) else awaited.get(x) if x.op.role is Role.SELECTS else None
            for x in graph.readers[node]
        }
        if len(ahead) == 1 and (encoding := ahead.pop()) and node.is_real and node not in graph.results:
            awaited[node] = encoding
    return awaited


def drop_repeated_pins(graph: Graph) -> Graph:
    """A file pins every tensor. Without the Pins that round nothing, the moves between two layers meet again.

    An output keeps its own, which says that it has one encoding.
    """
    pinned = pinned_encodings(graph)
    repeated = {x for x in pinned if isinstance(x.op, ops.Pin) and pinned.get(x.inputs[0]) == x.op.encoding}
    if not (repeated := repeated - graph.results):
        return graph
    builder = Builder(graph.stage)
    return builder.transform(graph, lambda node, inputs: inputs[0] if node in repeated else builder.copy(node, inputs))


def channel_bounds(layer: Node, low: float, high: float) -> tuple[Array, Array]:
    """Each output channel's lowest and highest result, for operands from `low` to `high` and zero padding."""
    weight, bias = (operand.values for operand in layer.inputs[1:])
    rows, low, high = weight.reshape(len(bias), -1), min(low, 0), max(high, 0)
    gains, losses = (part.sum(1, np.float64) for part in (rows.clip(min=0), rows.clip(max=0)))
    return bias + gains * low + losses * high, bias + gains * high + losses * low


def zero_idle_weights(graph: Graph) -> Graph:
    """A converter scales a dead channel's tiny weights up to full codes. No input moves its result by one code."""
    pinned = pinned_encodings(graph)
    idle: dict[str, tuple[Array, Array]] = {}
    for node in graph.operations:
        if node.op.role is not Role.WEIGHTED or node.inputs[0] not in pinned or graph.uses(node.inputs[1]) > 1:
            continue
        weight, last = node.inputs[1], node
        if weight.type.encoding is None or weight.encoding.block or weight.encoding.axis not in (None, 0):
            continue
        ends = np.stack(channel_bounds(node, *pinned[node.inputs[0]].range))
        while last not in pinned and graph.uses(last) == 1 and graph.readers[last]:
            (last,) = graph.readers[last]
            if isinstance(last.op, ops.Clamp):
                ends = ends.clip(last.op.low, last.op.high)
            elif not is_view(last):
                break
        if isinstance(last.op, ops.Pin):
            low, high = last.op.encoding.dequantize(last.op.encoding.quantize(ends))
            if (rows := (low == high) & weight.values.reshape(len(low), -1).any(1)).any():
                idle[node.name] = rows, low

    def zero(builder: Builder, node: Node) -> Node | None:
        if node.name not in idle:
            return None
        (x, weight, bias), (rows, results) = node.inputs, idle[node.name]
        values, encoding = weight.values, weight.encoding
        values[rows] = 0
        if encoding.axis == 0:  # Under a tiny scale, the bias would not fit its accumulator.
            encoding = replace(encoding, scales=np.where(rows, encoding.scales.max(), encoding.scales))
        weight, bias = (
            builder.constant(encoding.quantize(values), encoding),
            builder.constant(np.where(rows, results, bias.values)),
        )
        return builder.add(node.op, x, weight, bias)

    return rewrite(graph, zero) if idle else graph
