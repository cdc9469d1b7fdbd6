"""Sequences and optional values, whose lengths and presence are known when compiling. A sequence is a tuple."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.converters.movement import even_lengths, join, parts_of
from requant.frontends.onnx.tensors import integer, integers
from requant.frontends.value import Value, stack
from requant.ir import DType

Tensors = tuple[Value, ...]

converts("SequenceEmpty")(lambda call, dtype=None: ())
converts("SequenceConstruct")(lambda call, *tensors: tensors)
converts("SequenceLength")(lambda call, tensors: call.constant(len(tensors), DType.INT64))
converts("SequenceAt")(lambda call, tensors, position: tensors[integer(position)])
converts("Optional OptionalGetElement")(lambda call, x=None, type=None: [x])
converts("OptionalHasElement")(lambda call, x=None: call.constant(x is not None))


@converts("SequenceInsert")
def insert(call: Call, tensors: Tensors, x: Value, position: Value | None = None) -> Tensors:
    place = len(tensors) if position is None else integer(position)
    return *tensors[:place], x, *tensors[place:]


@converts("SequenceErase")
def erase(call: Call, tensors: Tensors, position: Value | None = None) -> Tensors:
    place = range(len(tensors))[-1 if position is None else integer(position)]
    return *tensors[:place], *tensors[place + 1 :]


@converts("SplitToSequence")
def split(call: Call, x: Value, lengths: Value | None = None, axis: int = 0, keepdims: int = 1) -> Tensors:
    size = x.fixed(axis)
    if lengths is not None and lengths.rank:
        stated = integers(lengths)
    else:
        each = 1 if lengths is None else integer(lengths)
        call.scope.count(tensors=size // each)
        stated = even_lengths(size, each, -(-size // each))
    parts = (part() for part in parts_of(x, axis, stated))
    return tuple(part if keepdims or lengths is not None else part.select(axis, 0) for part in parts)


@converts("ConcatFromSequence")
def concat_sequence(call: Call, tensors: Tensors, axis: int, new_axis: int = 0) -> Value:
    return stack(tensors, axis) if new_axis else join(call, *tensors, axis=axis)


@converts("SequenceMap")
def map_sequence(call: Call, *operands: Any, body: ir.Graph) -> list[Tensors]:
    turns = range(len(operands[0]))
    rows = [call.subgraph(body, [x[turn] if isinstance(x, tuple) else x for x in operands]) for turn in turns]
    return [tuple(row[index] for row in rows) for index in range(len(body.outputs))]
