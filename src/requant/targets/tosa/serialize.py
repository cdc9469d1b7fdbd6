"""Write an integer graph as a TOSA 1.0.0 file.

Inputs and outputs carry the graph's names for them, in order, and inner tensors their node's.
An input that nothing reads is left out. An output that is an input, a constant or an earlier output is an IDENTITY.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from tosa_tools import tosa_serializer as ts

from requant.errors import Error
from requant.ir import DType, Graph, Input, Node
from requant.numerics.encoding import Array
from requant.targets.tosa.spelling import SPELLINGS, Attribute, Operand, file_dtype

# A flatbuffer's offsets have 31 bits.
MAX_FILE_BYTES = 2**31 - 1


def serialize(graph: Graph) -> bytes:
    constant_bytes = sum(node.data.nbytes for node in graph.nodes if node.is_constant)
    if constant_bytes > MAX_FILE_BYTES:
        raise Error(f"The weights take {constant_bytes:,} bytes, and a TOSA file holds 2 GiB. Compile it in parts.")
    inputs = {name: node for name, node in graph.inputs.items() if graph.uses(node)}
    if shared := inputs.keys() & graph.outputs.keys():
        raise ValueError(f"an input and an output are both named {min(shared)}")

    names = {node: name for name, node in inputs.items()}
    for name, node in graph.outputs.items():
        if node.inputs:
            names.setdefault(node, name)
    writer = _Writer({*inputs, *graph.outputs}, {node.name for node in graph.nodes})
    for name, node in inputs.items():
        writer.tensor(name, node)
        writer.block.addInput(name)
    for node in graph.nodes:
        if isinstance(node.op, Input):
            continue
        if node not in names:
            names[node] = writer.fresh(node.name) if node.name in writer.boundary else node.name
        if node.is_constant:
            writer.constant(names[node], node.data, node.dtype)
        else:
            writer.operation(node, [names[operand] for operand in node.inputs], names[node])
    for name, node in graph.outputs.items():
        if names[node] != name:
            writer.tensor(name, node)
            writer.operator("IDENTITY", [names[node]], name)
        writer.block.addOutput(name)
    return bytes(writer.file.serialize())


class _Writer:
    def __init__(self, boundary: set[str], inner: set[str]) -> None:
        self.file = ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
        self.block = self.file.currRegion.currBasicBlock
        self.boundary = boundary
        self._taken = boundary | inner
        self._operands: dict[Hashable, str] = {}

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += ".0"
        self._taken.add(name)
        return name

    def tensor(self, name: str, node: Node) -> None:
        self.block.addTensor(name, list(node.shape), file_dtype(node.dtype))

    def constant(self, name: str, data: Array, dtype: DType | None) -> None:
        if dtype is None:
            self.file.addConst([data.size], ts.DType.SHAPE, data, name)
        else:
            signed = data.astype(DType.signed(dtype.bits).numpy, copy=False)
            self.file.addConst(list(data.shape), file_dtype(dtype), np.ascontiguousarray(signed), name)

    def operator(self, kind: str, inputs: list[str], output: str, *attributes: object) -> None:
        code, table = getattr(ts.Op, kind), ts.TosaSerializerAttribute()
        table.setAttribute(code, *attributes)
        self.block.addOperator(code, inputs, [output], table)

    def operation(self, node: Node, inputs: list[str], output: str) -> None:
        spelling = SPELLINGS[node.op.kind]
        inputs += [self._operand(node, operand) for operand in spelling.operands]
        self.tensor(output, node)
        self.operator(node.op.kind, inputs, output, *(_attribute(node, entry) for entry in spelling.attributes))

    def _operand(self, node: Node, operand: Operand) -> str:
        values = np.array(getattr(node.op, operand.field) if operand.field else 0, np.int64).reshape(-1)
        dtype = operand.dtype(node) if operand.dtype else None
        if dtype is not None:
            # The serializer wraps what does not fit, without a word.
            unsigned = operand.unsigned_if and getattr(node.op, operand.unsigned_if)
            low, high = (0, 2**dtype.bits - 1) if unsigned else dtype.bounds
            if values.min() < low or values.max() > high:
                raise ValueError(f"{operand.field} of {node!r} does not fit {dtype.value}")
        key = dtype, values.tobytes()
        if key not in self._operands:
            self._operands[key] = self.fresh(f"operand{len(self._operands)}")
            self.constant(self._operands[key], values, dtype)
        return self._operands[key]


def _attribute(node: Node, attribute: Attribute) -> Any:
    if attribute.field is None:
        return attribute.derive(node)
    value = getattr(node.op, attribute.field)
    match attribute.form:
        case "element":
            return list(int(value).to_bytes(node.dtype.bits // 8, "little", signed=True))
        case "enum":
            return dict(attribute.choices)[value]
        case "ints":
            return list(map(int, value))
        case "bool":
            return bool(value)
    return int(value)
