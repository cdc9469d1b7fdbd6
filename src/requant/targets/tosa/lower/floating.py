"""Reciprocals, roots and logarithms of int32 values that span many octaves.

CLZ splits a value into a shift and a 15-bit mantissa, and a table needs to cover only the mantissa's octave or two.
Each result is within about 2**-14 of its own size.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from requant.ir import Node
from requant.numerics.encoding import Array, Encoding
from requant.numerics.tables import HIGHEST, tabulate
from requant.targets.tosa.dialect import I16
from requant.targets.tosa.lower.emitter import Emitter

_PRODUCT = 2**30 - 1  # Of an int16 and one that is not -2**15.


@dataclass(frozen=True)
class Floating:
    """mantissa * unit / 2**shift. The mantissa is an int16 of 2**14 or more, and the shift from 0 to `most`."""

    mantissa: Node
    shift: Node
    most: int
    unit: float


@cache
def power_table(exponent: float, first: int) -> Array:
    """index ** exponent from index `first` up, scaled to peak at the highest int16."""
    peak = first if exponent < 0 else 2**15
    return tabulate(lambda index: HIGHEST * (index / peak) ** exponent, first, HIGHEST)


@cache
def _log_table() -> Array:
    return tabulate(lambda index: 2**14 * np.log2(index / 2**14), 2**14, HIGHEST)


def _normalized(emit: Emitter, x: Node, shift: Node) -> Node:
    """The top 16 bits of x << shift. A second shift is faster than a RESCALE, which cannot fuse into the first."""
    top = emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.binary("LOGICAL_LEFT_SHIFT", x, shift), 16)
    return emit.rescale(top, 1, I16, bound=2**15)


def _octave(emit: Emitter, x: Node) -> tuple[Node, Node]:
    """x > 0 as mantissa * 2**(16 - lift)."""
    lift = emit.binary("SUB", emit.leading_zeros(x), 1)
    return _normalized(emit, x, lift), lift


def _two_octaves(emit: Emitter, x: Node) -> tuple[Node, Node]:
    """x >= 0 as mantissa * 2**(16 - 2 * half), with a mantissa of 2**13 or more unless x is 0, and half up to 15."""
    half = emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.binary("SUB", emit.leading_zeros(x), 2), 1)
    return _normalized(emit, x, emit.binary("ADD", half, half)), half


def reciprocal(emit: Emitter, x: Node, low: int, high: int) -> Floating:
    """Of x from `low` to `high`."""
    bits = low.bit_length()
    shift = emit.binary("SUB", emit.scalar(32 - bits, x), emit.leading_zeros(x))
    if bits == 15:  # That shift alone leaves the mantissa.
        mantissa = emit.rescale(emit.binary("ARITHMETIC_RIGHT_SHIFT", x, shift), 1, I16, bound=2**15)
    else:
        mantissa, _ = _octave(emit, x)
    inverse = emit.lookup(mantissa, power_table(-1, 2**14))
    return Floating(inverse, shift, high.bit_length() - bits, 2.0 ** (1 - bits) / HIGHEST)


def inverse_root(emit: Emitter, x: Node) -> Floating:
    """0 counts as a half."""
    mantissa, half = _two_octaves(emit, x)
    shift = emit.binary("SUB", emit.scalar(15, half), half)
    return Floating(emit.lookup(mantissa, power_table(-0.5, 2**13)), shift, 15, 2**0.5 / HIGHEST)


def root(emit: Emitter, x: Node) -> Floating:
    mantissa, half = _two_octaves(emit, x)
    entries = np.where(np.arange(513) > 256, power_table(0.5, 2**13), 0)
    return Floating(emit.lookup(mantissa, entries), half, 15, 2**15.5 / HIGHEST)


def log2(emit: Emitter, x: Node, origin: float) -> Node:
    """Of x / origin, in int32 with 14 fraction bits."""
    mantissa, lift = _octave(emit, x)
    top = emit.scalar(round(2**14 * (30 - np.log2(origin))), lift)
    whole = emit.binary("SUB", top, emit.binary("LOGICAL_LEFT_SHIFT", lift, 14))
    return emit.binary("ADD", whole, emit.widened(emit.lookup(mantissa, _log_table())))


def fixed(emit: Emitter, x: Floating, gain: int = 2**14) -> tuple[Node, float]:
    """In int32, below 2**15 * gain, with its step."""
    return emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.widened(x.mantissa, gain), x.shift), x.unit / gain


def _by_row(emit: Emitter, figures: Node, x: Node) -> Node:
    return emit.reshape(figures, (*x.shape[:-1], 1))


def times_rounded(emit: Emitter, x: Node, step: float, factor: Floating, largest: float, to: Encoding) -> Node:
    """Each row of int16 x times its factor, in one pass. The factor is an int16 that saturates near `largest`."""
    wide, unit = fixed(emit, factor, min(max(round(factor.unit * HIGHEST / largest), 1), 2**14))
    narrow = emit.rescale(wide, 1, I16, bound=2**29 - 1)
    return emit.encode(emit.mul(x, _by_row(emit, narrow, x)), step * unit, to, bound=_PRODUCT)


def times(emit: Emitter, x: Node, step: float, factor: Floating, to: Encoding) -> Node:
    """Each row of int16 x times its factor, in two passes, which keep all its bits."""
    mantissa, exponent = factor.mantissa, emit.binary("SUB", emit.scalar(15, factor.shift), factor.shift)
    if factor.most > 15:  # The mantissa takes the octaves that an int16 power of two cannot.
        rest = emit.binary("MAXIMUM", emit.binary("SUB", factor.shift, 15), 0)
        shifted = emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.widened(mantissa), rest)
        mantissa = emit.rescale(shifted, 1, I16, bound=2**15)
        exponent = emit.binary("MAXIMUM", exponent, 0)
    power, mantissa = (_by_row(emit, part, x) for part in (emit.power_of_two(exponent), mantissa))
    return product(emit, x, power, mantissa, step * factor.unit / 2**15, to)


def product(emit: Emitter, x: Node, power: Node, mantissa: Node, step: float, to: Encoding) -> Node:
    """Of three int16. The first two saturate only if the result would under the least mantissa, 2**14."""
    inner = max(map(abs, to.range)) / 2**14 / (HIGHEST - 2)
    lifted = emit.rescale(emit.mul(x, power), step / inner, I16, bound=_PRODUCT)
    return emit.encode(emit.mul(lifted, mantissa), inner, to, bound=_PRODUCT)
