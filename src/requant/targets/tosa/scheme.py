"""TOSA's numbers: int8 with a zero point, symmetric int16, and symmetric int8 weights."""

from __future__ import annotations

from requant.ir import Node
from requant.numerics.encoding import Codes, Encoding
from requant.quantize.scheme import Scheme


class TosaScheme(Scheme):
    absorbs_gains = True

    def activation(self, bits: int, low: float, high: float) -> Encoding:
        return Encoding.covering(Codes.full(bits), low, high, symmetric=bits > 8)

    def bias_codes(self, activation_bits: int) -> Codes:
        # Half of an int32 accumulator. Beside a 48-bit one, the chip stores 40 bits.
        return Codes.symmetric(32, 1 << 30) if activation_bits == 8 else Codes.symmetric(48, 1 << 38)

    def result_bits(self, node: Node, bits: int, wanted: int | None) -> int | None:
        """Every operator ends in a RESCALE, which gives either width at no cost."""
        return wanted or bits
