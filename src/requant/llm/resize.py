"""The prefill graph for another number of tokens, node for node.

So there is one export, one calibration and one plan: the decode graph, and the graph of a whole passage that is
calibrated, have the prefill graph's names, weights and encodings. The token axis is followed from the inputs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from requant.errors import UnsupportedError
from requant.ir import Builder, Graph, Input, Node, Op, rewrite
from requant.ir.types import with_size
from requant.llm.layout import Layout
from requant.llm.texts import Passage
from requant.ops import Add, Concat, MatMul, Permute, Reshape, Slice
from requant.quantize.executors import ByBlock


class _TokenAxis(NamedTuple):
    axis: int
    stride: int  # Between tokens along that axis, which a reshape may have merged with others.


def decode_graph(prefill: Graph, layout: Layout) -> Graph:
    return rewrite(resized(prefill, layout, 1), _read_cache_in_place)


def by_block(prefill: Graph, layout: Layout, passages: Sequence[Passage], device: torch.device) -> ByBlock:
    """An executor of the graph as it reads a whole passage at once."""
    return ByBlock(resized(prefill, layout, layout.context), list(map(layout.first_feed, passages)), device)


def resized(graph: Graph, layout: Layout, tokens: int) -> Graph:
    cache = {x.input: x for x in layout.cache}
    builder = Builder(graph.stage)
    axes: dict[Node, _TokenAxis] = {}

    def visit(node: Node, operands: list[Node]) -> Node:
        op = node.op
        if isinstance(op, Input) and op.name in cache:
            return builder.input(op.name, node.type.shaped(cache[op.name].shape(layout.context - tokens)))
        if isinstance(op, Input):
            axes[node] = _TokenAxis(2 if op.name in layout.masks else 1, 1)
            return builder.input(op.name, node.type.shaped(with_size(node.shape, axes[node].axis, tokens)))
        if not operands:
            return builder.copy(node)
        try:
            if found := _followed(node, axes, layout.chunk):
                axes[node] = found
                op = op.resized(with_size(node.shape, found.axis, node.shape[found.axis] // layout.chunk * tokens))
            return builder.copy(replace(node, op=_cheapest(op, operands[0])), operands)
        except TypeError as error:
            raise UnsupportedError(
                f"{op.kind} in {node.source} holds only for {layout.chunk} tokens, so it cannot decode. "
                "Choose a decoder that treats every token alike outside attention."
            ) from error

    return builder.transform(graph, visit)


def _followed(node: Node, axes: Mapping[Node, _TokenAxis], chunk: int) -> _TokenAxis | None:
    """None where the tokens end, as they do once they are joined to the cache."""
    for index, x in enumerate(node.inputs):
        if x in axes and isinstance(node.op, Reshape):
            return _reshaped(node, axes[x], chunk)
        if x in axes and (axis := node.result_axis(axes[x].axis, index)) is not None:
            return _TokenAxis(axis, axes[x].stride)
    return None


def _reshaped(node: Node, given: _TokenAxis, chunk: int) -> _TokenAxis:
    stride = given.stride * math.prod(node.inputs[0].shape[given.axis + 1 :])
    for axis, size in enumerate(node.shape):
        after = math.prod(node.shape[axis + 1 :])
        if stride % after == 0 and after * size % (stride * chunk) == 0:
            return _TokenAxis(axis, stride // after)
    raise TypeError("it splits the tokens between axes")


def _cheapest(op: Op, x: Node) -> Op:
    """With one token, most permutations move nothing."""
    if isinstance(op, Permute) and (moved := [axis for axis in op.order if x.shape[axis] != 1]) == sorted(moved):
        return Reshape(op.infer(x.type).shape)
    return op


def _read_cache_in_place(builder: Builder, node: Node) -> Node | None:
    """For one token, copying the cache costs more than the product. Integer parts would need their own encodings."""
    match node:
        case Node(op=MatMul(), inputs=(rows, Node(op=Concat(axis), inputs=(Node(op=Input()) as past, new)))):
            if past.type.encoding is not None:
                return None
            if axis == 3:
                return builder.add(Concat(3), builder.add(node.op, rows, past), builder.add(node.op, rows, new))
            slots = past.shape[2]
            older, newest = (builder.add(Slice(3, *ends), rows) for ends in ((0, slots), (slots, rows.shape[3])))
            return builder.add(Add(), builder.add(node.op, older, past), builder.add(node.op, newest, new))
    return None
