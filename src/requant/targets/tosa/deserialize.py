"""Read a TOSA 1.0 file of the dialect's operators back into an integer graph, node for node."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from tosa_tools import tosa_serializer as ts

from requant.errors import DataError
from requant.ir import Constant, Graph, Input, Node, Op, Stage, Type
from requant.numerics.encoding import Array
from requant.targets.tosa import schema
from requant.targets.tosa.dialect import I8, I16, I32, I48
from requant.targets.tosa.flatbuffer import DAMAGE, TableReader
from requant.targets.tosa.schema import OPERATORS, Block, Operator, Shape, TensorField

_DTYPES = {int(schema.file_dtype(dtype)): dtype for dtype in (I8, I16, I32, I48)}


def deserialize(data: bytes) -> Graph:
    """Constants are views of `data` wherever NumPy has their type."""
    with _reading(data) as block:
        tensors = {tensor.text(TensorField.NAME): tensor for tensor in block.children(Block.TENSORS)}
        shapes = {shape.text(Shape.NAME): _sizes(shape) for shape in block.children(Block.SHAPES)}
        inputs = {name: Node(Input(name), (), _type(tensors[name]), name) for name in block.texts(Block.INPUTS)}
        nodes = dict(inputs)
        for operator in block.children(Block.OPERATORS):
            kind, (name,) = ts.Op(operator.number(Operator.OP)).name, operator.texts(Operator.OUTPUTS)
            if name in nodes:
                raise ValueError(f"{name} is written twice")
            if kind == "CONST":
                raw, type = tensors[name].array(TensorField.DATA), _type(tensors[name])
                nodes[name] = Node(Constant(schema.unpacked(raw, type)), (), type, name)
            elif kind != "CONST_SHAPE":
                nodes[name] = _operation(kind, operator, name, _type(tensors[name]), nodes, shapes)
        outputs = {name: nodes[name] for name in block.texts(Block.OUTPUTS)}
    live = {*inputs.values(), *outputs.values()}
    for node in reversed(nodes.values()):
        if node in live:
            live.update(node.inputs)
    return Graph(Stage.INTEGER, tuple(node for node in nodes.values() if node in live), inputs, outputs)


def boundary(data: bytes) -> tuple[dict[str, Type], dict[str, Type]]:
    """The inputs and the outputs, in order, of a file of any operators."""
    with _reading(data) as block:
        tensors = {tensor.text(TensorField.NAME): tensor for tensor in block.children(Block.TENSORS)}
        inputs, outputs = (
            {name: _type(tensors[name]) for name in block.texts(side)} for side in (Block.INPUTS, Block.OUTPUTS)
        )
    return inputs, outputs


def operator_results(data: bytes) -> list[str]:
    """The tensor that each of the file's operators writes, constants included."""
    with _reading(data) as block:
        return [operator.texts(Operator.OUTPUTS)[0] for operator in block.children(Block.OPERATORS)]


@contextmanager
def _reading(data: bytes) -> Iterator[TableReader]:
    try:
        yield schema.main_block(data)
    except (*DAMAGE, ZeroDivisionError) as error:
        cause = f"{error} is not defined" if isinstance(error, KeyError) else error
        raise DataError(f"The TOSA file is damaged, or requant did not write it ({cause}). Compile again.") from error


def _type(tensor: TableReader) -> Type:
    shape, code = tuple(tensor.array(TensorField.SHAPE, "<i4").tolist()), tensor.number(TensorField.TYPE)
    if code not in _DTYPES or min(shape, default=1) < 1:
        raise ValueError(f"{tensor.text(TensorField.NAME)} is not integers of a fixed shape")
    return Type(shape, _DTYPES[code])


def _sizes(shape: TableReader) -> Array:
    return shape.array(Shape.DATA).view("<i8")[: shape.number(Shape.RANK)]


def _operation(
    kind: str, operator: TableReader, name: str, type: Type, nodes: dict[str, Node], shapes: dict[str, Array]
) -> Node:
    if kind not in OPERATORS:
        raise ValueError(f"it holds the operator {kind}")
    known, names = OPERATORS[kind], operator.texts(Operator.INPUTS)
    tensor_count = len(names) - len(known.operands)
    values: dict[str, Any] = {"name": kind, "dtype": type.dtype}
    for index, attribute in enumerate(known.attributes):
        if attribute.field:
            values[attribute.field] = attribute.read(operator.child(Operator.ATTRIBUTE), index, type.dtype)
    for operand, source in zip(known.operands, names[tensor_count:], strict=True):
        elements = nodes[source].data if operand.dtype else shapes[source]
        if operand.field:
            values[operand.field] = operand.read(elements, values.get(operand.unsigned_if, False))
        elif elements.any():
            raise ValueError(f"the weights of {name} have a zero point")
    op: Op = known.op(**{field.name: values[field.name] for field in fields(known.op) if field.name in values})
    inputs = tuple(nodes[source] for source in names[:tensor_count])
    if (inferred := op.infer(*(node.type for node in inputs))) != type:
        raise ValueError(f"{name} is {type}, but its operands give {inferred}")
    return Node(op, inputs, type, name)
