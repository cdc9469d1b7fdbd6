"""Sums, products, quotients, bounds and changes of encoding."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Convert, Node
from requant.numerics.encoding import Codes, Encoding
from requant.numerics.tables import HIGHEST, limit_steps, sample
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8, I16
from requant.targets.tosa.lower import floating
from requant.targets.tosa.lower.emitter import Emitter, lowers
from requant.targets.tosa.lower.movement import expanded

_DEEPEST = 2**15  # So many products of two bytes fill an int32.


@dataclass(frozen=True)
class Term:
    """Codes with their meaning."""

    codes: Node
    scale: float
    zero_point: int = 0

    @classmethod
    def of(cls, codes: Node, encoding: Encoding) -> Term:
        return cls(codes, encoding.scale, encoding.zero_point)


def combine(emit: Emitter, name: tosa.BinaryName, a: Term, b: Term) -> tuple[Node, float, int]:
    """a + b or a - b in int32, with its step and its bound.

    The coarser operand gains 19 bits (14 from int16), so the result stays within 2**28 (2**30). Ethos-U55
    fuses both RESCALEs only with exactly that factor or, for equal scales, with a small whole one.
    """
    coarser = max(a.scale, b.scale)
    equal = math.isclose(a.scale, b.scale, rel_tol=2**-29)
    factor = 1 if equal else 1 << (19 if a.codes.dtype is I8 else 14)
    left, right = (emit.widen(x.codes, x.zero_point, 1 if equal else factor * (x.scale / coarser)) for x in (a, b))
    return emit.binary(name, left, right), coarser / factor, 2 * factor * (255 if a.codes.dtype is I8 else 2**15)


@lowers(Convert)
def convert(emit: Emitter, node: Node, op: Convert, x: Node) -> Node:
    """Only a pinned input or output is unsigned, or has a zero point at 16 bits."""
    given, to = node.inputs[0].encoding, node.encoding
    middle = 0 if to.codes.signed else 1 << (to.bits - 1)
    # For uint16 a RESCALE could add 32,768, but Vela fuses it into a layer that Ethos-U55 then cannot run.
    if to.bits == 16 and (to.zero_point or middle):
        return _offset_16_bits(emit, x, given, to)
    if to.codes.signed:
        return _signed(emit, x, given, to)
    codes = Codes(to.bits, True, to.codes.low - middle, to.codes.high - middle)
    x = _signed(emit, x, given, Encoding.per_tensor(codes, to.scale, to.zero_point - middle))
    return emit.add(tosa.Rescale(x.dtype, (1 << 30,), (30,), output_zp=middle, output_unsigned=True), x)


def _offset_16_bits(emit: Emitter, x: Node, given: Encoding, to: Encoding) -> Node:
    """A RESCALE adds no such zero point. So it is added in int32, and the upper half of uint16 wraps by hand."""
    if not given.codes.signed or (x.dtype is I16 and given.zero_point):
        signed = Encoding.covering(Codes.full(16), *given.range, symmetric=True)
        x, given = _signed(emit, x, given, signed), signed
    codes = emit.binary("ADD", emit.widen(x, given.zero_point, given.scale / to.scale), to.zero_point)
    codes = emit.binary("MINIMUM", emit.binary("MAXIMUM", codes, to.codes.low), to.codes.high)
    if to.codes.signed:
        return emit.rescale(codes, 1, I16, bound=2**15)
    upper = emit.binary("MINIMUM", emit.binary("MAXIMUM", emit.binary("SUB", codes, HIGHEST), 0), 1)
    return emit.rescale(emit.binary("SUB", codes, emit.mul(upper, emit.scalar(1 << 16, codes))), 1, I16, bound=2**15)


def _signed(emit: Emitter, x: Node, given: Encoding, to: Encoding) -> Node:
    middle = 0 if given.codes.signed else 1 << (given.bits - 1)
    if x.dtype is I8 or given.zero_point == middle:
        if middle:
            x = emit.add(tosa.Rescale(x.dtype, (1 << 30,), (30,), input_zp=middle, input_unsigned=True), x)
        return emit.encode(x, given.scale, to, input_zp=given.zero_point - middle)
    x = emit.widen(x)
    if middle:  # Vela would fuse an unsigned RESCALE into the SUB, which Ethos-U55 then cannot run.
        sign = emit.binary("MAXIMUM", emit.binary("MINIMUM", x, 0), -1)
        x = emit.binary("SUB", x, emit.mul(sign, emit.scalar(1 << 16, x)))
    return emit.encode(emit.binary("SUB", x, given.zero_point), given.scale, to, bound=2**16)


@lowers(ops.Add, ops.Sub)
def add(emit: Emitter, node: Node, op: ops.Add | ops.Sub, a: Node, b: Node) -> Node:
    name: tosa.BinaryName = "ADD" if isinstance(op, ops.Add) else "SUB"
    if not node.is_real:
        return emit.binary(name, a, b)
    total, step, bound = combine(emit, name, Term.of(a, node.inputs[0].encoding), Term.of(b, node.inputs[1].encoding))
    return emit.encode(total, step, node.encoding, bound=bound)


@lowers(ops.Scale)
def scale(emit: Emitter, node: Node, op: ops.Scale, x: Node) -> Node:
    gain, offset, given = op.gain, op.offset, node.inputs[0].encoding
    if gain > 0 and not offset:
        same_codes = node.encoding == given.times(gain)
        return x if same_codes else emit.encode(x, given.scale * gain, node.encoding, input_zp=given.zero_point)
    variable = Term(x, given.scale * abs(gain), given.zero_point)
    code = 127 * int(np.sign(offset))
    constant = Term(emit.scalar(code, x, x.dtype), abs(offset) / 127 or variable.scale or 1.0)
    total, step, bound = combine(emit, "ADD" if gain > 0 else "SUB", constant, variable)
    return emit.encode(total, step, node.encoding, bound=bound)


@lowers(ops.Mul)
def mul(emit: Emitter, node: Node, op: ops.Mul, a: Node, b: Node) -> Node:
    if not node.is_real:
        return emit.mul(a, b)
    left, right = (operand.encoding for operand in node.inputs)
    if a.dtype is I8:
        product, bound = emit.mul(emit.widen(a, left.zero_point), emit.widen(b, right.zero_point)), 255**2
    else:
        product, bound = emit.mul(a, b), 2**30
    return emit.encode(product, left.scale * right.scale, node.encoding, bound=bound)


def _depth(node: Node, bits: int, chip: Chip) -> str | None:
    if node.inputs[0].shape[-1] > _DEEPEST and (bits == 8 or not chip.wide_matmul):
        return f"a sum of over {_DEEPEST:,} products could overflow its 32 bits"
    return None


@lowers(ops.MatMul, limit=_depth)
def matmul(emit: Emitter, node: Node, op: ops.MatMul, a: Node, b: Node) -> Node:
    left, right = (operand.encoding for operand in node.inputs)
    batch, depth = node.shape[:-2], a.shape[-1]
    # Where the right side is shared by the last batch axes, as by grouped query heads, those join the left's rows.
    kept = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if size != 1), default=0)
    a = expanded(emit, a, (*batch, *a.shape[-2:]))
    b = expanded(emit, b, (*batch[:kept], *b.shape[kept:]))
    count = math.prod(batch[:kept])
    a, b = emit.reshape(a, (count, a.type.size // count // depth, depth)), emit.reshape(b, (count, *b.shape[-2:]))
    step, bound = left.scale * right.scale, depth * (255**2 if a.dtype is I8 else 2**30)
    if a.dtype is I8 or emit.chip.wide_matmul:
        total = emit.add(tosa.MatMul(left.zero_point, right.zero_point), a, b)
    else:
        dropped = max((depth - 1).bit_length() + 1, 8)
        total, step, bound = _by_bytes(emit, a, b, dropped), step * 2**dropped, 2**30
    return emit.reshape(emit.encode(total, step, node.encoding, bound=bound), node.shape)


def _by_bytes(emit: Emitter, a: Node, b: Node, dropped: int) -> Node:
    """An int16 product from four of int8. It is shifted right by `dropped`, to fit 30 bits."""
    total = None
    for left, left_zp, left_shift in _bytes(emit, a):
        for right, right_zp, right_shift in _bytes(emit, b):
            part = emit.add(tosa.MatMul(left_zp, right_zp), left, right)
            if shift := left_shift + right_shift - dropped:
                part = emit.binary("LOGICAL_LEFT_SHIFT" if shift > 0 else "ARITHMETIC_RIGHT_SHIFT", part, abs(shift))
            total = part if total is None else emit.binary("ADD", total, part)
    assert total is not None
    return total


def _bytes(emit: Emitter, x: Node) -> list[tuple[Node, int, int]]:
    """The signed high byte and the unsigned low one, each as (int8 codes, zero point, place)."""
    centred = emit.binary("SUB", emit.widen(x), 128)
    high = emit.rescale(centred, 2**-8, I8, bound=2**16)  # Rounding to nearest, so this is x >> 8.
    low = emit.rescale(emit.binary("SUB", centred, emit.widen(high, factor=256)), 1, I8, bound=128)
    return [(high, 0, 8), (low, -128, 0)]


@lowers(ops.Div)
def divide(emit: Emitter, node: Node, op: ops.Div, a: Node, b: Node) -> Node:
    """Dividing by zero saturates, and 0 / 0 is 0."""
    (top, bottom), to = (operand.encoding for operand in node.inputs), node.encoding
    step = top.scale / bottom.scale
    if a.dtype is b.dtype is I8 and to.bits == 8:
        # One table holds every divisor's reciprocal. It stops where one step of `a` spans the result's range.
        largest, codes = max(map(abs, to.range)), np.arange(-128, 128)
        with np.errstate(divide="ignore"):
            wanted = HIGHEST * np.clip(step / largest / (codes - bottom.zero_point), -1, 1)
        inverse = emit.lookup(emit.rescale(b, 256, I16), limit_steps(sample(256 * codes, wanted), 0))
        product = emit.mul(emit.rescale(a, 1, I16, input_zp=top.zero_point), inverse)
        return emit.encode(product, largest / HIGHEST, to, bound=255 * HIGHEST)

    # Both sides gain the power of two that brings |b| to from 2**15 to 2**16, and a table inverts half of that.
    a, b = (emit.rescale(x, 1, I16, input_zp=given.zero_point) for x, given in ((a, top), (b, bottom)))
    size = emit.add(tosa.Unary("ABS"), emit.widen(b))
    power = emit.power_of_two(emit.binary("SUB", emit.leading_zeros(size), 16))
    index = emit.rescale(emit.mul(b, power), 1 / 2, I16, bound=2**16)
    upper = floating.power_table(-1, 2**14)[256:]
    inverse = emit.lookup(index, np.concatenate([-upper[:1:-1], [0], upper]))

    # So far a divisor of 0 acts as one step. Where it is, `a` is first made far larger.
    boost = emit.rescale(emit.binary("SUB", emit.scalar(1, size), size), 2**14, I16, bound=HIGHEST)
    boosted = emit.mul(a, emit.clamp(boost, 1, 2**14 - 1))
    a = emit.rescale(boosted, 1, I16, bound=2**29 - 1)
    return floating.product(emit, a, power, inverse, step / 2**15 / HIGHEST, to)


def _divider(node: Node, bits: int, chip: Chip) -> str | None:
    if not chip.divides and _fixed(node.inputs[1]) is None:
        return f"{chip.name} divides integers only by one positive constant"
    return None


def _fixed(divisor: Node) -> int | None:
    if divisor.is_constant and divisor.data.size == 1 and 1 < (value := int(divisor.data.item())) <= 2**30:
        return value
    return None


@lowers(ops.FloorDiv, limit=_divider)
def floor_divide(emit: Emitter, node: Node, op: ops.FloorDiv, a: Node, b: Node) -> Node:
    if (divisor := _fixed(node.inputs[1])) is not None:
        shift = (divisor - 1).bit_length()
        if divisor == 1 << shift:
            # The shift rounds to nearest, so half a step comes off first.
            return emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.binary("SUB", a, 1 << (shift - 1)), shift)
        # A reciprocal of 31 bits errs by under 1/3 for any int32, and the product rounds to nearest. So this is the
        # quotient or one more, and then the remainder is negative.
        near = emit.mul(a, emit.scalar(round(2 ** (30 + shift) / divisor), a), 30 + shift)
        remainder = emit.binary("SUB", a, emit.mul(near, b))
        return emit.binary("ADD", near, emit.binary("MAXIMUM", emit.binary("MINIMUM", remainder, 0), -1))
    # INTDIV cuts towards zero: one too high where the remainder's sign is not the divisor's.
    quotient = emit.binary("INTDIV", a, b)
    remainder = emit.binary("SUB", a, emit.mul(quotient, b))
    signs = [emit.binary("MAXIMUM", emit.binary("MINIMUM", x, 1), -1) for x in (remainder, b)]
    return emit.binary("ADD", quotient, emit.binary("MINIMUM", emit.mul(signs[0], signs[1]), 0))


@lowers(ops.Maximum, ops.Minimum)
def extreme(emit: Emitter, node: Node, op: ops.Maximum | ops.Minimum, a: Node, b: Node) -> Node:
    return emit.extreme("MAXIMUM" if isinstance(op, ops.Maximum) else "MINIMUM", a, b)


@lowers(ops.Clamp)
def clamp(emit: Emitter, node: Node, op: ops.Clamp, x: Node) -> Node:
    low, high = node.encoding.quantize(np.array([op.low, op.high])).tolist()
    return emit.clamp(x, low, high)
