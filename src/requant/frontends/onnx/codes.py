"""Integer tensors that hold the codes of real numbers, and the real numbers behind them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from requant import ops
from requant.frontends.formulas.quantized import fitting_codes, pinned, real_source
from requant.frontends.value import Value
from requant.ir import DType, Node, Role
from requant.numerics.encoding import Codes, Encoding


def codes_of(element: ir.DataType, smallest: int = 8) -> Codes:
    return fitting_codes(int(element.min), int(element.max), smallest)


def decoded(codes: Value, encoding: Encoding) -> Value | None:
    """The real numbers, if the codes were only moved or selected since they were quantized, or are constant.

    A file pools, joins and looks up codes as plain integers. The same operators then act on the real numbers.
    """
    builder, made = codes.builder, dict[Node, Node | None]()

    def number(code: float) -> float:
        return (code - encoding.zero_point) * encoding.scale

    def visit(node: Node) -> Node | None:
        if node not in made:
            made[node] = real_source(node, encoding) or rebuilt(node)
        return made[node]

    def rebuilt(node: Node) -> Node | None:
        op = node.op
        if node.is_constant:
            fits = np.array_equal(node.values, node.values.clip(encoding.codes.low, encoding.codes.high).round())
            return builder.constant(node.values, encoding) if fits else None
        if isinstance(op, ops.Cast) and op.dtype in (DType.FLOAT, codes.dtype):
            return visit(node.inputs[0])
        if op.role is not Role.SELECTS or isinstance(op, ops.Clamp):
            return None
        operands = [visit(x) if _is_data(node, index) else x for index, x in enumerate(node.inputs)]
        if None in operands:
            return None
        op = ops.Pad(op.amounts, number(op.value)) if isinstance(op, ops.Pad) else op
        return builder.add(op, *filter(None, operands))

    real = visit(codes.node)
    return None if real is None else pinned(Value(builder, real), encoding)


def _is_data(node: Node, operand: int) -> bool:
    """Whether it is no list of indices and no condition."""
    if isinstance(node.op, ops.Gather | ops.GatherElements):
        return operand == 0
    return operand > 0 or not isinstance(node.op, ops.Where)


def pinned_encoding(codes: Value) -> Encoding | None:
    """That of the Pin which the codes may come from."""
    node = codes.node
    while node.inputs and not isinstance(node.op, ops.Pin):
        node = node.inputs[0]
    return node.op.encoding if isinstance(node.op, ops.Pin) else None


def stated_encoding(tensor: ir.Value, element: ir.DataType) -> Encoding | None:
    """The one encoding with which the file's nodes read an input."""
    found: set[Encoding | None] = set()
    for node, index in tensor.uses():
        if index == 0 and node.op_type in ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            found.add(stated_encoding(node.outputs[0], element))
        elif node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
            given = [ir.convenience.get_const_tensor(x) for x in node.inputs[index + 1 : index + 3] if x is not None]
            numbers = [x.numpy().item() for x in given if x is not None and x.size == 1]
            is_stated = len(numbers) == len(given) > 0 and 0 < numbers[0] < np.inf
            found.add(Encoding.per_tensor(codes_of(element), *numbers) if is_stated else None)
        elif node.op_type != "Shape":
            return None
    return found.pop() if len(found) == 1 else None
