"""The HTP's weights, and the widths of its products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from requant.ir import Node
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Linear, MatMul
from requant.precision import Precision
from requant.targets.htp.chips import Chip
from requant.targets.onnx.schemes import BLOCK_SIZES, HTP_WIDE_CODES, OnnxScheme, block_scales, in_blocks, takes_blocks

_LARGEST_MULTIPLE = 16


def two_levels(encoding: Encoding) -> tuple[Array, Array] | None:
    """Block scales as one scale for each channel times a whole number up to 16 for each block, if they are that."""
    scales = encoding.scales.astype(np.float32)
    channels, largest = np.zeros(len(scales), np.float32), scales.max(1)
    for multiple in range(_LARGEST_MULTIPLE, 0, -1):
        unit = largest / np.float32(multiple)
        ratios = scales / unit[:, None]
        fits = (channels == 0) & np.isclose(ratios, np.rint(ratios), 1e-6, 0).all(1)
        channels[fits] = unit[fits]
        if channels.all():
            return channels, np.rint(scales / channels[:, None]).astype(np.uint8)
    return None


class HtpScheme(OnnxScheme):
    # With 16-bit activations, a channel whose scale is 2^-15 of the largest comes out as garbage.
    smallest_scale_ratio = 2.0**-14

    def __init__(self, chip: Chip, byte_factors: bool = False) -> None:
        """With `byte_factors`, a matrix product reads its right operand at 8 bits, even where the chip takes 16."""
        self._chip, self._byte_factors = chip, byte_factors or not chip.has_wide_products

    def weight_codes(self, bits: int, activation_bits: int | None) -> Codes:
        return {4: Codes.symmetric(4), 16: HTP_WIDE_CODES}.get(bits) or super().weight_codes(bits, activation_bits)

    def weight_encoding(self, node: Node, precision: Precision, smallest_scales: Array) -> Encoding:
        if precision.weights == 4 and len(smallest_scales) == 1:  # Qualcomm's compiler refuses 4 bits for one output.
            precision = replace(precision, weights=8)
        if not takes_blocks(node, precision):
            return super().weight_encoding(node, precision, smallest_scales)
        scales = block_scales(node, Codes.full(4))
        channels = (np.maximum(scales.max(1), scales.max() * self.smallest_scale_ratio) / _LARGEST_MULTIPLE)[:, None]
        multiples = np.rint(scales / channels).clip(1, _LARGEST_MULTIPLE)
        # So that a raised scale can be read back.
        multiples[multiples.max(1) < _LARGEST_MULTIPLE, 0] = _LARGEST_MULTIPLE
        return in_blocks(Codes.full(4), channels.astype(np.float32) * multiples.astype(np.float32))

    def holds_weights(self, node: Node, precision: Precision) -> bool:
        weight = node.inputs[1]
        encoding, scales = weight.encoding, weight.encoding.scales
        symmetric = encoding.codes.signed and not encoding.zero_points.any()
        if encoding.block is not None:
            whole = encoding.axis == 1 and encoding.block in BLOCK_SIZES and weight.shape[-1] % encoding.block == 0
            narrow = symmetric and -8 <= weight.data.min() <= weight.data.max() <= 7
            several = isinstance(node.op, Linear) and len(scales) > 1
            if not (several and whole and narrow and (levels := two_levels(encoding))):
                return False
            scales = levels[0]
        elif encoding.bits > 8:
            wide = self._chip.has_wide_products and precision.activations == 16 and encoding.bits == 16
            if not (wide and symmetric and encoding.axis in (None, 0) and weight.data.max() <= HTP_WIDE_CODES.high):
                return False
        elif encoding.axis is not None and not (symmetric and encoding.axis == 0):
            return False
        return precision.activations == 8 or bool(scales.min() >= scales.max() * self.smallest_scale_ratio)

    def operand_bits(self, node: Node, index: int, bits: int) -> int | None:
        return 8 if isinstance(node.op, MatMul) and index == 1 and self._byte_factors else bits
