"""How a TOSA 1.0 file holds a graph of the dialect. The writer and the reader both follow this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np
from tosa_tools import tosa_serializer as ts

from requant.ir import DType, Node, Type
from requant.numerics.encoding import Array
from requant.targets.tosa import dialect
from requant.targets.tosa.dialect import I8, I16, I32
from requant.targets.tosa.flatbuffer import Offset, TableReader, Writer

# The fields of the tables of tosa.fbs, in order. A union takes two.
File = IntEnum("File", "VERSION REGIONS SOFTWARE_VERSION COMPATIBILITY", start=0)
Version = IntEnum("Version", "MAJOR MINOR PATCH DRAFT", start=0)
Compatibility = IntEnum("Compatibility", "MIN_READER_VERSION", start=0)
Region = IntEnum("Region", "NAME BLOCKS", start=0)
Block = IntEnum("Block", "NAME OPERATORS TENSORS INPUTS OUTPUTS SHAPES", start=0)
Operator = IntEnum("Operator", "OP ATTRIBUTE_TYPE ATTRIBUTE INPUTS OUTPUTS", start=0)
TensorField = IntEnum("TensorField", "NAME SHAPE TYPE DATA", start=0)
Shape = IntEnum("Shape", "NAME RANK DATA", start=0)


MAIN = "main"  # The one region and its one block.
# Releases of tosa-tools: the one whose files these are like, and the oldest that reads them. Without them it warns.
_SCHEMA_RELEASE, _OLDEST_READER = (2026, 11, 0), (2026, 8, 0)

Field = int | tuple[int, ...] | bytes  # An entry of an attribute table.


def file_of(file: Writer, block: Offset) -> bytes:
    region = file.table({Region.NAME: file.text(MAIN), Region.BLOCKS: file.vector([block])})
    version = file.table({Version.MAJOR: 1, Version.MINOR: 0, Version.PATCH: 0, Version.DRAFT: False})
    release, reader = (file.table(dict(enumerate((*x, file.text(""))))) for x in (_SCHEMA_RELEASE, _OLDEST_READER))
    root = {
        File.VERSION: version,
        File.REGIONS: file.vector([region]),
        File.SOFTWARE_VERSION: release,
        File.COMPATIBILITY: file.table({Compatibility.MIN_READER_VERSION: reader}),
    }
    return file.finish(file.table(root), b"TOSA")


def main_block(data: bytes | bytearray) -> TableReader:
    if data[4:8] != b"TOSA":
        raise ValueError("it does not start as one")
    root = TableReader(data)
    if (major := root.child(File.VERSION).number(Version.MAJOR, default=-1)) != 1:
        raise ValueError(f"its major version is {major}")
    (region,) = root.children(File.REGIONS)
    (block,) = region.children(Region.BLOCKS)
    return block


def packed(data: Array, dtype: DType) -> Array:
    if dtype is DType.INT48:
        return data.astype("<i8").reshape(-1, 1).view(np.uint8)[:, :6]
    return data.astype(f"<i{dtype.bits // 8}", copy=False)


def unpacked(raw: Array, type: Type) -> Array:
    raw = raw[: type.size * type.dtype.bits // 8]
    if type.dtype is DType.INT48:  # Six bytes, moved to the top of eight so that the shift extends the sign.
        return np.reshape(np.pad(raw.reshape(-1, 6), ((0, 0), (2, 0))).view("<i8") >> 16, type.shape)
    return raw.view(type.dtype.numpy).reshape(type.shape)


def file_dtype(dtype: DType) -> Any:
    """TOSA's integers carry no sign."""
    return getattr(ts.DType, f"INT{dtype.bits}")


@dataclass(frozen=True)
class Operand:
    """A constant operand, after the tensors, that is a field of the dialect's operator."""

    field: str | None  # None for one that is always 0.
    dtype: Callable[[Node], DType] | None = None  # None for TOSA's shape type.
    form: Literal["number", "tuple", "pairs"] = "tuple"
    unsigned_if: str = ""  # The field that says whether its bits are read without a sign.

    def read(self, elements: Array, unsigned: bool) -> object:
        if unsigned:
            elements = elements.view(f"u{elements.itemsize}")
        if self.form == "pairs":
            return tuple(map(tuple, elements.reshape(-1, 2).tolist()))
        return elements.item() if self.form == "number" else tuple(elements.tolist())


@dataclass(frozen=True)
class Attribute:
    """One entry of the operator's attribute table, in the schema's order."""

    field: str | None  # None for one that follows from the rest, by `derive`.
    form: Literal["int", "ints", "bool", "element", "enum"]  # An element is bytes in the result's type.
    choices: tuple[tuple[object, Any], ...] = ()  # For an enum: the field's values, and the file's.
    derive: Callable[[Node], Any] = lambda node: None

    def written(self, node: Node) -> Field:
        value = self.derive(node) if self.field is None else getattr(node.op, self.field)
        match self.form:
            case "element":
                return int(value).to_bytes(node.dtype.bits // 8, "little", signed=True)
            case "enum":
                return int(dict(self.choices)[value] if self.choices else value)
            case "ints":
                return tuple(map(int, value))
        return bool(value) if self.form == "bool" else int(value)

    def read(self, table: TableReader, index: int, dtype: DType) -> object:
        match self.form:
            case "element":
                return int.from_bytes(table.array(index)[: dtype.bits // 8].tobytes(), "little", signed=True)
            case "enum":
                return {int(code): value for value, code in self.choices}[table.number(index)]
            case "ints":
                return tuple(table.array(index, "<i4").tolist())
        return table.flag(index) if self.form == "bool" else table.number(index)


@dataclass(frozen=True)
class OperatorSchema:
    op: type[dialect.TosaOp]
    attributes: tuple[Attribute, ...] = ()
    operands: tuple[Operand, ...] = ()


def _like_input(field: str | None, index: int = 0, unsigned_if: str = "") -> Operand:
    return Operand(field, lambda node: node.inputs[index].dtype, "number", unsigned_if)


def _like_result(field: str, unsigned_if: str = "") -> Operand:
    return Operand(field, lambda node: node.dtype, "number", unsigned_if)


def _lists(*fields: str) -> tuple[Attribute, ...]:
    return tuple(Attribute(field, "ints") for field in fields)


def _rescale(node: Node) -> dialect.Rescale:
    assert isinstance(node.op, dialect.Rescale)
    return node.op


_AXIS = Attribute("axis", "int")
_NAN_MODE = Attribute(None, "enum", derive=lambda node: ts.NanPropagationMode.PROPAGATE)
_CONVOLUTION = (
    (
        *_lists("pad", "stride", "dilation"),
        Attribute(None, "bool", derive=lambda node: False),  # local_bound concerns floats.
        Attribute(None, "enum", derive=lambda node: file_dtype(node.dtype)),
    ),
    (_like_input("input_zp"), _like_input("weight_zp", 1)),
)
_MODES = (("NEAREST", ts.ResizeMode.NEAREST), ("BILINEAR", ts.ResizeMode.BILINEAR))
_ROUNDINGS = ((False, ts.RoundingMode.SINGLE_ROUND), (True, ts.RoundingMode.DOUBLE_ROUND))

OPERATORS: dict[str, OperatorSchema] = {
    "CONV2D": OperatorSchema(dialect.Conv2d, *_CONVOLUTION),
    "DEPTHWISE_CONV2D": OperatorSchema(dialect.DepthwiseConv2d, *_CONVOLUTION),
    "MATMUL": OperatorSchema(dialect.MatMul, (), (_like_input("a_zp"), _like_input("b_zp", 1))),
    "MAX_POOL2D": OperatorSchema(dialect.MaxPool2d, (*_lists("kernel", "stride", "pad"), _NAN_MODE)),
    "AVG_POOL2D": OperatorSchema(
        dialect.AvgPool2d,
        (*_lists("kernel", "stride", "pad"), Attribute(None, "enum", derive=lambda node: ts.DType.INT32)),
        (_like_input("input_zp"), _like_result("output_zp")),
    ),
    "RESIZE": OperatorSchema(
        dialect.Resize, (Attribute("mode", "enum", _MODES),), (Operand("scale"), Operand("offset"), Operand("border"))
    ),
    "RESCALE": OperatorSchema(
        dialect.Rescale,
        (
            Attribute("scale32", "bool"),
            Attribute("double_round", "enum", _ROUNDINGS),
            Attribute(None, "bool", derive=lambda node: len(_rescale(node).multipliers) > 1),
            Attribute("input_unsigned", "bool"),
            Attribute("output_unsigned", "bool"),
        ),
        (
            Operand("multipliers", lambda node: I32 if _rescale(node).scale32 else I16),
            Operand("shifts", lambda node: I8),
            _like_input("input_zp", unsigned_if="input_unsigned"),
            _like_result("output_zp", unsigned_if="output_unsigned"),
        ),
    ),
    "CLAMP": OperatorSchema(dialect.Clamp, (Attribute("low", "element"), Attribute("high", "element"), _NAN_MODE)),
    "TABLE": OperatorSchema(dialect.Table),
    **dict.fromkeys(("ABS", "CLZ", "IDENTITY"), OperatorSchema(dialect.Unary)),
    **dict.fromkeys(("ADD", "SUB", "INTDIV", "LOGICAL_LEFT_SHIFT"), OperatorSchema(dialect.Binary)),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), OperatorSchema(dialect.Binary, (_NAN_MODE,))),
    "ARITHMETIC_RIGHT_SHIFT": OperatorSchema(dialect.Binary, (Attribute("round", "bool"),)),
    "MUL": OperatorSchema(dialect.Mul, (), (Operand("shift", lambda node: I8, "number"),)),
    "REDUCE_SUM": OperatorSchema(dialect.Reduce, (_AXIS,)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), OperatorSchema(dialect.Reduce, (_AXIS, _NAN_MODE))),
    "ARGMAX": OperatorSchema(dialect.ArgMax, (_AXIS, _NAN_MODE)),
    "RESHAPE": OperatorSchema(dialect.Reshape, (), (Operand("shape"),)),
    "TRANSPOSE": OperatorSchema(dialect.Transpose, _lists("order")),
    "SLICE": OperatorSchema(dialect.Slice, (), (Operand("start"), Operand("size"))),
    "CONCAT": OperatorSchema(dialect.Concat, (_AXIS,)),
    "PAD": OperatorSchema(dialect.Pad, (), (Operand("amounts", form="pairs"), _like_result("value"))),
    "TILE": OperatorSchema(dialect.Tile, (), (Operand("multiples"),)),
    "REVERSE": OperatorSchema(dialect.Reverse, (_AXIS,)),
    "GATHER": OperatorSchema(dialect.Gather),
}
