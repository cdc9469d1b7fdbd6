"""Operators that combine elements along axes."""

from __future__ import annotations

import numpy as np

from requant.ir import Node
from requant.ops import Amax, Amin, Argmax, CumSum, L2Norm, Mean, Reduce, Sum
from requant.targets.onnx.writer import QTensor, Writer

_KINDS = {Sum: "ReduceSum", Mean: "ReduceMean", L2Norm: "ReduceL2", Amax: "ReduceMax", Amin: "ReduceMin"}


def is_global_pool(node: Node) -> bool:
    return node.op == Mean((2, 3)) and node.rank == 4


@Writer.lowers(*_KINDS)
def _reduce(w: Writer, node: Node, op: Reduce) -> QTensor:
    x = w[node.inputs[0]]
    if is_global_pool(node):
        return w.apply("GlobalAveragePool", x, to=node.type.encoding)
    if isinstance(op, Amax | Amin):
        return w.select(_KINDS[type(op)], x, w.integers(op.axes))
    return w.apply(_KINDS[type(op)], x, w.integers(op.axes), to=node.type.encoding)


@Writer.lowers(Argmax)
def _argmax(w: Writer, node: Node, op: Argmax) -> QTensor:
    return w.apply("ArgMax", w[node.inputs[0]], axis=op.axis)


@Writer.lowers(CumSum)
def _cumulative_sum(w: Writer, node: Node, op: CumSum) -> QTensor:
    return w.apply("CumSum", w[node.inputs[0]], w.constant(np.array(op.axis, np.int32)), to=node.type.encoding)
