"""What a converter is given, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from ethosu.vela.tflite.ActivationFunctionType import ActivationFunctionType as Activation

from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.quantized import pinned
from requant.frontends.tflite.reader import Operator, Tensor
from requant.frontends.tflite.variables import Variables
from requant.frontends.value import NoCounterpartError, Value, lift
from requant.ir import Builder, DType
from requant.ir.limits import check_shape
from requant.numerics.encoding import Encoding

# (call, its operands...) -> its result, or a list of them. A quantized tensor is the real numbers that it stands for,
# an absent operand is None, and a resource or a variable tensor is a Variable.
Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
COPIES_CODES: set[str] = set()

_BOUNDS = {Activation.RELU: (0, None), Activation.RELU6: (0, 6), Activation.RELU_N1_TO_1: (-1, 1)}


def converts(names: str, *, copies_codes: bool = False) -> Callable[[Converter], Converter]:
    """`copies_codes`: the kernel never rescales, so its operands' codes mean what the result's encoding says."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        COPIES_CODES.update(names.split() if copies_codes else ())
        return converter

    return register


class Translation(Protocol):
    builder: Builder
    variables: Variables

    def call(self, subgraph: int, arguments: Sequence[Any]) -> list[Any]:
        """The outputs of a subgraph."""


@dataclass(frozen=True)
class Call:
    operator: Operator
    translation: Translation

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def result(self) -> Tensor:
        return self.operator.outputs[0]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def lift(self, operand: Any, dtype: DType | None = None) -> Value:
        return lift(self.translation.builder, operand, dtype)

    def filled(self, shape: Sequence[int], dtype: DType = DType.FLOAT) -> Value:
        """Zeros."""
        check_shape(f"A constant of {self.name}", shape)
        return self.lift(torch.zeros(tuple(shape)), dtype)

    def encoding(self, index: int) -> Encoding | None:
        """An operand's."""
        return tensor.encoding if (tensor := self.operator.inputs[index]) else None

    def activated(self, x: Value) -> Value:
        """With the operator's fused activation."""
        if (kind := self.option("FusedActivationFunction")) in _BOUNDS:
            return clamp(x, *_BOUNDS[kind])
        if kind not in (Activation.NONE, Activation.TANH):
            raise NoCounterpartError(f"it has the fused activation {kind}, which is not ReLU, ReLU6, ±1 or tanh")
        return x.function("tanh") if kind == Activation.TANH else x

    def finished(self, x: Value) -> Value:
        """Activated and rounded. A layer does that before it reorders its result, so that the moves meet and cancel."""
        return rounded(self.activated(x), self.result.encoding)

    def bias(self, index: int, x: Encoding | None, weight: Encoding | None, given: Value | None) -> Value | None:
        """A kernel adds integers to its accumulator as they are, whatever scale the file names for them."""
        tensor = self.operator.inputs[index] if given else None
        if given is None or tensor is None or tensor.data is None or not (x and weight and "int" in tensor.type):
            return given and given.reshape(-1)
        return self.lift(torch.from_numpy(tensor.data.ravel() * weight.scales.astype(np.float64) * x.scale))


def rounded(x: Value, encoding: Encoding | None) -> Value:
    return pinned(x, encoding) if encoding else x


def integers(x: Value) -> list[int]:
    """The elements of a constant that holds sizes, axes or positions."""
    if x.is_real:
        raise TypeError("sizes and axes must be integers")
    return [int(number) for number in x.tensor.reshape(-1).tolist()]


def dtype_for(tensor: Tensor) -> DType:
    """That of the value that stands for it."""
    if tensor.encoding is not None or "float" in tensor.type:
        return DType.FLOAT
    name = {"uint32": "int64", "uint64": "int64", "uint16": "int32", "int4": "int8"}.get(tensor.type, tensor.type)
    if name not in {dtype.value for dtype in DType}:
        raise NoCounterpartError(f"the tensor {tensor.name} has the type {tensor.type}")
    return DType(name)
