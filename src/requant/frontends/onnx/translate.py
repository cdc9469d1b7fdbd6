"""The walk over an ONNX graph.

A node goes to its converter, then to the function of its name in the file or in the standard. Failing those, one whose
operands are all constant is run. Any other is refused, if an output still needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from requant.errors import DataError, Error
from requant.frontends.file import at_node
from requant.frontends.file_refusal import Cause
from requant.frontends.onnx import bodies
from requant.frontends.onnx.call import CONVERTERS, Call, qualified
from requant.frontends.onnx.refusal import RefusedError, causes_in
from requant.frontends.onnx.tensors import constant
from requant.frontends.value import DataDependentError, NoCounterpartError, Value
from requant.ir import Builder
from requant.ir.limits import check_steps, check_tensors

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# What a converter raises for operands or attributes that the standard does not allow.
_MISFITS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class Walk:
    """One graph or function, with its subgraphs. Values are Values, tuples of them, None, and RefusedErrors."""

    builder: Builder
    opset: int
    functions: Mapping[ir.OperatorIdentifier, ir.Function]
    values: dict[ir.Value, Any] = field(default_factory=dict)
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)  # Of the function.
    prefix: str = ""  # Of the names of a function's nodes.
    whole: tuple[str, str] | None = None  # The name and the operator of the node whose standard body this is.
    tally: Counter[str] = field(default_factory=Counter)
    names: Counter[str] = field(default_factory=Counter)

    def run(self, nodes: Iterable[ir.Node], wanted: Sequence[ir.Value]) -> list[Any]:
        live, needed = needed_nodes(nodes, wanted)
        for node in live:
            self.values.update(self._results(node, needed))
        return [self._read(tensor) for tensor in wanted]

    def subgraph(self, graph: ir.Graph, operands: Sequence[Any]) -> list[Any]:
        self.count(turns=1)
        self.values.update(zip(graph.inputs, operands, strict=True))
        results = self.run(graph, graph.outputs)
        if causes := causes_in(results):
            raise RefusedError(causes)
        return results

    def count(self, tensors: int = 0, steps: int = 0, turns: int = 0) -> None:
        self.tally.update(tensors=tensors, steps=steps, turns=turns)
        check_tensors(max(self.tally["tensors"], self.tally["turns"]))
        check_steps(self.tally["steps"])

    def _read(self, tensor: ir.Value | None) -> Any:
        if tensor is not None and tensor not in self.values:
            if tensor.const_value is None:
                raise DataError(f"The file reads the tensor {tensor.name!r}, which nothing makes. Export it again.")
            try:
                at_node(self.builder, str(tensor.name), "weight")
                self.values[tensor] = constant(self.builder, tensor.const_value.numpy())
            except NoCounterpartError as error:
                self.values[tensor] = RefusedError([("Constant", str(error), str(tensor.name))])
            except _MISFITS as error:
                raise DataError(f"The weight {tensor.name!r} is damaged ({error}). Export the file again.") from error
        return None if tensor is None else self.values[tensor]

    def _results(self, node: ir.Node, needed: set[ir.Value]) -> dict[ir.Value, Any]:
        name, operator = self.whole or (self.prefix + name_of(node), node.op_type)
        operands = [self._read(tensor) for tensor in node.inputs]
        read = [(index, tensor) for index, tensor in enumerate(node.outputs) if tensor in needed]
        try:
            stem = at_node(self.builder, name, operator)
            results = self._converted(node, name, operands)
            results = results if isinstance(results, list) else [results]
            return {tensor: self._finished(node, results, index, stem) for index, tensor in read}
        except RefusedError as error:
            refused = error
        except NoCounterpartError as error:
            refused = RefusedError([(operator if self.whole else _label(node), str(error), name)])
        except Error:
            raise
        except _MISFITS as error:
            types = ", ".join(str(x.node.type) for x in operands if isinstance(x, Value))
            raise DataError(
                f"Node {name} ({operator}) cannot work on ({types}): {str(error).partition(chr(10))[0]}. "
                "Check that the sample has the shapes that the model was made for, and that the file is valid."
            ) from error
        return {tensor: refused for _, tensor in read}

    def _finished(self, node: ir.Node, results: Sequence[Any], index: int, stem: str) -> Any:
        """One result, built and named."""
        result = results[index] if index < len(results) else None
        if result is None and not node.op_type.startswith(("Optional", "Identity", "If", "Loop")):
            raise NoCounterpartError(f"its output {index} is read, which requant does not compute")
        result = result() if callable(result) else result
        if not isinstance(result, Value) or result.is_constant:
            return result
        self.count(tensors=1)
        name = f"{stem}_{self.names[stem]}" if self.names[stem] else stem
        renamed = result.node if result.node.origin else self.builder.rename(result.node, name, name)
        self.names[stem] += renamed is not result.node
        return replace(result, node=renamed)

    def _converted(self, node: ir.Node, name: str, operands: list[Any]) -> Any:
        attributes = self._attributes(node)
        if (function := self.functions.get(node.op_identifier())) is not None and not self._has_converter(node):
            return self._inlined(function, attributes, operands, prefix=f"{name}/")
        if causes := causes_in(operands):
            raise RefusedError([*causes, *self._lacking(node, name)])
        schema = bodies.schema_of(node, self.opset)
        try:
            return self._by_converter_or_body(node, name, operands, attributes)
        except NoCounterpartError:
            known = all(x is None or (isinstance(x, Value) and x.is_constant) for x in operands)
            if schema is None or not known or not node.op_type.startswith(_EVALUATED):
                raise
        return bodies.evaluated(self.builder, node, attributes, operands, self.opset)

    def _by_converter_or_body(self, node: ir.Node, name: str, operands: list[Any], attributes: list[ir.Attr]) -> Any:
        if self._has_converter(node):
            plain = {attribute.name: _plain(attribute) for attribute in attributes}
            try:
                results = Call(self, node, node.op_type, self.whole or (name, node.op_type)).run(
                    CONVERTERS[_label(node)], operands, plain
                )
            except DataDependentError:
                raise NoCounterpartError(_DATA_DEPENDENT) from None
            if results is not NotImplemented:
                return results
        if reason := self._why_unknown(node):
            raise NoCounterpartError(reason)
        function = bodies.body_of(bodies.schema_of(node, self.opset), node, attributes, operands)
        return self._inlined(function, attributes, operands, whole=self.whole or (name, node.op_type))

    def _inlined(self, function: ir.Function, attributes: list[ir.Attr], operands: list[Any], **naming: Any) -> Any:
        self.count(turns=1)
        defaults = {name: attribute for name, attribute in function.attributes.items() if attribute.value is not None}
        walk = replace(
            self,
            opset=function.opset_imports.get("", self.opset),
            values=dict.fromkeys(function.inputs) | dict(zip(function.inputs, operands, strict=False)),
            attributes=defaults | {attribute.name: attribute for attribute in attributes},
            **naming,
        )
        return walk.run(function, function.outputs)

    def _attributes(self, node: ir.Node) -> list[ir.Attr]:
        """In a function, one may refer to the caller's."""
        given = (
            (name, self.attributes.get(x.ref_attr_name) if x.ref_attr_name else x)
            for name, x in node.attributes.items()
        )
        return [ir.Attr(name, x.type, x.value) for name, x in given if x is not None]

    def _has_converter(self, node: ir.Node) -> bool:
        return _label(node) in CONVERTERS

    def _why_unknown(self, node: ir.Node) -> str:
        if node.op_type.startswith(_RANDOM):
            return "it draws random numbers"
        if node.op_type in _DATA_SHAPED:
            return _DATA_DEPENDENT
        known = self._has_converter(node) or node.op_identifier() in self.functions
        return (
            "" if known or bodies.has_body(bodies.schema_of(node, self.opset)) else "requant has no integer form of it"
        )

    def _lacking(self, node: ir.Node, name: str) -> Iterator[Cause]:
        """What can be said of a node, and of those inside it, without its operands."""
        if reason := self._why_unknown(node):
            yield _label(node), reason, name
        for inner in (inner for graph in subgraphs(node) for inner in graph):
            yield from self._lacking(inner, self.prefix + name_of(inner))


_DATA_DEPENDENT = "the shape that it gives depends on a tensor's data"
_DATA_SHAPED = "NonZero", "NonMaxSuppression", "Unique"
# Exporters compute sizes, masks and filter banks with these, and they take time in proportion to their operands.
_EVALUATED = "NonZero", "Unique", "BitShift", "Bitwise", "MelWeightMatrix"


def name_of(node: ir.Node) -> str:
    """A node without a name goes by its first output's."""
    return node.name or next((tensor.name for tensor in node.outputs if tensor.name), node.op_type)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [x.value for x in node.attributes.values() if x.type is ir.AttributeType.GRAPH and x.value is not None]


def read_by(node: ir.Node) -> Iterator[ir.Value]:
    """With the tensors that its subgraphs read."""
    yield from filter(None, node.inputs)
    for graph in subgraphs(node):
        yield from graph.outputs
        yield from (tensor for inner in graph for tensor in read_by(inner))


def needed_nodes(nodes: Iterable[ir.Node], wanted: Iterable[ir.Value]) -> tuple[list[ir.Node], set[ir.Value]]:
    """In their order, and the tensors that are read."""
    needed, live = set(wanted), []
    for node in reversed(list(nodes)):
        if not needed.isdisjoint(node.outputs):
            needed.update(read_by(node))
            live.append(node)
    return live[::-1], needed


def _label(node: ir.Node) -> str:
    return qualified(node.domain, node.op_type)


def _plain(attribute: ir.Attr) -> Any:
    match attribute.type:
        case ir.AttributeType.TENSOR:
            return attribute.value.numpy()
        case ir.AttributeType.INTS | ir.AttributeType.FLOATS | ir.AttributeType.STRINGS:
            return list(attribute.value)
    return attribute.value
