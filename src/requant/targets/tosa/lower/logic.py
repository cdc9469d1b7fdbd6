"""Comparisons, selection and casts.

A boolean is an int8 that holds 0 or 1, and all of this is arithmetic: Ethos-U55 has no boolean operators.
"""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import DType, Node
from requant.targets.tosa.dialect import I8, I32
from requant.targets.tosa.lower.arithmetic import Term, combine
from requant.targets.tosa.lower.emitter import Emitter, lowers

_INT8_CODES = np.arange(-128, 128)
_RELATIONS = {"eq": _INT8_CODES == 0, "gt": _INT8_CODES > 0, "ge": _INT8_CODES >= 0}


@lowers(ops.Compare)
def compare(emit: Emitter, node: Node, op: ops.Compare, a: Node, b: Node) -> Node:
    """The difference, saturated to int8, indexes a table. Reals less than half a step apart are equal."""
    left, right = node.inputs
    if not left.is_real:
        wide = emit.binary("SUB", emit.widen(a), emit.widen(b))
        difference = emit.rescale(wide, 1, I8, bound=None if a.dtype is I32 else 2**16)
    elif left.is_constant or right.is_constant:
        # The constant is rounded as the tensor was, but does not saturate with it.
        grid = (right if left.is_constant else left).encoding

        def steps(operand: Node, codes: Node) -> Node:
            if not operand.is_constant:
                return emit.widen(codes, grid.zero_point)
            return emit.constant(np.rint(operand.values / grid.scales).clip(-(2**20), 2**20), dtype=I32)

        difference = emit.rescale(emit.binary("SUB", steps(left, a), steps(right, b)), 1, I8, bound=2**21)
    else:
        total, step, bound = combine(emit, "SUB", Term.of(a, left.encoding), Term.of(b, right.encoding))
        difference = emit.rescale(total, step / min(left.encoding.scale, right.encoding.scale), I8, bound=bound)
    return emit.lookup(difference, _RELATIONS[op.relation])


@lowers(ops.Not)
def negate(emit: Emitter, node: Node, op: ops.Not, x: Node) -> Node:
    return logical_not(emit, x)


def logical_not(emit: Emitter, flag: Node) -> Node:
    if flag.is_constant:
        return emit.constant(flag.data == 0, dtype=I8)
    return emit.rescale(emit.binary("SUB", emit.scalar(1, flag), emit.widen(flag)), 1, I8, bound=129)


def gate(emit: Emitter, flag: Node, dtype: DType) -> Node:
    """The highest int8 or int16 where `flag` is true and the lowest elsewhere: a MINIMUM with it masks."""
    low, high = dtype.bounds
    if flag.is_constant:
        return emit.constant(np.where(flag.data, high, low), dtype=dtype)
    extremes = emit.rescale(flag, 255, I8, output_zp=low if dtype is I8 else -128)
    return extremes if dtype is I8 else emit.rescale(extremes, 512, dtype)


@lowers(ops.Where)
def where(emit: Emitter, node: Node, op: ops.Where, flag: Node, a: Node, b: Node) -> Node:
    choices = (a, flag), (b, logical_not(emit, flag))
    if a.dtype is I32:
        first, second = (emit.mul(x, emit.widen(chosen)) for x, chosen in choices)
        return emit.binary("ADD", first, second)
    first, second = (emit.extreme("MINIMUM", x, gate(emit, chosen, x.dtype)) for x, chosen in choices)
    return emit.extreme("MAXIMUM", first, second)


@lowers(ops.Cast)
def cast(emit: Emitter, node: Node, op: ops.Cast, x: Node) -> Node:
    (operand,) = node.inputs
    if node.is_real:
        return emit.encode(x, 1.0, node.encoding)
    if node.dtype is DType.BOOL:
        zero_point = operand.encoding.zero_point if operand.is_real else 0
        return emit.lookup(emit.rescale(x, 1, I8, input_zp=zero_point), _INT8_CODES != 0)
    if not operand.is_real:
        return _wrapped(emit, emit.widen(x), operand.dtype, node.dtype)
    return _truncated(emit, Term.of(x, operand.encoding))


def _wrapped(emit: Emitter, x: Node, source: DType, target: DType) -> Node:
    """PyTorch keeps the low bits of an integer that does not fit its new type."""
    (low, high), bits = target.bounds, target.bits
    if bits >= 32 or (low <= source.bounds[0] and source.bounds[1] <= high):
        return x
    turns = emit.binary("ARITHMETIC_RIGHT_SHIFT", emit.binary("SUB", x, low + (1 << (bits - 1))), bits)
    return emit.binary("SUB", x, emit.binary("LOGICAL_LEFT_SHIFT", turns, bits))


def _truncated(emit: Emitter, x: Term) -> Node:
    """Cut towards zero, in as many fraction bits as 28 leave. A whole number within half a step counts as reached."""
    peak = x.scale * 2**x.codes.dtype.bits
    fraction = min(28 - int(np.ceil(np.log2(peak))), 28)
    if fraction < 1:
        return emit.rescale(x.codes, min(x.scale, 2.0 ** (28 - x.codes.dtype.bits)), I32, input_zp=x.zero_point)
    fixed = emit.widen(x.codes, x.zero_point, x.scale * 2**fraction)
    nudge = round((min(x.scale, 1.0) / 2 - 0.5) * 2**fraction)

    def whole(magnitude: Node) -> Node:
        raised = emit.binary("ADD", emit.binary("MAXIMUM", magnitude, 0), nudge)
        return emit.binary("ARITHMETIC_RIGHT_SHIFT", raised, fraction)

    return emit.binary("SUB", whole(fixed), whole(emit.binary("SUB", emit.scalar(0, fixed), fixed)))
