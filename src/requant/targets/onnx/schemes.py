"""The numbers of the two ONNX targets: unsigned activations with a zero point, and symmetric signed weights."""

from __future__ import annotations

import numpy as np

from requant.ir import Node
from requant.numerics.encoding import SMALLEST_RANGE, Array, Codes, Encoding
from requant.ops import Linear
from requant.precision import Precision
from requant.quantize.scheme import Scheme
from requant.targets.onnx.writer import unsigned

BLOCK = 32
BLOCK_SIZES = (16, 32, 64, 128)

# Half of the 32-bit accumulator is left to the products.
BIAS_CODES = Codes.symmetric(32, 1 << 30)

# The HTP splits a 16-bit factor into two signed bytes, and saturates what they cannot add up to.
HTP_WIDE_CODES = Codes.symmetric(16, 127 * 256 + 127)


class OnnxScheme(Scheme):
    shares_tied_tables = True

    def activation(self, bits: int, low: float, high: float) -> Encoding:
        return unsigned(bits, low, high)

    def bias_codes(self, activation_bits: int) -> Codes:
        return BIAS_CODES


def takes_blocks(node: Node, precision: Precision) -> bool:
    """4-bit rows that are longer than one block have a scale for each."""
    depth = node.inputs[1].data.shape[-1]
    return isinstance(node.op, Linear) and precision.weights == 4 and depth > BLOCK and depth % BLOCK == 0


def block_scales(node: Node, codes: Codes) -> Array:
    """[outputs, blocks]"""
    weights = node.inputs[1].values
    blocks = weights.reshape(len(weights), -1, BLOCK)
    scales: Array = np.maximum(np.maximum(blocks.max(2) / codes.high, blocks.min(2) / codes.low), SMALLEST_RANGE)
    return scales


def in_blocks(codes: Codes, scales: Array) -> Encoding:
    return Encoding(codes, scales.astype(np.float32), np.zeros(scales.shape, np.int64), 1, BLOCK)
