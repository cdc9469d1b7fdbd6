"""Vela 5.2 encodes layers with equal weights and multipliers once, and gives them all the first one's bias."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from requant.ir import Builder, Graph, Node, rewrite
from requant.targets.tosa import dialect as tosa


def keep_biases_apart(graph: Graph) -> Graph:
    """Each further bias gets multipliers of its own: one of them is less by its last bit, of 31 or 15."""
    met: dict[Hashable, list[Node]] = defaultdict(list)
    variants: dict[str, int] = {}
    for node in graph.operations:
        layer = node.inputs[0] if node.inputs else node
        while isinstance(layer.op, tosa.Reshape):
            layer = layer.inputs[0]
        if not (isinstance(node.op, tosa.Rescale) and isinstance(layer.op, tosa.Convolution)):
            continue
        alike = met[node.op.multipliers, node.op.shifts]
        biases = [x.inputs[2] for x in alike if _equal(x.inputs[1], layer.inputs[1])]
        variants[node.name] = next((i for i, x in enumerate(biases) if _equal(x, layer.inputs[2])), len(biases))
        alike += [layer] * (variants[node.name] == len(biases))

    def lowered(builder: Builder, node: Node) -> Node | None:
        if not (isinstance(node.op, tosa.Rescale) and variants.get(node.name)):
            return None
        multipliers = list(node.op.multipliers)
        rounds, channel = divmod(variants[node.name] - 1, len(multipliers))
        multipliers[channel] = abs(multipliers[channel] - 1 - rounds)
        return builder.add(replace(node.op, multipliers=tuple(multipliers)), *node.inputs)

    return rewrite(graph, lowered) if any(variants.values()) else graph


def _equal(first: Node, second: Node) -> bool:
    return first is second or (first.is_constant and second.is_constant and np.array_equal(first.data, second.data))
