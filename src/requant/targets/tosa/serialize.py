"""Write an integer graph as a TOSA 1.0.0 file.

Inputs and outputs carry the graph's names for them, in order, and inner tensors their node's.
An input that nothing reads is left out. An output that is an input, a constant or an earlier output is an IDENTITY.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache

import numpy as np
from flatbuffers.builder import BuilderSizeError
from tosa_tools import tosa_serializer as ts

from requant.errors import Error
from requant.ir import DType, Graph, Input, Node
from requant.numerics.encoding import Array
from requant.targets.tosa import schema
from requant.targets.tosa.flatbuffer import Offset, Writer
from requant.targets.tosa.schema import Block, Field, Operand, Operator, Shape, TensorField

# A flatbuffer's offsets have 31 bits.
MAX_FILE_BYTES = 2**31 - 1


def serialize(graph: Graph) -> bytes:
    constant_bytes = sum(node.data.nbytes for node in graph.nodes if node.is_constant)
    if constant_bytes <= MAX_FILE_BYTES:
        with suppress(BuilderSizeError):
            # Room for names and multipliers too, since a buffer grows by doubling.
            return _serialize(graph, Writer(constant_bytes * 33 // 32 + 512 * len(graph.nodes)))
    raise Error(f"The weights take {constant_bytes:,} bytes, and a TOSA file holds 2 GiB. Compile it in parts.")


def _serialize(graph: Graph, file: Writer) -> bytes:
    inputs = {name: node for name, node in graph.inputs.items() if graph.uses(node)}
    if shared := inputs.keys() & graph.outputs.keys():
        raise ValueError(f"an input and an output are both named {min(shared)}")

    names = {node: name for name, node in inputs.items()}
    for name, node in graph.outputs.items():
        if node.inputs:
            names.setdefault(node, name)
    block = _Block(file, {*inputs, *graph.outputs}, {node.name for node in graph.nodes})
    for name, node in inputs.items():
        block.tensor(name, node.shape, node.dtype)
    for node in graph.nodes:
        if isinstance(node.op, Input):
            continue
        if node not in names:
            names[node] = block.fresh(node.name) if node.name in block.boundary else node.name
        if node.is_constant:
            block.constant(names[node], node.data, node.dtype)
        else:
            block.operation(node, [names[operand] for operand in node.inputs], names[node])
    for name, node in graph.outputs.items():
        if names[node] != name:
            block.tensor(name, node.shape, node.dtype)
            block.operator("IDENTITY", [names[node]], name)
    return block.finish(inputs, graph.outputs)


class _Block:
    def __init__(self, file: Writer, boundary: set[str], inner: set[str]) -> None:
        self.boundary = boundary
        self._file = file
        self._taken = boundary | inner
        self._lists: dict[Block, list[Offset]] = {Block.OPERATORS: [], Block.TENSORS: [], Block.SHAPES: []}
        self._operands: dict[Hashable, str] = {}
        # Equal shapes and attributes are written once.
        self._ints = cache(file.integers)
        self._attributes: dict[Hashable, Offset] = {}

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += ".0"
        self._taken.add(name)
        return name

    def tensor(self, name: str, shape: tuple[int, ...], dtype: DType, data: Array | None = None) -> None:
        fields = {
            TensorField.NAME: self._file.text(name),
            TensorField.SHAPE: self._ints(shape),
            TensorField.TYPE: int(schema.file_dtype(dtype)),
            **({} if data is None else {TensorField.DATA: self._file.data(schema.packed(data, dtype))}),
        }
        self._lists[Block.TENSORS].append(self._file.table(fields))

    def constant(self, name: str, data: Array, dtype: DType | None) -> None:
        if dtype is None:
            sizes = self._file.data(data.astype("<i8"))
            fields = {Shape.NAME: self._file.text(name), Shape.RANK: data.size, Shape.DATA: sizes}
            self._lists[Block.SHAPES].append(self._file.table(fields))
        else:
            self.tensor(name, data.shape, dtype, data)
        self.operator("CONST_SHAPE" if dtype is None else "CONST", [], name)

    def operator(self, kind: str, inputs: list[str], output: str, *attributes: Field) -> None:
        code = int(getattr(ts.Op, kind))
        if (kind, attributes) not in self._attributes:
            self._attributes[kind, attributes] = self._file.table(dict(enumerate(map(self._field, attributes))))
        fields: dict[Operator, int | np.uint8] = {
            Operator.OP: code,
            Operator.ATTRIBUTE: self._attributes[kind, attributes],
            Operator.INPUTS: self._names(inputs),
            Operator.OUTPUTS: self._names([output]),
            Operator.ATTRIBUTE_TYPE: np.uint8(code),  # The union lists its members in the operators' order.
        }
        self._lists[Block.OPERATORS].append(self._file.table(fields))

    def operation(self, node: Node, inputs: list[str], output: str) -> None:
        known = schema.OPERATORS[node.op.kind]
        inputs += [self._operand(node, operand) for operand in known.operands]
        self.tensor(output, node.shape, node.dtype)
        self.operator(node.op.kind, inputs, output, *(entry.written(node) for entry in known.attributes))

    def finish(self, inputs: Iterable[str], outputs: Iterable[str]) -> bytes:
        file, main = self._file, self._file.text(schema.MAIN)
        lists = {field: file.vector(entries) for field, entries in self._lists.items()}
        edges = {Block.INPUTS: self._names(inputs), Block.OUTPUTS: self._names(outputs)}
        return schema.file_of(file, file.table({Block.NAME: main, **lists, **edges}))

    def _names(self, names: Iterable[str]) -> Offset:
        return self._file.vector(list(map(self._file.text, names)))

    def _field(self, value: Field) -> int:
        if isinstance(value, bytes):
            return self._file.data(np.frombuffer(value, np.uint8))
        return self._ints(value) if isinstance(value, tuple) else value

    def _operand(self, node: Node, operand: Operand) -> str:
        values = np.array(getattr(node.op, operand.field) if operand.field else 0, np.int64).reshape(-1)
        dtype = operand.dtype(node) if operand.dtype else None
        if dtype is not None:
            # Packing would wrap what does not fit.
            unsigned = operand.unsigned_if and getattr(node.op, operand.unsigned_if)
            low, high = (0, 2**dtype.bits - 1) if unsigned else dtype.bounds
            if values.min() < low or values.max() > high:
                raise ValueError(f"{operand.field} of {node!r} does not fit {dtype.value}")
        key = dtype, values.tobytes()
        if key not in self._operands:
            self._operands[key] = self.fresh(f"operand{len(self._operands)}")
            self.constant(self._operands[key], values, dtype)
        return self._operands[key]
