"""Where to cut a program into shards: near equal shares of the weights, at the narrowest places."""

from __future__ import annotations

from itertools import accumulate

from requant.errors import Error
from requant.ir import Graph, Node, Role

# How far a cut may stray from its even place, as a share of one shard's weights.
_SLACK = 0.15


def assign_shards(graph: Graph, shards: int) -> dict[Node, int]:
    operations = graph.operations
    # Each shard starts with an operator that computes, so none is empty and no activation leaves its layer.
    starts = [index for index, node in enumerate(operations) if node.op.role is not Role.SELECTS][1:]
    if shards > len(starts) + 1:
        raise Error(f"shards={shards} is more than the model's {len(starts) + 1} layers. Ask for fewer.")

    weights = list(accumulate(map(_weight_bytes, operations), initial=0))
    crossing = _crossing_bytes(graph)
    share = weights[-1] / shards
    cuts: list[int] = []
    for cut in range(1, shards):
        room = starts[: len(starts) - (shards - 1 - cut)]
        distance = {start: abs(weights[start] - cut * share) for start in room}
        near = max(min(distance.values()), _SLACK * share)
        cuts.append(min((crossing[start], away, start) for start, away in distance.items() if away <= near)[2])
        starts = [start for start in starts if start > cuts[-1]]
    return {node: sum(cut <= index for cut in cuts) for index, node in enumerate(operations)}


def _weight_bytes(node: Node) -> int:
    """At least 1, so that a model without weights is shared out by its operators."""
    return 1 + sum(operand.type.bytes for operand in node.inputs if operand.is_constant)


def _crossing_bytes(graph: Graph) -> list[int]:
    """For each position among the operations: the bytes made before it and read from it on."""
    position = {node: index for index, node in enumerate(graph.operations)}
    changes = [0] * (len(position) + 1)
    for node, index in position.items():
        changes[index + 1] += node.type.bytes
        changes[max((position[reader] for reader in graph.readers[node]), default=index) + 1] -= node.type.bytes
    return list(accumulate(changes))
