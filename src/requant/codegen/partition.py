"""Cut a quantized graph into parts. A tensor that crosses a cut keeps its type, so the result does not change."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count

from requant.ir import Builder, Graph, Input, Node


def partition(graph: Graph, part_of: Mapping[Node, int]) -> list[Graph]:
    """`part_of` numbers each operation from 0, and never lower than its operands.

    A part has those of the graph's inputs that it reads; the first also has those that nothing reads.
    """
    last = max(part_of.values(), default=0)
    if last == 0:
        return [graph]
    free_names = (name for index in count() if (name := f"cut_{index}") not in {*graph.inputs, *graph.outputs})
    cuts = {
        node: next(free_names)
        for node in graph.operations
        if any(part_of[reader] != part_of[node] for reader in graph.readers[node])
    }
    return [_part(graph, part_of, cuts, index, last) for index in range(last + 1)]


def _part(graph: Graph, part_of: Mapping[Node, int], cuts: Mapping[Node, str], index: int, last: int) -> Graph:
    own = [node for node in graph.operations if part_of[node] == index]
    outputs = {name: node for name, node in graph.outputs.items() if part_of.get(node, last) == index}
    outputs |= {cuts[node]: node for node in own if node in cuts}
    needed = {*own, *outputs.values(), *(operand for node in own for operand in node.inputs)}
    builder = Builder(graph.stage)
    made: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.at(node.name, node.source)
        if node in needed and part_of.get(node, index) != index:
            made[node] = builder.input(cuts[node], node.type)
        elif node in needed or (index == 0 and isinstance(node.op, Input) and not graph.uses(node)):
            copy = builder.copy(node, [made[operand] for operand in node.inputs])
            made[node] = builder.rename(copy, node.name, node.origin)
    return builder.finish({name: made[node] for name, node in outputs.items()})
