"""Changes of width and repetitions, as the elementwise operators that the chip runs faster. No integer changes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from requant.ir import Graph, Node
from requant.targets.ethos_u.planes import unshaped
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8, I16
from requant.targets.tosa.lower.emitter import Emitter, rewritten

_FEWEST_CODES = 1024  # Fewer do not pay for the constant.
_KEPT = 0.25  # The part of the cache up to which a result stays there.


def prefer_elementwise(graph: Graph, chip: Chip, cache: int | None = None) -> Graph:
    """`cache` is the SRAM's bytes, where working memory is DRAM. These operators write to DRAM in short bursts."""
    results = {unshaped(node).name for node in graph.results}

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.type.size < _FEWEST_CODES or not {node.dtype, node.inputs[0].dtype} <= {I8, I16}:
            return None
        if cache and (node.type.bytes > _KEPT * cache or node.name in results):
            return None
        return _as_product(emit, node) or _as_broadcast(emit, node)

    return rewritten(graph, chip, rule)


def _as_product(emit: Emitter, node: Node) -> Node | None:
    """A RESCALE between 8 and 16 bits takes up to 3 cycles an element alone, and under 1 after a product with 1."""
    op, x = node.op, node.inputs[0]
    if not isinstance(op, tosa.Rescale) or x.dtype is node.dtype or len(op.shifts) > 1:
        return None
    if op.input_unsigned or op.output_unsigned or not op.scale32:
        return None
    return emit.add(
        replace(op, input_zp=0), emit.mul(emit.widen(x, op.input_zp), emit.widen(emit.scalar(1, x, x.dtype)))
    )


def _as_broadcast(emit: Emitter, node: Node) -> Node | None:
    """A TILE takes Ethos-U85 four times as long as a MAXIMUM. Ethos-U55 cannot broadcast both operands."""
    op, x = node.op, node.inputs[0]
    if not isinstance(op, tosa.Tile) or emit.chip.u55_backend:
        return None
    if any(size > 1 < count for size, count in zip(x.shape, op.multiples, strict=True)):
        return None
    return emit.extreme("MAXIMUM", x, emit.constant(np.full(op.multiples, x.dtype.bounds[0]), dtype=x.dtype))
