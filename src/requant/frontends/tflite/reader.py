"""A TFLite flatbuffer as plain objects. All of it is read here, so that damage shows here and nowhere later."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.BuiltinOptions import BuiltinOptions
from ethosu.vela.tflite.BuiltinOptions2 import BuiltinOptions2
from ethosu.vela.tflite.DimensionType import DimensionType
from ethosu.vela.tflite.Model import Model
from ethosu.vela.tflite.QuantizationDetails import QuantizationDetails
from ethosu.vela.tflite.SparseIndexVector import SparseIndexVector
from ethosu.vela.tflite.TensorType import TensorType

from requant.errors import DataError
from requant.ir.limits import MOST_ELEMENTS
from requant.numerics.encoding import SMALLEST_RANGE, Array, Codes, Encoding

# The integer types that may have a scale.
_CODES = {name: Codes.full(int(name[3:])) for name in ("int4", "int8", "int16", "int32", "int64")}
_CODES |= {"uint8": Codes.full(8, signed=False), "uint16": Codes.full(16, signed=False)}
_WITHOUT_NUMBERS = "string", "resource", "variant", "unknown"


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str  # The schema's name in lower case, which is NumPy's too: "float32", "int8", "resource".
    shape: tuple[int, ...]  # As stored. A runtime derives it again for every tensor that an operator writes.
    free: tuple[int, ...] = ()  # The axes that may have any size.
    encoding: Encoding | None = None
    data: Array | None = field(default=None, repr=False)  # A constant's elements, dense.
    is_variable: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # A builtin's name in the schema, or a custom operator's own.
    place: int  # In its subgraph.
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    options: Mapping[str, Any]  # By the names of the generated class's methods.
    custom_options: bytes


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


def read_subgraphs(content: bytes, file: str) -> list[Subgraph]:
    """The first is the model. `file` names it in messages."""
    if content[4:8] != b"TFL3":
        raise DataError(f"{file} is not a TFLite file: it lacks the identifier TFL3. Convert or download it again.")
    try:
        model = Model.GetRootAs(content)
        names = [_operator_name(code) for code in _items(model, "OperatorCodes")]
        buffers = [_buffer(buffer, content) for buffer in _items(model, "Buffers")]
        graphs = [_subgraph(graph, names, buffers) for graph in _items(model, "Subgraphs")]
        if not graphs or not graphs[0].outputs:
            raise ValueError("the model has no output")
    except (struct.error, LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise DataError(f"{file} is truncated or damaged ({error}). Convert or download it again.") from error
    if any(operator.name == "ethos-u" for graph in graphs for operator in graph.operators):
        raise DataError(f"Vela has already compiled {file}, so its layers are gone. Pass the file that Vela read.")
    return graphs


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


_OPERATORS, _TYPES = _names(BuiltinOperator), _names(TensorType)


def _items(table: Any, name: str) -> list[Any]:
    return [getattr(table, name)(index) for index in range(getattr(table, f"{name}Length")())]


def _array(table: Any, name: str) -> Array:
    array: Array = getattr(table, f"{name}AsNumpy")() if getattr(table, f"{name}Length")() else np.zeros(0, np.uint8)
    return array


def _union(members: type, kind: int, table: Any) -> Any:
    """A union's member as its generated class. None for one that is absent, or newer than the schema."""
    if not kind or table is None or (name := _names(members).get(kind)) is None:
        return None
    member = getattr(import_module(f"ethosu.vela.tflite.{name}"), name)()
    member.Init(table.Bytes, table.Pos)
    return member


def _text(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def _operator_name(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == BuiltinOperator.CUSTOM:
        return _text(code.CustomCode()) or "CUSTOM"
    return _OPERATORS.get(number, f"builtin operator {number}")


def _buffer(buffer: Any, content: bytes) -> Array:
    """A large model's buffers lie after the flatbuffer."""
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return _array(buffer, "Data")


def _subgraph(graph: Any, names: list[str], buffers: list[Array]) -> Subgraph:
    entries = _items(graph, "Tensors")
    tensors = {index: _tensor(entry, index, entries, buffers) for index, entry in enumerate(entries)}

    def listed(table: Any, name: str) -> tuple[Tensor, ...]:
        return tuple(tensors[index] for index in _array(table, name).tolist())

    operators = tuple(
        Operator(
            names[entry.OpcodeIndex()],
            place,
            tuple(None if index == -1 else tensors[index] for index in _array(entry, "Inputs").tolist()),
            listed(entry, "Outputs"),
            listed(entry, "Intermediates"),
            _options(entry),
            _array(entry, "CustomOptions").tobytes(),
        )
        for place, entry in enumerate(_items(graph, "Operators"))
    )
    return Subgraph(tuple(tensors.values()), listed(graph, "Inputs"), listed(graph, "Outputs"), operators)


def _options(operator: Any) -> dict[str, Any]:
    table = _union(BuiltinOptions, operator.BuiltinOptionsType(), operator.BuiltinOptions())
    table = table or _union(BuiltinOptions2, operator.BuiltinOptions2Type(), operator.BuiltinOptions2())
    options = {}
    for name, method in vars(type(table)).items() if table else ():
        if name.endswith("AsNumpy"):
            options[name.removesuffix("AsNumpy")] = _array(table, name.removesuffix("AsNumpy")).tolist()
        elif hasattr(method, "__code__") and method.__code__.co_argcount == 1:
            options[name] = method(table)
    return options


def _tensor(entry: Any, index: int, entries: list[Any], buffers: list[Array]) -> Tensor:
    name, type, shape = _text(entry.Name()) or f"tensor_{index}", _type(entry), _shape(entry)
    if min(shape, default=0) < 0:
        raise ValueError(f"{name} has the shape {list(shape)}")
    free = tuple(np.flatnonzero(_array(entry, "ShapeSignature") < 0).tolist())
    data, encoding = _elements(entry, buffers), None
    if type in _CODES and (given := entry.Quantization()) is not None:
        if given.DetailsType() == QuantizationDetails.BlockwiseQuantization:
            blocks = _union(QuantizationDetails, given.DetailsType(), given.Details())
            encoding = _block_encoding(_CODES[type], blocks, shape, entries, buffers)
        else:
            encoding = _encoding(_CODES[type], given, shape)
    return Tensor(name, type, shape, free, encoding, data, entry.IsVariable())


def _type(entry: Any) -> str:
    return _TYPES.get(entry.Type(), "unknown").lower()


def _shape(entry: Any) -> tuple[int, ...]:
    return tuple(_array(entry, "Shape").tolist())


def _elements(entry: Any, buffers: list[Array]) -> Array | None:
    stored, type, shape = buffers[entry.Buffer()], _type(entry), _shape(entry)
    if type in _WITHOUT_NUMBERS or not (stored.size or 0 in shape):
        return None
    if type == "int4":  # Two in a byte, the first in its low half.
        halves = np.stack([stored << 4, stored], 1).view(np.int8) >> 4
        elements = halves.ravel()[: math.prod(shape)]
    elif type == "bfloat16":
        elements = (stored.view("<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        elements = stored != 0 if type == "bool" else stored.copy().view(type)  # The copy is aligned and writable.
    return elements.reshape(shape) if entry.Sparsity() is None else _dense(elements, entry.Sparsity(), shape)


def _dense(elements: Array, sparsity: Any, shape: tuple[int, ...]) -> Array:
    """Each level of the traversal is a dense or a compressed axis. Those past the tensor's own lie within blocks."""
    order, blocked = (_array(sparsity, name).tolist() for name in ("TraversalOrder", "BlockMap"))
    levels = _items(sparsity, "DimMetadata")
    places = np.zeros((1, 0), np.int64)  # A row for each node of the level, with its index on each level so far.
    for level in levels:
        if level.Format() == DimensionType.DENSE:
            if max(len(places) * level.DenseSize(), math.prod(shape)) > MOST_ELEMENTS:
                raise ValueError("a sparse tensor is too large")
            counts, indices = np.array(level.DenseSize()), np.tile(np.arange(level.DenseSize()), len(places))
        else:
            segments = _array(_union(SparseIndexVector, level.ArraySegmentsType(), level.ArraySegments()), "Values")
            indices = _array(_union(SparseIndexVector, level.ArrayIndicesType(), level.ArrayIndices()), "Values")
            counts = np.diff(segments.astype(np.int64).clip(max=len(indices)))
        places = np.column_stack([places.repeat(counts, 0), indices])
    at = [places[:, order.index(axis)] for axis in range(len(shape))]
    for inner, axis in enumerate(blocked, len(shape)):
        at[axis] = at[axis] * levels[order.index(inner)].DenseSize() + places[:, order.index(inner)]
    dense = np.zeros(shape, elements.dtype)
    dense[tuple(at)] = elements
    return dense


def _encoding(codes: Codes, given: Any, shape: tuple[int, ...]) -> Encoding | None:
    scales, zero_points = _array(given, "Scale"), _array(given, "ZeroPoint").astype(np.int64)
    if not scales.any():
        return None
    zero_points = np.broadcast_to(zero_points if zero_points.size else 0, scales.shape)
    if scales.size == 1:
        return _checked(Encoding(codes, scales.reshape(()), zero_points.reshape(())))
    axis = given.QuantizedDimension() if len(shape) > 1 else 0  # Old converters gave a bias its weight's axis.
    if axis < 0 or shape[axis] != scales.size:
        raise ValueError(f"{scales.size} scales do not fit axis {axis} of {list(shape)}")
    return _checked(Encoding(codes, scales, zero_points, axis))


def _block_encoding(
    codes: Codes, blocks: Any, shape: tuple[int, ...], entries: list[Any], buffers: list[Array]
) -> Encoding:
    """The blocks lie along the last axis, and their scales and zero points are tensors."""
    size = blocks.BlockSize()
    counts = (*shape[:-1], len(range(0, shape[-1], size)))
    scales = np.asarray(_elements(entries[blocks.Scales()], buffers), np.float32).reshape(counts)
    zero_points = np.zeros(counts, np.int64)
    if blocks.ZeroPoints() >= 0:
        zero_points = np.asarray(_elements(entries[blocks.ZeroPoints()], buffers), np.int64).reshape(counts)
    return _checked(Encoding(codes, scales, zero_points, len(shape) - 1, size))


def _checked(encoding: Encoding) -> Encoding:
    """A channel of zeros may have the scale 0."""
    codes, scales, zero_points = encoding.codes, encoding.scales, encoding.zero_points
    if not ((scales >= 0) & (scales < 1 / SMALLEST_RANGE)).all():
        raise ValueError("a scale is not a positive number")
    if not codes.low <= zero_points.min() <= zero_points.max() <= codes.high:
        raise ValueError("a zero point lies outside its type")
    scales = np.asarray(np.maximum(scales, SMALLEST_RANGE), np.float32)
    return Encoding(codes, scales, zero_points.copy(), encoding.axis, encoding.block)
