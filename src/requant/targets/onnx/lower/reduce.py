"""Operators that combine elements along axes."""

from __future__ import annotations

import numpy as np

from requant.ir import Node
from requant.ops import Amax, Amin, Argmax, CumSum, L2Norm, Mean, Reduce, Sum
from requant.targets.onnx.writer import QTensor, Writer


def is_global_pool(node: Node) -> bool:
    return node.op == Mean((2, 3)) and node.rank == 4


@Writer.lowers(Sum, Mean)
def _sum(w: Writer, node: Node, op: Reduce) -> QTensor:
    x = w[node.inputs[0]]
    if is_global_pool(node):
        return w.apply("GlobalAveragePool", x, to=node.type.encoding)
    return w.apply(f"Reduce{op.kind}", x, w.integers(op.axes), to=node.type.encoding)


@Writer.lowers(Amax, Amin)
def _extreme(w: Writer, node: Node, op: Reduce) -> QTensor:
    return w.select("ReduceMax" if isinstance(op, Amax) else "ReduceMin", w[node.inputs[0]], w.integers(op.axes))


@Writer.lowers(L2Norm)
def _norm(w: Writer, node: Node, op: Reduce) -> QTensor:
    return w.apply("ReduceL2", w[node.inputs[0]], w.integers(op.axes), to=node.type.encoding)


@Writer.lowers(Argmax)
def _argmax(w: Writer, node: Node, op: Argmax) -> QTensor:
    return w.apply("ArgMax", w[node.inputs[0]], axis=op.axis)


@Writer.lowers(CumSum)
def _cumulative_sum(w: Writer, node: Node, op: CumSum) -> QTensor:
    return w.apply("CumSum", w[node.inputs[0]], w.constant(np.array(op.axis, np.int32)), to=node.type.encoding)
