"""Operators that combine elements along axes."""

from __future__ import annotations

import numpy as np

from requant.ir import Node
from requant.ops import Amax, Amin, Argmax, CumSum, L2Norm, Mean, Reduce, Sum
from requant.targets.onnx.lower.table import spells
from requant.targets.onnx.rms_norm import rms_norm
from requant.targets.onnx.writer import Tensor, Writer, unsigned

_LONGEST_PROJECTED = 16  # Each element's product is rounded to the norm's step.


def is_global_pool(node: Node) -> bool:
    return node.op == Mean((2, 3)) and node.rank == 4


@spells(Sum, Mean)
def _sum(w: Writer, node: Node, op: Reduce) -> Tensor:
    x = w[node.inputs[0]]
    if is_global_pool(node):
        return w.apply("GlobalAveragePool", x, to=node.type.encoding)
    return w.apply(f"Reduce{op.kind}", x, w.integers(op.axes), to=node.type.encoding)


@spells(Amax, Amin)
def _extreme(w: Writer, node: Node, op: Reduce) -> Tensor:
    return w.select("ReduceMax" if isinstance(op, Amax) else "ReduceMin", w[node.inputs[0]], w.integers(op.axes))


@spells(L2Norm)
def _norm(w: Writer, node: Node, op: Reduce) -> Tensor:
    x, axes = w[node.inputs[0]], w.integers(op.axes)
    if w.chip is None:
        return w.apply("ReduceL2", x, axes, to=node.type.encoding)
    # The HTP's own runs in fp16, whose squares overflow above 255. No element that matters exceeds the norm.
    (low, high), peak = node.inputs[0].encoding.range, node.encoding.range[1]
    x = x if node.encoding.bits == 16 else w.convert(x, unsigned(16, low, high))
    wide = node.encoding if node.encoding.bits == 16 else unsigned(16, 0, peak)
    length = int(node.inputs[0].shape[-1])
    if op.axes == (node.rank - 1,) and node.rank <= 4 and length <= _LONGEST_PROJECTED:
        # x times its own direction. Squares would leave a small norm, such as a quiet bin's, half of the bits.
        gain = w.real(np.full(length, length**-0.5), unsigned(8, 0, length**-0.5))
        epsilon = ((high - low) / 2**18) ** 2  # A quarter of a step.
        direction = rms_norm(w, x, gain, epsilon=epsilon, to=unsigned(16, -1, 1))
        return w.convert(w.apply("ReduceSum", w.apply("Mul", x, direction, to=wide), axes, to=wide), node.encoding)
    squares = w.apply("Mul", x, x, to=unsigned(16, 0, min(max(-low, high), peak) ** 2))
    total = w.apply("ReduceSum", squares, axes, to=unsigned(16, 0, peak**2))
    return w.convert(w.apply("Sqrt", total, to=wide), node.encoding)


@spells(Argmax, htp_rank=4)
def _argmax(w: Writer, node: Node, op: Argmax) -> Tensor:
    return w.apply("ArgMax", w[node.inputs[0]], axis=op.axis)


@spells(CumSum)
def _cumulative_sum(w: Writer, node: Node, op: CumSum) -> Tensor:
    return w.apply("CumSum", w[node.inputs[0]], w.constant(np.array(op.axis, np.int32)), to=node.type.encoding)
