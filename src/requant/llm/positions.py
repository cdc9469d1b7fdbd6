"""Whatever depends on positions alone, such as rotary sines, becomes a table with a row for each position.

Computed on a chip, the angle of a late position would lose most of its bits.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from requant.ir import Builder, Graph, Node, rewrite
from requant.ir.evaluate import Interpreter
from requant.llm.layout import POSITIONS, Layout
from requant.ops import Concat, Gather, Mul, Reshape, Scale
from requant.simplify.support.axes import along


def positional(graph: Graph) -> set[Node]:
    """The nodes that read positions, and nothing else but constants."""
    found = {graph.inputs[POSITIONS]}
    for node in graph.operations:
        if all(operand in found or operand.is_constant for operand in node.inputs):
            found.add(node)
    return found


def _signs_to_positions(graph: Graph) -> Graph:
    """A rotary embedding negates half of each head. Its table of sines can do that once for all."""
    inside = {node.name for node in positional(graph)}

    def move(builder: Builder, node: Node) -> Node | None:
        match node:
            case Node(op=Mul(), inputs=(Node(op=Concat(axis), inputs=parts), sines)) if sines.name in inside:
                negated = [part.op == Scale(-1) for part in parts]
                if any(negated):
                    signs = np.repeat(np.where(negated, -1.0, 1.0), [part.shape[axis] for part in parts])
                    signed = builder.add(Mul(), sines, builder.constant(along(signs, axis, node.rank)))
                    plain = (part.inputs[0] if sign else part for part, sign in zip(parts, negated, strict=True))
                    return builder.add(Mul(), builder.add(Concat(axis), *plain), signed)
        return None

    return rewrite(graph, move)


def tabulate_positions(graph: Graph, layout: Layout) -> Graph:
    graph = _signs_to_positions(graph)
    inside, chunk, positions = positional(graph), layout.chunk, graph.inputs[POSITIONS]
    edge = {
        node.name: node
        for node in inside
        if node.is_real
        and not inside.issuperset(graph.readers[node])
        and next((size for size in node.shape if size != 1), 1) == chunk
    }
    needed = {*inside, *(operand for node in inside for operand in node.inputs)}
    nodes = tuple(node for node in graph.nodes if node in needed)
    run = Interpreter(replace(graph, nodes=nodes, inputs={POSITIONS: positions}, outputs=edge))
    padded = torch.arange(layout.context + -layout.context % chunk).clamp(max=layout.context - 1)
    rows = [run({POSITIONS: part[None]}) for part in padded.int().reshape(-1, chunk)]
    builder = Builder(graph.stage)

    def visit(node: Node, operands: list[Node]) -> Node:
        if node.name not in edge:
            return builder.copy(node, operands)
        table = np.concatenate([row[node.name].reshape(chunk, -1).numpy() for row in rows])[: layout.context]
        indices = builder.add(Reshape((chunk,)), builder.copy(positions))
        return builder.add(Reshape(node.shape), builder.add(Gather(0), builder.constant(table), indices))

    return builder.transform(graph, visit)
