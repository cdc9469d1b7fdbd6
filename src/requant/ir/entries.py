"""Join the graphs of several entries into one, so that every pass sees them all, and take each out again."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from requant.errors import Error
from requant.ir.builder import Builder
from requant.ir.graph import Graph, Input, Node, Stage, tagged


def join_entries(graphs: Mapping[str, Graph], methods: Mapping[str, str]) -> Graph:
    """Inputs of one name are one input, if any entry keeps that as state. Every other name gets its entry's tag."""
    builder = Builder(Stage.FLOAT)
    shared = {state.input: graph.inputs[state.input] for graph in graphs.values() for state in graph.state}
    slots = {name: builder.input(name, node.type) for name, node in shared.items()}
    outputs: dict[str, Node] = {}
    states = []
    for entry, graph in graphs.items():
        if graph.inputs.keys() <= slots.keys():
            raise Error(f"The entry {entry} takes no tensor but its state. Give it an input of its own.")
        made: dict[Node, Node] = {}
        for node in graph.nodes:
            builder.at(name := tagged(node.name, entry), node.source)
            if not isinstance(node.op, Input):
                copy = builder.copy(node, [made[x] for x in node.inputs])
                made[node] = builder.rename(copy, name, node.origin and tagged(node.origin, entry))
            elif node.name not in slots:
                made[node] = builder.input(name, node.type)
            elif (slot := slots[node.name]).type == node.type:
                made[node] = slot
            else:
                raise Error(
                    f"The state {node.name} is {node.type} in the entry {entry}, and {slot.type} in another. "
                    "Entries share their state: give it one shape, or compile them apart."
                )
        outputs |= {tagged(name, entry): made[node] for name, node in graph.outputs.items()}
        states += [replace(state, output=tagged(state.output, entry)) for state in graph.state]
    return tie_constants(replace(builder.finish(outputs, states), entries=dict(methods)))


def entry_graph(graph: Graph, entry: str) -> Graph:
    """One entry by itself, with the model's own names for its inputs and outputs. Other nodes keep their names."""
    if not graph.entries:
        return graph
    view, builder = graph.views[entry], Builder(graph.stage)

    def visit(node: Node, operands: list[Node]) -> Node:
        if not isinstance(node.op, Input):
            return builder.copy(node, operands)
        new = builder.input(graph.untagged(node.name), node.type)
        builder.at(new.name, new.source)  # Or it would take the old node's name.
        return new

    made = builder.replay(view, visit)
    states = [replace(state, output=graph.untagged(state.output)) for state in view.state]
    return builder.finish({graph.untagged(name): made[node] for name, node in view.outputs.items()}, states)


def tie_constants(graph: Graph) -> Graph:
    """Make equal constants one. A rewrite computes its new weights for each entry, and the builder goes by address."""
    if not graph.entries:
        return graph
    builder = Builder(graph.stage)
    first: dict[Hashable, Node] = {}

    def visit(node: Node, operands: list[Node]) -> Node:
        if node.is_constant:
            digest = hashlib.blake2b(np.ascontiguousarray(node.data).data).digest()
            node = first.setdefault((node.type, digest), node)
        return builder.copy(node, operands)

    tied = builder.transform(graph, visit)
    return tied if len(tied.nodes) < len(graph.nodes) else graph


def counterparts(graph: Graph) -> list[list[str]]:
    """The names of the nodes that compute one value of one method, in entries that differ only in their shapes."""
    found = defaultdict(list)
    for entry, method in graph.entries.items():
        for node in graph.views[entry].nodes:
            if not node.is_constant and graph.entry_of(node.name) == entry:
                found[method, graph.untagged(node.name), node.op.kind, node.source].append(node.name)
    return [names for names in found.values() if names[1:]]
