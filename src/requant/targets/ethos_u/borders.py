"""A layer that reads a picture between constant columns, without the copy that joins them. No integer changes.

Raw pixels get such a border where their channels' means differ. Its products are constant, so each column of the
result that reaches it is a layer of its own, with those in its bias.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node
from requant.numerics.encoding import Array
from requant.ops import Window
from requant.ops.elementwise import Elementwise

_FEWEST_CODES = 2048  # A copy of fewer is faster than the added layers.


def fold_borders(graph: Graph) -> Graph:
    if not any(_gains(graph, node) for node in graph.operations):
        return graph
    builder = Builder(graph.stage)
    pieces: dict[Node, list[Node]] = {}
    shared = {node for node in graph.operations if graph.uses(node) > 1}

    def visit(node: Node, operands: list[Node]) -> Node:
        if _gains(graph, node) and (columns := _in_columns(builder, node, operands[0].inputs)):
            pieces[node] = columns
        elif isinstance(node.op, Elementwise) and len(node.inputs) == 1 and node.inputs[0] in pieces.keys() - shared:
            pieces[node] = [builder.copy(node, [piece]) for piece in pieces[node.inputs[0]]]  # So that it stays fused.
        else:
            return builder.copy(node, operands)
        return builder.add(ops.Concat(2), *pieces[node])

    return builder.transform(graph, visit)


def _gains(graph: Graph, node: Node) -> bool:
    if not isinstance(node.op, ops.Conv) or node.op.groups > 1 or node.op.window.padded:
        return False
    x = node.inputs[0]
    if x.op != ops.Concat(2) or graph.uses(x) > 1 or node.op.window.dilation[1] > 1:
        return False
    borders = [part.data for part in x.inputs if part.is_constant]
    uniform = len(borders) == len(x.inputs) - 1 and all((codes == codes[:1, :1]).all() for codes in borders)
    added = sum(-(-codes.shape[2] // node.op.window.stride[1]) for codes in borders)  # Each reads the weights again.
    return uniform and x.type.size >= max(_FEWEST_CODES, added * node.inputs[1].type.size)


def _in_columns(builder: Builder, conv: Node, parts: tuple[Node, ...]) -> list[Node] | None:
    """All read the picture with a stride's pixels as channels: Vela would copy it for a second shape."""
    assert isinstance(conv.op, ops.Conv)
    op, (_, weight, bias) = conv.op, conv.inputs
    (x,) = (part for part in parts if not part.is_constant)
    (batch, height, width, channels), (rows, taps), stride = x.shape, op.window.kernel, op.window.stride[1]
    before = sum(part.shape[2] for part in parts[: parts.index(x)])
    lead = -before % stride
    first, count, groups = (before + lead) // stride, -(-(lead + taps) // stride), width // stride
    inner = range(first, min(first + groups - count + 1, conv.shape[2]))
    outer = [column for column in range(conv.shape[2]) if column not in inner]
    if width % stride or not inner or not outer or first >= count or conv.shape[2] > first + groups:
        return None

    centred = [
        part.data[0, 0].astype(np.int64) - x.encoding.zero_point if part.is_constant else np.zeros(x.shape[2:], int)
        for part in parts
    ]
    border, sums = np.concatenate(centred), weight.data.sum(2, dtype=np.int64)
    biases = {j: bias.data + np.einsum("oiw,wi->o", sums, border[j * stride : j * stride + taps]) for j in outer}
    if any(((codes < bias.encoding.codes.low) | (codes > bias.encoding.codes.high)).any() for codes in biases.values()):
        return None
    kernel = np.pad(weight.data, ((0, 0), (0, 0), (0, 0), (lead, count * stride - lead - taps)))
    kernel = kernel.reshape(-1, channels, rows, count, stride).transpose(0, 4, 1, 2, 3)
    kernel = kernel.reshape(-1, stride * channels, rows, count)
    folded = builder.add(ops.Reshape((batch, height, groups, stride * channels)), x)

    def layer(column: int, columns: int, offsets: Array) -> Node:
        start = column - first
        low, high = max(-start, 0), min(count, groups - start)
        read = builder.add(ops.Slice(2, start + low, start + high + columns - 1), folded)
        constants = builder.constant(kernel[..., low:high], weight.encoding), builder.constant(offsets, bias.encoding)
        window = Window((rows, high - low), (op.window.stride[0], 1), dilation=op.window.dilation)
        return builder.add(replace(op, window=window), read, *constants, encoding=conv.encoding)

    layers = {j: layer(j, 1, biases[j]) for j in outer} | {first: layer(first, len(inner), bias.data)}
    return [layers[column] for column in sorted(layers)]
