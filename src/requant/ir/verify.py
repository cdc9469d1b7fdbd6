"""What must hold after every pass. A failure here is a bug in requant, never in the user's model."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from requant.ir.graph import Constant, Convert, Graph, Input, Node, Role, Stage
from requant.ir.text import node_text
from requant.ir.types import DType


class InvalidGraphError(AssertionError):
    pass


def verify(graph: Graph) -> None:
    problems = list(_structure(graph))
    if not problems:
        for node in graph.nodes:
            problems += [f"{problem}: {node_text(node)}" for problem in _node(graph, node)]
        problems += _state(graph)
    if problems:
        raise InvalidGraphError("\n".join(problems))


def _structure(graph: Graph) -> Iterator[str]:
    seen: set[Node] = set()
    names: set[str] = set()
    conversions = set()
    for node in graph.nodes:
        if not seen.issuperset(node.inputs):
            yield f"{node!r} reads a value that is not defined before it"
        if node.name in names:
            yield f"two nodes are named {node.name}"
        if isinstance(node.op, Convert):
            if (node.inputs, node.type) in conversions:
                yield f"{node!r} repeats a conversion"
            conversions.add((node.inputs, node.type))
        seen.add(node)
        names.add(node.name)
    if not seen.issuperset(graph.results):
        yield "an output is not a node of the graph"


def _node(graph: Graph, node: Node) -> Iterator[str]:
    if graph.stage not in node.op.stages:
        yield f"not an operator of the {graph.stage.name.lower()} stage"
    if not graph.uses(node) and not isinstance(node.op, Input):
        yield "unused"
    if not isinstance(node.op, Input | Constant):
        try:
            inferred = node.op.infer(*(operand.type for operand in node.inputs))
        except TypeError as error:
            yield str(error)
        else:
            if (inferred.shape, inferred.dtype) != (node.shape, node.dtype):
                yield f"its operands give {inferred}"
    if graph.stage is Stage.INTEGER and (node.dtype is DType.FLOAT or not node.type.static):
        yield "not integers of a fixed shape"
    if node.type.encoding is not None:
        yield from _encoding(graph, node)
    if graph.stage is Stage.QUANTIZED:
        yield from _quantized(node)


def _encoding(graph: Graph, node: Node) -> Iterator[str]:
    encoding = node.encoding
    if not node.is_real or (graph.stage is Stage.FLOAT and not node.is_constant):
        yield "it may not have an encoding"
    if not (np.isfinite(encoding.scales).all() and (encoding.scales > 0).all()):
        yield "a scale is not a positive number"
    if encoding.axis is not None and not node.is_constant:
        yield "only a constant may have several scales"


def _quantized(node: Node) -> Iterator[str]:
    if isinstance(node.op, Convert):
        (operand,) = node.inputs
        if operand.type == node.type:
            yield "the conversion changes nothing"
        if isinstance(operand.op, Convert) and operand.type.encoding is None:
            yield "the conversion goes through float for nothing"
    elif node.op.role is Role.SELECTS and node.is_real:
        if any(operand.is_real and operand.type.encoding != node.type.encoding for operand in node.inputs):
            yield "operands and result differ in encoding"
    elif node.op.role is Role.WEIGHTED and all(operand.type.encoding for operand in node.inputs):
        x, weight, bias = (operand.encoding for operand in node.inputs)
        if weight.block is None and not np.allclose(bias.scales, x.scale * weight.scales.astype(float), 1e-6, 0):
            yield "the bias's scale is not the input's times the weight's"


def _state(graph: Graph) -> Iterator[str]:
    for state in graph.state:
        if graph.inputs[state.input].type != graph.outputs[state.output].type:
            yield f"state {state.input} comes back as another type"
