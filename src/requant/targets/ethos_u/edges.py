"""Bring a picture to its first layer in few cycles: as pixels, signed, and with its border. No integer changes.

A RESCALE of its own, and the copy that Vela makes for a CONCAT, take twice as long as a depthwise layer or a MAXIMUM.
"""

from __future__ import annotations

import math

import numpy as np

from requant.ir import Graph, Input, Node
from requant.targets.ethos_u.planes import transpose_by_convolution, unshaped
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8, I32
from requant.targets.tosa.lower.emitter import Emitter, rewritten

_BRICK = 16
_KEPT = 0.25  # The part of the cache up to which a copy and its source both stay there.
_FEWEST_CODES = 2048  # Fewer do not pay for the weights.


def speed_up_edges(graph: Graph, chip: Chip, run_bytes: int, cache: int | None) -> Graph:
    """`run_bytes` of a plane are best moved together. `cache` is the SRAM's bytes, where working memory is DRAM."""
    large = [node for node in graph.operations if node.type.size >= _FEWEST_CODES]
    signs = {node.name for node in large if _makes_signed(node)}
    borders = {
        node.name for node in large if isinstance(node.op, tosa.Concat) and any(map(_makes_signed, way_in(node)))
    }
    graph = transpose_by_convolution(graph, chip, run_bytes)
    alone = {node.name for node in graph.operations if node.name in signs and not _is_fused(graph, node)}

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.name in alone:
            return _signed(emit, node)
        if node.name not in borders:
            return None
        in_sram = not cache or node.type.bytes <= _KEPT * cache  # A MAXIMUM writes to DRAM in short bursts.
        return _written_between(emit, node) or (_copied_between(emit, node) if in_sram else None)

    return rewritten(graph, chip, rule)


def way_in(x: Node) -> list[Node]:
    """The nodes from x back to an input, if they only move its codes, make them signed and give them a border."""
    way = [x]
    while isinstance(x.op, tosa.Reshape | tosa.Transpose | tosa.Concat) or _makes_signed(x):
        if len(variables := [operand for operand in x.inputs if not operand.is_constant]) != 1:
            return []
        way.append(x := variables[0])
    return way if isinstance(x.op, Input) else []


def _makes_signed(node: Node) -> bool:
    return isinstance(node.op, tosa.Rescale) and node.op.input_unsigned and node.dtype is I8


def _is_fused(graph: Graph, x: Node) -> bool:
    """A layer with no zero point reads unsigned codes itself."""
    readers = graph.readers[x]
    if len(readers) == 1 and isinstance(readers[0].op, tosa.Reshape):
        return _is_fused(graph, readers[0])
    return len(readers) == 1 and isinstance(readers[0].op, tosa.Convolution) and not readers[0].op.input_zp


def _signed(emit: Emitter, node: Node) -> Node | None:
    if node.type.size % _BRICK:
        return None
    rows = math.gcd(node.type.size // _BRICK, math.prod(node.shape[:-1]))
    bricks = emit.add(node.op, emit.reshape(node.inputs[0], (1, rows, node.type.size // _BRICK // rows, _BRICK)))
    ones, zeros = emit.constant(np.ones((1, 1, _BRICK, 1)), dtype=I8), emit.constant(np.zeros(_BRICK), dtype=I32)
    return emit.reshape(
        emit.rescale(emit.add(tosa.DepthwiseConv2d(), bricks, ones, zeros), 1, I8, bound=128), node.shape
    )


def _written_between(emit: Emitter, node: Node) -> Node | None:
    """Rows are added in the shape of the layer that gives the others, which then writes straight between them."""
    assert isinstance(node.op, tosa.Concat)
    (x,) = (part for part in node.inputs if not part.is_constant)
    made = unshaped(x)
    if isinstance(made.op, tosa.Rescale) and made.rank == 4 and math.prod(node.shape[: node.op.axis]) == 1:
        axis = 1 if made.shape[1] > 1 else 2
        before, after = made.shape[:axis], made.shape[axis + 1 :]
        if made.shape[0] == 1 and all(part.type.size % math.prod(after) == 0 for part in node.inputs):
            parts = [emit.reshape(part, (*before, part.type.size // math.prod(after), *after)) for part in node.inputs]
            return emit.reshape(emit.add(tosa.Concat(axis), *parts), node.shape)
    return None


def _copied_between(emit: Emitter, node: Node) -> Node:
    parts = (emit.copied(x) if isinstance(x.op, tosa.Reshape | tosa.Concat) else x for x in node.inputs)
    return emit.add(node.op, *parts)
