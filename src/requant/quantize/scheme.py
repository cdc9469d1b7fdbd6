"""What the planner needs to know of a target's numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from requant.ir import Graph, Node
from requant.numerics.encoding import Codes, Encoding
from requant.precision import Precision


class Scheme(ABC):
    # The smallest ratio between two channels' weight scales.
    smallest_scale_ratio = 0.0

    # Whether a positive scalar gain can be left to the encoding: the same codes under another scale.
    absorbs_gains = False

    @abstractmethod
    def activation(self, bits: int, low: float, high: float) -> Encoding:
        """The encoding of a tensor that spans `low` to `high`."""

    @abstractmethod
    def bias_codes(self, activation_bits: int) -> Codes:
        """The biases that leave room for the products in the accumulator."""

    def weight_codes(self, bits: int, activation_bits: int | None) -> Codes:
        """The storage and range of `bits`-wide weights."""
        return Codes.symmetric(max(bits, 8), (1 << (bits - 1)) - 1)

    def adopt(self, encoding: Encoding) -> Encoding:
        """A pinned activation encoding as the target holds it: the same real numbers, where it can."""
        return self.activation(8 if encoding.bits <= 8 else 16, *encoding.range)

    def adjust(self, graph: Graph, precisions: Mapping[Node, Precision]) -> Mapping[Node, Precision]:
        """Apply the target's own rules, such as which operators stay in float."""
        return precisions

    def operand_bits(self, node: Node, index: int, bits: int) -> int | None:
        """The width of one operand of a node that works at `bits`; None for a float."""
        return bits

    def result_bits(self, node: Node, bits: int, wanted: int | None) -> int | None:
        """The width of a result whose readers want `wanted`. Any difference costs a conversion."""
        return bits
