"""Arithmetic, logic and casts."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import DType, Node, Op
from requant.numerics.encoding import Encoding
from requant.targets.onnx.writer import QTensor, Writer, unsigned

_RELATIONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual"}


@Writer.lowers(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.MatMul, ops.Not)
def same_name(w: Writer, node: Node, op: Op) -> QTensor:
    return w.apply(op.kind, *(w[x] for x in node.inputs), to=node.type.encoding)


@Writer.lowers(ops.Compare)
def _compare(w: Writer, node: Node, op: ops.Compare) -> QTensor:
    return w.apply(_RELATIONS[op.relation], *(w[x] for x in node.inputs))


@Writer.lowers(ops.Maximum, ops.Minimum)
def _extreme(w: Writer, node: Node, op: Op) -> QTensor:
    on_numbers, on_booleans = ("Max", "Or") if isinstance(op, ops.Maximum) else ("Min", "And")
    return w.select(on_booleans if node.dtype is DType.BOOL else on_numbers, *(w[x] for x in node.inputs))


@Writer.lowers(ops.Where)
def _where(w: Writer, node: Node, op: Op) -> QTensor:
    return w.select("Where", *(w[x] for x in node.inputs))


@Writer.lowers(ops.Clamp)
def _clamp(w: Writer, node: Node, op: ops.Clamp) -> QTensor:
    if not node.type.encoding and (op.low, op.high) == (0, np.inf):
        return w.apply("Relu", w[node.inputs[0]])
    return w.clip(w[node.inputs[0]], op.low, op.high)


@Writer.lowers(ops.FloorDiv)
def _floor_divide(w: Writer, node: Node, op: Op) -> QTensor:
    """ONNX's quotient is rounded towards zero: one too many where remainder and divisor differ in sign."""
    x, divisor = (w[operand] for operand in node.inputs)
    zero, quotient = w.constant(np.zeros((), node.dtype.numpy)), w.emit("Div", x, divisor)
    remainder = w.emit("Sub", x, w.emit("Mul", quotient, divisor))
    orders = (remainder, divisor), (divisor, remainder)
    differ = w.emit("Or", *(w.emit("And", w.emit("Less", a, zero), w.emit("Greater", b, zero)) for a, b in orders))
    return w.emit("Sub", quotient, w.cast(differ, node.dtype))


def with_constant(w: Writer, kind: str, x: QTensor, values: np.typing.ArrayLike, to: Encoding | None) -> QTensor:
    """A binary operator on `x` and real numbers, which are given the same width."""
    array = np.asarray(values, np.float32)
    if x.encoding is None:
        return w.apply(kind, x, w.real(array, None), to=to)
    encoding = unsigned(x.encoding.bits, float(array.min()), float(array.max()))
    # Each result gets its own constant. Merged as equals, two operators would have two Qs and fall back to floats.
    constant = w.constant(encoding.quantize(array), encoding, owner=(w.current, to))
    return w.apply(kind, x, constant, to=to)


@Writer.lowers(ops.Scale)
def _scale(w: Writer, node: Node, op: ops.Scale) -> QTensor:
    x, result = w[node.inputs[0]], node.type.encoding
    if not op.offset:
        return with_constant(w, "Mul", x, op.gain, result)
    if op.gain != 1:
        product = None
        if x.encoding and result:  # Only the products that can occur, and that the result can show.
            low, high = sorted(end * op.gain for end in x.encoding.range)
            product = unsigned(
                result.bits, max(low, result.range[0] - op.offset), min(high, result.range[1] - op.offset)
            )
        x = with_constant(w, "Mul", x, op.gain, product)
    return with_constant(w, "Add", x, op.offset, result)


@Writer.lowers(ops.ToInteger)
def _to_integer(w: Writer, node: Node, op: ops.ToInteger) -> QTensor:
    x = w.apply("Clip", w[node.inputs[0]], -float(op.largest), float(op.largest))
    return w.cast(x if op.rounding == "trunc" else w.apply(op.rounding.title(), x), DType.INT64)


@Writer.lowers(ops.Cast)
def _cast(w: Writer, node: Node, op: ops.Cast) -> QTensor:
    return w.quantize(w.cast(w[node.inputs[0]], op.dtype), node.type.encoding)
