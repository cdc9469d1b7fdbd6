"""Run the converters over a file's subgraphs, and refuse at once every operator that fails."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch

from requant.errors import DataError, UnsupportedError
from requant.frontends.file import at_node
from requant.frontends.file_refusal import Cause, refusal
from requant.frontends.formulas.fourier import Complex
from requant.frontends.formulas.quantized import dequantized
from requant.frontends.tflite import converters  # noqa: F401  # It fills the table.
from requant.frontends.tflite.call import CONVERTERS, COPIES_CODES, Call, dtype_for, rounded
from requant.frontends.tflite.reader import Operator, Subgraph, Tensor
from requant.frontends.tflite.variables import Variables
from requant.frontends.value import NoCounterpartError, Value, lift
from requant.ir import Builder, DType
from requant.ir.limits import LimitError
from requant.numerics.encoding import Encoding

_DEEPEST = 16  # Subgraphs within subgraphs.
_MOST_OPERATORS = 200_000  # With loops unrolled.
_POST_PROCESSING = "TFLite_Detection_PostProcess", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"

# What operands and options that contradict the schema lead to, in a formula or in the shape rule of an operator.
_INVALID = (
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    RuntimeError,
    struct.error,
)


class _IncompleteError(Exception):
    """An operator of a subgraph has failed."""


class Translator:
    def __init__(self, builder: Builder, graphs: Sequence[Subgraph], file: str) -> None:
        self.builder, self._graphs, self._file = builder, graphs, file
        self.variables = Variables(builder, graphs, {tensor.name for tensor in graphs[0].inputs})
        self._constants: dict[Tensor, Value | Complex] = {}
        self._failures: list[Cause] = []
        self._depth = self._count = 0

    def run(self, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of the first subgraph."""
        graph = self._graphs[0]
        values, skipped = self._walk(graph, arguments)
        if self._failures:
            raise refusal(self._file, self._failures, _cut_before(skipped, graph, values))
        try:
            outputs = [self._value(tensor, values) for tensor in graph.outputs]
        except NoCounterpartError as error:
            raise UnsupportedError(
                f"{self._file} cannot give its outputs: {error}. Name others with cut_at=."
            ) from None
        for tensor, value in zip(graph.outputs, outputs, strict=True):
            if not isinstance(value, Value):
                raise UnsupportedError(
                    f"The output {tensor.name} of {self._file} is complex, or a variable. Name others with cut_at=."
                )
        return outputs

    def call(self, subgraph: int, arguments: Sequence[Any]) -> list[Any]:
        if subgraph < 1 or self._depth >= _DEEPEST:
            raise ValueError("its subgraph calls itself")
        self._depth += 1
        try:
            values, skipped = self._walk(self._graphs[subgraph], arguments)
        finally:
            self._depth -= 1
        if skipped:
            raise _IncompleteError
        return [self._value(tensor, values) for tensor in self._graphs[subgraph].outputs]

    def _walk(self, graph: Subgraph, arguments: Sequence[Any]) -> tuple[dict[Tensor, Any], list[Operator]]:
        """Each tensor's value, and the operators that failed or read what such a one writes."""
        values = dict(zip(graph.inputs, arguments, strict=True))
        skipped: list[Operator] = []
        missing: set[Tensor | None] = set()
        self._count += len(graph.operators) + 1
        if self._count > _MOST_OPERATORS:
            raise LimitError(f"{self._file} unrolls to over {_MOST_OPERATORS:,} operators. Shorten its loops.")
        for operator in graph.operators:
            name, reason = operator.outputs[0].name if operator.outputs else f"operator_{operator.place}", None
            try:
                if operator.name not in CONVERTERS:
                    reason = _why_no_converter(operator.name)
                elif missing.isdisjoint(operator.inputs):
                    at_node(self.builder, name, operator.name)
                    values.update(self._convert(operator, values))
                    continue
            except _IncompleteError:
                pass
            except NoCounterpartError as error:
                reason = str(error)
            except _INVALID as error:
                reason = f"its operands or options are not valid ({str(error).partition(chr(10))[0]})"
            if reason is not None:
                self._failures.append((operator.name, reason, name))
            skipped.append(operator)
            missing.update(operator.outputs)
        return values, skipped

    def _convert(self, operator: Operator, values: dict[Tensor, Any]) -> dict[Tensor, Any]:
        operands: list[Any] = [tensor and self._value(tensor, values) for tensor in operator.inputs]
        if operator.name in COPIES_CODES and (to := operator.outputs[0].encoding):
            pairs = zip(operands, operator.inputs, strict=True)
            operands = [_reread(x, tensor.encoding, to) if tensor and tensor.encoding else x for x, tensor in pairs]
        results = CONVERTERS[operator.name](Call(operator, self), *operands)
        written = zip(operator.outputs, results if isinstance(results, list) else [results], strict=True)
        return {tensor: _stored(x, tensor) if isinstance(x, Value) else x for tensor, x in written}

    def _value(self, tensor: Tensor, values: dict[Tensor, Any]) -> Any:
        if tensor in values:
            return values[tensor]
        if tensor.is_variable:
            return self.variables.tensor(tensor)
        if tensor not in self._constants:
            self._constants[tensor] = self._constant(tensor)
        return self._constants[tensor]

    def _constant(self, tensor: Tensor) -> Value | Complex:
        if (data := tensor.data) is None:
            dtype_for(tensor)
            raise DataError(f"{self._file} is damaged: nothing writes {tensor.name}. Convert or download it again.")
        if data.dtype.kind == "c":
            return Complex(*(lift(self.builder, torch.tensor(part)) for part in (data.real, data.imag)))
        return Value(self.builder, self.builder.constant(data, tensor.encoding, dtype_for(tensor)))


def _cut_before(skipped: Sequence[Operator], graph: Subgraph, values: dict[Tensor, Any]) -> list[str]:
    """The computed tensors that those operators read, and the outputs that can be computed."""
    read = (*(tensor for operator in skipped for tensor in operator.inputs), *graph.outputs)
    computed = (x for x in read if x and isinstance(y := values.get(x), Value) and not y.is_constant)
    return [tensor.name for tensor in computed if tensor not in graph.inputs]


def _why_no_converter(name: str) -> str:
    if name in _POST_PROCESSING:
        return "it is post-processing, whose work depends on the data"
    return "it needs TensorFlow's own kernel" if name.startswith("Flex") else "requant has no integer form of it"


def _reread(x: Value, given: Encoding, to: Encoding) -> Value:
    """What x's codes mean under another encoding."""
    if given.axis is not None or to.axis is not None or given == to:
        return x
    return rounded(x.scale(to.scale / given.scale, (given.zero_point - to.zero_point) * to.scale), to)


def _stored(x: Value, tensor: Tensor) -> Value:
    """`x` as a tensor of the file holds it. Integers that are written to a quantized one are its codes."""
    if tensor.encoding is None:
        return x.cast(dtype_for(tensor))
    if x.is_constant and x.node.type.encoding == tensor.encoding:
        return x
    return rounded(x, tensor.encoding) if x.dtype is DType.FLOAT else dequantized(x, tensor.encoding)
