"""Quantized graph, with its layout assigned, to TOSA."""

from __future__ import annotations

import numpy as np

from requant.ir import DType, Graph, Input, Node, Role, Type
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8, I32
from requant.targets.tosa.lower import (  # noqa: F401
    arithmetic,
    convolution,
    logic,
    movement,
    normalize,
    reduce,
    rounding,
    softmax,
    table,
)
from requant.targets.tosa.lower.emitter import LOWERINGS, Emitter


def storage(type: Type) -> DType:
    if type.encoding is not None:
        return next(dtype for dtype in (I8, DType.INT16, I32, DType.INT48) if type.encoding.bits <= dtype.bits)
    return I8 if type.dtype is DType.BOOL else I32


def lower(graph: Graph, chip: Chip, columns: int = 0) -> Graph:
    emit = Emitter(chip, columns)

    def visit(node: Node, operands: list[Node]) -> Node:
        dtype = storage(node.type)
        if isinstance(node.op, Input):
            x, encoding = emit.input(node.op.name, Type(node.shape, dtype)), node.type.encoding
            if encoding and encoding.codes.narrow and encoding.codes.signed:
                return emit.clamp(x, encoding.codes.low, encoding.codes.high)  # The caller clamps only to the dtype.
            return x
        if node.is_constant:
            # Past int32, a plain integer is a sentinel such as the largest int64.
            return emit.constant(np.clip(node.data, -(2**30), 2**30) if _too_wide(node) else node.data, dtype=dtype)
        if node.op.role is Role.WEIGHTED and (given := node.inputs[1]).encoding.zero_points.any():
            # Without its zero point, so that a tap that is added is 0. The convolution chooses one again.
            operands[1] = emit.constant(given.data - given.encoding.spread(given.shape)[1], dtype=DType.INT16)
        result = LOWERINGS[type(node.op)](emit, node, node.op, *operands)
        assert result.type == Type(node.shape, dtype), f"{node!r} was lowered to {result!r}"
        return result

    return emit.transform(graph, visit)


def _too_wide(constant: Node) -> bool:
    return constant.dtype is DType.INT64 and not np.array_equal(constant.data, constant.data.astype(np.int32))
