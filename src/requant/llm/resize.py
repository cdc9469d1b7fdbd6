"""The prefill graph for another number of tokens, node for node.

So there is one export, one calibration and one plan: the decode graph, and the graph of a whole passage that is
calibrated, have the prefill graph's names, weights and encodings. The token axis is followed from the inputs.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from requant.errors import UnsupportedError
from requant.ir import Graph, Input, Node, Op
from requant.ir.types import with_size
from requant.llm.layout import Layout
from requant.ops import Expand, Permute, Reshape


class _Spot(NamedTuple):
    axis: int
    stride: int  # Between tokens along that axis, which a reshape may have merged with others.


def resized(graph: Graph, layout: Layout, tokens: int) -> Graph:
    cache = {x.input: x for x in layout.cache}
    made: dict[Node, Node] = {}
    spots: dict[Node, _Spot] = {}
    for node in graph.nodes:
        op, operands, shape = node.op, tuple(made[operand] for operand in node.inputs), node.shape
        if isinstance(op, Input) and op.name in cache:
            shape = cache[op.name].shape(layout.context - tokens)
        elif isinstance(op, Input):
            spots[node] = _Spot(2 if op.name in layout.masks else 1, 1)
            shape = with_size(shape, spots[node].axis, tokens)
        elif operands:
            spot = next((spots[operand] for operand in node.inputs if operand in spots), None)
            try:
                if spot and isinstance(op, Reshape | Expand):
                    spot = _reshaped(node, spot, layout.chunk) if isinstance(op, Reshape) else spot
                    op = replace(op, shape=with_size(shape, spot.axis, shape[spot.axis] // layout.chunk * tokens))
                shape = op.infer(*(operand.type for operand in operands)).shape
            except TypeError as error:
                raise UnsupportedError(
                    f"{op.kind} in {node.source} holds only for {layout.chunk} tokens, so it cannot decode. "
                    "Choose a decoder that treats every token alike outside attention."
                ) from error
            changed = [axis for axis, (old, new) in enumerate(zip(node.shape, shape, strict=True)) if old != new]
            if spot and changed:
                spots[node] = _Spot(changed[0], spot.stride)
            op = _cheapest(op, operands[0])
        made[node] = node if node.is_constant else replace(node, op=op, inputs=operands, type=node.type.shaped(shape))
    inputs, outputs = ({name: made[node] for name, node in edge.items()} for edge in (graph.inputs, graph.outputs))
    return Graph(graph.stage, tuple(made.values()), inputs, outputs)


def _reshaped(node: Node, spot: _Spot, chunk: int) -> _Spot:
    stride = spot.stride * math.prod(node.inputs[0].shape[spot.axis + 1 :])
    for axis, size in enumerate(node.shape):
        after = math.prod(node.shape[axis + 1 :])
        if stride % after == 0 and after * size % (stride * chunk) == 0:
            return _Spot(axis, stride // after)
    raise TypeError("it splits the tokens between axes")


def _cheapest(op: Op, x: Node) -> Op:
    """With one token, most permutations move nothing."""
    if isinstance(op, Permute) and (moved := [axis for axis in op.order if x.shape[axis] != 1]) == sorted(moved):
        return Reshape(op.infer(x.type).shape)
    return op
