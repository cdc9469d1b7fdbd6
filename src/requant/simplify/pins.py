"""Which tensors of a model that arrived quantized already have an encoding, and the Pins that only repeat it."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, Role
from requant.numerics.encoding import Array, Encoding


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
