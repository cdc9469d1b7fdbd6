"""The table of converters, and what each of them is told about the node in hand."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.frontends.file import at_node
from requant.frontends.value import NoCounterpartError, Value
from requant.ir import Builder, DType

# A converter takes the Call, then the node's operands by position and its attributes by name. So one parameter serves
# for what is an attribute in one opset and an operand in the next. An operand that is left out is None, and a sequence
# is a tuple. Several results are a list, in which a function is called only if its result is read.
# NotImplemented asks for the body that the standard gives the operator.
Converter = Callable[..., Any]
_C = TypeVar("_C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
MICROSOFT = "com.microsoft"

# Attributes that only say how precisely, or how quickly, to compute.
_HINTS = frozenset({"accuracy_level", "precision", "saturate", "round_mode", "seed", "stash_type"})


def converts(names: str, domain: str = "") -> Callable[[_C], _C]:
    """Register for operators, split at spaces."""

    def register(converter: _C) -> _C:
        CONVERTERS.update({qualified(domain, name): converter for name in names.split()})
        return converter

    return register


def qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


class Scope(Protocol):
    """What a converter needs of the walk that calls it."""

    @property
    def builder(self) -> Builder: ...

    @property
    def opset(self) -> int:
        """Of the standard's own operators."""

    def subgraph(self, graph: ir.Graph, operands: Sequence[Any]) -> list[Any]: ...

    def count(self, tensors: int = 0, steps: int = 0) -> None: ...


@dataclass(frozen=True)
class Call:
    scope: Scope
    node: ir.Node
    name: str  # The operator's, without its domain.
    place: tuple[str, str]  # As `at_node` takes it.

    @property
    def opset(self) -> int:
        return self.scope.opset

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> Value:
        return Value(self.scope.builder, self.scope.builder.constant(data, dtype=dtype))

    def subgraph(self, graph: ir.Graph, operands: Sequence[Any]) -> list[Any]:
        results = self.scope.subgraph(graph, operands)
        at_node(self.scope.builder, *self.place)
        return results

    def read_only_by(self, *operators: str, output: int = 0) -> bool:
        result = self.node.outputs[output]
        return not result.is_graph_output() and all(node.op_type in operators for node in result.consumers())

    def run(self, converter: Converter, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """An operand or an attribute that the converter does not name may change the meaning, so it is refused."""
        operands = list(operands)
        while operands and operands[-1] is None:
            operands.pop()
        named = _parameters(converter)
        if not named.varargs and len(operands) >= len(named.args):
            raise NoCounterpartError(f"it has {len(operands)} inputs, and requant takes {len(named.args) - 1}")
        given = {name: value for name, value in attributes.items() if name not in _HINTS}
        if not named.varkw and (unknown := given.keys() - {*named.args[1:], *named.kwonlyargs}):
            raise NoCounterpartError(f"requant does not take its attribute {min(unknown)}")
        return converter(self, *operands, **given)


_parameters = cache(inspect.getfullargspec)
