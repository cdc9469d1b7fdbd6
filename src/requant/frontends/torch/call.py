"""The table of converters, and what each of them is told about the call in hand."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from torch import Tensor, fx
from torch._ops import OpOverload

from requant.frontends.torch.sizes import Sizes
from requant.frontends.value import Operand, Value, dtype_of, lift
from requant.ir import Builder, DType, Shape

# A converter takes the Call, then as many of the operator's arguments as it names, in the schema's order.
# Its result is reshaped and cast to what PyTorch gives. Several results are a sequence of functions, so that
# only those that are read get built. NotImplemented asks for PyTorch's decomposition.
Converter = Callable[..., Any]
_C = TypeVar("_C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
COMPLEX_CONVERTERS: dict[str, Converter] = {}  # Used instead wherever an operand or the result is complex.


def converts(names: str, table: dict[str, Converter] = CONVERTERS) -> Callable[[_C], _C]:
    """Register for ATen's `name`, `name.overload` or another library's `namespace::name`, split at spaces."""

    def register(converter: _C) -> _C:
        table.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


@dataclass(frozen=True)
class Call:
    builder: Builder
    name: str  # Without overload, and without the marks of in-place and copying variants.
    node: fx.Node
    sizes: Sizes
    arguments: dict[str, Any]  # All of them, by their names in the schema.

    @property
    def example(self) -> Tensor:
        """PyTorch's description of the result, or of the first result."""
        example = self.node.meta["val"]
        first: Tensor = example[0] if isinstance(example, tuple | list) else example
        return first

    @property
    def shape(self) -> Shape:
        return self.sizes.shape(self.example)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.example.dtype)

    def lift(self, operand: Operand | Tensor, dtype: DType | None = None) -> Value:
        return lift(self.builder, operand, dtype)

    def run(self, converter: Converter, *arguments: Any) -> Any:
        return converter(self, *arguments[: _arity(converter)])


def bound_arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, in the schema's order and with its defaults."""
    assert isinstance(node.target, OpOverload)
    defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


@cache
def _arity(converter: Converter) -> int | None:
    specification = inspect.getfullargspec(converter)
    return None if specification.varargs else len(specification.args) - 1
