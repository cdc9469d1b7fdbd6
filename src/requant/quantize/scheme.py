"""What the planner needs to know of a target's numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from requant.ir import Graph, Node
from requant.numerics.encoding import SMALLEST_RANGE, Array, Codes, Encoding
from requant.precision import Precision


class Scheme(ABC):
    # The smallest ratio between two channels' weight scales.
    smallest_scale_ratio = 0.0

    # Whether a positive scalar gain can be left to the encoding: the same codes under another scale.
    absorbs_gains = False

    # Whether a constant with several scales can be an output as it is.
    returns_any_constant = False

    # Whether looked-up bytes are multiplied by their rows' scales in float, or else at 16 bits.
    scales_rows_in_float = False

    # Whether a file can hold a linear layer's codes once, where a lookup reads them too.
    shares_tied_tables = False

    @abstractmethod
    def activation(self, bits: int, low: float, high: float) -> Encoding:
        """The encoding of a tensor that spans `low` to `high`."""

    @abstractmethod
    def bias_codes(self, activation_bits: int) -> Codes:
        """The biases that leave room for the products in the accumulator."""

    def weight_codes(self, bits: int, activation_bits: int | None) -> Codes:
        """The storage and range of `bits`-wide weights."""
        return Codes.symmetric(max(bits, 8), (1 << (bits - 1)) - 1)

    def weight_encoding(self, node: Node, precision: Precision, smallest_scales: Array) -> Encoding:
        """For a weighted node's float weights. No output channel's scale may be below its smallest."""
        assert precision.weights is not None
        codes = self.weight_codes(precision.weights, precision.activations)
        rows = node.inputs[1].values.reshape(len(smallest_scales), -1)
        scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)) / codes.high, smallest_scales)
        scales = np.maximum(scales, max(scales.max() * self.smallest_scale_ratio, SMALLEST_RANGE))
        return Encoding.per_axis(codes, scales.astype(np.float32), 0)

    def holds_weights(self, node: Node, precision: Precision) -> bool:
        """Whether the weights of a node, which arrived quantized, can stay as they are: bytes, with one zero point."""
        encoding, weights = node.inputs[1].encoding, node.inputs[1].data
        if encoding.block is not None or encoding.axis not in (None, 0):
            return False
        if not encoding.zero_points.any():
            return bool(weights.min() >= -128 and weights.max() <= 127)
        centred = weights - encoding.spread(weights.shape)[1]
        return bool(centred.max(initial=0) - centred.min(initial=0) <= 255)

    def adopt(self, encoding: Encoding) -> Encoding:
        """A pinned activation encoding as the target holds it: the same real numbers, where it can."""
        bits = 8 if encoding.bits <= 8 else 16
        native = self.activation(bits, -1.0, 3.0)
        shift = (
            0
            if encoding.codes.signed == native.codes.signed
            else (1 << (bits - 1)) * (-1 if native.codes.signed else 1)
        )
        codes = Codes(bits, native.codes.signed, encoding.codes.low + shift, encoding.codes.high + shift)
        moved = Encoding.per_tensor(codes, encoding.scale, encoding.zero_point + shift)
        symmetric = native.zero_point == 0
        if encoding.bits > 16 or (symmetric and moved.zero_point != 0):
            return self.activation(bits, *encoding.range)
        return moved

    def adjust(self, graph: Graph, precisions: Mapping[Node, Precision]) -> Mapping[Node, Precision]:
        """Apply the target's own rules, such as which operators stay in float."""
        return precisions

    def operand_bits(self, node: Node, index: int, bits: int) -> int | None:
        """The width of one operand of a node that works at `bits`; None for a float."""
        return bits

    def result_bits(self, node: Node, bits: int, wanted: int | None) -> int | None:
        """The width of a result whose readers want `wanted`. Any difference costs a conversion."""
        return bits
