"""What runs in integers on a CPU.

Convolutions and linear layers do. So does an operator that onnxruntime has an integer kernel for, where its operands
are a convolution's integers already. Everything else is faster in float than between two conversions, and more exact.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from requant.ir import Graph, Input, Node, Role
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Add, AvgPool, ChannelAffine, Conv, Div, Join, Linear, Mul, Pin, Pointwise
from requant.precision import FLOAT, Precision
from requant.targets.onnx.lower.pointwise import FORMULAS, has_pole
from requant.targets.onnx.lower.reduce import is_global_pool
from requant.targets.onnx.schemes import BLOCK, BLOCK_SIZES, OnnxScheme, block_scales, in_blocks, takes_blocks

_HEAVY_WEIGHTS = 1 << 18
_LONG_BLOCK = 128  # 8 bits need fewer scales, and the kernel is then a quarter faster. A row's last may be short.


class CpuScheme(OnnxScheme):
    returns_any_constant = scales_rows_in_float = True

    def weight_encoding(self, node: Node, precision: Precision, smallest_scales: Array) -> Encoding:
        if takes_blocks(node, precision):
            return in_blocks(Codes.full(4), block_scales(node, Codes.full(4)))
        if precision == Precision(8, 8) and _is_heavy(node):
            precision = Precision(8, 7)
        return super().weight_encoding(node, precision, smallest_scales)

    def holds_weights(self, node: Node, precision: Precision) -> bool:
        encoding, linear = node.inputs[1].encoding, isinstance(node.op, Linear)
        if encoding.bits > 8:
            return False
        if encoding.block is not None:
            return linear and encoding.axis == 1 and encoding.block in (*BLOCK_SIZES, 256)
        one_zero_point = encoding.zero_points.min() == encoding.zero_points.max()
        return encoding.axis in (None, 0) and bool(linear or one_zero_point)

    def adjust(self, graph: Graph, precisions: Mapping[Node, Precision]) -> Mapping[Node, Precision]:
        adjusted = dict(precisions)
        integer: set[Node] = set()  # Made by integer kernels.
        rounded: set[Node] = set()  # Those, and the inputs.
        for node in graph.nodes:
            op, precision = node.op, precisions[node]
            operands = {x for x in node.inputs if x.is_real and not x.is_constant}
            selects = op.role is Role.SELECTS
            if not (node.is_constant or selects or isinstance(op, Input | Pin | Join)):
                precision = adjusted[node] = _by_rule(
                    node, precision, operands <= integer, not rounded.isdisjoint(node.inputs[-1:])
                )
            if isinstance(op, Pin) or (precision.activations and operands and not isinstance(op, Linear)):
                if not selects or operands <= integer:
                    integer.add(node)
                if not selects or operands <= rounded:
                    rounded.add(node)
            elif isinstance(op, Input) and precision.activations:
                rounded.add(node)
        return adjusted

    def result_bits(self, node: Node, bits: int, wanted: int | None) -> int | None:
        """A linear layer's kernel can give floats. A convolution's cannot."""
        return None if isinstance(node.op, Linear) and wanted != bits else bits


class DecoderScheme(CpuScheme):
    """At 8 bits too, the kernel for blocks: it quantizes activations by the block, and so bears their outliers."""

    def weight_encoding(self, node: Node, precision: Precision, smallest_scales: Array) -> Encoding:
        codes = Codes.full(precision.weights or 8)
        scales = block_scales(node, codes)
        if precision.weights == 4 or node.inputs[0].shape[-1] < 4 * _LONG_BLOCK:
            return in_blocks(codes, scales)
        starts = np.arange(0, scales.shape[1], _LONG_BLOCK // BLOCK)
        return replace(in_blocks(codes, np.maximum.reduceat(scales, starts, 1)), block=_LONG_BLOCK)


def _is_heavy(node: Node) -> bool:
    """A large linear layer on several rows gives up one bit of its weights for speed.

    Without VNNI, x86's fast kernel is exact only for 7-bit weights, and the one for 8 takes a quarter longer. In
    such layers, a transformer's, the 8-bit activations lose far more than that bit does.
    """
    x, weight, _ = node.inputs
    return isinstance(node.op, Linear) and weight.type.size >= _HEAVY_WEIGHTS and x.type.size != x.shape[-1]


def _by_rule(node: Node, precision: Precision, reads_integers: bool, last_is_rounded: bool) -> Precision:
    op = node.op
    if isinstance(op, Pointwise) and op.function not in FORMULAS:
        return Precision(16, None)  # A table is the only way to write it, in a float layer too.
    if isinstance(op, Linear):  # The kernel for blocks quantizes its own input, a block at a time.
        given = node.inputs[1].type.encoding
        blocks = given.block is not None if given else takes_blocks(node, precision)
        return replace(precision, activations=None) if blocks else precision
    if precision.activations is None:
        return FLOAT
    if isinstance(op, Conv) or (reads_integers and precision.activations == 8 and _has_integer_kernel(node)):
        return precision
    # Rounding can put an operand on a pole. An encoded result saturates where a float would be infinite.
    singular = isinstance(op, Div) or (isinstance(op, Pointwise) and has_pole(op))
    return precision if singular and last_is_rounded else FLOAT


def _has_integer_kernel(node: Node) -> bool:
    if isinstance(node.op, Pointwise):
        return node.op.function in ("sigmoid", "leaky_relu")
    per_channel = node.op == ChannelAffine(1) and node.rank == 4
    return node.is_real and (isinstance(node.op, Add | Mul | AvgPool) or per_channel or is_global_pool(node))
