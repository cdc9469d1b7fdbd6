"""Outputs that are saved in parts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from requant.ir import Graph, Node
from requant.ops import Join


@dataclass(frozen=True)
class Joined:
    axis: int
    parts: tuple[str, ...]


def take_apart(graph: Graph) -> tuple[Graph, dict[str, Joined]]:
    """The graph with each part of a Join as an output of its own, and how to put them together again."""
    outputs: dict[str, Node] = {}
    joins = {}
    for name, node in graph.outputs.items():
        if not isinstance(node.op, Join):
            outputs[name] = node
            continue
        stem = f"{name}_part"
        while any(other.startswith(stem) for other in (*graph.inputs, *graph.outputs)):
            stem += "_"
        parts = {f"{stem}{index}": part for index, part in enumerate(node.inputs)}
        outputs |= parts
        joins[name] = Joined(node.op.axis, tuple(parts))
    nodes = tuple(node for node in graph.nodes if not isinstance(node.op, Join))
    return replace(graph, nodes=nodes, outputs=outputs), joins
