"""Where to cut a program into shards: near equal shares of the weights, at the narrowest places."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from requant.codegen.placement import Partitions
from requant.errors import Error
from requant.ir import Convert, Graph, Node, Role

# How far a cut may stray from its even place, as a share of one shard's weights.
_SLACK = 0.15


def assign_shards(graph: Graph, partitions: Partitions, shards: int) -> Partitions:
    """Cut the chip's partitions until there are `shards` of them. The host's are not counted."""
    if shards == 1:
        return partitions
    layers = {index: len(_starts(nodes)) + 1 for index, (device, nodes) in enumerate(partitions) if device == "npu"}
    if shards > sum(layers.values()):
        raise Error(f"shards={shards} is more than the {sum(layers.values())} layers on the chip. Ask for fewer.")
    if shards < len(layers):
        raise Error(
            f"shards={shards} is fewer than the {len(layers)} graphs that the host parts leave on the chip. "
            "Ask for that many or more, or leave shards out."
        )
    weights = {index: sum(map(_weight_bytes, partitions[index][1])) for index in layers}
    counts = dict.fromkeys(layers, 1)
    for _ in range(shards - len(layers)):
        counts[max((i for i in layers if counts[i] < layers[i]), key=lambda i: weights[i] / counts[i])] += 1
    return [
        (device, piece)
        for index, (device, nodes) in enumerate(partitions)
        for piece in _pieces(graph, nodes, counts.get(index, 1))
    ]


def _starts(operations: Sequence[Node]) -> list[int]:
    """Each shard starts with an operator that computes, so none is empty and no activation leaves its layer."""
    computing = (node.op.role is not Role.SELECTS and not isinstance(node.op, Convert) for node in operations)
    return [index for index, computes in enumerate(computing) if computes][1:]


def _pieces(graph: Graph, operations: list[Node], count: int) -> list[list[Node]]:
    starts, crossing = _starts(operations), _crossing_bytes(graph, operations)
    weights = list(accumulate(map(_weight_bytes, operations), initial=0))
    cuts = [0]
    for left in range(count, 1, -1):
        # Of what is left, so that one large layer does not starve the shards after it.
        share = (weights[-1] - weights[cuts[-1]]) / left
        room = starts[: len(starts) - (left - 2)]
        distance = {start: abs(weights[start] - weights[cuts[-1]] - share) for start in room}
        near = min(distance.values()) + _SLACK * share
        cuts.append(min((crossing[start], away, start) for start, away in distance.items() if away <= near)[2])
        starts = [start for start in starts if start > cuts[-1]]
    return [operations[start:stop] for start, stop in pairwise([*cuts, len(operations)])]


def _weight_bytes(node: Node) -> int:
    """At least 1, so that a model without weights is shared out by its operators."""
    return 1 + sum(operand.type.bytes for operand in node.inputs if operand.is_constant)


def _crossing_bytes(graph: Graph, operations: Sequence[Node]) -> list[int]:
    """For each position among the operations: the bytes made before it and read from it on."""
    position = {node: index for index, node in enumerate(operations)}
    changes = [0] * (len(position) + 1)
    for node, index in position.items():
        last_read = max((position.get(reader, index) for reader in graph.readers[node]), default=index)
        changes[index + 1] += node.type.bytes
        changes[last_read + 1] -= node.type.bytes
    return list(accumulate(changes))
