"""The text form of a graph: one line for each node."""

from __future__ import annotations

from dataclasses import fields

import numpy as np

from requant.ir.graph import Constant, Graph, Input, Node

_SHOWN_ELEMENTS = 4


def graph_text(graph: Graph) -> str:
    lines = [f"{graph.stage.name.lower()} graph"]
    lines += [f"  {node_text(node)}" for node in graph.nodes]
    lines += [f"  output {name} = %{node.name}" for name, node in graph.outputs.items()]
    lines += [f"  state {state.output} -> {state.input}" for state in graph.state]
    return "\n".join(lines) + "\n"


def node_text(node: Node) -> str:
    arguments = [f"%{operand.name}" for operand in node.inputs]
    if isinstance(node.op, Constant):
        arguments.append(_attribute(node.data))
    elif not isinstance(node.op, Input):
        attributes = ((field, getattr(node.op, field.name)) for field in fields(node.op) if field.repr)
        shown = ((field.name, value) for field, value in attributes if value is not field.default)
        arguments += [f"{name}={_attribute(value)}" for name, value in shown]
    place = " ".join(filter(None, (node.source.module, node.source.line))) if node.inputs else ""
    return f"%{node.name} = {node.op.kind}({', '.join(arguments)}) : {node.type}{'  # ' + place if place else ''}"


def _attribute(value: object) -> str:
    if isinstance(value, Graph):
        return "{" + " ".join(node.op.kind for node in value.operations) + "}"
    if isinstance(value, np.ndarray):
        value = tuple(value.flat[: 2 * _SHOWN_ELEMENTS + 1].tolist())
    if isinstance(value, tuple):
        shown = value if len(value) <= 2 * _SHOWN_ELEMENTS else (*value[:_SHOWN_ELEMENTS], "...")
        return f"[{', '.join(map(_attribute, shown))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
